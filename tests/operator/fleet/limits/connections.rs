//! Connections that aren't a node's control channel yet.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};

use socket2::{Domain, Socket, Type};

use crate::fleet::channel::CONTROL_PLANE;
use crate::support::client::{Abilities, CONTROL_CA, Client, tcp};
use crate::support::{Fleet, Sandbox, eventually, in_own_network};

/// All of loopback is one source, so these tests have addresses of their own.
const SOURCES: &str = "ip route add local 10.7.0.0/24 dev lo; ulimit -n 8192";

fn connect_from(source: u8, fleet: &Fleet) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&SocketAddr::from(([10, 7, 0, source], 0)).into()).unwrap();
    socket.connect(&fleet.address.into()).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket.into()
}

/// No connection to it times out.
fn with_stopped_clock() -> Fleet {
    let fleet = Fleet::with(Sandbox::with_own_clock(), "");
    fleet.sandbox.set_clock(&jiff::Timestamp::now().strftime("%F %T").to_string());
    fleet
}

/// Gives the connection that it made to find out.
#[track_caller]
fn assert_closed(count: usize, sockets: &[TcpStream], fleet: &Fleet) -> TcpStream {
    let is_closed = |mut socket: &TcpStream| {
        !socket.read_to_end(&mut Vec::new()).is_err_and(|why| why.kind() == ErrorKind::WouldBlock)
    };
    let closed = || sockets.iter().filter(|socket| is_closed(socket)).count();
    eventually("one has lost its place", || closed() >= count);
    // It accepts in order, so this comes after all of those.
    let mut last = tcp(fleet.address);
    Client::trusting(&fleet.sandbox, CONTROL_CA).start("localhost").complete_io(&mut last).unwrap();
    assert_eq!(closed(), count);
    last
}

#[test]
fn idle_sockets_lock_out_neither_commands_nor_nodes() {
    let fleet = Fleet::new();
    let _idle = Vec::from_iter((0..600).map(|_| tcp(fleet.address)));
    fleet.plane.wait_for("others needed its place");
    fleet.serve("web", "--public");
}

#[test]
#[ignore = "needs namespaces; run scripts/ci/system-tests"]
fn a_source_has_512_connections_and_all_have_4096() {
    in_own_network(SOURCES, || {
        let fleet = with_stopped_clock();
        let mut sockets = Vec::from_iter((0..513).map(|_| connect_from(1, &fleet)));
        let _counted_too = assert_closed(1, &sockets, &fleet);
        for source in 2..=8 {
            sockets.extend((0..512).map(|_| connect_from(source, &fleet)));
        }
        assert_closed(2, &sockets, &fleet);
    });
}

#[test]
#[ignore = "needs namespaces; run scripts/ci/system-tests"]
fn a_source_has_256_enrolments_open_and_all_have_1024() {
    in_own_network(SOURCES, || {
        let (fleet, mut hello) = (with_stopped_clock(), Vec::new());
        let abilities = Abilities {
            ca: CONTROL_CA,
            alpn: &["qshield-node/1", "qshield-enrol/1"],
            ..Abilities::default()
        };
        Client::new(&fleet.sandbox, abilities).start(CONTROL_PLANE).write_tls(&mut hello).unwrap();
        let begin = |source| {
            let mut socket = connect_from(source, &fleet);
            socket.write_all(&hello).unwrap();
            socket
        };
        let mut sockets = Vec::from_iter((0..257).map(|_| begin(1)));
        assert_closed(1, &sockets, &fleet);
        for source in 2..=4 {
            sockets.extend((0..256).map(|_| begin(source)));
        }
        sockets.push(begin(5));
        assert_closed(2, &sockets, &fleet);
        fleet.plane.wait_for("too many nodes are enrolling");
    });
}
