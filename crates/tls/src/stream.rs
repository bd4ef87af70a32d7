//! A TLS connection as an asynchronous stream that holds no large buffer while idle.

use std::future::poll_fn;
use std::io::{self, BufRead, ErrorKind, IoSlice, Read, Write};
use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use rustls::{Connection, HandshakeKind};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf, copy, sink};
use tokio::time::timeout;

use crate::offload::{SERVER_SIGNING_TIMEOUT, Signing, run_step};
use crate::{Error, Session, Version};

/// The most that one write encrypts, and so the most that a stalled peer can make us hold.
const MAX_WRITE_BYTES: usize = 256 << 10;
/// h2 may ask for a frame's last few bytes. A whole record read through those is thousands of system calls.
const LEAST_IN_PLACE_BYTES: usize = 4 << 10;
/// The most of a refused peer's flight that is read and thrown away.
const LINGER_BYTES: u64 = 128 << 10;
const LINGER_TIME: Duration = Duration::from_secs(1);

/// An established connection. A read gives end-of-file only after the peer's close_notify, and
/// shutting it down closes the sending direction alone.
pub struct TlsStream<IO> {
    io: IO,
    /// Boxed from the start, or each step of a handshake would copy it.
    connection: Box<Connection>,
    session: Session,
    /// The handshake's last flight goes with the first write, which saves a packet, or else as soon as
    /// a read must wait.
    holds_last_flight: bool,
}

impl<IO> TlsStream<IO> {
    pub(crate) fn new(io: IO, mut connection: Box<Connection>, session: Session) -> Self {
        connection.set_buffer_limit(None);
        Self { io, holds_last_flight: connection.wants_write(), connection, session }
    }

