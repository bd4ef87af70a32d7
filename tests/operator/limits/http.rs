//! HTTP listeners.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream};

use aws_lc_rs::hmac;
use base64ct::{Base64UrlUnpadded, Encoding};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use socket2::SockRef;

use super::frames::{DATA, FLOW_CONTROL_ERROR, Frames, REFUSED_STREAM};
use crate::http::proxy::PUBLIC;
use crate::support::backend::{self, Manual};
use crate::support::client::{Abilities, Client, Tls};
use crate::support::http::{
    ANY_CLIENT, Mirror, TRUST, ask, bearer, nonce, proof, read_answer, read_head, send, submit,
};
use crate::support::signer::{Forgery, Identity};
use crate::support::{Gateway, PATIENCE, Sandbox, assert_says, eventually};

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

#[test]
fn a_request_gets_256_interim_responses_and_64_kib_of_them() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    for (bytes_each, passed) in [(64, 256), (16 << 10, 4)] {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, "GET /", "").unwrap();
        let mut upstream = service.accept();
        read_head(&mut upstream).unwrap();
        let start = "HTTP/1.1 103 Early Hints\r\nlink: ";
        let hints = format!("{start:a<0$}\r\n\r\n", bytes_each - 4);
        for _ in 0..passed {
            upstream.write_all(hints.as_bytes()).unwrap();
            assert_eq!(read_head(&mut client).unwrap(), hints);
        }
        let last = "HTTP/1.1 103 Early Hints\r\n\r\nHTTP/1.1 204 \r\nConnection: close\r\n\r\n";
        upstream.write_all(last.as_bytes()).unwrap();
        assert!(read_head(&mut client).unwrap().starts_with("HTTP/1.1 204"));
    }
}

#[test]
fn an_ambiguous_path_has_256_readings_and_64_kib_of_them() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let settings = format!("path = [{{ prefix = '/api' }}]\n{PUBLIC}");
    let gateway = sandbox.serve_http(service.address, &settings);
    let code = |path: &str| {
        ask(&mut sandbox.open(&gateway, None), &format!("GET {path}"), "").unwrap().code
    };
    // It has four readings: as it is, and without the semicolon, a slash or both.
    let long = |bytes: usize| format!("/a;//{}", "b".repeat(bytes));
    assert_eq!([code(&long(16_380)), code(&long(16_381))], [200, 400]);
    let tangled = "/x%2F%5C;a/./%252F%255C%3Bb//%41%2541%FF/c%20/d.%3F%253F/e%5Cf%2E";
    assert_eq!([code(&tangled[..14]), code(tangled)], [200, 400]);
}

#[test]
fn sixteen_addresses_of_x_forwarded_for_are_read() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway =
        sandbox.serve_http(service.address, &format!("trusted_proxy = '127.0.0.0/8'\n{PUBLIC}"));
    let mut client = sandbox.open(&gateway, None);
    for (proxies, first) in [(15, "192.0.2.1"), (16, "127.0.0.2")] {
        let header = format!("X-Forwarded-For: 192.0.2.1{}\r\n", ", 127.0.0.2".repeat(proxies));
        let seen = ask(&mut client, "GET /", &header).unwrap().body;
        assert_says(&seen, &format!("x-forwarded-for: {first}, "));
    }
}

/// Sends a request with each header, which the gateway must answer itself with 200.
fn use_quota(client: &mut Tls, headers: impl Iterator<Item = String>) {
    for batch in Vec::from_iter(headers).chunks(64) {
        let mut requests = Vec::new();
        for header in batch {
            send(&mut requests, "OPTIONS /", &format!("Max-Forwards: 0\r\n{header}")).unwrap();
        }
        client.write_all(&requests).unwrap();
        batch.iter().for_each(|_| assert_eq!(read_answer(client).unwrap().code, 200));
    }
}

fn with_rate_limit(sandbox: &Sandbox, service: &Mirror, rest: &str) -> Gateway {
    sandbox.configure_http(service.address, &format!("limit = {{ rate = '1/d' }}\n{rest}"));
    sandbox.write("q.toml", format!("access_log = 'off'\n{}", sandbox.read("q.toml")));
    sandbox.start("run q.toml")
}

#[test]
#[ignore = "takes many requests; run scripts/ci/system-tests"]
fn past_65_536_anonymous_addresses_the_oldest_start_afresh() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway =
        with_rate_limit(&sandbox, &service, &format!("trusted_proxy = '127.0.0.1'\n{PUBLIC}"));
    let mut client = sandbox.open(&gateway, None);
    let from = |number: u32| format!("X-Forwarded-For: {}\r\n", Ipv4Addr::from(10 << 24 | number));
    let code = |client: &mut Tls, number| ask(client, "GET /", &from(number)).unwrap().code;
    use_quota(&mut client, (0..65_536).map(from));
    assert_eq!(code(&mut client, 0), 429);
    use_quota(&mut client, [from(65_536)].into_iter());
    assert_eq!([1, 65_535].map(|number| code(&mut client, number)), [200, 429]);
}

#[test]
#[ignore = "takes many requests; run scripts/ci/system-tests"]
fn a_routes_65_537th_tenant_is_refused() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "--tenant acme");
    sandbox.ok("token rotate keys");
    let gateway = with_rate_limit(&sandbox, &service, &format!("{TRUST}{ANY_CLIENT}"));
    // Issuing a certificate for each would take minutes, so the test seals their tokens itself.
    let first = sandbox.token(&gateway, "a", "");
    let decode = |text: &str| Base64UrlUnpadded::decode_vec(text).unwrap();
    let payload = String::from_utf8(decode(first.split('.').nth(1).unwrap())).unwrap();
    let key = decode(sandbox.read_json("keys")["current"].as_str().unwrap());
    let key = hmac::Key::new(hmac::HMAC_SHA384, &key);
    let header = |number: u32| {
        let payload = payload.replace("acme", &format!("t{number}"));
        let signed = format!("qs1.{}", Base64UrlUnpadded::encode_string(payload.as_bytes()));
        let tag = Base64UrlUnpadded::encode_string(hmac::sign(&key, signed.as_bytes()).as_ref());
        bearer(&format!("{signed}.{tag}"))
    };
    let mut client = sandbox.open(&gateway, None);
    use_quota(&mut client, (2..=65_536).map(header));
    let codes = [65_537, 2].map(|number| ask(&mut client, "GET /", &header(number)).unwrap().code);
    assert_eq!(codes, [503, 429]);
}
