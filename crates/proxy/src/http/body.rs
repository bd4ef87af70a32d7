//! Bodies on their way through, a frame at a time.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use qshield_net::BoxError;

use super::backlog::{Backlog, Chunk};
use super::exchange::{Exchange, Sending};
use super::headers;
use crate::io::memory::Charge;
use crate::telemetry::outcome::{Outcome, cause};
use crate::upstream::http_pool::{MAX_BUFFER_BYTES, STREAM_WINDOW};

/// A request's body. It ends with the answer, or a service that stopped reading would keep the request
/// open for ever.
pub(super) struct Upload {
    source: Incoming,
    exchange: Weak<Exchange>,
    /// For what hyper may have buffered, unless it is known to have nothing.
    unread: Charge,
}

/// The upstream's answer, or our own.
pub(super) struct Download {
    source: Either<Incoming, Full<Bytes>>,
    exchange: Arc<Exchange>,
    backlog: Arc<Backlog>,
}

impl Upload {
    pub(super) fn new(source: Incoming, exchange: &Arc<Exchange>) -> Self {
        let unread = exchange.connection.downstream.account.charge(most_unread(&source));
        Self { source, exchange: Arc::downgrade(exchange), unread }
    }
}

impl Download {
    pub(super) fn new(source: Either<Incoming, Full<Bytes>>, exchange: Arc<Exchange>) -> Self {
        Self { source, backlog: Backlog::new(exchange.connection.downstream.clone()), exchange }
    }
}

fn most_unread(body: &Incoming) -> usize {
    let buffers = u64::from(STREAM_WINDOW) + MAX_BUFFER_BYTES as u64;
    body.size_hint().upper().map_or(buffers, |left| left.min(buffers)) as usize
}

impl Body for Upload {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let Self { source, exchange, unread } = self.get_mut();
        let Some(exchange) = exchange.upgrade() else {
            return Poll::Ready(Some(Err("the answer ended before the request did".into())));
        };
        let Poll::Ready(frame) = Pin::new(&mut *source).poll_frame(cx) else {
            exchange.set_sending(Sending::AwaitsClient);
            unread.set(0);
            return Poll::Pending;
        };
        unread.set(most_unread(source));
        let mut frame = frame.map(|frame| frame.map_err(BoxError::from));
        match &mut frame {
            Some(Ok(frame)) => match frame.trailers_mut() {
                // Some backends merge trailers into the headers.
                Some(trailers) => headers::remove_reserved(trailers),
                None => exchange.count_in(length(frame)),
            },
            Some(Err(error)) => exchange.fail(Outcome::ClientAborted.because(cause(&**error))),
            None => {}
        }
        let is_last =
            frame.as_ref().is_none_or(|frame| frame.as_ref().is_ok_and(Frame::is_trailers));
        let is_done = is_last || source.is_end_stream() || source.size_hint().exact() == Some(0);
        exchange.set_sending(match frame {
            Some(Err(_)) => Sending::AwaitsClient,
            _ if is_done => Sending::Done,
            _ => Sending::AwaitsService,
        });
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.source.size_hint()
    }
}

impl Body for Download {
    type Data = Chunk;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Chunk>, BoxError>>> {
        ready!(self.backlog.poll_room(cx));
        let frame = ready!(Pin::new(&mut self.source).poll_frame(cx));
        match &frame {
            Some(Ok(frame)) if frame.is_data() => self.exchange.count_out(length(frame)),
            Some(Err(error)) => {
                self.exchange.fail(Outcome::UpstreamAborted.because(cause(&**error)))
            }
            _ => self.exchange.finish(),
        }
        Poll::Ready(frame).map_ok(|frame| frame.map_data(|bytes| self.backlog.add(bytes)))
    }

    fn is_end_stream(&self) -> bool {
        self.source.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.source.size_hint()
    }
}

impl Drop for Download {
    /// hyper doesn't ask for the end of a body whose length it knows.
    fn drop(&mut self) {
        if self.is_end_stream() {
            self.exchange.finish();
        }
    }
}

fn length(frame: &Frame<Bytes>) -> u64 {
    frame.data_ref().map_or(0, |data| data.len() as u64)
}
