//! New settings and revocations under open HTTP connections.

use std::io::{Read, Write};

use rustix::process::Signal;

use crate::http::proxy::{PUBLIC, SWITCHING, WEBSOCKET};
use crate::support::backend::{self, Manual};
use crate::support::client::{Tls, ping, read_until_reset};
use crate::support::http::{ANY_CLIENT, Mirror, TRUST, ask, bearer, read_answer, read_head, send};
use crate::support::{Gateway, Sandbox, eventually};

fn echoing_websockets() -> std::net::SocketAddr {
    backend::with(|mut stream| {
        read_head(&mut stream).unwrap();
        stream.write_all(SWITCHING.as_bytes()).unwrap();
        drop(std::io::copy(&mut &stream, &mut &stream));
    })
}

fn websocket(sandbox: &Sandbox, gateway: &Gateway, identity: Option<&str>, headers: &str) -> Tls {
    let mut stream = sandbox.open(gateway, identity);
    assert_eq!(ask(&mut stream, "GET /", &format!("{WEBSOCKET}{headers}")).unwrap().code, 101);
    ping(&mut stream).unwrap();
    stream
}

#[test]
fn new_rules_hold_from_the_next_request_on_a_kept_connection() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "--role viewer");
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{ANY_CLIENT}"));
    let mut client = sandbox.open(&gateway, Some("a"));
    assert_eq!(ask(&mut client, "GET /", "").unwrap().code, 200);
    sandbox.configure_http(
        service.address,
        &format!("{TRUST}{}", ANY_CLIENT.replacen("'*'", "'admin'", 1)),
    );
    gateway.wait_for("reloaded");
    assert_eq!(ask(&mut client, "GET /", "").unwrap().code, 403);
}

#[test]
fn revoking_a_certificate_resets_its_streams_and_those_of_its_tokens() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("stolen", "");
    sandbox.issue("kept", "");
    let gateway = sandbox.serve_http(echoing_websockets(), &format!("{TRUST}{ANY_CLIENT}"));
    let [stolen, mut kept] = ["stolen", "kept"].map(|name| {
        let token = bearer(&sandbox.token(&gateway, name, ""));
        [websocket(&sandbox, &gateway, Some(name), ""), websocket(&sandbox, &gateway, None, &token)]
    });
    sandbox.ok("ca revoke --dir ca --cert stolen.crt");
    stolen.into_iter().for_each(|stream| assert!(read_until_reset(stream).is_empty()));
    kept.iter_mut().for_each(|stream| ping(stream).unwrap());
    gateway.wait_for_metric("qshield_http_requests_total", "revoked", 2);
    gateway.wait_for_metric("qshield_connections_draining", "", 0);
}

#[test]
fn a_stream_outlives_its_token_but_not_its_rule() {
    let (sandbox, service) = (Sandbox::with_ca(), echoing_websockets());
    sandbox.issue("a", "");
    sandbox.write("p.toml", "extends = 'hybrid'\ndrain = '0s'");
    let keys = format!("policy = 'p.toml'\n{}", TRUST.replace("'api'", "'api', lifetime = '3s'"));
    let gateway = sandbox.serve_http(service, &format!("{keys}{ANY_CLIENT}"));
    let token = bearer(&sandbox.token(&gateway, "a", ""));
    let mut stream = websocket(&sandbox, &gateway, None, &token);
    eventually("the token expires", || {
        ask(&mut sandbox.open(&gateway, None), "GET /", &token).unwrap().code == 401
    });
    gateway.signal(Signal::HUP);
    gateway.wait_for("reloaded");
    ping(&mut stream).unwrap();
    ping(&mut stream).unwrap();

    sandbox.configure_http(service, &format!("{keys}{}", ANY_CLIENT.replace("/**", "/elsewhere")));
    assert!(read_until_reset(stream).is_empty());
    gateway.assert_outcome("drained", "no rule allows");
}

#[test]
fn a_kept_connection_ends_with_its_certificate() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{ANY_CLIENT}"));
    sandbox.issue("a", "--valid 3s");
    let mut client = sandbox.open(&gateway, Some("a"));
    eventually("it expires", || {
        ask(&mut client, "GET /", "").unwrap().verdict() == "403 refused_certificate"
    });
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_tcp_connection_doesnt_go_on_past_new_http_rules() {
    let (sandbox, service) = (Sandbox::new(), backend::echo());
    sandbox.write("p.toml", "extends = 'hybrid'\ndrain = '0s'");
    sandbox.write(
        "q.toml",
        format!("admin = 0\n[[serve]]\nlisten = 0\nto = '{service}'\npolicy = 'p.toml'"),
    );
    let gateway = sandbox.start("run q.toml");
    let mut stream = sandbox.open(&gateway, None);
    ping(&mut stream).unwrap();
    sandbox.configure_http(service, "policy = 'p.toml'");
    assert!(read_until_reset(stream).is_empty());
    gateway.wait_for("denies every request");
}

#[test]
fn a_stop_closes_idle_connections_at_once_and_lets_requests_finish() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let mut gateway = sandbox.serve_http(service.address, PUBLIC);
    let [mut idle, mut busy] = [(); 2].map(|()| sandbox.open(&gateway, None));
    ask(&mut idle, "GET /..", "").unwrap();
    send(&mut busy, "GET /", "").unwrap();
    let mut upstream = service.accept();
    read_head(&mut upstream).unwrap();

    gateway.signal(Signal::TERM);
    assert_eq!(idle.read(&mut [0]).unwrap(), 0);
    upstream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 4\r\n\r\ndone").unwrap();
    assert_eq!(read_answer(&mut busy).unwrap().body, "done");
    drop((idle, busy));
    assert_eq!(gateway.wait_for_exit(), 0);
    assert!(!gateway.log().contains("drained"));
}
