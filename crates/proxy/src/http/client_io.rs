//! A client's stream, as it is lent to hyper.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::io::socket::Stream;

/// A refused client may be in mid-upload. Closing at once would reset it before it read why.
const LINGER_TIME: Duration = Duration::from_secs(1);

pub(super) struct ClientIo {
    pub(super) stream: Stream,
    activity: Arc<Mutex<Activity>>,
    linger: Option<Pin<Box<Sleep>>>,
}

#[derive(Clone, Copy)]
pub(super) struct Activity {
    /// Read from the client, and written to it.
    pub(super) bytes: (u64, u64),
    pub(super) last_moved: Instant,
}

impl ClientIo {
    pub(super) fn new(stream: Stream) -> (Self, Arc<Mutex<Activity>>) {
        let activity = Arc::new(Mutex::new(Activity { bytes: (0, 0), last_moved: Instant::now() }));
        (Self { stream, activity: activity.clone(), linger: None }, activity)
    }

    fn count(&self, read: usize, written: usize) {
        let mut activity = self.activity.lock();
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
