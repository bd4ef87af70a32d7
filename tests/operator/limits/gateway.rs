//! Listeners that relay bytes, and the admin listener.

use std::io::{Read, Write};

use rustix::process::Signal;

use crate::support::Sandbox;
use crate::support::client::{Client, read_until_reset, tcp};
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
