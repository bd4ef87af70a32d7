//! Each kind of trouble costs its own connection and no other.

use std::io::{Read, Write};

use crate::support::client::{Client, ping, read_until_reset, tcp};
use crate::support::{Sandbox, assert_reason, backend};

#[test]
fn a_flood_of_garbage_is_counted_in_full_and_logged_in_part() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("");
    let mut bystander = Client::modern(&sandbox).open(gateway.address()).unwrap();
    for _ in 0..1000 {
        let mut socket = tcp(gateway.address());
        socket.write_all(b"GET / HTTP/1.1\r\n\r\n").unwrap();
        let _ = socket.read_to_end(&mut Vec::new());
    }
    gateway.wait_for_metric("qshield_handshakes_total", "malformed", 1000);
    ping(&mut bystander).unwrap();

    // Another kind of failure still gets its line.
    assert!(Client::classical(&sandbox).connect(gateway.address()).is_err());
    gateway.outcome("refused_policy");
    assert!(gateway.log().lines().count() < 100);
}

#[test]
fn a_hello_in_single_bytes_and_tiny_records_is_served() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("");
    let (mut connection, mut hello) = (Client::modern(&sandbox).start("localhost"), Vec::new());
    connection.write_tls(&mut hello).unwrap();
    let mut socket = tcp(gateway.address());
    for part in hello[5..].chunks(3) {
        for byte in [22, 3, 1, 0, part.len() as u8].iter().chain(part) {
            socket.write_all(&[*byte]).unwrap();
        }
    }
    ping(&mut rustls::StreamOwned::new(connection, socket)).unwrap();
}

#[test]
fn a_stalled_hello_times_out() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve("--handshake-timeout 200ms");
    for start in [&[][..], &[22, 3, 1, 2, 0, 1]] {
        let mut socket = tcp(gateway.address());
        socket.write_all(start).unwrap();
        read_until_reset(socket);
    }
    gateway.wait_for_metric("qshield_timeouts_total", "handshake", 2);
}

#[test]
fn an_oversized_hello_is_refused_without_waiting_for_the_rest() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve("--handshake-timeout 1h");
    let declared_too_long = vec![22, 3, 1, 0, 4, 1, 1, 0, 0];
    let padded_out =
        [vec![22, 3, 1, 0, 4, 1, 0, 0xff, 0], [22, 3, 1, 0, 1, 0].repeat(12_000)].concat();
    for (index, wire) in [declared_too_long, padded_out].into_iter().enumerate() {
        let mut socket = tcp(gateway.address());
        let _ = socket.write_all(&wire);
        assert_eq!(
            gateway.access(index)["reason"],
            "a handshake message is over the limit of 64 KiB"
        );
    }
}

#[test]
fn a_dead_upstream_is_a_reset_and_never_an_empty_answer() {
    let (sandbox, (_held, dead)) = (Sandbox::new(), backend::dead());
    let gateway = sandbox.serve(&format!("--to {dead}"));
    read_until_reset(Client::modern(&sandbox).connect(gateway.address()).unwrap());
    let line = gateway.outcome("dial_failed");
    assert_reason(&line, "dial_failed", &dead.to_string());
    assert_eq!(line["group"], "X25519MLKEM768");
}

#[test]
fn a_silent_upstream_times_out() {
    let sandbox = Sandbox::new();
    // The kernel answers no more dials once this listener's queue is full.
    let (full, address) = backend::dead();
    full.listen(0).unwrap();
    let (_queued, mute) = (tcp(address), backend::Manual::new());

    let gateway = sandbox.connect(&format!(
        "--dial-timeout 200ms --handshake-timeout 200ms --to {address} --to {}",
        mute.address
    ));
    read_until_reset(tcp(gateway.address()));
    assert_eq!(
        ["dial", "handshake"].map(|kind| gateway.metric("qshield_timeouts_total", kind)),
        [1, 1]
    );
}