    pub fn session(&self) -> &Session {
        &self.session
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    pub(crate) fn into_parts(self) -> (IO, Box<Connection>) {
        (self.io, self.connection)
    }

    pub fn get_ref(&self) -> &IO {
        &self.io
    }

    pub fn io_mut(&mut self) -> &mut IO {
        &mut self.io
    }

    pub fn alpn(&self) -> Option<&[u8]> {
        self.connection.alpn_protocol()
    }

    /// A value that only this connection's two ends can compute. TLS 1.2 gets none, since a party
    /// in the middle could give two of its connections the same one.
    pub fn exporter(&self, label: &[u8]) -> Option<[u8; 32]> {
        let exported = self.connection.export_keying_material([0; 32], label, None).ok();
        exported.filter(|_| self.session.version() == Version::Tls13)
    }

    /// Replaces `wire` with as much of its plaintext as fits, and gives that length.
    ///
    /// rustls reads only 4 KiB at a time, so feeding it from memory saves most system calls. Its
    /// queue takes one record, which is as far as plaintext can run ahead of the bytes consumed.
    fn decrypt_in_place(&mut self, wire: &mut [u8]) -> io::Result<usize> {
        let (mut consumed, mut produced) = (0, 0);
        while consumed < wire.len() {
            let taken = self.connection.read_tls(&mut &wire[consumed..])?;
            consumed += taken;
            // rustls keeps an error, and the next read reports it after the good bytes.
            if taken == 0 || self.connection.process_new_packets().is_err() {
                break;
            }
            produced += self.connection.reader().read(&mut wire[produced..consumed]).unwrap_or(0);
        }
        Ok(produced)
    }

    /// Moves rustls's queued plaintext. `Read` would need all of `buffer` zeroed first, at every poll.
    fn take_plaintext(&mut self, buffer: &mut ReadBuf<'_>) -> io::Result<()> {
        let mut reader = self.connection.reader();
        while buffer.remaining() > 0
            && let queued @ [_, ..] = reader.fill_buf()?
        {
            let count = queued.len().min(buffer.remaining());
            buffer.put_slice(&queued[..count]);
            reader.consume(count);
        }
        Ok(())
    }
}

impl<IO: AsyncRead + Unpin> TlsStream<IO> {
    /// Reads from the peer once. Plaintext goes to `buffer`, or stays in rustls's queue.
    fn poll_receive(
        &mut self,
        buffer: &mut ReadBuf<'_>,
        cx: &mut Context<'_>,
    ) -> Poll<io::Result<()>> {
        let cut = || {
            io::Error::new(ErrorKind::UnexpectedEof, "the TLS stream ended without close_notify")
        };
        if buffer.remaining() < LEAST_IN_PLACE_BYTES {
            let read = self.connection.read_tls(&mut Polled { io: &mut self.io, cx });
            if ready!(pending_if_blocked(read))? == 0 {
                return Poll::Ready(Err(cut()));
            }
            let _kept_by_rustls = self.connection.process_new_packets();
            return Poll::Ready(Ok(()));
        }
        let start = buffer.filled().len();
        if Pin::new(&mut self.io).poll_read(cx, buffer)?.is_pending() {
            // An attempt to read is what makes rustls shrink its buffer.
            let _ = self.connection.read_tls(&mut Blocked);
            return Poll::Pending;
        }
        let produced = match &mut buffer.filled_mut()[start..] {
            [] => Err(cut()),
            wire => self.decrypt_in_place(wire),
        };
        buffer.set_filled(start + produced.as_ref().unwrap_or(&0));
        Poll::Ready(produced.map(drop))
    }
}

/// Runs a handshake to its end, and says whether it took a HelloRetryRequest. The last flight is
/// left unsent, so that a peer that is refused after all gets no ticket.
///
/// `wait_for_turn` comes before the work on what the peer sends. One turn covers all that has arrived.
pub(crate) async fn handshake<IO: AsyncRead + AsyncWrite + Unpin, Turn: Future<Output = ()>>(
    io: &mut IO,
    mut connection: Box<Connection>,
    signing: Signing,
    wait_for_turn: impl Fn(&Connection) -> Option<Turn>,
) -> Result<(Box<Connection>, bool), Error> {
    let (mut retried, mut has_turn) = (false, false);
    loop {
        // A server has signed by the time that the group is settled. A client signs last.
        let is_client = matches!(*connection, Connection::Client(_));
        // Giving up at the client would waste the signature that its server has made.
        let time_limit = if is_client { Duration::MAX } else { SERVER_SIGNING_TIMEOUT };
        let may_sign = is_client || connection.negotiated_key_exchange_group().is_none();
        let processed;
        (processed, connection) =
            run_step(if may_sign { signing } else { Signing::Quick }, time_limit, move || {
                (connection.process_new_packets(), connection)
            })
            .await?;
        if let Err(error) = processed {
            let has_alert = connection.wants_write();
            let _ = poll_fn(|cx| poll_send(io, &mut connection, cx)).await;
            let _ = io.shutdown().await;
            if has_alert {
                // The peer may be in mid-flight. Closing now would reset it before it read why.
                let mut rest = io.take(LINGER_BYTES);
                let _ = timeout(LINGER_TIME, Box::pin(copy(&mut rest, &mut sink()))).await;
            }
            return Err(error.into());
        }
        // Resumption overwrites this, so look at every step.
        retried |= connection.handshake_kind() == Some(HandshakeKind::FullWithHelloRetryRequest);
        if !connection.is_handshaking() {
            return Ok((connection, retried));
        }
        poll_fn(|cx| poll_send(io, &mut connection, cx)).await?;
        let received = poll_fn(|cx| {
            let read = pending_if_blocked(connection.read_tls(&mut Polled { io, cx }));
            has_turn &= read.is_ready();
            read
        });
        if received.await? == 0 {
            return Err(io::Error::from(ErrorKind::UnexpectedEof).into());
        }
        if let Some(turn) = wait_for_turn(&connection).filter(|_| !has_turn) {
            turn.await;
            has_turn = true;
        }
    }
}

pub(crate) fn poll_send<IO: AsyncWrite + Unpin>(
    io: &mut IO,
    connection: &mut Connection,
    cx: &mut Context<'_>,
) -> Poll<io::Result<()>> {
    while connection.wants_write() {
        if ready!(pending_if_blocked(connection.write_tls(&mut Polled { io, cx })))? == 0 {
            return Poll::Ready(Err(ErrorKind::WriteZero.into()));
        }
    }
    Pin::new(io).poll_flush(cx)
}

impl<IO: AsyncRead + AsyncWrite + Unpin> AsyncRead for TlsStream<IO> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        let start = buffer.filled().len();
        loop {
            match this.take_plaintext(buffer) {
                _ if buffer.filled().len() > start => return Poll::Ready(Ok(())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                ended => return Poll::Ready(ended),
            }
            if let Err(error) = this.connection.process_new_packets() {
                let _ = poll_send(&mut this.io, &mut this.connection, cx);
                return Poll::Ready(Err(io::Error::new(
                    ErrorKind::InvalidData,
                    Error::from(error),
                )));
            }

            let had_unsent = this.connection.wants_write();
            let received = this.poll_receive(buffer, cx);
            if received.is_pending() && this.holds_last_flight {
                ready!(poll_send(&mut this.io, &mut this.connection, cx))?;
                this.holds_last_flight = false;
            }
            ready!(received)?;
            // A peer that asks to renegotiate waits for the refusal, and no write may come to carry it.
            if !had_unsent && this.connection.wants_write() {
                let _ = poll_send(&mut this.io, &mut this.connection, cx);
            }
        }
    }
}

impl<IO: AsyncWrite + Unpin> AsyncWrite for TlsStream<IO> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let Self { io, connection, holds_last_flight, .. } = self.get_mut();
        if !std::mem::take(holds_last_flight) {
            ready!(poll_send(io, connection, cx))?;
        }
        let count = connection.writer().write(&bytes[..bytes.len().min(MAX_WRITE_BYTES)])?;
        let _ = poll_send(io, connection, cx)?;
        Poll::Ready(Ok(count))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { io, connection, .. } = self.get_mut();
        poll_send(io, connection, cx)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        let Self { io, connection, .. } = self.get_mut();
        connection.send_close_notify();
        ready!(poll_send(io, connection, cx))?;
        Pin::new(io).poll_shutdown(cx)
    }
}

