//! The two ends of a relayed connection.

use std::io::{self, IoSlice};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, RawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use qshield_net::address::canonical;
use qshield_tls::{Session, TlsStream};
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream, ReadBuf};
use tokio::net::{TcpStream, UnixStream};

use super::link_state::{Link, Linked};
use super::tunnel::Tunnel;
use super::window;
use crate::telemetry::path_watch::PathWatch;

/// A socket that resets its peer when closed, unless it was shut down first. So every way of giving
/// up on a connection, a cancelled task or `kill -9` included, shows as an error and never as a clean
/// end. For that, a TCP socket must come with a linger time of zero.
pub(crate) struct Socket {
    transport: Transport,
    written: usize,
    watch: Option<Box<PathWatch>>,
}

pub(crate) enum Transport {
    Tcp(TcpStream),
    Unix(UnixStream),
    Memory(DuplexStream),
    Tunnel(Box<Tunnel>),
}

/// A socket, with or without TLS on it.
pub(crate) enum Stream {
    Plain(Socket),
    Tls(Box<TlsStream<Socket>>),
    Linked(Box<Linked>),
}

impl Socket {
    pub(crate) fn new(transport: Transport) -> Self {
        Self { transport, written: 0, watch: None }
    }

    /// For a socket that is about to carry a handshake.
    pub(crate) fn watch(&mut self, watch: PathWatch) {
        self.watch = Some(Box::new(watch));
    }

    pub(crate) fn handshake_done(&mut self) {
        if let (Transport::Tcp(stream), Some(watch)) = (&self.transport, &mut self.watch) {
            watch.handshake_done(stream);
        }
    }

    /// Makes room to send this many bytes at once, if nothing has been sent yet.
    pub(crate) fn fit_window(&self, flight: impl FnOnce() -> usize) {
        if let (Transport::Tcp(stream), 0) = (&self.transport, self.written) {
            window::fit(stream, flight);
        }
    }

    pub(crate) fn local_address(&self) -> Option<SocketAddr> {
        match &self.transport {
            Transport::Tcp(stream) => stream.local_addr().ok(),
            _ => None,
        }
    }

    pub(crate) fn descriptor(&self) -> u64 {
        self.raw_fd().unwrap_or(0).unsigned_abs().into()
    }

    pub(crate) fn raw_fd(&self) -> Option<RawFd> {
        match &self.transport {
            Transport::Tcp(stream) => Some(stream.as_raw_fd()),
            Transport::Unix(stream) => Some(stream.as_raw_fd()),
            Transport::Memory(_) | Transport::Tunnel(_) => None,
        }
    }

    /// What has come for it and is kept in this process.
    pub(crate) fn unread_bytes(&self) -> usize {
        match &self.transport {
            Transport::Tunnel(tunnel) => tunnel.backlog_bytes(),
            _ => 0,
        }
    }

    /// The address that its peer dialled, before any redirect.
    pub(crate) fn original_destination(&self, is_ipv4: bool) -> Option<SocketAddr> {
        let Transport::Tcp(stream) = &self.transport else { return None };
        let socket = SockRef::from(stream);
        let address = if is_ipv4 { socket.original_dst_v4() } else { socket.original_dst_v6() };
        address.ok()?.as_socket().map(canonical)
    }

    /// Lets the last data, close_notify and the FIN share a packet.
    pub(crate) fn hold_until_shutdown(&self) {
        if let Transport::Tcp(stream) = &self.transport {
            let _ = SockRef::from(stream).set_tcp_cork(true);
        }
    }

    /// Keeps the kernel from queueing megabytes, behind which a slow reader would seem idle.
    pub(crate) fn queue_little(&self) {
        if let Transport::Tcp(stream) = &self.transport {
            let _ = SockRef::from(stream).set_tcp_notsent_lowat(64 << 10);
        }
    }

    /// Changes with each write.
    pub(crate) fn written(&self) -> usize {
        self.written
    }

    fn count_written(&mut self, count: usize) -> usize {
        self.written = self.written.wrapping_add(count);
        count
    }

