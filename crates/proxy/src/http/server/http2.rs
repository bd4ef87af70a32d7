//! A client's HTTP/2 connection. It runs on h2 itself, since hyper's server sends no 1xx response.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::error::Error;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use bytes::Buf;
use h2::server::{Builder, Connection, Handshake, SendResponse};
use h2::{Reason, RecvStream, SendStream};
use http_body_util::{BodyExt, Either};
use hyper::body::{Body, Frame};
use hyper::header::{CONTENT_LENGTH, DATE, HeaderValue};
use hyper::{Request, Response};
use qshield_net::BoxError;

use super::client_io::ClientIo;
use super::http2_body::Http2Body;
use crate::http::admission::connection_state::ConnectionState;
use crate::http::forward;
use crate::http::forward::backlog::Chunk;
use crate::http::forward::body::Download;
use crate::http::refusal::Unprocessed;
use crate::io::memory::{Charge, REQUEST_BYTES};
use crate::upstream::http_pool::{
    MAX_BUFFER_BYTES, MAX_STREAMS, STREAM_WINDOW, connection_window, http2_cause,
};

/// How much of an early error's body is awaited before its head is sent, and for how long.
const MAX_HELD_BYTES: usize = 64 << 10;
const MAX_HELD_FRAMES: usize = 64;
const HOLD_TIMEOUT: Duration = Duration::from_secs(1);

/// What one poll of a body gives.
type Next = Option<Result<Frame<Chunk>, BoxError>>;

pub(super) struct Http2Server {
    state: Arc<ConnectionState>,
    stage: Stage,
    is_shutting_down: bool,
}

enum Stage {
    Opening(Box<Handshake<ClientIo, Chunk>>),
    Open(Box<Connection<ClientIo, Chunk>>),
}

impl Http2Server {
    pub(super) fn new(io: ClientIo, state: Arc<ConnectionState>, max_head_bytes: u32) -> Self {
        let handshake = Builder::new()
            .max_header_list_size(max_head_bytes)
            .max_concurrent_streams(MAX_STREAMS)
            .max_send_buffer_size(MAX_BUFFER_BYTES)
            .initial_window_size(STREAM_WINDOW)
            .initial_connection_window_size(connection_window())
            .handshake(io);
        Self { state, stage: Stage::Opening(Box::new(handshake)), is_shutting_down: false }
    }

    /// Starts a task for each request, until the connection ends.
    pub(super) fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), h2::Error>> {
        loop {
            match &mut self.stage {
                Stage::Opening(handshake) => {
                    self.stage = Stage::Open(Box::new(ready!(Pin::new(handshake).poll(cx))?));
                    if self.is_shutting_down {
                        self.shut_down_gracefully();
                    }
                }
                Stage::Open(connection) => {
                    let Some((request, respond)) = ready!(connection.poll_accept(cx)?) else {
                        return Poll::Ready(Ok(()));
                    };
                    let charge = self.state.downstream.account.charge(REQUEST_BYTES);
                    tokio::spawn(serve(self.state.clone(), request, respond, charge));
                }
            }
        }
    }

    pub(super) fn shut_down_gracefully(&mut self) {
        self.is_shutting_down = true;
        if let Stage::Open(connection) = &mut self.stage {
            connection.graceful_shutdown();
        }
    }
}