/// An asynchronous stream as the non-blocking one that rustls expects.
pub(crate) struct Polled<'a, 'b, IO> {
    pub(crate) io: &'a mut IO,
    pub(crate) cx: &'a mut Context<'b>,
}

impl<IO: AsyncRead + Unpin> Read for Polled<'_, '_, IO> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut buffer = ReadBuf::new(buffer);
        blocked_if_pending(Pin::new(&mut *self.io).poll_read(self.cx, &mut buffer))?;
        Ok(buffer.filled().len())
    }
}

impl<IO: AsyncWrite + Unpin> Write for Polled<'_, '_, IO> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        blocked_if_pending(Pin::new(&mut *self.io).poll_write(self.cx, bytes))
    }

    fn write_vectored(&mut self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        // `send` is cheaper than `writev`, which goes through the kernel's file layer.
        if let [only] = parts {
            return self.write(only);
        }
        blocked_if_pending(Pin::new(&mut *self.io).poll_write_vectored(self.cx, parts))
    }

    fn flush(&mut self) -> io::Result<()> {
        blocked_if_pending(Pin::new(&mut *self.io).poll_flush(self.cx))
    }
}

struct Blocked;

impl Read for Blocked {
    fn read(&mut self, _buffer: &mut [u8]) -> io::Result<usize> {
        Err(ErrorKind::WouldBlock.into())
    }
}

fn blocked_if_pending<T>(poll: Poll<io::Result<T>>) -> io::Result<T> {
    match poll {
        Poll::Ready(result) => result,
        Poll::Pending => Err(ErrorKind::WouldBlock.into()),
    }
}

pub(crate) fn pending_if_blocked<T>(result: io::Result<T>) -> Poll<io::Result<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => Poll::Pending,
        result => Poll::Ready(result),
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::SystemTime;

    use qshield_crypto::algorithm::ML_DSA_44;
    use qshield_pki::{Authority, TrustStore, Usage};
    use tokio::io::{duplex, join, split};

    use super::*;
    use crate::{Client, ClientSettings, Hello, Policy, Server, ServerSettings};

    struct Counted<R>(R, usize);

    impl<R: AsyncRead + Unpin> AsyncRead for Counted<R> {
        fn poll_read(
            mut self: Pin<&mut Self>,
            cx: &mut Context<'_>,
            buffer: &mut ReadBuf<'_>,
        ) -> Poll<io::Result<()>> {
            Pin::new(&mut self.0).poll_read(cx, buffer).map_ok(|()| self.1 += 1)
        }
    }

    fn pair() -> (Server, Client) {
        let validity = SystemTime::now()..SystemTime::now() + Duration::from_hours(1);
        let root = Authority::root(&ML_DSA_44, "Root", validity.clone()).unwrap();
        let leaf = root.issue(&["a.test".parse().unwrap()], Usage::Server, validity).unwrap();
        let (policy, resumption) = (Arc::new(Policy::default()), false);
        let server = ServerSettings {
            policy: policy.clone(),
            credentials: vec![leaf],
            client_auth: None,
            resumption,
            alpn: Vec::new(),
        };
        let client = ClientSettings {
            policy,
            trust: TrustStore::of("test", [root.certificate().clone()]).into(),
            server_name: "a.test".try_into().unwrap(),
            credentials: Vec::new(),
            resumption,
            alpn: Vec::new(),
            follows_fleet: false,
        };
        (
            Server::new(server, &mut Vec::new()).unwrap(),
            Client::new(client, &mut Vec::new()).unwrap(),
        )
    }

    #[tokio::test]
    async fn a_small_buffer_takes_few_reads_and_tells_an_end_from_a_cut() {
        let ((server, client), sent) = (pair(), Vec::from_iter((0..=250).cycle().take(40_000)));
        for (sizes, is_cut) in [(&[7][..], false), (&[7], true), (&[7, 5000, 300], false)] {
            let (near, far) = duplex(1 << 20);
            let (from, to) = split(near);
            let serving = async {
                let mut stream = server.accept(Hello::read(far, &[]).await.unwrap()).await.unwrap();
                stream.write_all(&sent).await.unwrap();
                if !is_cut {
                    stream.shutdown().await.unwrap();
                }
            };
            let mut stream =
                tokio::join!(serving, client.connect(join(Counted(from, 0), to))).1.unwrap();
            let (mut received, mut buffer) = (Vec::new(), [0; 5000]);
            for size in sizes.iter().cycle() {
                match stream.read(&mut buffer[..*size]).await {
                    Ok(count @ 1..) => received.extend_from_slice(&buffer[..count]),
                    end => {
                        assert_eq!(end.is_err(), is_cut);
                        break;
                    }
                }
            }
            assert!(received == sent);
            assert!(stream.get_ref().reader().1 < 20, "{} reads", stream.get_ref().reader().1);
        }
    }
}
