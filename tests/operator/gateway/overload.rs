//! More clients than there is room or time for.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use rustls::crypto::aws_lc_rs::kx_group;
use socket2::{Domain, Socket, Type};

use crate::gateway::routing::PROXY_HEADER;
use crate::support::client::{Abilities, Client, Tls, finish, ping, tcp};
use crate::support::{Gateway, Sandbox, backend, eventually};

fn serve_with_descriptors(sandbox: &Sandbox, limit: usize, flags: &str) -> Gateway {
    let (binary, to) = (env!("CARGO_BIN_EXE_qshield"), backend::echo());
    let serve = format!("serve --listen 0 --admin 0 --handshake-timeout 1h --to {to} {flags}");
    Gateway::spawn(sandbox.command("prlimit", &format!("--nofile={limit} {binary} {serve}")))
}

/// Each sends the start of a hello and no more.
fn stall(gateway: &Gateway, count: usize) -> Vec<TcpStream> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
    let start = |mut stream: TcpStream| stream.write_all(&[22, 3, 1]).map(|()| stream);
    let address = gateway.address();
    (0..count).filter_map(|_| TcpStream::connect(address).and_then(start).ok()).collect()
}

#[test]
fn connections_past_the_limit_are_turned_away_until_one_ends() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("--max-connections 2");
    let client = Client::modern(&sandbox);
    let [mut first, mut second] = [(); 2].map(|()| client.open(gateway.address()).unwrap());
    assert!(client.open(gateway.address()).is_err());
    gateway.outcome("over_limit");

    finish(&mut first).unwrap();
    eventually("there is room again", || client.visit(gateway.address()).is_ok());
    ping(&mut second).unwrap();
}

#[test]
fn running_out_of_descriptors_turns_newcomers_away_and_passes() {
    let sandbox = Sandbox::new();
    let gateway = serve_with_descriptors(&sandbox, 60, "--workers 1");
    let (address, client) = (gateway.address(), Client::modern(&sandbox));
    let mut open = Vec::from_iter((0..60).map_while(|_| client.open(address).ok()));
    assert!((10..30).contains(&open.len()));
    let crowd = stall(&gateway, 200);
    gateway.wait_for("raise the limit on open files");
    open.iter_mut().for_each(|stream| ping(stream).unwrap());
    assert!(gateway.log().lines().count() < 100);

    drop((open, crowd));
    eventually("it recovers", || client.visit(address).is_ok());
    assert!(gateway.metric("qshield_connections_total", "over_limit") >= 160);
}

#[test]
fn stalled_handshakes_give_their_room_to_honest_clients() {
    for (descriptors, flags) in [(200, ""), (1000, "--max-connections 100")] {
        let sandbox = Sandbox::new();
        let gateway = serve_with_descriptors(&sandbox, descriptors, flags);
        let (address, client) = (gateway.address(), Client::modern(&sandbox));
        let mut open = vec![client.open(address).unwrap()];
        let _crowd = stall(&gateway, 400);
        eventually("twenty more get in", || {
            open.extend(client.open(address));
            open.len() > 20
        });
        open.iter_mut().for_each(|stream| ping(stream).unwrap());
    }
}

#[test]
fn neither_an_open_connection_nor_another_source_waits_for_a_flood_to_be_served() {
    let sandbox = Sandbox::new();
    let gateway = serve_with_descriptors(&sandbox, 1000, "--workers 1 --accept-proxy 127.0.0.2");
    let (address, client) = (gateway.address(), Client::modern(&sandbox));
    let mut hello = Vec::new();
    client.start("localhost").write_tls(&mut hello).unwrap();
    let mut bystander = client.open(address).unwrap();
    // All of loopback is one source, so the sources come in PROXY headers.
    let from = |last: u8| {
        let mut header = PROXY_HEADER.to_vec();
        header[19] = last;
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.bind(&SocketAddr::from(([127, 0, 0, 2], 0)).into()).unwrap();
        socket.connect(&address.into()).unwrap();
        (&socket).write_all(&[&header[..], &hello].concat()).unwrap();
        socket.set_nonblocking(true).unwrap();
        TcpStream::from(socket)
    };
    let answered = |all: &[TcpStream]| all.iter().filter(|one| one.peek(&mut [0]).is_ok()).count();

    gateway.signal(Signal::STOP);
    let flood = Vec::from_iter((0..800).map(|_| from(2)));
    // Three, since one may share the flood's queue.
    let honest = [3, 4, 5].map(from);
    gateway.signal(Signal::CONT);
    eventually("another source is answered", || answered(&honest) > 0);
    ping(&mut bystander).unwrap();
    gateway.signal(Signal::STOP);
    assert!(answered(&flood) < 700);
    gateway.signal(Signal::CONT);
    eventually("the flood is over", || answered(&flood) == 800);
}

