//! An HTTP upstream's stream, as it is lent to hyper.

use std::io;
use std::pin::Pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::interim::InterimWatch;
use crate::io::memory::{self, Account};
use crate::io::socket::{Stream, read_at_most};

/// The response data that may wait for one client's connection before its responses are slowed.
const MAX_UNSENT_BYTES: usize = 4 << 20;
/// hyper sizes its buffers by the reads before, so this keeps a slowed response's small.
const SLOWED_READ_BYTES: usize = 8 << 10;

/// A client's connection, as the upstreams that send to it see it.
pub(crate) struct Downstream {
    pub(crate) account: Arc<Account>,
    /// Bytes of response bodies.
    pub(crate) unsent: AtomicUsize,
    pub(crate) sent: AtomicUsize,
}

/// Whose request a connection has now. It stays empty on one that clients share.
pub(super) type Reader = Arc<Mutex<Requester>>;

#[derive(Default)]
pub(super) struct Requester {
    pub(super) client: Weak<Downstream>,
    /// Taken by the first read after the request.
    pub(super) interims: Option<InterimWatch>,
}

impl Downstream {
    pub(crate) fn is_behind(&self) -> bool {
        self.unsent.load(Ordering::Relaxed) > MAX_UNSENT_BYTES
    }
}

/// A service may answer and close while the request is still being sent. A failed write is kept
/// back until that answer has been read.
pub(crate) struct UpstreamIo {
    pub(crate) stream: Stream,
    write_failure: Option<io::ErrorKind>,
    reader: Reader,
    interims: Option<InterimWatch>,
}

impl UpstreamIo {
    pub(super) fn new(stream: Stream, reader: Reader) -> Self {
        Self { stream, write_failure: None, reader, interims: None }
    }

    fn unless_gone<T>(
        &mut self,
        as_if: T,
        write: impl FnOnce(Pin<&mut Stream>) -> Poll<io::Result<T>>,
    ) -> Poll<io::Result<T>> {
        use io::ErrorKind::{BrokenPipe, ConnectionReset};
        if self.write_failure.is_none() {
            match ready!(write(Pin::new(&mut self.stream))) {
                Err(error) if matches!(error.kind(), BrokenPipe | ConnectionReset) => {
                    self.write_failure = Some(error.kind())
                }
                done => return Poll::Ready(done),
            }
        }
        Poll::Ready(Ok(as_if))
    }
}

impl AsyncRead for UpstreamIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let (reader, interims) = {
            let mut requester = self.reader.lock();
            (requester.client.upgrade(), requester.interims.take())
        };
        self.interims = interims.or(self.interims.take());
        ready!(memory::poll_room(reader.as_ref().map(|reader| &*reader.account), cx));
        if reader.is_some_and(|reader| reader.is_behind()) {
            ready!(read_at_most::<SLOWED_READ_BYTES>(&mut self.stream, cx, buffer))?;
        } else {
            ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
        }
        self.interims = self.interims.take().and_then(|it| it.after(&buffer.filled()[before..]));
        // The write used up the socket's error, so the end would look clean.
        let failure = self.write_failure.filter(|_| buffer.filled().len() == before);
        Poll::Ready(failure.map_or(Ok(()), |kind| Err(kind.into())))
    }
}

impl AsyncWrite for UpstreamIo {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_mut().unless_gone(bytes.len(), |stream| stream.poll_write(cx, bytes))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_gone((), |stream| stream.poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().unless_gone((), |stream| stream.poll_shutdown(cx))
    }
}
