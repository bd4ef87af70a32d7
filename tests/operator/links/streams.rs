//! Bytes and endings on a link.

use std::io::{self, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::time::Duration;

use rustix::process::Signal;

use super::{Ends, ML_KEM, open};
use crate::gateway::relay::reset;
use crate::support::backend::{self, Manual};
use crate::support::client::{Abilities, Client, ping, read_until_reset, tcp};
use crate::support::{Sandbox, assert_reason, echoes};

/// Gives how much was taken before nothing more went through.
fn fill(mut stream: &TcpStream) -> usize {
    stream.set_write_timeout(Some(Duration::from_millis(300))).unwrap();
    std::iter::from_fn(|| stream.write(&[7; 65_536]).ok()).sum()
}

#[test]
fn connections_share_one_handshake_and_plain_tls_clients_are_still_served() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::new(&sandbox, backend::echo());
    (0..50).for_each(|_| echoes(ends.client.address()).unwrap());
    for (end, peer) in [(&ends.server, "web"), (&ends.client, "db")] {
        assert_eq!(end.handshakes(), 1);
        let line = end.connection_line(49);
        assert!(line["outcome"] == "ok" && line["identity"] == peer && line["group"] == ML_KEM);
        assert!(line["link"]["id"] == 1 && line["bytes_in"] == 4 && line["bytes_out"] == 4);
    }

    let abilities = Abilities { ca: "ca.crt", identity: Some("web.pem"), ..Abilities::default() };
    let plain = Client::new(&sandbox, abilities).handshake(tcp(ends.server.address()), "db");
    ping(&mut plain.unwrap()).unwrap();
    assert!(ends.server.connection_line(50).get("link").is_none());
}

#[test]
fn each_direction_closes_on_its_own() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let ends = Ends::new(&sandbox, service.address);
    for client_first in [true, false] {
        let near = tcp(ends.client.address());
        let (mut first, mut second) = (near, service.accept());
        if !client_first {
            std::mem::swap(&mut first, &mut second);
        }
        first.write_all(b"first").unwrap();
        first.shutdown(Shutdown::Write).unwrap();
        assert_eq!(io::read_to_string(&second).unwrap(), "first");
        second.write_all(b"second").unwrap();
        drop(second);
        assert_eq!(io::read_to_string(&first).unwrap(), "second");
    }
    ends.both()
        .iter()
        .for_each(|end| end.wait_for_metric("qshield_connections_total", "\"ok\"", 2));
}

#[test]
fn a_reset_carries_over_after_the_bytes_before_it() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let ends = Ends::new(&sandbox, service.address);
    for client_resets in [true, false] {
        let (mut quitter, mut other) = (tcp(ends.client.address()), service.accept());
        if !client_resets {
            std::mem::swap(&mut quitter, &mut other);
            // A reset that comes before the gateway has seen its dial succeed is a failed dial.
            other.write_all(b"?").unwrap();
            io::Read::read_exact(&mut quitter, &mut [0]).unwrap();
        }
        quitter.write_all(b"last words").unwrap();
        reset(quitter);
        assert_eq!(read_until_reset(other), b"last words");
    }

    // Nothing reads a stream that has ended its direction.
    let (near, far) = (tcp(ends.client.address()), service.accept());
    near.shutdown(Shutdown::Write).unwrap();
    assert_eq!(io::read_to_string(&far).unwrap(), "");
    reset(far);
    read_until_reset(near);
    assert_eq!(ends.client.handshakes(), 1);
}

#[test]
fn stalled_streams_hold_up_no_other_and_lose_nothing() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let ends = Ends::new(&sandbox, service.address);
    let pair = || (tcp(ends.client.address()), service.accept());
    let stalled = [pair(), pair()].map(|(near, far)| ([fill(&near), fill(&far)], near, far));

    let (mut near, mut far) = pair();
    std::thread::scope(|scope| {
        scope.spawn(|| near.write_all(&vec![1; 8 << 20]).unwrap());
        far.read_exact(&mut vec![0; 8 << 20]).unwrap();
    });
    // The kernel may grow each buffer to the last figure of its setting.
    let largest = |name| {
        let setting = std::fs::read_to_string(format!("/proc/sys/net/ipv4/{name}")).unwrap();
        setting.split_whitespace().last().unwrap().parse::<usize>().unwrap()
    };
    let most = 2 * (largest("tcp_rmem") + largest("tcp_wmem")) + (8 << 20);
    for ([up, down], near, far) in stalled {
        // The kernel's buffers on both legs, and a stream's window.
        assert!(up.max(down) < most, "{up} and {down} bytes were buffered");
        [&near, &far].iter().for_each(|one| one.shutdown(Shutdown::Write).unwrap());
        let rest = |mut from: &TcpStream| io::copy(&mut from, &mut io::sink()).unwrap() as usize;
        assert_eq!([rest(&far), rest(&near)], [up, down]);
    }
}

#[test]
fn a_full_link_is_joined_by_another_and_streams_count_toward_the_limit() {
    let sandbox = Sandbox::for_links();
    let ends = Ends::with(&sandbox, backend::echo(), "--max-connections 262", "");
    let mut streams = Vec::from_iter((0..260).map(|_| ends.open()));
    assert_eq!(ends.server.handshakes(), 2);
    read_until_reset(tcp(ends.client.address()));
    assert_reason(&ends.client.connection_line(0), "upstream_aborted", "max_connections");
    streams.iter_mut().for_each(|stream| ping(stream).unwrap());
}

#[test]
fn a_stream_brings_its_address_only_from_a_listed_proxy() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let flags = "--accept-proxy 127.0.0.1 --send-proxy";
    let ends = Ends::with(&sandbox, service.address, flags, "--send-proxy");
    let near = tcp(ends.client.address());
    let mut header = [0; 28];
    service.accept().read_exact(&mut header).unwrap();
    let ports = [near.local_addr().unwrap().port(), ends.client.address().port()];
    assert_eq!(header[24..], ports.map(u16::to_be_bytes).concat());
}

#[test]
fn either_end_stops_at_once_when_idle_and_lets_open_streams_finish() {
    let sandbox = Sandbox::for_links();
    let (address, echo, patient) =
        (backend::lasting_address(), backend::echo(), "--shutdown-timeout 1h");
    let mut server = sandbox.serve_links_on(address, echo, patient);
    let mut client = sandbox.dial_links(address, patient);
    let mut stream = open(&client);
    server.signal(Signal::TERM);
    client.wait_for("no link to");
    let successor = sandbox.serve_links_on(address, echo, patient);
    let mut later = open(&client);
    ping(&mut stream).unwrap();
    drop(stream);
    assert_eq!(server.wait_for_exit(), 0);
    assert_eq!(server.link_line("closed", 0)["outcome"], "ok");

    client.signal(Signal::TERM);
    let sent = vec![9; 3 << 20];
    std::thread::scope(|scope| {
        let mut writer = later.try_clone().unwrap();
        let sent = &sent;
        scope.spawn(move || writer.write_all(sent).and_then(|()| writer.shutdown(Shutdown::Write)));
        assert_eq!(io::copy(&mut later, &mut io::sink()).unwrap(), sent.len() as u64);
    });
    assert_eq!(client.wait_for_exit(), 0);
    assert_eq!(successor.link_line("closed", 0)["outcome"], "ok");
}
