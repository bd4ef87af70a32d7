//! `Expect: 100-continue`, and other 1xx responses.

use std::future::poll_fn;
use std::io::{Read, Write};

use hyper::Request;

use crate::http::http2::{echo, wait};
use crate::http::proxy::PUBLIC;
use crate::support::backend::Manual;
use crate::support::http::{read_answer, read_head, read_through, send};
use crate::support::{Gateway, Sandbox};

const EXPECT: &str = "Expect: 100-Continue\r\nContent-Length: 4\r\n";
const HINTS: &[u8] = b"HTTP/1.1 103 Early Hints\r\nLink: </a.css>\r\nServer: old\r\n\
                       Connection: x-hop\r\nX-Hop: 1\r\nContent-Length: 5\r\n\r\n";
const CONTINUE: &[u8] = b"HTTP/1.1 100 Continue\r\n\r\n";
const NO_CONTENT: &[u8] = b"HTTP/1.1 204 No Content\r\n\r\n";

fn listener(keys: &str) -> (Sandbox, Manual, Gateway) {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let settings = format!("remove_response_header = 'server'\n{keys}\n{PUBLIC}");
    let gateway = sandbox.serve_http(service.address, &settings);
    (sandbox, service, gateway)
}

/// A request with `Expect`, whose body is yet to be sent.
fn start_over_http2(
    sandbox: &Sandbox,
    gateway: &Gateway,
) -> (h2::client::ResponseFuture, h2::SendStream<bytes::Bytes>, Gateway) {
    let carrier = sandbox.connect(&format!("--to {} --alpn h2", gateway.address()));
    let (response, body) = wait(async {
        let socket = tokio::net::TcpStream::connect(carrier.address()).await.unwrap();
        let (sender, connection) = h2::client::handshake(socket).await.unwrap();
        tokio::spawn(connection);
        let request = Request::put("https://localhost/").header("expect", "100-continue");
        sender.ready().await.unwrap().send_request(request.body(()).unwrap(), false).unwrap()
    });
    (response, body, carrier)
}

fn next_interim(response: &mut h2::client::ResponseFuture) -> hyper::Response<()> {
    wait(poll_fn(|cx| response.poll_informational(cx))).unwrap().unwrap()
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_client_is_asked_for_its_body_only_once_the_service_agrees() {
    // With the clock nearly stopped, the second that a silent service gets never passes.
    let (sandbox, service) = (Sandbox::with_own_clock(), Manual::new());
    sandbox.set_clock("+0 x0.001");
    let gateway =
        sandbox.serve_http(service.address, &format!("reuse_after_body = true\n{PUBLIC}"));
    let start = || {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, "PUT /", EXPECT).unwrap();
        let mut upstream = service.accept();
        let head = read_head(&mut upstream).unwrap();
        // A service that refuses may or may not read the body, so nothing may follow it.
        assert!(head.contains("expect: 100-continue") && head.contains("connection: close"));
        (client, upstream)
    };
    let (mut client, mut upstream) = start();
    upstream.write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n").unwrap();
    assert_eq!(read_answer(&mut client).unwrap().code, 413);

    let (mut client, mut upstream) = start();
    upstream.write_all(CONTINUE).unwrap();
    assert_eq!(read_head(&mut client).unwrap().as_bytes(), CONTINUE);
    client.write_all(b"body").unwrap();
    read_through(&mut upstream, "body").unwrap();
    upstream.write_all(NO_CONTENT).unwrap();
    assert_eq!(read_answer(&mut client).unwrap().code, 204);
}

#[test]
fn a_service_that_ignores_expect_still_gets_the_body() {
    let (sandbox, service, gateway) = listener("");
    let mut client = sandbox.open(&gateway, None);
    send(&mut client, "PUT /", EXPECT).unwrap();
    assert_eq!(read_answer(&mut client).unwrap().code, 100);
    client.write_all(b"body").unwrap();
    read_through(&mut service.accept(), "\r\n\r\nbody").unwrap();
}

#[test]
fn hints_reach_an_http_1_1_client_at_once_and_never_an_http_1_0_one() {
    let (sandbox, service, gateway) = listener("");
    let mut client = sandbox.open(&gateway, None);
    send(&mut client, "GET /", "").unwrap();
    let mut upstream = service.accept();
    read_head(&mut upstream).unwrap();
    // Nobody asked for this 100.
    upstream.write_all(&[CONTINUE, HINTS].concat()).unwrap();
    let hints = "HTTP/1.1 103 Early Hints\r\nlink: </a.css>\r\n\r\n";
    assert_eq!(read_head(&mut client).unwrap(), hints);
    upstream.write_all(&[HINTS, b"HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n"].concat()).unwrap();
    assert_eq!(read_head(&mut client).unwrap(), hints);
    assert_eq!(read_answer(&mut client).unwrap().code, 200);

    let mut old = sandbox.open(&gateway, None);
    old.write_all(b"GET / HTTP/1.0\r\n\r\n").unwrap();
    let mut upstream = service.accept();
    read_head(&mut upstream).unwrap();
    upstream.write_all(&[HINTS, NO_CONTENT].concat()).unwrap();
    assert_eq!(read_answer(&mut old).unwrap().code, 204);
    assert_eq!(old.read(&mut [0]).unwrap(), 0);
}

#[test]
fn an_http2_client_gets_the_100_and_the_hints() {
    let (sandbox, service, gateway) = listener("");
    let (mut response, mut body, _carrier) = start_over_http2(&sandbox, &gateway);
    let mut upstream = service.accept();
    assert!(read_head(&mut upstream).unwrap().contains("expect: 100-continue"));
    upstream.write_all(CONTINUE).unwrap();
    assert_eq!(next_interim(&mut response).status(), 100);
    body.send_data("body".into(), true).unwrap();
    read_through(&mut upstream, "body\r\n0\r\n\r\n").unwrap();
    upstream.write_all(&[HINTS, NO_CONTENT].concat()).unwrap();
    let hints = next_interim(&mut response);
    assert_eq!(
        format!("{} {:?}", hints.status().as_u16(), hints.headers()),
        r#"103 {"link": "</a.css>"}"#
    );
    let last = wait(response).unwrap();
    assert!(last.status() == 204 && last.headers().contains_key("date"), "{last:?}");
}

#[test]
fn an_http2_service_needs_no_100_of_its_own() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_http(echo(), &format!("upstream_http = 2\n{PUBLIC}"));
    let (response, mut body, _carrier) = start_over_http2(&sandbox, &gateway);
    body.send_data("body".into(), true).unwrap();
    assert_eq!(wait(wait(response).unwrap().body_mut().data()).unwrap().unwrap(), "body");
}
