//! One measured connection.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::Result;
use qshield_crypto::Algorithm;
use qshield_tls::{Client, ClientSettings, Policy, TlsStream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, copy, sink};
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};

use super::ExternalServer;
use crate::harness::gateway::{GatewayProcess, Setup, ask};

/// How long, and for how much, a server is still read after we have closed.
pub(super) const LINGER_TIME: Duration = Duration::from_secs(1);
const LINGER_BYTES: u64 = 1 << 20;

pub(crate) struct BenchClient {
    client: Client,
    address: SocketAddr,
    /// Only our own backend is sent a request.
    has_backend: bool,
}

pub(crate) struct ConnectionBytes {
    /// Until the client's Finished, so without tickets.
    pub(super) handshake: Count,
    pub(super) whole: Count,
    pub(super) signature: Option<&'static Algorithm>,
    /// By the server, within the time that it is given.
    pub(super) was_closed: bool,
}

/// TCP payload.
#[derive(Clone, Copy, Default)]
pub(super) struct Count {
    pub(super) up: usize,
    pub(super) down: usize,
}

struct CountingStream(TcpStream, Count);

impl BenchClient {
    pub(super) fn new(
        group: &'static Algorithm,
        server: &ExternalServer,
        has_backend: bool,
    ) -> Result<Self> {
        let settings = ClientSettings {
            policy: Arc::new(Policy::of_groups(vec![group])),
            trust: server.trust.clone(),
            server_name: server.name.clone(),
            credentials: server.identity.iter().cloned().collect(),
            resumption: false,
            alpn: Vec::new(),
            follows_fleet: false,
        };
        Ok(Self {
            client: Client::new(settings, &mut Vec::new())?,
            address: server.address,
            has_backend,
        })
    }

    pub(crate) fn of_own(setup: Setup<'_>, gateway: &GatewayProcess) -> Result<Self> {
        Self::new(setup.group, &ExternalServer::own(setup, gateway)?, true)
    }

    /// A connection that sends nothing after its handshake.
    pub(crate) async fn hold(&self) -> Result<TlsStream<TcpStream>> {
        Ok(self.client.connect(TcpStream::connect(self.address).await?).await?)
    }

    pub(crate) async fn attempt(self: Arc<Self>) -> Result<(Instant, ConnectionBytes), String> {
        let text = |error: io::Error| error.to_string();
        let socket = TcpStream::connect(self.address).await.map_err(text)?;
        socket.set_nodelay(true).map_err(text)?;
        let mut stream = self
            .client
            .connect(CountingStream(socket, Count::default()))
            .await
            .map_err(|error| error.to_string())?;
        let (finished, handshake, signature) =
            (Instant::now(), stream.get_ref().1, stream.session().signature());
        if self.has_backend {
            ask(&mut stream).await.map_err(text)?;
        } else {
            // A server that has already refused us shows in the read below.
            let _ = stream.shutdown().await;
        }
        // A server refuses a client's certificate only now. Many close without TLS's own notice.
        let rest =
            timeout(LINGER_TIME, copy(&mut (&mut stream).take(LINGER_BYTES), &mut sink())).await;
        let was_closed = rest.is_ok();
        match rest {
            Ok(Err(error)) if error.kind() == io::ErrorKind::InvalidData => {
                return Err(text(error));
            }
            _ if self.has_backend => stream.shutdown().await.map_err(text)?,
            _ => {}
        }
        Ok((
            finished,
            ConnectionBytes { handshake, whole: stream.get_ref().1, signature, was_closed },
        ))
    }
}

impl AsyncRead for CountingStream {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        Pin::new(&mut self.0)
            .poll_read(cx, buffer)
            .map_ok(|()| self.1.down += buffer.filled().len() - before)
    }
}

impl AsyncWrite for CountingStream {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = std::task::ready!(Pin::new(&mut self.0).poll_write_vectored(cx, parts));
        Poll::Ready(written.inspect(|count| self.1.up += count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