/// Sends each client's next flight at once, and gives how many of them were answered before an open
/// connection was.
fn answered_ahead_of_a_bystander(
    gateway: &Gateway,
    mut bystander: Tls,
    flood: &mut [Tls],
) -> usize {
    gateway.signal(Signal::STOP);
    for Tls { conn, sock } in &mut *flood {
        sock.set_nonblocking(true).unwrap();
        let _ = std::io::copy(sock, &mut std::io::sink());
        while conn.wants_write() {
            conn.write_tls(sock).unwrap();
        }
    }
    bystander.write_all(b"ping").unwrap();
    gateway.signal(Signal::CONT);
    bystander.read_exact(&mut [0; 4]).unwrap();
    gateway.signal(Signal::STOP);
    let answered = || flood.iter().filter(|one| one.sock.peek(&mut [0]).is_ok()).count();
    let ahead = answered();
    gateway.signal(Signal::CONT);
    eventually("the flood is over", || answered() == flood.len());
    ahead
}

/// Each has had the answer to its first hello, and holds its next flight back.
fn half_done(gateway: &Gateway, client: impl Fn() -> Client) -> Vec<Tls> {
    let start = |_| {
        let (mut conn, mut sock) = (client().start("localhost"), tcp(gateway.address()));
        conn.write_tls(&mut sock).unwrap();
        // A lone ChangeCipherSpec is no flight.
        while conn.process_new_packets().unwrap().tls_bytes_to_write() < 100 {
            assert!(conn.read_tls(&mut sock).unwrap() > 0);
        }
        Tls { conn, sock }
    };
    (0..300).map(start).collect()
}

#[test]
fn an_open_connection_does_not_wait_for_a_burst_of_second_hellos() {
    let sandbox = Sandbox::new();
    let gateway = serve_with_descriptors(&sandbox, 1000, "--workers 1");
    let address = gateway.address();
    let bystander = Client::modern(&sandbox).open(address).unwrap();
    let groups = &[kx_group::MLKEM1024, kx_group::X25519MLKEM768];
    let retrying = || Client::new(&sandbox, Abilities { groups, ..Abilities::default() });
    let mut flood = half_done(&gateway, retrying);
    assert!(answered_ahead_of_a_bystander(&gateway, bystander, &mut flood) < 250);
}

#[test]
fn an_open_connection_does_not_wait_for_a_burst_of_client_certificates() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("a", "");
    let gateway = serve_with_descriptors(&sandbox, 1000, "--workers 1 --client-ca ca/root.crt");
    let (address, client) = (gateway.address(), || Client::with_identity(&sandbox, "a"));
    let bystander = client().open(address).unwrap();
    let mut flood = half_done(&gateway, client);
    assert!(answered_ahead_of_a_bystander(&gateway, bystander, &mut flood) < 250);
}

#[test]
#[ignore = "needs over 5,000 open files; run scripts/ci/system-tests"]
fn five_thousand_stalled_handshakes_hold_nobody_up_and_leave_nothing_behind() {
    let sandbox = Sandbox::new();
    let gateway = serve_with_descriptors(&sandbox, 8192, "");
    let (address, client) = (gateway.address(), Client::modern(&sandbox));
    let mut bystander = client.open(address).unwrap();
    let crowd = stall(&gateway, 5000);
    gateway.wait_for_metric("qshield_connections_live", "", 5001);
    ping(&mut bystander).unwrap();
    client.visit(address).unwrap();
    drop(crowd);
    gateway.wait_for_metric("qshield_connections_live", "", 1);
}

#[test]
fn one_free_low_descriptor_does_not_hide_a_shortage() {
    let sandbox = Sandbox::new();
    let gateway = serve_with_descriptors(&sandbox, 60, "--workers 1");
    let (address, client) = (gateway.address(), Client::modern(&sandbox));
    let mut stalled = stall(&gateway, 100);
    gateway.wait_for("raise the limit on open files");
    // Once this one has been closed, so have all that were queued before it.
    let _ = TcpStream::connect(address).unwrap().peek(&mut [0]);
    stalled.remove(10);
    gateway.outcome("abandoned");
    eventually("a client gets in", || client.visit(address).is_ok());
}