    /// A reset or a failed keepalive that no read or write has met yet.
    pub(crate) fn take_error(&self) -> Option<io::Error> {
        match &self.transport {
            Transport::Tcp(stream) => stream.take_error().ok()?,
            Transport::Unix(stream) => stream.take_error().ok()?,
            Transport::Memory(_) => None,
            Transport::Tunnel(tunnel) => tunnel.error(),
        }
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        if let (Transport::Tcp(stream), Some(watch)) = (&self.transport, &mut self.watch) {
            watch.count(stream);
        }
    }
}

impl Stream {
    pub(crate) fn session(&self) -> Option<&Session> {
        match self {
            Self::Plain(_) => None,
            Self::Tls(stream) => Some(stream.session()),
            Self::Linked(linked) => Some(linked.first()),
        }
    }

    pub(crate) fn socket(&self) -> &Socket {
        match self {
            Self::Plain(socket) => socket,
            Self::Tls(stream) => stream.get_ref(),
            Self::Linked(linked) => &linked.socket,
        }
    }

    pub(crate) fn link(&self) -> Option<&Arc<Link>> {
        match self {
            Self::Linked(linked) => Some(linked.link()),
            _ => None,
        }
    }

    /// For while nothing reads it. Says whether it is known to have failed.
    pub(crate) fn attend(&mut self, cx: &mut Context<'_>) -> bool {
        let Self::Linked(linked) = self else { return false };
        let Transport::Tunnel(tunnel) = &mut linked.socket.transport else { return false };
        tunnel.attend(cx);
        tunnel.error().is_some()
    }
}

/// Probes a silent peer after `time`, and gives up on it after about as long again.
pub(crate) fn set_keepalive(socket: &SockRef<'_>, time: Option<Duration>) -> io::Result<()> {
    let Some(time) = time else { return socket.set_keepalive(false) };
    let interval = (time / 4).max(Duration::from_secs(1));
    socket.set_tcp_keepalive(
        &TcpKeepalive::new().with_time(time).with_interval(interval).with_retries(4),
    )
}

/// Kept out of line, so that other reads don't pay for its stack.
#[cold]
#[inline(never)]
pub(crate) fn read_at_most<const BYTES: usize>(
    stream: &mut Stream,
    cx: &mut Context<'_>,
    buffer: &mut ReadBuf<'_>,
) -> Polled<()> {
    let mut space = [0; BYTES];
    let mut part = ReadBuf::new(&mut space[..BYTES.min(buffer.remaining())]);
    Pin::new(stream).poll_read(cx, &mut part).map_ok(|()| buffer.put_slice(part.filled()))
}

macro_rules! on_transport {
    ($socket:ident.$method:ident($($argument:expr),*)) => {
        match &mut $socket.transport {
            Transport::Tcp(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Unix(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Memory(stream) => Pin::new(stream).$method($($argument),*),
            Transport::Tunnel(stream) => Pin::new(&mut **stream).$method($($argument),*),
        }
    };
}

macro_rules! on_stream {
    ($stream:ident.$method:ident($($argument:expr),*)) => {
        match $stream.get_mut() {
            Stream::Plain(socket) => Pin::new(socket).$method($($argument),*),
            Stream::Tls(stream) => Pin::new(&mut **stream).$method($($argument),*),
            Stream::Linked(linked) => Pin::new(&mut linked.socket).$method($($argument),*),
        }
    };
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for Socket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        on_transport!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        on_transport!(self.poll_write(cx, bytes)).map_ok(|count| self.count_written(count))
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Polled<usize> {
        on_transport!(self.poll_write_vectored(cx, parts)).map_ok(|count| self.count_written(count))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        on_transport!(self.poll_flush(cx))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        if let Transport::Tcp(stream) = &self.transport {
            SockRef::from(stream).set_linger(None)?;
        }
        on_transport!(self.poll_shutdown(cx))
    }
}

impl AsyncRead for Stream {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        on_stream!(self.poll_read(cx, buffer))
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        on_stream!(self.poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        on_stream!(self.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        on_stream!(self.poll_shutdown(cx))
    }
}
