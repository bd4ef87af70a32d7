//! HTTP/2 on either side. `connect` carries the client's bytes, and presents its certificate.

use std::convert::Infallible;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use http_body_util::channel::Channel;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Empty, Full};
use hyper::body::Incoming;
use hyper::client::conn::http2::{SendRequest, handshake};
use hyper::service::service_fn;
use hyper::{HeaderMap, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use tokio::runtime::Runtime;

use crate::http::proxy::{ENDLESS, PUBLIC, request_line, upload_until_stalled};
use crate::support::backend::{self, Manual};
use crate::support::client::read_until_reset;
use crate::support::http::{
    ANY_CLIENT, Mirror, TRUST, ask, read_answer, read_head, read_through, send,
};
use crate::support::{Gateway, PATIENCE, Sandbox};

type Body = BoxBody<Bytes, std::io::Error>;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

struct Client {
    sender: SendRequest<Body>,
    _carrier: Gateway,
}

impl Client {
    fn new(sandbox: &Sandbox, gateway: &Gateway, flags: &str) -> Self {
        let carrier = sandbox.connect(&format!("--to {} --alpn h2 {flags}", gateway.address()));
        let sender = wait(async {
            let socket = tokio::net::TcpStream::connect(carrier.address()).await.unwrap();
            let (sender, connection) =
                handshake(TokioExecutor::new(), TokioIo::new(socket)).await.unwrap();
            tokio::spawn(connection);
            sender
        });
        Self { sender, _carrier: carrier }
    }

    fn start(
        &mut self,
        headers: &[(&str, &str)],
        body: Body,
    ) -> tokio::task::JoinHandle<hyper::Result<Response<Incoming>>> {
        let request = headers
            .iter()
            .fold(Request::post("https://localhost/call"), |request, (name, value)| {
                request.header(*name, *value)
            });
        RUNTIME.spawn(self.sender.send_request(request.body(body.boxed()).unwrap()))
    }

    fn ask(&mut self, headers: &[(&str, &str)]) -> Response<String> {
        let (head, body) = wait(self.start(headers, no_body())).unwrap().unwrap().into_parts();
        Response::from_parts(
            head,
            String::from_utf8_lossy(&wait(body.collect()).unwrap().to_bytes()).into_owned(),
        )
    }
}

fn no_body() -> Body {
    Empty::new().map_err(|never| match never {}).boxed()
}

pub fn wait<T>(future: impl Future<Output = T>) -> T {
    RUNTIME.block_on(async { tokio::time::timeout(PATIENCE, future).await.unwrap() })
}

/// Gives an answer's body that ends once the upload has had time to fill every window.
fn hold_unread(request: Body) -> Body {
    let (sender, answer) = Channel::new(1);
    RUNTIME.spawn(async move {
        tokio::time::sleep(std::time::Duration::from_millis(500)).await;
        drop(sender);
        std::future::pending::<()>().await;
        drop(request);
    });
    answer.boxed()
}

/// Speaks only HTTP/2, takes two streams on a connection, and answers with the request's own body.
pub fn echo() -> SocketAddr {
    backend::with(serve_echo)
}

fn serve_echo(stream: TcpStream) {
    stream.set_nonblocking(true).unwrap();
    let answer = service_fn(|request: Request<Incoming>| async {
        let answer = Response::builder()
            .header("x-asked", format!("{} {:?}", request.uri(), request.headers().get("te")));
        let padding = request.headers().get("x-pad").map(|bytes| bytes.to_str().unwrap());
        let answer = answer.header("x-pad", "a".repeat(padding.unwrap_or("0").parse().unwrap()));
        let stalls = request.headers().contains_key("x-stall");
        let body = request.into_body().map_err(std::io::Error::other).boxed();
        Ok::<_, Infallible>(answer.body(if stalls { hold_unread(body) } else { body }).unwrap())
    });
    let _ = RUNTIME.block_on(async {
        let io = TokioIo::new(tokio::net::TcpStream::from_std(stream).unwrap());
        hyper::server::conn::http2::Builder::new(TokioExecutor::new())
            .max_concurrent_streams(2)
            .serve_connection(io, answer)
            .await
    });
}

#[derive(Clone, Copy, Debug)]
enum Disown {
    GoAway,
    RefusedStream,
    /// Not a promise that the request was left alone.
    InternalError,
}

/// Its first connections turn each request away once its body has come, and later ones echo. Also
/// gives the number of connections.
fn disowning(how: Disown, times: usize) -> (SocketAddr, Arc<AtomicUsize>) {
    let connections = Arc::<AtomicUsize>::default();
    let counter = connections.clone();
    let address = backend::with(move |mut stream| {
        if counter.fetch_add(1, Ordering::SeqCst) >= times {
            return serve_echo(stream);
        }
        stream.read_exact(&mut [0; 24]).unwrap();
        // Empty settings.
        stream.write_all(&[0, 0, 0, 4, 0, 0, 0, 0, 0]).unwrap();
        let mut head = [0; 9];
        while stream.read_exact(&mut head).is_ok() {
            let length = u32::from_be_bytes([0, head[0], head[1], head[2]]);
            let _ = stream.read_exact(&mut vec![0; length as usize]);
            let (kind, ends_stream, id) = (head[3], head[4] & 1 == 1, &head[5..]);
            let reset = |code| [&[0, 0, 4, 3, 0], id, &[0, 0, 0, code]].concat();
            let more_window = |id: &[u8]| [&[0, 0, 4, 8, 0], id, &length.to_be_bytes()].concat();
            let _ = stream.write_all(&match how {
                _ if kind == 0 && !ends_stream => [more_window(&[0; 4]), more_window(id)].concat(),
                _ if kind > 1 || !ends_stream => continue,
                Disown::GoAway => [&[0, 0, 8, 7, 0][..], &[0; 12]].concat(),
                Disown::RefusedStream => reset(7),
                Disown::InternalError => reset(2),
            });
        }
    });
    (address, connections)
}

const GRPC: [(&str, &str); 2] = [("content-type", "application/grpc"), ("te", "trailers")];

#[test]
fn a_request_over_http2_reaches_an_http1_service_in_its_terms() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "--algorithm MLDSA87-ECDSA-P384-SHA512");
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{ANY_CLIENT}"));
    let mut client = Client::new(&sandbox, &gateway, "--cert a.crt --key a.key");
    let seen = client
        .ask(&[("cookie", "a=1"), ("cookie", "b=2"), ("x-qshield-identity", "evil")])
        .into_body();
    for line in [
        "POST /call HTTP/1.1",
        "host: localhost",
        "cookie: a=1; b=2",
        "x-qshield-identity: a.test",
        "via: 2 qshield",
    ] {
        assert!(seen.lines().any(|found| found == line) && !seen.contains("evil"), "{seen}");
    }
    assert_eq!(client.ask(&[("host", "other.test")]).status(), 400);
    // HTTP/2 counts 32 bytes more for each header.
    let rest = ":methodPOST:schemehttps:authoritylocalhost:path/calla".len() + 5 * 32;
    assert_eq!(client.ask(&[("a", &"a".repeat((32 << 10) + 1 - rest))]).status(), 431);

    let mut stranger = Client::new(&sandbox, &gateway, "");
    let head = Request::head("https://localhost/").body(no_body()).unwrap();
    let answer = wait(stranger.sender.send_request(head)).unwrap();
    assert!(answer.status() == 401 && wait(answer.collect()).unwrap().to_bytes().is_empty());
    let refused = stranger.ask(&GRPC);
    assert!(refused.headers()["grpc-status"] == "16" && refused.body().is_empty(), "{refused:?}");
    assert_eq!(refused.status(), 200);
    assert_eq!(gateway.json_line(1, "\"outcome\":\"unauthenticated\"")["code"], 401);
}

