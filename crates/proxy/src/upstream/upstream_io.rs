//! An HTTP/1 upstream's stream, as it is lent to hyper.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::io::socket::Stream;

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
