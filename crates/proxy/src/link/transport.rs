//! A link's byte stream, shared by HTTP/2 and by the code that changes its keys.

use std::io::{self, ErrorKind, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use qshield_tls::{LinkStream, TlsStream};
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};

use crate::io::memory;
use crate::io::socket::Socket;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// What one stream may have in flight and unread, in each direction.
pub(super) const STREAM_WINDOW: u32 = 1 << 20;
/// More than all streams' windows together, so that a stalled stream holds up no other.
pub(super) const LINK_WINDOW: u32 = 1 << 30;
/// With room for the link's own requests, and for streams whose last frames are still queued.
pub(super) const MAX_STREAMS: u32 = 512;
pub(super) const FRAME_BYTES: u32 = 64 << 10;
pub(super) const SEND_BUFFER_BYTES: usize = 256 << 10;
pub(super) const MAX_HEADER_BYTES: u32 = 16 << 10;
/// Reset streams that are remembered, so that their frames in flight are no error.
pub(super) const REMEMBERED_RESETS: usize = 16_384;
pub(super) const RESET_MEMORY: Duration = Duration::from_secs(10);
/// Frames for streams that don't exist, in a link's life. Each queues an answer.
pub(super) const MAX_STRAY_FRAMES: Option<usize> = Some(1 << 16);
/// How long the peer may take to close its side of a link that has ended well.
const LINGER: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct LinkTransport {
    stream: Arc<Mutex<LinkStream<Socket>>>,
    /// HTTP/2 takes some failures for a polite close, and loses the cause of others.
    fault: Arc<Mutex<Option<CloseReason>>>,
}

impl LinkTransport {
    pub(super) fn new(first: TlsStream<Socket>) -> Self {
        // Or a new stream's first bytes would wait behind megabytes of another's.
        first.get_ref().queue_little();
        Self { stream: Arc::new(Mutex::new(LinkStream::new(first))), fault: Arc::default() }
    }

    pub(super) fn stream(&self) -> MutexGuard<'_, LinkStream<Socket>> {
        self.stream.lock()
    }

    /// Sends what a change of keys wrote, which HTTP/2 doesn't know of. Ready once the link has
    /// left `epoch`, which only polling HTTP/2 brings about.
    pub(super) fn poll_past(
        &self,
        epoch: u64,
        cx: &mut Context<'_>,
    ) -> Poll<Result<(), CloseReason>> {
        let _ = self.poll(|stream| stream.poll_flush(cx));
        self.verdict(Ok(()))?;
        if self.stream().epoch() == epoch { Poll::Pending } else { Poll::Ready(Ok(())) }
    }

    /// Whether there are bytes that the socket has no room for.
    pub(super) fn is_blocked(&self, cx: &mut Context<'_>) -> bool {
        self.poll(|stream| stream.poll_flush(cx)).is_pending()
    }

    /// Why HTTP/2 has ended, if not by a proper close.
    pub(super) fn verdict(&self, ended: Result<(), h2::Error>) -> Result<(), CloseReason> {
        let fault = self.fault.lock().clone();
        fault.map_or_else(|| ended.map_err(|error| self.close_reason(error)), Err)
    }

    pub(super) fn close_reason(&self, error: impl std::fmt::Display) -> CloseReason {
        let lost = || Outcome::LinkLost.because(format_args!("the link broke: {error}"));
        self.fault.lock().clone().unwrap_or_else(lost)
    }

    /// Closing with bytes unread would reset the connection, and the peer could lose our last ones.
    pub(super) async fn linger(mut self) {
        let closing = async {
            self.shutdown().await?;
            tokio::io::copy(&mut self, &mut tokio::io::sink()).await
        };
        let _ = tokio::time::timeout(LINGER, closing).await;
    }

    fn poll<T>(
        &self,
        step: impl FnOnce(Pin<&mut LinkStream<Socket>>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        let polled = step(Pin::new(&mut *self.stream()));
        if let Poll::Ready(Err(error)) = &polled {
            self.fault.lock().get_or_insert_with(|| explain(error));
        }
        polled
    }
}

fn explain(error: &io::Error) -> CloseReason {
    match qshield_tls::Error::within(error) {
        Some(tls) if tls.failure != qshield_tls::Failure::Closed => tls.clone().into(),
        None if error.kind() == ErrorKind::InvalidData => Outcome::Malformed.because(error),
        _ => Outcome::LinkLost.because(format_args!("the link was cut ({error})")),
    }
}

type Polled<T> = Poll<io::Result<T>>;

impl AsyncRead for LinkTransport {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Polled<()> {
        ready!(memory::poll_room(None, cx));
        self.poll(|stream| stream.poll_read(cx, buffer))
    }
}

impl AsyncWrite for LinkTransport {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Polled<usize> {
        self.poll(|stream| stream.poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Polled<usize> {
        self.poll(|stream| stream.poll_write_vectored(cx, parts))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        self.poll(|stream| stream.poll_flush(cx))
    }

    /// A peer that has already gone makes this fail, which is harmless.
    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled<()> {
        Pin::new(&mut *self.stream()).poll_shutdown(cx).map(|_| Ok(()))
    }
}
