//! Getting a connection to the right service.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::unix::net::{UnixListener, UnixStream};

use qshield_crypto::algorithm::ML_DSA_65;

use crate::support::backend::{self, Manual};
use crate::support::client::{Client, finish, ping, tcp};
use crate::support::pki::Ca;
use crate::support::{Sandbox, assert_says};

pub(crate) const PROXY_HEADER: &[u8] =
    b"\r\n\r\n\0\r\nQUIT\n\x21\x11\0\x0c\xc0\x00\x02\x07\xc0\x00\x02\x01\x30\x39\x01\xbb";

fn greeting(client: &Client, address: SocketAddr, name: &str) -> io::Result<String> {
    finish(&mut client.handshake(tcp(address), name)?)
}

#[test]
fn names_pick_the_route_with_its_own_policy() {
    let sandbox = Sandbox::new();
    let [wild, exact, other] = ["wild", "exact", "other"].map(backend::greeter);
    let routes = format!(
        "[[serve.route]]\nsni = '*.a.test'\nto = '{wild}'\npolicy = 'compatible'\n\
         [[serve.route]]\nsni = ['x.a.test']\nto = '{exact}'\n"
    );
    sandbox.write(
        "q.toml",
        format!("[[serve]]\nlisten = 0\n{routes}[[serve]]\nlisten = 0\nto = '{other}'\n{routes}"),
    );
    let gateway = sandbox.start("run q.toml");
    let (closed, open) = (gateway.listener(0), gateway.listener(1));
    let (modern, classical) = (Client::modern(&sandbox), Client::classical(&sandbox));

    assert_eq!(greeting(&modern, closed, "X.a.test").unwrap(), "exact");
    assert_eq!(greeting(&classical, closed, "y.a.test").unwrap(), "wild");
    assert!(greeting(&classical, closed, "x.a.test").is_err());
    assert_eq!(greeting(&modern, open, "localhost").unwrap(), "other");
    assert!(
        greeting(&modern, closed, "localhost")
            .unwrap_err()
            .to_string()
            .contains("UnrecognisedName")
    );
    assert_eq!(gateway.outcome("no_route")["sni"], "localhost");
}

#[test]
fn a_failed_upstream_is_passed_over_and_not_tried_again_at_once() {
    let sandbox = Sandbox::new();
    let ((_held, dead), alive) = (backend::dead(), backend::greeter("alive"));
    let gateway = sandbox.serve(&format!(
        "--to {dead} --to localhost:{} --to {}",
        alive.port(),
        backend::greeter("spare")
    ));
    for _ in 0..3 {
        assert_eq!(
            greeting(&Client::modern(&sandbox), gateway.address(), "localhost").unwrap(),
            "alive"
        );
    }
    assert_eq!(gateway.metric("qshield_upstream_failures_total", &dead.to_string()), 1);
}

#[test]
fn tls_to_the_upstream_fails_over_but_never_down() {
    let sandbox = Sandbox::new();
    sandbox.write("classical.toml", "extends = 'hybrid'\nkey_exchange = 'X25519'");
    let weak = sandbox.serve(&format!("--policy classical.toml --to {}", backend::greeter("weak")));
    let strong = sandbox.serve(&format!("--to {}", backend::greeter("strong")));
    let (weak, to) = (weak.address(), strong.address());
    sandbox.write("q.toml", format!("[[serve]]\nlisten = 0\npolicy = 'compatible'\nto = ['{weak}', '{to}']\n[serve.upstream_tls]\n"));
    let gateway = sandbox.start("run q.toml");

    assert_eq!(
        greeting(&Client::classical(&sandbox), gateway.address(), "localhost").unwrap(),
        "strong"
    );
    let line = gateway.access(0);
    assert!(
        line["group"] == "X25519" && line["upstream_tls"]["group"] == "X25519MLKEM768",
        "{line}"
    );
}

#[test]
fn unix_sockets_and_ipv6_work_on_both_sides() {
    let sandbox = Sandbox::new();
    let service = UnixListener::bind(sandbox.path("service.sock")).unwrap();
    std::thread::spawn(move || {
        service.accept().map(|(stream, _)| io::copy(&mut &stream, &mut &stream))
    });
    drop(UnixListener::bind(sandbox.path("stale.sock")).unwrap());

    let server = sandbox.start("serve --listen [::1]:0 --to unix:service.sock");
    let _client =
        sandbox.start(&format!("connect --listen unix:stale.sock --to {}", server.address()));
    ping(&mut UnixStream::connect(sandbox.path("stale.sock")).unwrap()).unwrap();
    assert!(server.access(0)["peer"].as_str().unwrap().starts_with("[::1]:"));
    assert_says(&sandbox.run("serve --listen unix:stale.sock").stderr, "stop what is using it");
}

#[test]
fn the_proxy_header_carries_the_true_client_and_what_it_negotiated() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    Ca::new(&sandbox, "ca.crt", &ML_DSA_65).client("client.pem", "spiffe://test/api");
    let gateway = sandbox.serve(&format!(
        "--accept-proxy 127.0.0.0/8 --send-proxy --client-ca ca.crt --to {}",
        service.address
    ));
    let mut socket = tcp(gateway.address());
    socket.write_all(PROXY_HEADER).unwrap();
    let mut stream =
        Client::with_identity(&sandbox, "client.pem").handshake(socket, "localhost").unwrap();
    stream.write_all(b"data").unwrap();

    let (mut far, mut start) = (service.accept(), [0; 16]);
    far.read_exact(&mut start).unwrap();
    let mut rest = vec![0; usize::from(start[15]) + 4];
    far.read_exact(&mut rest).unwrap();
    assert_eq!((&start[..14], &rest[..12]), (&PROXY_HEADER[..14], &PROXY_HEADER[16..]));
    for field in [
        &b"\x02\0\x09localhost"[..],
        b"\x26\0\x0eX25519MLKEM768",
        b"\x25\0\x09ML-DSA-65",
        b"\xe0\0\x11spiffe://test/apidata",
    ] {
        assert!(rest.windows(field.len()).any(|window| window == field), "{}", rest.escape_ascii());
    }
    drop((far, stream));
    assert_eq!(gateway.access(0)["peer"], "192.0.2.7:12345");
}

#[test]
fn a_proxy_header_is_required_from_named_sources_and_refused_from_others() {
    let sandbox = Sandbox::new();
    let named = sandbox.serve("--accept-proxy 127.0.0.1");
    assert!(Client::modern(&sandbox).connect(named.address()).is_err());
    named.wait_for("must send a PROXY header");

    let elsewhere = sandbox.serve("--accept-proxy 192.0.2.0/24");
    let mut socket = tcp(elsewhere.address());
    socket.write_all(PROXY_HEADER).unwrap();
    assert!(Client::modern(&sandbox).handshake(socket, "localhost").is_err());
    assert!(elsewhere.outcome("malformed")["peer"].as_str().unwrap().starts_with("127.0.0.1:"));
    assert!(Client::modern(&sandbox).connect(elsewhere.address()).is_ok());
}
