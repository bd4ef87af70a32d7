//! A peer with a good certificate that breaks the protocol.

use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::{io, sync::MutexGuard};

use bytes::Bytes;
use h2::client::SendRequest;
use h2::{RecvStream, SendStream};
use hyper::{Request, Response, StatusCode};
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::{
    Client, ClientSettings, Hello, LinkStream, Policy, RekeyError, Server, Successor,
};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;

use crate::support::backend::{self, Manual};
use crate::support::client::{read_until_reset, tcp};
use crate::support::{Sandbox, assert_reason};

#[derive(Clone)]
struct Shared(Arc<Mutex<LinkStream<TcpStream>>>);

pub struct Rogue {
    client: Client,
    wire: Shared,
    opener: SendRequest<Bytes>,
}

impl Rogue {
    pub async fn dial(sandbox: &Sandbox, server: SocketAddr) -> Self {
        let identity = sandbox.path("web.pem");
        let settings = ClientSettings {
            policy: Arc::new(Policy::named("post-quantum").unwrap()),
            trust: Arc::new(TrustStore::load(&sandbox.path("ca.crt")).unwrap()),
            server_name: "db".try_into().unwrap(),
            credentials: vec![CertifiedKey::load(&identity, &identity).unwrap()],
            resumption: false,
            alpn: Vec::new(),
            follows_fleet: false,
        };
        let client = Client::for_links(settings, &mut Vec::new()).unwrap();
        let socket = TcpStream::connect(server).await.unwrap();
        socket.set_nodelay(true).unwrap();
        let mut stream = LinkStream::new(client.connect(socket).await.unwrap());
        stream.read_exact(&mut [0; 9]).await.unwrap();
        let wire = Shared(Arc::new(Mutex::new(stream)));
        let (opener, connection) = h2::client::handshake(wire.clone()).await.unwrap();
        tokio::spawn(connection);
        Self { client, wire, opener }
    }

    pub async fn ask(&self, request: Request<()>) -> (Response<RecvStream>, SendStream<Bytes>) {
        let (answer, outgoing) = self.opener.clone().send_request(request, false).unwrap();
        (answer.await.unwrap(), outgoing)
    }

    pub async fn open(&self) -> (RecvStream, SendStream<Bytes>) {
        let (answer, outgoing) = self.ask(Request::connect("upstream:0").body(()).unwrap()).await;
        (answer.into_body(), outgoing)
    }

    /// Runs a re-key on this link, proving it with the keys of `prover`'s.
    async fn rekey(&self, prover: &Self) -> Result<Successor, RekeyError> {
        let (answer, mut outgoing) = self.ask(rekey_request("1")).await;
        let (ours, theirs) = tokio::io::duplex(1 << 16);
        let ((mut from, mut to), mut incoming) = (tokio::io::split(theirs), answer.into_body());
        tokio::spawn(async move {
            let mut buffer = vec![0; 1 << 14];
            while let Ok(count @ 1..) = from.read(&mut buffer).await {
                let _ = outgoing.send_data(Bytes::copy_from_slice(&buffer[..count]), false);
            }
        });
        tokio::spawn(async move {
            while let Some(Ok(bytes)) = incoming.data().await {
                let _ = to.write_all(&bytes).await;
            }
            to.shutdown().await
        });
        let binding = prover.wire.lock().binding().unwrap();
        binding.propose(self.client.connect(ours).await.unwrap()).await
    }
}

pub fn rekey_request(epoch: &str) -> Request<()> {
    Request::post("https://link/rekey").header("qshield-epoch", epoch).body(()).unwrap()
}