#[test]
fn grpc_streams_keep_their_trailers_and_outnumber_one_upstream_connection() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_http(echo(), PUBLIC);
    let mut client = Client::new(&sandbox, &gateway, "");
    let mut open_call = || {
        let (mut sender, body) = Channel::new(1);
        let mut answer = wait(client.start(&GRPC, body.boxed())).unwrap().unwrap();
        assert_eq!(answer.headers()["x-asked"], "http://localhost/call Some(\"trailers\")");
        wait(sender.send_data("ping".into())).unwrap();
        assert_eq!(wait(answer.frame()).unwrap().unwrap().into_data().unwrap(), "ping");
        (sender, answer)
    };
    for (mut sender, answer) in [(); 5].map(|()| open_call()) {
        let trailers = HeaderMap::from_iter([("grpc-status".parse().unwrap(), 5.into())]);
        wait(sender.send_trailers(trailers.clone())).unwrap();
        assert_eq!(wait(answer.collect()).unwrap().trailers(), Some(&trailers));
    }
    gateway.wait_for_metric("qshield_http_requests_total", "\"ok\"", 5);
}

#[test]
fn a_request_that_the_service_disowns_is_sent_again_with_up_to_64_kib_of_body() {
    let sandbox = Sandbox::new();
    for (how, times, bytes, code, connections) in [
        (Disown::GoAway, 2, 0, 200, 3),
        (Disown::GoAway, 1, 64 << 10, 200, 2),
        (Disown::RefusedStream, 1, 5, 200, 2),
        (Disown::GoAway, 1, (64 << 10) + 1, 503, 1),
        (Disown::GoAway, 9, 5, 503, 3),
        (Disown::InternalError, 1, 5, 502, 1),
    ] {
        let (service, dialled) = disowning(how, times);
        let gateway = sandbox.serve_http(service, &format!("upstream_http = 2\n{PUBLIC}"));
        let mut client = sandbox.open(&gateway, None);
        let body = String::from_iter(('a'..='w').cycle().take(bytes));
        send(&mut client, "POST /", &format!("Content-Length: {bytes}\r\n")).unwrap();
        client.write_all(body.as_bytes()).unwrap();
        let answer = read_answer(&mut client).unwrap();
        let seen = (answer.code, dialled.load(Ordering::SeqCst));
        assert_eq!(seen, (code, connections), "{how:?} {times} times, with {bytes} bytes");
        assert!(code != 200 || answer.body == body, "{}", answer.head);
    }
}

