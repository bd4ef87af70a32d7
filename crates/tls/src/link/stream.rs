//! One stream of bytes that runs on from each TLS session into the next.

use std::io::{self, BufRead, Cursor, ErrorKind, IoSlice, Read, Write};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rustls::Connection;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use super::inbox::Inbox;
use super::succession::{Binding, PROOF_BYTES, Successor};
use crate::stream::poll_send;
use crate::{Error, Session, TlsStream};

/// The client must write nothing until it has read something, so that the server's handshake takes
/// in no part of a later record.
pub struct LinkStream<IO> {
    io: IO,
    inbox: Inbox,
    /// The session that is being read.
    present: Box<Connection>,
    session: Arc<Session>,
    epoch: u64,
    next: Option<Handover>,
    /// The last records of a session that is no longer written.
    leftover: Cursor<Vec<u8>>,
    /// Plaintext, counted afresh in each session.
    sent: u64,
    received: u64,
}

struct Handover {
    successor: Successor,
    is_written: bool,
    /// As much of the peer's seal as has come.
    seal: Vec<u8>,
}

impl<IO> LinkStream<IO> {
    pub fn new(first: TlsStream<IO>) -> Self {
        let session = Arc::new(first.session().clone());
        let (io, present) = first.into_parts();
        let (inbox, leftover) = Default::default();
        Self { io, inbox, present, session, epoch: 0, next: None, leftover, sent: 0, received: 0 }
    }

    /// The number of re-keys that are complete in both directions.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn session(&self) -> &Arc<Session> {
        &self.session
    }

    /// All that has come off the socket.
    pub fn bytes_heard(&self) -> u64 {
        self.inbox.total
    }

    pub fn get_mut(&mut self) -> &mut IO {
        &mut self.io
    }

    /// Gives back the memory that a burst of traffic took.
    pub fn rest(&mut self) {
        self.inbox.rest();
    }

    /// What ties the next session to the present one.
    pub fn binding(&self) -> Result<Binding, Error> {
        Binding::new(&self.present, self.session.clone(), self.epoch + 1)
    }

    /// The server's part: it moves to this session when the client does. With none, the client's
    /// close_notify is the end of the link.
    pub fn expect(&mut self, successor: Option<Successor>) {
        let successor = successor.filter(|one| one.epoch() == self.epoch + 1);
        self.next =
            successor.map(|successor| Handover { successor, is_written: false, seal: Vec::new() });
    }

    /// The client's part: all that it writes from now on goes in this session. A flush sends the news.
    pub fn switch_to(&mut self, successor: Successor) -> io::Result<()> {
        self.expect(Some(successor));
        self.write_in_next()
    }

    fn write_in_next(&mut self) -> io::Result<()> {
        let Some(next) = self.next.as_mut().filter(|next| !next.is_written) else { return Ok(()) };
        next.is_written = true;
        self.present.send_close_notify();
        while self.present.wants_write() {
            self.present.write_tls(self.leftover.get_mut())?;
        }
        let seal = next.successor.seal(std::mem::take(&mut self.sent));
        next.successor.connection.writer().write_all(seal.as_ref())
    }
}

fn written<'a>(present: &'a mut Connection, next: &'a mut Option<Handover>) -> &'a mut Connection {
    match next {
        Some(next) if next.is_written => &mut next.successor.connection,
        _ => present,
    }
}

impl<IO: AsyncRead + AsyncWrite + Unpin> LinkStream<IO> {
    /// After the peer's close_notify. Says whether another session follows.
    fn poll_succeed(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<bool>> {
        let Some(Handover { successor, seal, .. }) = &mut self.next else {
            return Poll::Ready(Ok(false));
        };
        loop {
            let missing = (PROOF_BYTES - seal.len()) as u64;
            match successor.connection.reader().take(missing).read_to_end(seal) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ready!(self.inbox.poll_feed(&mut self.io, &mut successor.connection, cx))?;
                }
                read => break read.map(drop)?,
            }
        }
        successor.check_seal(seal, self.received)?;
        self.write_in_next()?;
        if let Some(Handover { successor, .. }) = self.next.take() {
            (self.present, self.session) = (successor.connection, successor.session);
            (self.epoch, self.received) = (self.epoch + 1, 0);
        }
        Poll::Ready(Ok(true))
    }

    fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let drained = (|| {
            while let unsent @ [_, ..] = self.leftover.fill_buf()? {
                match ready!(Pin::new(&mut self.io).poll_write(cx, unsent))? {
                    0 => return Poll::Ready(Err(ErrorKind::WriteZero.into())),
                    count => self.leftover.consume(count),
                }
            }
            self.leftover = Cursor::default();
            poll_send(&mut self.io, written(&mut self.present, &mut self.next), cx)
        })();
        if drained.is_pending() {
            self.inbox.read_ahead(&mut self.io, cx);
        }
        drained
    }
}

impl<IO: AsyncRead + AsyncWrite + Unpin> AsyncRead for LinkStream<IO> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        loop {
            let mut reader = this.present.reader();
            match reader.fill_buf() {
                Ok([]) => {
                    if !ready!(this.poll_succeed(cx))? {
                        return Poll::Ready(Ok(()));
                    }
                }
                Ok(plain) => {
                    let count = plain.len().min(buffer.remaining());
                    buffer.put_slice(&plain[..count]);
                    reader.consume(count);
                    this.received += count as u64;
                    return Poll::Ready(Ok(()));
                }
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ready!(this.inbox.poll_feed(&mut this.io, &mut this.present, cx))?;
                }
                Err(error) => return Poll::Ready(Err(error)),
            }
        }
    }
}

impl<IO: AsyncRead + AsyncWrite + Unpin> AsyncWrite for LinkStream<IO> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    /// Takes all of it, once what it took before is out. The caller bounds the size.
    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        parts: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let this = self.get_mut();
        ready!(this.poll_drain(cx))?;
        let count = written(&mut this.present, &mut this.next).writer().write_vectored(parts)?;
        this.sent += count as u64;
        Poll::Ready(Ok(count))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_drain(cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        written(&mut this.present, &mut this.next).send_close_notify();
        ready!(this.poll_drain(cx))?;
        Pin::new(&mut this.io).poll_shutdown(cx)
    }
}
