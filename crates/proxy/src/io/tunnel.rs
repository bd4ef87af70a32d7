//! One stream of a link, which behaves as a TCP socket does.

use std::collections::VecDeque;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes};
use h2::client::ResponseFuture;
use h2::{Reason, RecvStream, SendStream};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::futures::OwnedNotified;

use super::link_request::reason_in;
use crate::tracker::{Tracked, Tracker};

/// How long what was written before an abort may take to get onto the link.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

/// It resets the far end when dropped, unless both directions had ended.
pub(crate) struct Tunnel {
    incoming: Incoming,
    /// Taken off the link while nobody was reading. The stream's window bounds it.
    backlog: VecDeque<u8>,
    /// Comes after the backlog.
    frame: Bytes,
    /// Taken only by `drop`.
    outgoing: Option<SendStream<Bytes>>,
    is_shut_down: bool,
    /// The chunks that haven't left yet.
    queued: Tracker,
    fault: Option<String>,
}

enum Incoming {
    /// With a signal for when the link goes silent first.
    Unanswered(ResponseFuture, Pin<Box<OwnedNotified>>),
    Open(RecvStream),
    Ended,
    Failed,
}

struct Chunk {
    bytes: Box<[u8]>,
    _queued: Tracked,
}

impl AsRef<[u8]> for Chunk {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Tunnel {
    /// It takes writes before the answer comes.
    pub(crate) fn asked(
        outgoing: SendStream<Bytes>,
        answer: ResponseFuture,
        silence: OwnedNotified,
    ) -> Self {
        Self::new(outgoing, Incoming::Unanswered(answer, Box::pin(silence)))
    }

    pub(crate) fn answered(outgoing: SendStream<Bytes>, incoming: RecvStream) -> Self {
        Self::new(outgoing, Incoming::Open(incoming))
    }

    fn new(outgoing: SendStream<Bytes>, incoming: Incoming) -> Self {
        let (backlog, frame, queued) = Default::default();
        let outgoing = Some(outgoing);
        Self { incoming, backlog, frame, outgoing, is_shut_down: false, queued, fault: None }
    }

    /// Waits until the link's server has taken the stream. It may be cancelled and called again.
    pub(crate) async fn accepted(&mut self) -> io::Result<()> {
        std::future::poll_fn(|cx| {
            if matches!(self.incoming, Incoming::Unanswered(..)) {
                let _ = self.poll_frame(cx);
            }
            match self.incoming {
                Incoming::Unanswered(..) => Poll::Pending,
                _ => Poll::Ready(self.error().map_or(Ok(()), Err)),
            }
        })
        .await
    }

    /// Stands in for a reader: packs small frames together, and notices a reset.
    pub(crate) fn attend(&mut self, cx: &mut Context<'_>) {
        loop {
            self.backlog.extend(&*std::mem::take(&mut self.frame));
            if self.poll_frame(cx) != Poll::Ready(true) {
                break;
            }
        }
        if let (Incoming::Ended, None, Some(outgoing)) =
            (&self.incoming, &self.fault, &mut self.outgoing)
            && let Poll::Ready(reset) = outgoing.poll_reset(cx)
        {
            self.fault = Some(explain(&reset.map_or_else(|error| error, h2::Error::from)));
        }
    }

    pub(crate) async fn attending<T>(&mut self, wait: impl Future<Output = T>) -> T {
        let mut wait = std::pin::pin!(wait);
        std::future::poll_fn(|cx| {
            self.attend(cx);
            wait.as_mut().poll(cx)
        })
        .await
    }

    /// What it has taken off the link for a reader that isn't there.
    pub(crate) fn backlog_bytes(&self) -> usize {
        self.backlog.capacity()
    }

    /// As with TCP, a reset after a proper end is a broken pipe.
    pub(crate) fn error(&self) -> Option<io::Error> {
        let kind = match self.incoming {
            Incoming::Ended => ErrorKind::BrokenPipe,
            _ => ErrorKind::ConnectionReset,
        };
        Some(io::Error::new(kind, self.fault.clone()?))
    }