/// Gives nothing if the client or its connection went first. The exchange logs that as it is dropped.
async fn serve(
    state: Arc<ConnectionState>,
    request: Request<RecvStream>,
    mut respond: SendResponse<Chunk>,
    charge: Charge,
) -> Option<()> {
    let response = {
        let (head, stream) = request.into_parts();
        let body = Either::Right(Http2Body::new(stream, &head.headers));
        let (exchange, received) = forward::begin(state, head, body, charge);
        // Boxed, so that a long response doesn't pay for its size.
        let mut answer = Box::pin(forward::answer(&exchange, received, None));
        let answered = poll_fn(|cx| {
            let (interims, polled) = exchange.interims.poll_beside(answer.as_mut(), cx);
            interims.into_iter().for_each(|interim| drop(respond.send_informational(interim)));
            match polled {
                Poll::Ready(response) => Poll::Ready(Some(response)),
                Poll::Pending => respond.poll_reset(cx).map(|_| None),
            }
        });
        answered.await?
    };
    let (mut head, mut body) = response.into_parts();
    if head.extensions.get::<Unprocessed>().is_some() {
        respond.send_reset(Reason::REFUSED_STREAM);
        return Some(());
    }
    let is_empty = body.is_end_stream();
    head.headers.entry(DATE).or_insert_with(date);
    if let Some(length) = body.size_hint().exact().filter(|_| !is_empty) {
        head.headers.entry(CONTENT_LENGTH).or_insert_with(|| length.into());
    }
    let mut held = VecDeque::new();
    if head.status.as_u16() >= 300 && !is_empty && body.precedes_end_of_request() {
        let _ = Box::pin(tokio::time::timeout(HOLD_TIMEOUT, hold(&mut body, &mut held))).await;
    }
    let sent = respond.send_response(Response::from_parts(head, ()), is_empty);
    let stream = sent.inspect_err(|_| respond.send_reset(Reason::INTERNAL_ERROR)).ok()?;
    if is_empty { Some(()) } else { send_body(held, body, stream).await }
}

/// On reading an error's head, curl ends its upload short of the stated length. h2 then resets the
/// stream, and what hasn't been sent of the error is lost. So the two are sent together.
async fn hold(body: &mut Download, held: &mut VecDeque<Next>) {
    let mut bytes = 0;
    while bytes < MAX_HELD_BYTES && held.len() < MAX_HELD_FRAMES && !body.is_end_stream() {
        let next = held.push_back_mut(body.frame().await);
        let Some(data) = next.iter().flatten().find_map(Frame::data_ref) else { break };
        bytes += data.remaining();
    }
}

async fn send_body(
    mut held: VecDeque<Next>,
    mut body: Download,
    mut stream: SendStream<Chunk>,
) -> Option<()> {
    loop {
        let next = poll_fn(|cx| match stream.poll_reset(cx) {
            Poll::Ready(_) => Poll::Ready(None),
            Poll::Pending if !held.is_empty() => Poll::Ready(held.pop_front()),
            Poll::Pending => Pin::new(&mut body).poll_frame(cx).map(Some),
        });
        let chunk = match next.await?.map(|frame| frame.map(|frame| frame.into_data())) {
            Some(Ok(Ok(chunk))) => chunk,
            Some(Ok(Err(frame))) => {
                stream.reserve_capacity(0);
                let sent = stream.send_trailers(frame.into_trailers().ok()?);
                return sent.inspect_err(|_| stream.send_reset(Reason::INTERNAL_ERROR)).ok();
            }
            Some(Err(error)) => {
                stream.send_reset(reset_reason(&*error));
                return None;
            }
            None => return stream.send_data(body.empty_chunk(), true).ok(),
        };
        let is_last = held.is_empty() && body.is_end_stream();
        if chunk.has_remaining() {
            // Only with data in hand, or a quiet stream would hold a part of the connection's window.
            stream.reserve_capacity(1);
            while stream.capacity() == 0 {
                poll_fn(|cx| stream.poll_capacity(cx)).await?.ok()?;
            }
        }
        stream.send_data(chunk, is_last).ok()?;
        if is_last {
            return Some(());
        }
    }
}

/// The service's own, unless that would make a cut response look whole, or safe to ask for again.
fn reset_reason(error: &(dyn Error + 'static)) -> Reason {
    let reason = http2_cause(error).and_then(h2::Error::reason);
    reason
        .filter(|reason| ![Reason::NO_ERROR, Reason::REFUSED_STREAM].contains(reason))
        .unwrap_or(Reason::INTERNAL_ERROR)
}

fn date() -> HeaderValue {
    thread_local! {
        static LAST: RefCell<(u64, HeaderValue)> =
            const { RefCell::new((u64::MAX, HeaderValue::from_static(""))) };
    }
    let now = SystemTime::now().max(UNIX_EPOCH);
    let second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    LAST.with_borrow_mut(|last| {
        if last.0 != second
            && let Ok(text) = httpdate::fmt_http_date(now).try_into()
        {
            *last = (second, text);
        }
        last.1.clone()
    })
}
