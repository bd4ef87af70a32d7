//! Bodies on their way through, a frame at a time.

use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use qshield_net::BoxError;
use tokio::time::{Sleep, sleep};

use super::backlog::{Backlog, Chunk};
use crate::http::exchange::{Exchange, Sending};
use crate::http::headers;
use crate::http::server::http2_body::Http2Body;
use crate::io::memory::Charge;
use crate::telemetry::outcome::{Outcome, cause};
use crate::upstream::http_pool::{MAX_BUFFER_BYTES, STREAM_WINDOW};

/// Some services ignore `Expect`, and wait for the body.
const CONTINUE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) type ClientBody = Either<Incoming, Http2Body>;

/// When a client that awaits `100 Continue` gets it.
pub(crate) enum Continue {
    NotAwaited,
    AtOnce,
    /// The timer starts once the request's head has been sent.
    AfterService(Option<Pin<Box<Sleep>>>),
}

/// A request's body. It ends with the answer, or a service that stopped reading would keep the request
/// open for ever.
pub(crate) struct Upload {
    source: ClientBody,
    awaited: Continue,
    exchange: Weak<Exchange>,
    /// For what hyper may have buffered, unless it is known to have nothing.
    unread: Charge,
}

/// The upstream's answer, or our own.
pub(crate) struct Download {
    source: Either<Incoming, Full<Bytes>>,
    exchange: Arc<Exchange>,
    backlog: Arc<Backlog>,
}

impl Upload {
    pub(crate) fn new(source: ClientBody, awaited: Continue, exchange: &Arc<Exchange>) -> Self {
        let unread = exchange.connection.downstream.account.charge(most_unread(&source));
        Self { source, awaited, exchange: Arc::downgrade(exchange), unread }
    }
}

impl Download {
    pub(crate) fn new(source: Either<Incoming, Full<Bytes>>, exchange: Arc<Exchange>) -> Self {
        Self { source, backlog: Backlog::new(exchange.connection.downstream.clone()), exchange }
    }

    pub(crate) fn precedes_end_of_request(&self) -> bool {
        self.exchange.is_sending()
    }

    pub(crate) fn empty_chunk(&self) -> Chunk {
        self.backlog.add(Bytes::new())
    }
}

fn most_unread(body: &ClientBody) -> usize {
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
        let Self { source, awaited, exchange, unread } = self.get_mut();
        let Some(exchange) = exchange.upgrade() else {
            return Poll::Ready(Some(Err("the answer ended before the request did".into())));
        };
        if let Continue::AfterService(timer) = awaited
            && exchange.interims.poll_agreed(cx).is_pending()
        {
            let timer = timer.get_or_insert_with(|| Box::pin(sleep(CONTINUE_TIMEOUT)));
            ready!(timer.as_mut().poll(cx));
        }
        if !matches!(std::mem::replace(awaited, Continue::NotAwaited), Continue::NotAwaited) {
            exchange.ask_for_body();
        }
        let Poll::Ready(mut frame) = Pin::new(&mut *source).poll_frame(cx) else {
            exchange.set_sending(Sending::AwaitsClient);
            unread.set(0);
            return Poll::Pending;
        };
        unread.set(most_unread(source));
        match &mut frame {
            Some(Ok(frame)) => match frame.trailers_mut() {
                // Some backends merge trailers into the headers.
                Some(trailers) => {
                    headers::remove_reserved(trailers);
                    if let Some(forwarding) = exchange.forwarding() {
                        headers::remove_edited(trailers, &forwarding.request_headers);
                    }
                }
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
