//! Listeners that relay bytes, and the admin listener.

use std::io::{Read, Write};

use rustix::process::Signal;

use crate::support::Sandbox;
use crate::support::backend::Manual;
use crate::support::client::{Client, ping, read_until_reset, tcp};
use crate::support::http::{read_answer, send};

#[test]
fn the_admin_listeners_65th_connection_closes_its_first() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve("");
    let mut all = [(); 65].map(|()| tcp(gateway.admin_address()));
    assert_eq!(all[0].read(&mut [0]).unwrap_or(0), 0);
    for index in [1, 64] {
        send(&mut all[index], "GET /healthz", "").unwrap();
        assert_eq!(read_answer(&mut all[index]).unwrap().code, 200);
    }
}

#[test]
fn a_postgres_startup_packet_has_10_000_bytes_after_its_length_and_version() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve("--protocol postgres --to 1");
    let start = |bytes: u32| [(8 + bytes).to_be_bytes(), [0, 3, 0, 0]].concat();
    let mut fitting = tcp(gateway.address());
    fitting.write_all(&[start(10_000), vec![0; 10_000]].concat()).unwrap();
    gateway.outcome("refused_policy");
    let mut longer = tcp(gateway.address());
    longer.write_all(&start(10_001)).unwrap();
    gateway.assert_outcome("malformed", "over 10,000 bytes");
}

#[test]
fn a_connection_that_outlasts_the_shutdown_timeout_is_reset() {
    let sandbox = Sandbox::new();
    let mut gateway = sandbox.serve_echo("--shutdown-timeout 100ms");
    let stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
    gateway.signal(Signal::TERM);
    read_until_reset(stream);
    assert_eq!(gateway.wait_for_exit(), 0);
    assert_eq!(gateway.access(0)["outcome"], "drained");
}

fn cancel_request(bytes: usize) -> Vec<u8> {
    [&(bytes as u32).to_be_bytes()[..], &[0x04, 0xd2, 0x16, 0x2e], &vec![7; bytes - 8]].concat()
}

#[test]
fn a_cancel_request_has_268_bytes_and_8_go_to_an_upstream_at_once() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let flags = format!("--protocol postgres --to {} --handshake-timeout 1h", service.address);
    let gateway = sandbox.serve(&flags);
    let send = |bytes| {
        let mut client = tcp(gateway.address());
        client.write_all(&cancel_request(bytes)).unwrap();
        client
    };
    let _longer = send(269);
    gateway.assert_outcome("refused_policy", "didn't ask for TLS");

    let _clients = [268; 9].map(send);
    let take = || {
        let (mut upstream, mut packet) = (service.accept(), [0; 268]);
        upstream.read_exact(&mut packet).unwrap();
        assert_eq!(packet[..], cancel_request(268));
        upstream
    };
    let mut taken = Vec::from([(); 8].map(|()| take()));
    gateway.wait_for_metric("qshield_connections_live", "", 9);
    assert!(!service.was_dialled());
    taken.pop();
    take();
}

#[test]
fn a_version_1_proxy_header_has_107_bytes() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("--accept-proxy 127.0.0.1");
    let start = |bytes: usize| {
        let mut socket = tcp(gateway.address());
        socket.write_all(format!("{:1$}\r\n", "PROXY UNKNOWN", bytes - 2).as_bytes()).unwrap();
        socket
    };
    ping(&mut Client::modern(&sandbox).handshake(start(107), "localhost").unwrap()).unwrap();
    let _longer = start(108);
    gateway.assert_outcome("malformed", "within 107 bytes");
}