#[test]
fn an_http2_client_is_reset_if_a_disowned_call_cant_be_sent_again() {
    let sandbox = Sandbox::new();
    for (bytes, reset) in [(5, None), (100_000, Some(h2::Reason::REFUSED_STREAM))] {
        let gateway = sandbox.serve_http(disowning(Disown::GoAway, 1).0, PUBLIC);
        let mut client = Client::new(&sandbox, &gateway, "");
        let body = Full::from(vec![7; bytes]).map_err(|never| match never {}).boxed();
        match wait(client.start(&GRPC, body)).unwrap() {
            Ok(answer) => {
                assert!(reset.is_none() && wait(answer.collect()).unwrap().to_bytes() == vec![7; 5])
            }
            Err(error) => {
                let cause = std::error::Error::source(&error).unwrap().downcast_ref::<h2::Error>();
                assert_eq!(cause.unwrap().reason(), Some(reset.unwrap()));
            }
        }
    }
}

#[test]
fn an_upload_that_was_answered_early_is_discarded_and_then_reset() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, "");
    let mut client = Client::new(&sandbox, &gateway, "");
    let (mut sender, body) = Channel::new(1);
    assert_eq!(wait(client.start(&[], body.boxed())).unwrap().unwrap().status(), 401);
    wait(async {
        while sender.send_data("more".into()).await.is_ok() {
            tokio::time::sleep(std::time::Duration::from_millis(50)).await;
        }
    });
    assert_eq!(client.ask(&[]).status(), 401);
}

#[test]
fn an_early_error_keeps_its_body_whether_that_is_short_long_or_slow() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let mut client = Client::new(&sandbox, &gateway, "");
    for (at_once, after_the_head) in [(9, 0), (100_000, 0), (9, 9)] {
        let (_open, body) = Channel::new(1);
        let answer = client.start(&[], body.boxed());
        let mut upstream = service.accept();
        read_head(&mut upstream).unwrap();
        let length = at_once + after_the_head;
        let head = format!("HTTP/1.1 413 Too Large\r\ncontent-length: {length}\r\n\r\n");
        upstream.write_all((head + &"a".repeat(at_once)).as_bytes()).unwrap();
        let answer = wait(answer).unwrap().unwrap();
        upstream.write_all(&vec![b'a'; after_the_head]).unwrap();
        assert_eq!(answer.status(), 413);
        assert_eq!(wait(answer.collect()).unwrap().to_bytes(), vec![b'a'; length]);
    }
}

