//! HTTP listeners.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use socket2::SockRef;

use super::frames::{DATA, FLOW_CONTROL_ERROR, Frames, REFUSED_STREAM};
use crate::http::proxy::PUBLIC;
use crate::support::backend::{self, Manual};
use crate::support::client::{Abilities, Client};
use crate::support::http::{
    ANY_CLIENT, Mirror, TRUST, ask, nonce, proof, read_answer, read_head, send, submit,
};
use crate::support::signer::{Forgery, Identity};
use crate::support::{Gateway, PATIENCE, Sandbox, eventually};

/// A new HTTP/2 connection, on which this many requests have been sent.
fn requests(sandbox: &Sandbox, gateway: &Gateway, count: u32) -> Frames {
    let client = Client::new(sandbox, Abilities { alpn: &["h2"], ..Abilities::default() });
    let mut frames = Frames::new(client.connect(gateway.address()).unwrap());
    let get =
        [(":method", "GET"), (":scheme", "https"), (":authority", "localhost"), (":path", "/")];
    (0..count).for_each(|index| frames.open(2 * index + 1, &get, false));
    frames.flush().unwrap();
    frames
}

/// Nothing takes an upload, since the service never answers the gateway's hello.
fn unread_uploads(sandbox: &Sandbox, service: &Manual, streams: &[u32]) -> (Gateway, Frames) {
    let settings = format!("handshake_timeout = '1h'\nupstream_tls = {{}}\n{PUBLIC}");
    let gateway = sandbox.serve_http(service.address, &settings);
    let mut frames = requests(sandbox, &gateway, 0);
    frames.ping().unwrap();
    frames.acknowledge_settings();
    let post =
        [(":method", "POST"), (":scheme", "https"), (":authority", "localhost"), (":path", "/")];
    streams.iter().for_each(|stream| frames.open(*stream, &post, true));
    (gateway, frames)
}

#[test]
fn a_stream_with_over_256_kib_unread_is_reset() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let (_gateway, mut frames) = unread_uploads(&sandbox, &service, &[1, 3]);
    for (stream, bytes) in [(1, 256 << 10), (3, (256 << 10) + 1)] {
        vec![0; bytes].chunks(16 << 10).for_each(|chunk| frames.queue(DATA, 0, stream, chunk));
    }
    assert_eq!(frames.next_reset(), (3, FLOW_CONTROL_ERROR));
}

#[test]
fn a_connection_is_closed_past_about_50_000_small_frames_unread() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let (gateway, mut frames) = unread_uploads(&sandbox, &service, &[1]);
    for (count, is_open) in [(50_000, true), (2000, false)] {
        (0..count).for_each(|_| frames.queue(DATA, 0, 1, &[0]));
        assert_eq!(frames.ping().is_ok(), is_open);
    }
    let line = gateway.wait_for("\"event\":\"connection\"");
    assert!(line.contains("excessive load"), "{line}");
}

#[test]
fn three_unmet_challenges_close_the_connection() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{ANY_CLIENT}"));
    let mut client = sandbox.open(&gateway, None);
    (0..3).for_each(|_| drop(nonce(&mut client)));
    let answer = ask(&mut client, "POST /.qshield/challenge", "").unwrap();
    assert!(answer.code == 403 && answer.body.contains("too many challenges"), "{answer:?}");
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn an_answers_head_has_64_kib_and_100_headers() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let head = |headers: &str| format!("HTTP/1.1 204 \r\nconnection: close\r\n{headers}\r\n");
    let of_size = |bytes| head(&format!("a: {}\r\n", "a".repeat(bytes - head("a: \r\n").len())));
    for (answer, code) in [
        (of_size(64 << 10), 204),
        (of_size((64 << 10) + 1), 502),
        (head(&"a: a\r\n".repeat(99)), 204),
        (head(&"a: a\r\n".repeat(100)), 502),
    ] {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, "GET /", "").unwrap();
        let mut upstream = service.accept();
        read_head(&mut upstream).unwrap();
        upstream.write_all(answer.as_bytes()).unwrap();
        assert_eq!(read_answer(&mut client).unwrap().code, code, "{} bytes", answer.len());
    }
    for index in 0..2 {
        let line = gateway.wait_for_nth(index, "\"code\":502");
        assert!(line.contains("too large"), "{line}");
    }
}

#[test]
fn a_proof_has_192_kib_and_8_certificates() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "");
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{ANY_CLIENT}"));
    let identity = Identity::load(&sandbox, "a", Forgery::None);
    for (certificates, bytes, code, cause) in [
        (8, 192 << 10, 200, "access_token"),
        (8, (192 << 10) + 1, 400, "over 192 KiB"),
        (9, 192 << 10, 403, "at most 8 certificates"),
    ] {
        let mut client = sandbox.open(&gateway, None);
        let nonce = nonce(&mut client);
        let mut sent: Value = proof(&identity, "localhost", &nonce, &client).parse().unwrap();
        let spare = sandbox.read("ca/root.crt").repeat(certificates - identity.0.chain().len());
        sent["chain"] = json!(identity.0.chain_pem().unwrap() + &spare);
        let sent = sent.to_string();
        let answer = submit(&mut client, "localhost", &(" ".repeat(bytes - sent.len()) + &sent));
        assert!(answer.code == code && answer.body.contains(cause), "{answer:?}");
    }
}

#[test]
fn a_connection_has_100_streams_and_a_route_max_connections_requests() {
    let (sandbox, (_service, address)) = (Sandbox::new(), backend::silent());
    let gateway = sandbox.serve_http(address, &format!("max_connections = 101\n{PUBLIC}"));
    let mut first = requests(&sandbox, &gateway, 101);
    assert_eq!(first.next_reset(), (201, REFUSED_STREAM));

    let _second = requests(&sandbox, &gateway, 2);
    let refusal = gateway.outcome("over_limit");
    assert_eq!(refusal["code"], 503);
    assert!(refusal["reason"].as_str().unwrap().contains("as many requests"), "{refusal}");
    assert_eq!(gateway.metric("qshield_http_requests_total", ""), 1);
}

#[test]
fn a_route_keeps_1024_upstream_connections() {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let (sandbox, service) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    SockRef::from(&service).set_read_timeout(Some(PATIENCE)).unwrap();
    let gateway = sandbox.serve_http(service.local_addr().unwrap(), PUBLIC);
    let (mut clients, mut upstreams) = (Vec::new(), Vec::new());
    for count in [100; 10].into_iter().chain([25]) {
        clients.push(requests(&sandbox, &gateway, count));
        upstreams.extend(service.incoming().take(count as usize).map(Result::unwrap));
    }
    for mut upstream in &upstreams {
        assert!(upstream.read(&mut [0; 1024]).unwrap() > 0);
        upstream.write_all(b"HTTP/1.1 204 \r\n\r\n").unwrap();
        upstream.set_nonblocking(true).unwrap();
    }
    gateway.wait_for_metric("qshield_http_requests_total", "\"ok\"", 1025);
    let is_kept = |upstream: &&TcpStream| {
        upstream.peek(&mut [0]).is_err_and(|error| error.kind() == std::io::ErrorKind::WouldBlock)
    };
    eventually("one is closed", || upstreams.iter().filter(is_kept).count() == 1024);
}
