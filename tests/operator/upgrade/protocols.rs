//! HTTP connections that an old process holds.

use std::io::{Read, Write};

use hyper::Request;
use tokio::runtime::Runtime;

use crate::support::backend::Manual;
use crate::support::http::{Mirror, TRUST, ask, nonce, read_head};
use crate::support::{PATIENCE, Sandbox, eventually};

const PUBLIC: &str = "[[serve.rule]]\npublic = true\nmethods = '*'\npaths = '/**'\n";
const DRAINED: &str = "has no connections left";

#[test]
fn an_http1_connection_gets_its_next_answer_and_is_told_to_close() {
    let sandbox = Sandbox::with_ca();
    let gateway = sandbox.serve_http(Mirror::new().address, &format!("{TRUST}{PUBLIC}"));
    let [mut used, unused, mut logging_in] = [(); 3].map(|()| sandbox.open(&gateway, None));
    assert!(!ask(&mut used, "GET /", "").unwrap().head.contains("connection: close"));
    gateway.upgrade();

    // Its proof must follow on the same connection.
    nonce(&mut logging_in);
    for mut stream in [used, unused, logging_in] {
        let answer = ask(&mut stream, "GET /", "").unwrap();
        assert!(answer.code == 200 && answer.head.contains("connection: close"), "{answer:?}");
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    gateway.wait_for(DRAINED);
}

#[test]
fn an_http2_connection_finishes_its_streams_and_takes_no_more() {
    let (sandbox, service) = (Sandbox::with_ca(), Manual::new());
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{PUBLIC}"));
    let carrier = sandbox.connect(&format!("--to {} --alpn h2", gateway.address()));
    let runtime = Runtime::new().unwrap();
    let (mut sender, connection) = runtime.block_on(async {
        let socket = tokio::net::TcpStream::connect(carrier.address()).await.unwrap();
        h2::client::handshake(socket).await.unwrap()
    });
    let connection = runtime.spawn(connection);
    let request = || Request::get("https://localhost/").body(()).unwrap();
    let (answer, _) = sender.send_request(request(), true).unwrap();
    let mut upstream = service.accept();
    read_head(&mut upstream).unwrap();

    gateway.upgrade();
    eventually("the client has heard GOAWAY", || {
        runtime.block_on(sender.clone().ready()).is_err_and(|error| error.is_go_away())
    });
    upstream.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").unwrap();
    runtime.block_on(async {
        assert_eq!(answer.await.unwrap().status(), 204);
        tokio::time::timeout(PATIENCE, connection).await.unwrap().unwrap().unwrap();
    });
    gateway.wait_for(DRAINED);
}