#[test]
fn the_head_of_an_http2_answer_has_64_kib() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_http(echo(), &format!("upstream_http = '2'\n{PUBLIC}"));
    // The other headers count for under 400 bytes.
    for (bytes, code) in [((64 << 10) - 400, 200), (64 << 10, 502)] {
        let padding = format!("X-Pad: {bytes}\r\n");
        assert_eq!(ask(&mut sandbox.open(&gateway, None), "GET /", &padding).unwrap().code, code);
    }
}

#[test]
fn an_upload_that_is_reset_never_looks_whole() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let mut client = Client::new(&sandbox, &gateway, "");
    let (mut sender, body) = Channel::new(1);
    let _answer = client.start(&[], body.boxed());
    wait(sender.send_data("half".into())).unwrap();
    let mut upstream = service.accept();
    read_through(&mut upstream, "half\r\n").unwrap();

    sender.abort(std::io::Error::other("given up"));
    assert!(read_until_reset(upstream).is_empty());
}

#[test]
fn tenants_share_no_http2_connection() {
    let sandbox = Sandbox::with_ca();
    for (name, tenant) in [("a1", "acme"), ("a2", "acme"), ("g", "globex")] {
        sandbox.issue(name, &format!("--tenant {tenant}"));
    }
    let service = sandbox.serve(&format!("--alpn h2 --to {}", echo()));
    let gateway = sandbox.serve_http(
        service.address(),
        &format!("{TRUST}upstream_tls = {{}}\nupstream_http = 2\n{ANY_CLIENT}"),
    );
    for (name, connections) in [("a1", 1), ("a2", 1), ("g", 2)] {
        assert_eq!(ask(&mut sandbox.open(&gateway, Some(name)), "GET /", "").unwrap().code, 200);
        assert_eq!(service.metric("qshield_connections_live", ""), connections);
    }
}

#[test]
fn uploads_that_the_service_never_read_dont_use_up_its_streams() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_http(echo(), &format!("upstream_http = 2\n{PUBLIC}"));
    for round in 0..3 {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, "PUT /", &format!("{ENDLESS}X-Stall: 1\r\n")).unwrap();
        assert_eq!(upload_until_stalled(&mut client), 200);
        request_line(&gateway, round);
    }
}

#[test]
fn a_proof_is_not_read_without_a_challenge() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{ANY_CLIENT}"));
    let (_never_ended, body) = Channel::new(1);
    let request = Request::post("https://localhost/.qshield/proof").body(body.boxed()).unwrap();
    let mut client = Client::new(&sandbox, &gateway, "");
    assert_eq!(wait(client.sender.send_request(request)).unwrap().status(), 403);
}

#[test]
fn two_stated_lengths_never_reach_the_service() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let mut client = Client::new(&sandbox, &gateway, "");
    let (_open, body) = Channel::new(1);
    let answer =
        wait(client.start(&[("content-length", "4"), ("content-length", "0")], body.boxed()))
            .unwrap();
    assert!(answer.is_err() && service.requests() == 0);
}

#[test]
fn upstream_tls_asks_for_the_version_that_the_request_needs() {
    let sandbox = Sandbox::new();
    let old = sandbox.serve(&format!("--alpn http/1.1 --to {}", Mirror::new().address));
    let new = sandbox.serve(&format!("--alpn h2 --to {}", echo()));
    let silent = sandbox
        .serve(&format!("--to {}", backend::with(|mut stream| drop(read_head(&mut stream)))));
    for (upstream, version, verdict) in
        [(&old, "auto", "200"), (&new, "2", "200"), (&silent, "2", "502 dial_failed")]
    {
        let gateway = sandbox.serve_http(
            upstream.address(),
            &format!("upstream_tls = {{}}\nupstream_http = '{version}'\n{PUBLIC}"),
        );
        assert_eq!(ask(&mut sandbox.open(&gateway, None), "GET /", "").unwrap().verdict(), verdict);
    }
}
