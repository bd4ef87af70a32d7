//! A client's stream, as it is lent to hyper.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use crate::http::forward::interim::Queue;
use crate::io::memory::{self, Account, Charge};
use crate::io::socket::{Stream, read_at_most};
use crate::upstream::http_pool::MAX_BUFFER_BYTES;

/// A refused client may be in mid-upload. Closing at once would reset it before it read why.
const LINGER_TIME: Duration = Duration::from_secs(1);
/// While memory is short, a connection reads this much in a turn. One full read could open 100 streams.
const SHORT_READ_BYTES: usize = 256;

pub(super) struct ClientIo {
    pub(super) stream: Stream,
    activity: Arc<Mutex<Activity>>,
    linger: Option<Pin<Box<Sleep>>>,
    unsent: Charge,
    is_blocked: bool,
    has_had_turn: bool,
    /// HTTP/1.1 interim responses, and those of them that are being written.
    interims: Arc<Queue<u8>>,
    started: Vec<u8>,
}

#[derive(Clone, Copy)]
pub(super) struct Activity {
    /// Read from the client, and written to it.
    pub(super) bytes: (u64, u64),
    pub(super) last_moved: Instant,
    /// The socket has no room for what is to be written.
    pub(super) is_blocked: bool,
}

impl ClientIo {
    pub(super) fn new(
        stream: Stream,
        account: &Arc<Account>,
        interims: Arc<Queue<u8>>,
    ) -> (Self, Arc<Mutex<Activity>>) {
        let activity = Arc::new(Mutex::new(Activity {
            bytes: (0, 0),
            last_moved: Instant::now(),
            is_blocked: false,
        }));
        let (unsent, is_blocked, has_had_turn) = (account.charge(0), false, false);
        (
            Self {
                stream,
                activity: activity.clone(),
                linger: None,
                unsent,
                is_blocked,
                has_had_turn,
                interims,
                started: Vec::new(),
            },
            activity,
        )
    }

    fn note_blocked<T>(&mut self, write: Poll<T>) -> Poll<T> {
        if self.is_blocked != write.is_pending() {
            self.is_blocked = write.is_pending();
            self.activity.lock().is_blocked = self.is_blocked;
            // hyper's buffer and TLS's.
            self.unsent.set(if self.is_blocked { 2 * MAX_BUFFER_BYTES } else { 0 });
        }
        write
    }

    fn poll_write_interims(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.started.is_empty() {
            let write = Pin::new(&mut self.stream).poll_write(cx, &self.started);
            let written = ready!(self.note_blocked(write))?;
            if written == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            self.count(0, written);
            self.started.drain(..written);
        }
        Poll::Ready(Ok(()))
    }

    /// hyper reads all that it can before it starts the requests, and only they are charged.
    fn poll_read_little(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        ready!(memory::poll_room(Some(self.unsent.account()), cx));
        if std::mem::take(&mut self.has_had_turn) {
            let _ = pin!(tokio::task::yield_now()).poll(cx);
            return Poll::Pending;
        }
        let read = read_at_most::<SHORT_READ_BYTES>(&mut self.stream, cx, buffer);
        self.has_had_turn = read.is_ready();
        read
    }

    fn count(&self, read: usize, written: usize) {
        let mut activity = self.activity.lock();
        let bytes = (activity.bytes.0 + read as u64, activity.bytes.1 + written as u64);
        *activity = Activity { bytes, last_moved: Instant::now(), ..*activity };
    }
}

impl AsyncRead for ClientIo {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let before = buffer.filled().len();
        let read = match memory::is_short() {
            true => self.poll_read_little(cx, buffer),
            false => Pin::new(&mut self.stream).poll_read(cx, buffer),
        };
        read.map_ok(|()| self.count(buffer.filled().len() - before, 0))
    }
}

impl AsyncWrite for ClientIo {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.poll_write_interims(cx))?;
        let write = Pin::new(&mut self.stream).poll_write(cx, bytes);
        let written = ready!(self.note_blocked(write))?;
        self.count(0, written);
        Poll::Ready(Ok(written))
    }

    /// hyper flushes only once it has written all that it holds, so interim responses can go between.
    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut interims = self.interims.take();
        self.started.append(&mut interims);
        ready!(self.poll_write_interims(cx))?;
        let flush = Pin::new(&mut self.stream).poll_flush(cx);
        self.note_blocked(flush)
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
