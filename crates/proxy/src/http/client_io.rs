//! The client's and the upstream's streams, as they are lent to hyper.

use std::io;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::io::socket::Stream;
use crate::lock;

/// A refused client may be in mid-upload. Closing at once would reset it before it read why.
const LINGER_TIME: Duration = Duration::from_secs(1);

pub(crate) struct ClientIo {
    pub(crate) stream: Stream,
    activity: Arc<Mutex<Activity>>,
    linger: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy)]
pub(crate) struct Activity {
    /// Read from the client, and written to it.
    pub(crate) bytes: (u64, u64),
    pub(crate) last_moved: Instant,
}

impl ClientIo {
    pub(crate) fn new(stream: Stream) -> (Self, Arc<Mutex<Activity>>) {
        let activity = Arc::new(Mutex::new(Activity { bytes: (0, 0), last_moved: Instant::now() }));
        (Self { stream, activity: activity.clone(), linger: None }, activity)
    }

    fn count(&self, read: usize, written: usize) {
        let mut activity = lock(&self.activity);
        let bytes = (activity.bytes.0 + read as u64, activity.bytes.1 + written as u64);
        *activity = Activity { bytes, last_moved: Instant::now() };
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = Pin::new(&mut self.stream).poll_read(cx, buffer);
        read.map_ok(|()| self.count(buffer.filled().len() - before, 0))
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes))?;
        self.count(0, written);
        Poll::Ready(Ok(written))
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { stream, linger, .. } = self.get_mut();
        if linger.is_none() {
            ready!(Pin::new(&mut *stream).poll_shutdown(cx))?;
        }
        let timer = linger.get_or_insert_with(|| Box::pin(sleep(LINGER_TIME)));
        let mut discarded = [0; 16 << 10];
        while timer.as_mut().poll(cx).is_pending() {
            let mut discarded = ReadBuf::new(&mut discarded);
            if ready!(Pin::new(&mut *stream).poll_read(cx, &mut discarded)).is_err()
                || discarded.filled().is_empty()
            {
                break;
            }
        }
        Poll::Ready(Ok(()))
    }
}

/// A service may answer and close while the request is still being sent. A failed write is kept
/// back until that answer has been read.
pub(crate) struct UpstreamIo {
    pub(crate) stream: Stream,
    write_failure: Option<io::ErrorKind>,
}

impl UpstreamIo {
    pub(crate) fn new(stream: Stream) -> Self {
        Self { stream, write_failure: None }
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
        ready!(Pin::new(&mut self.stream).poll_read(cx, buffer))?;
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
