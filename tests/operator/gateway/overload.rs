//! More clients than there is room or time for.

use std::io::Write;
use std::net::{SocketAddr, TcpStream};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use socket2::{Domain, Socket, Type};

use crate::gateway::routing::PROXY_HEADER;
use crate::support::client::{Client, finish, ping};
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