async fn echoes((incoming, outgoing): &mut (RecvStream, SendStream<Bytes>)) -> bool {
    let _ = outgoing.send_data(Bytes::from_static(b"ping"), false);
    incoming.data().await.is_some_and(|echo| echo.is_ok_and(|echo| echo == "ping"))
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_rekey_that_is_relayed_from_another_link_ends_the_link() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let server = sandbox.serve_links(service.address, "");
    let victim = Rogue::dial(&sandbox, server.address()).await;
    let other = Rogue::dial(&sandbox, server.address()).await;
    let (_stream, far) = (victim.open().await, service.accept());
    assert!(other.rekey(&other).await.is_ok());
    assert!(victim.rekey(&other).await.is_err());
    read_until_reset(far);
    assert_reason(&server.link_line("closed", 0), "malformed", "relayed");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_session_that_was_made_for_another_link_cannot_be_spliced_in() {
    let (sandbox, service) = (Sandbox::for_links(), Manual::new());
    let server = sandbox.serve_links(service.address, "");
    let victim = Rogue::dial(&sandbox, server.address()).await;
    let other = Rogue::dial(&sandbox, server.address()).await;
    let ((_incoming, mut outgoing), far) = (victim.open().await, service.accept());
    victim.rekey(&victim).await.unwrap();
    let foreign = other.rekey(&other).await.unwrap();
    victim.wire.lock().switch_to(foreign).unwrap();
    outgoing.send_data(Bytes::from_static(b"someone else's"), true).unwrap();
    assert_eq!(read_until_reset(far), b"");
    assert_eq!(server.link_line("closed", 0)["rekeys"], 0);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_flood_of_rekeys_is_turned_away_and_the_streams_go_on() {
    let sandbox = Sandbox::for_links();
    let server = sandbox.serve_links(backend::echo(), "");
    let rogue = Rogue::dial(&sandbox, server.address()).await;
    let (mut stream, start) = (rogue.open().await, std::time::Instant::now());
    let mut taken = 0;
    for _ in 0..1000 {
        let status = rogue.ask(rekey_request("1")).await.0.status();
        assert!([StatusCode::OK, StatusCode::TOO_MANY_REQUESTS].contains(&status));
        taken += u128::from(status.is_success());
    }
    assert!(taken <= 17 + start.elapsed().as_millis() / 50 && taken < 1000);
    assert!(echoes(&mut stream).await);
    assert!(server.log().matches("rate_limited").count() < 100);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_stream_can_name_neither_its_destination_nor_its_source() {
    let (sandbox, elsewhere) = (Sandbox::for_links(), Manual::new());
    let server = sandbox.serve_links(backend::echo(), "");
    let rogue = Rogue::dial(&sandbox, server.address()).await;
    for (request, status) in [
        (Request::connect(elsewhere.address.to_string()).body(()).unwrap(), 400),
        (rekey_request("many"), 400),
        (rekey_request("7"), 409),
    ] {
        assert_eq!(rogue.ask(request).await.0.status(), status);
    }
    assert!(!elsewhere.was_dialled());

    let forged = Request::connect("upstream:0").header("qshield-source", "10.0.0.1:1");
    let forged = forged.header("qshield-destination", "10.0.0.2:2").body(()).unwrap();
    let (answer, outgoing) = rogue.ask(forged).await;
    assert!(echoes(&mut (answer.into_body(), outgoing)).await);
    assert!(server.connection_line(0)["peer"].as_str().unwrap().starts_with("127.0.0.1:"));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_server_that_breaks_http2_loses_its_link_and_is_dialled_again() {
    let sandbox = Sandbox::for_links();
    let (identity, policy) = (sandbox.path("db.pem"), Policy::named("post-quantum").unwrap());
    let credentials = vec![CertifiedKey::load(&identity, &identity).unwrap()];
    let trust = Arc::new(TrustStore::load(&sandbox.path("ca.crt")).unwrap());
    let server = Server::for_links(Arc::new(policy), credentials, trust, Vec::new()).unwrap();
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let client = sandbox.dial_links(listener.local_addr().unwrap(), "");
    for round in 0..2 {
        let near = tcp(client.address());
        let hello = Hello::read(listener.accept().await.unwrap().0, &[]).await.unwrap();
        let mut stream = server.accept(hello).await.unwrap();
        stream.write_all(&[0; 9]).await.unwrap();
        stream.flush().await.unwrap();
        let mut http2 = h2::server::handshake(stream).await.unwrap();
        let _asked = (http2.accept().await, http2.accept().await);
        http2.abrupt_shutdown(h2::Reason::PROTOCOL_ERROR);
        let _ = http2.accept().await;
        read_until_reset(near);
        assert_reason(&client.link_line("closed", round), "link_lost", "the link broke");
    }
}

#[tokio::test(flavor = "multi_thread", worker_threads = 1)]
async fn a_closed_listener_soon_takes_no_stream_from_a_client_that_ignores_notices() {
    let sandbox = Sandbox::for_links();
    let server =
        sandbox.serve_links(backend::echo(), "--handshake-timeout 2s --shutdown-timeout 1h");
    let rogue = Rogue::dial(&sandbox, server.address()).await;
    let mut earlier = rogue.open().await;
    server.signal(rustix::process::Signal::TERM);
    let refusal = async {
        while echoes(&mut rogue.open().await).await {
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    tokio::time::timeout(crate::support::PATIENCE, refusal).await.unwrap();
    assert!(echoes(&mut earlier).await);
}

impl Shared {
    fn lock(&self) -> MutexGuard<'_, LinkStream<TcpStream>> {
        self.0.lock().unwrap()
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Shared {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, to: &mut ReadBuf<'_>) -> Polled<()> {
        Pin::new(&mut *self.lock()).poll_read(cx, to)
    }
}

impl AsyncWrite for Shared {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        Pin::new(&mut *self.lock()).poll_write(cx, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut *self.lock()).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut *self.lock()).poll_shutdown(cx)
    }
}