    /// Fills `frame`, or says that no more will come.
    fn poll_frame(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        loop {
            let next = match &mut self.incoming {
                Incoming::Unanswered(answer, silence) => match Pin::new(answer).poll(cx) {
                    Poll::Ready(Ok(answer)) if answer.status().is_success() => {
                        Ok(Incoming::Open(answer.into_body()))
                    }
                    Poll::Ready(Ok(refusal)) => Err(reason_in(refusal.headers())),
                    Poll::Ready(Err(error)) => Err(explain(&error)),
                    Poll::Pending => {
                        ready!(silence.as_mut().poll(cx));
                        Err("the link fell silent before the stream was answered".to_owned())
                    }
                },
                Incoming::Open(incoming) => match ready!(incoming.poll_data(cx)) {
                    Some(Ok(frame)) => {
                        self.frame = frame;
                        return Poll::Ready(true);
                    }
                    Some(Err(error)) => Err(explain(&error)),
                    None => Ok(Incoming::Ended),
                },
                Incoming::Ended | Incoming::Failed => return Poll::Ready(false),
            };
            self.incoming = next.unwrap_or_else(|fault| {
                self.fault = Some(fault);
                Incoming::Failed
            });
        }
    }

    fn outgoing(&mut self) -> io::Result<&mut SendStream<Bytes>> {
        match self.error() {
            Some(error) => Err(error),
            None => self.outgoing.as_mut().ok_or_else(|| ErrorKind::NotConnected.into()),
        }
    }
}

fn explain(error: &h2::Error) -> String {
    match error.is_io() || error.is_go_away() {
        true => format!("the link was lost: {error}"),
        false => "the stream was reset at the link's other end".to_owned(),
    }
}

fn broken(error: h2::Error) -> io::Error {
    io::Error::new(ErrorKind::BrokenPipe, explain(&error))
}

impl AsyncRead for Tunnel {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if self.backlog.is_empty() {
            self.backlog = VecDeque::new();
            while self.frame.is_empty() {
                if !ready!(self.poll_frame(cx)) {
                    let failed = matches!(self.incoming, Incoming::Failed);
                    return Poll::Ready(self.error().filter(|_| failed).map_or(Ok(()), Err));
                }
            }
        }
        let this = &mut *self;
        let mut unread = (&mut this.backlog).chain(&mut this.frame);
        let count = unread.chunk().len().min(buffer.remaining());
        buffer.put_slice(&unread.chunk()[..count]);
        unread.advance(count);
        if this.frame.is_empty() {
            // Even an empty slice keeps the link's read buffer from being reused.
            this.frame = Bytes::new();
        }
        if let Incoming::Open(incoming) = &mut this.incoming {
            let _ = incoming.flow_control().release_capacity(count);
        }
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for Tunnel {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        if bytes.is_empty() {
            return Poll::Ready(Ok(0));
        }
        let _queued = self.queued.track();
        let outgoing = self.outgoing()?;
        outgoing.reserve_capacity(bytes.len());
        while outgoing.capacity() == 0 {
            let closed = || Err(Reason::STREAM_CLOSED.into());
            ready!(outgoing.poll_capacity(cx)).unwrap_or_else(closed).map_err(broken)?;
        }
        let count = outgoing.capacity().min(bytes.len());
        let chunk = Bytes::from_owner(Chunk { bytes: bytes[..count].into(), _queued });
        Poll::Ready(outgoing.send_data(chunk, false).map(|()| count).map_err(broken))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        if !std::mem::replace(&mut self.is_shut_down, true) {
            self.outgoing()?.send_data(Bytes::new(), true).map_err(broken)?;
        }
        Poll::Ready(Ok(()))
    }
}

impl Drop for Tunnel {
    fn drop(&mut self) {
        let is_whole = self.is_shut_down && matches!(self.incoming, Incoming::Ended);
        let Some(mut outgoing) = self.outgoing.take().filter(|_| !is_whole) else { return };
        // A reset throws away what is queued, such as the error message before it.
        match tokio::runtime::Handle::try_current().ok().filter(|_| !self.queued.is_empty()) {
            None => outgoing.send_reset(Reason::CONNECT_ERROR),
            Some(runtime) => {
                let queued = self.queued.clone();
                runtime.spawn(async move {
                    let _ = tokio::time::timeout(FLUSH_TIMEOUT, queued.emptied()).await;
                    outgoing.send_reset(Reason::CONNECT_ERROR);
                });
            }
        }
    }
}
