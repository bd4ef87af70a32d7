//! Links that break, and links that can't be had.

use std::io::{Read, Write};

use rustix::process::Signal;

use super::middlebox::{Harm, Middlebox};
use super::{Ends, HQC, ML_KEM, open};
use crate::support::backend::{self, Manual};
use crate::support::client::{ping, read_until_reset, tcp};
use crate::support::{Sandbox, assert_reason, echoes, eventually};

#[test]
fn a_link_that_is_cut_or_altered_in_mid_rekey_resets_its_streams_and_is_redialled() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let server = sandbox.serve_links(service.address, "--keepalive off");
    let middlebox = Middlebox::new(server.address());
    let client = sandbox.dial_links(middlebox.address, "--keepalive off");
    // From the request, through the hellos, to the certificates.
    let places = [10, 200, 1000, 4000, 9000].into_iter().flat_map(|at| [(true, at), (false, at)]);
    let harms = places.map(|(way, at)| (way, at, Harm::Cut)).chain([(true, 900, Harm::FlipBit)]);
    for (round, harm) in harms.enumerate() {
        let (mut near, mut far) = (tcp(client.address()), service.accept());
        near.write_all(b"ping").unwrap();
        ping(&mut far).unwrap();
        near.read_exact(&mut [0; 4]).unwrap();
        middlebox.arm(harm);
        sandbox.set_policy("web", &[[HQC, ML_KEM][round % 2]], "drain = '1h'");
        client.reload();
        assert_eq!(read_until_reset(near), b"", "{harm:?}");
        assert_eq!(read_until_reset(far), b"", "{harm:?}");
        assert_ne!(server.link_line("closed", round)["outcome"], "ok");
    }
    assert_reason(&client.connection_line(0), "link_lost", "the link was cut");
    assert!(!client.log().contains("\"rekeyed\""));
}

#[test]
fn a_silent_link_fails_its_streams_and_another_takes_over() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::with(&sandbox, backend::echo(), "", "--keepalive 1s");
    let stream = ends.open();
    ends.server.signal(Signal::STOP);
    read_until_reset(stream);
    assert_reason(&ends.client.connection_line(0), "link_lost", "silent for 2s");
    ends.server.signal(Signal::CONT);
    ends.open();
}

#[test]
fn a_killed_server_is_redialled_unasked_and_another_upstream_stands_in() {
    let sandbox = Sandbox::for_links();
    let (address, echo) = (backend::lasting_address(), backend::echo());
    let (mut first, standby) =
        (sandbox.serve_links_on(address, echo, ""), sandbox.serve_links(echo, ""));
    let client = sandbox.dial_links(address, &format!("--to {}", standby.address()));
    let stream = open(&client);
    first.kill();
    read_until_reset(stream);
    assert_eq!(client.connection_line(0)["outcome"], "link_lost");
    echoes(client.address()).unwrap();
    assert_eq!(standby.connection_line(0)["outcome"], "ok");

    let reborn = sandbox.serve_links_on(address, echo, "");
    reborn.link_line("opened", 0);
    eventually("it is back in use", || {
        echoes(client.address()).unwrap();
        reborn.metric("qshield_connections_total", "") > 0
    });
}

#[test]
fn a_link_that_is_refused_fails_each_connection_with_the_cause() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let plain =
        format!("--to {} --cert db.pem --client-ca ca.crt --policy db.toml", service.address);
    for (server, outcome, part) in [
        (sandbox.serve(&plain), "peer_refused", "start it with --link"),
        (sandbox.serve_links(service.address, "--allow api"), "peer_refused", "certificate"),
    ] {
        let client = sandbox.dial_links(server.address(), "");
        read_until_reset(tcp(client.address()));
        assert_reason(&client.connection_line(0), outcome, part);
    }
    assert!(!service.was_dialled());
}

#[test]
fn a_dead_service_resets_the_stream_and_spares_the_link() {
    let (sandbox, (_port, dead)) = (Sandbox::for_links(), backend::dead());
    let ends = Ends::new(&sandbox, dead);
    (0..3).for_each(|_| drop(read_until_reset(tcp(ends.client.address()))));
    assert_reason(&ends.server.connection_line(2), "dial_failed", "can't connect");
    assert_eq!(ends.server.handshakes(), 1);
}

#[test]
fn a_rekey_gets_through_a_link_so_full_that_each_flight_waits_for_seconds() {
    let sandbox = Sandbox::new();
    let ca = sandbox.link_files();
    let source = backend::with(|mut stream| while stream.write_all(&[0; 1 << 16]).is_ok() {});
    let server = sandbox.serve_links(source, "");
    let middlebox = Middlebox::new(server.address());
    middlebox.arm((false, 0, Harm::Throttle));
    let client = sandbox.dial_links(middlebox.address, "");
    for _ in 0..10 {
        let mut download = tcp(client.address());
        std::thread::spawn(move || std::io::copy(&mut download, &mut std::io::sink()));
    }
    server.wait_for_metric("qshield_connections_live", "", 10);
    ca.client("web.pem", "web");
    client.link_line("rekeyed", 0);
    assert!(!client.log().contains("rekey_failed"));
}
