//! Connections to a route's upstreams, kept between requests.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http_body_util::combinators::BoxBody;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::client::conn::{TrySendError, http1, http2};
use hyper::rt::Executor;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use qshield_net::BoxError;
use qshield_tls::SessionSnapshot;
use tokio::task::AbortHandle;

use super::upstream_io::UpstreamIo;
use super::{DialContext, Upstreams};
use crate::config::http::HTTP2;
use crate::io::socket::Stream;
use crate::telemetry::outcome::{CloseReason, Outcome, cause};
use crate::tracker::{Tracked, Tracker};

const MAX_IDLE: usize = 1024;
/// An older connection takes no more requests, so traffic follows DNS and returns after a failover.
const MAX_AGE: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: u32 = 64 << 10;
pub(crate) const MAX_BUFFER_BYTES: usize = 128 << 10;
pub(crate) const MAX_STREAMS: u32 = 100;
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;
/// Room for every stream's window, so that a slow one stalls no other. It also sets how many small
/// frames may wait unread: h2 counts each as 256 bytes, and closes the connection at half of this.
pub(crate) const CONNECTION_WINDOW: u32 = STREAM_WINDOW * MAX_STREAMS;

/// Absent if the request has none, and then it can be sent again.
pub(crate) struct RequestBody(pub(crate) Option<BoxBody<Bytes, BoxError>>);

#[derive(Default)]
pub(crate) struct Pool {
    /// The one used last is at the back.
    idle: Mutex<VecDeque<Lease>>,
    /// Locked through a dial, so that a burst of requests makes only one.
    multiplexed: tokio::sync::Mutex<VecDeque<Multiplexed>>,
}

struct Multiplexed {
    /// Tenants share none: uploads that the service doesn't read would use up its window for all.
    account: Option<Arc<str>>,
    sender: http2::SendRequest<RequestBody>,
    pooled: Arc<PooledConnection>,
    /// How many requests the service takes at once.
    streams: Arc<AtomicUsize>,
    open_streams: Tracker,
}

/// One connection to an upstream.
pub(crate) struct PooledConnection {
    pub(crate) name: Arc<str>,
    pub(crate) transcript: Option<SessionSnapshot>,
    opened: Instant,
    is_shared: bool,
    /// It has a stream that will never end, so it takes no more and closes after its last request.
    is_broken: AtomicBool,
    task: FirstTask,
}

/// Spawns for hyper, and remembers the first task, which is the one that owns the socket.
#[derive(Clone, Default)]
struct FirstTask(Arc<OnceLock<AbortHandle>>);

/// The right to send one request on a connection.
pub(crate) struct Lease {
    sender: Sender,
    pub(crate) pooled: Arc<PooledConnection>,
    pub(crate) is_reused: bool,
}

enum Sender {
    Http1(http1::SendRequest<RequestBody>),
    Http2 { sender: http2::SendRequest<RequestBody>, _stream: Tracked },
}

impl Pool {
    /// `fresh` passes over what is kept.
    pub(crate) async fn lease_http1(
        &self,
        upstreams: &Upstreams,
        context: DialContext<'_>,
        fresh: bool,
        now: Instant,
    ) -> Result<Lease, CloseReason> {
        match (!fresh).then(|| self.take_idle(now)).flatten() {
            Some(lease) => Ok(lease),
            // Boxed, so that a request on a kept connection doesn't pay for its size.
            None => Box::pin(dial_http1(upstreams, context)).await,
        }
    }

    pub(crate) fn give_back(&self, lease: Lease, now: Instant) {
        let mut idle = self.idle.lock();
        while idle.len() >= MAX_IDLE || idle.front().is_some_and(|oldest| !oldest.is_usable(now)) {
            idle.pop_front();
        }
        if lease.is_usable(now) {
            idle.push_back(Lease { is_reused: true, ..lease });
        }
    }

    /// One that isn't ready is still finishing its last request, or closing.
    fn take_idle(&self, now: Instant) -> Option<Lease> {
        let mut idle = self.idle.lock();
        while idle.back().is_some_and(|last| !last.is_usable(now)) {
            idle.pop_back();
        }
        let is_ready =
            |lease: &Lease| matches!(&lease.sender, Sender::Http1(sender) if sender.is_ready());
        let index = idle.iter().rposition(|lease| is_ready(lease) && lease.is_usable(now))?;
        idle.remove(index)
    }

    /// `account` is whose quota the request uses.
    pub(crate) async fn lease_http2(
        &self,
        upstreams: &Upstreams,
        context: DialContext<'_>,
        account: Option<Arc<str>>,
        fresh: bool,
        now: Instant,
    ) -> Result<Lease, CloseReason> {
        let waited =
            tokio::time::timeout(context.limits.dial_timeout(), self.multiplexed.lock()).await;
        let mut open = waited
            .map_err(|_| Outcome::DialTimeout.because("no answer within the dial timeout"))?;
        open.retain(|one| !one.sender.is_closed() && one.pooled.takes_requests(now));

        let fits = |one: &&Multiplexed| {
            one.account == account && one.has_room() && (!fresh || one.pooled.opened > now)
        };
        if let Some(found) = open.iter().find(fits) {
            return Ok(found.lease(true));
        }
        let new = dial_http2(upstreams, context, account).await?;
        if open.len() >= MAX_IDLE {
            open.pop_front();
        }
        Ok(open.push_back_mut(new).lease(false))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.0.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(cx))
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), Body::size_hint)
    }
}

impl Multiplexed {
    fn has_room(&self) -> bool {
        self.open_streams.len()
            < self.streams.load(Ordering::Relaxed).clamp(1, MAX_STREAMS as usize)
    }

    fn lease(&self, is_reused: bool) -> Lease {
        let sender =
            Sender::Http2 { sender: self.sender.clone(), _stream: self.open_streams.track() };
        Lease { sender, pooled: self.pooled.clone(), is_reused }
    }
}

impl Lease {
    pub(crate) async fn send(
        &mut self,
        request: Request<RequestBody>,
    ) -> Result<Response<Incoming>, TrySendError<Request<RequestBody>>> {
        match &mut self.sender {
            Sender::Http1(sender) => sender.try_send_request(request).await,
            Sender::Http2 { sender, .. } => sender.try_send_request(request).await,
        }
    }

    fn is_usable(&self, now: Instant) -> bool {
        matches!(&self.sender, Sender::Http1(sender) if !sender.is_closed())
            && self.pooled.takes_requests(now)
    }
}

impl PooledConnection {
    fn new(name: Arc<str>, stream: &Stream, is_shared: bool) -> Arc<Self> {
        let (transcript, is_broken) =
            (stream.established().map(SessionSnapshot::of), AtomicBool::new(false));
        Arc::new(Self {
            name,
            transcript,
            opened: Instant::now(),
            is_shared,
            is_broken,
            task: FirstTask::default(),
        })
    }

    /// Gives up a request in the middle. hyper alone would first wait to send what it holds.
    pub(crate) fn abort_request(&self, is_upload_stuck: bool) {
        if !self.is_shared {
            self.task.abort();
        } else if is_upload_stuck {
            self.is_broken.store(true, Ordering::Relaxed);
        }
    }

    fn takes_requests(&self, now: Instant) -> bool {
        now < self.opened + MAX_AGE && !self.is_broken.load(Ordering::Relaxed)
    }
}

impl Drop for PooledConnection {
    fn drop(&mut self) {
        if *self.is_broken.get_mut() {
            self.task.abort();
        }
    }
}

impl FirstTask {
    fn abort(&self) {
        self.0.get().into_iter().for_each(AbortHandle::abort);
    }
}

impl<F: Future<Output: Send> + Send + 'static> Executor<F> for FirstTask {
    fn execute(&self, task: F) {
        let _ = self.0.set(tokio::spawn(task).abort_handle());
    }
}

async fn dial_http1(upstreams: &Upstreams, context: DialContext<'_>) -> Result<Lease, CloseReason> {
    let (stream, name) = upstreams.connect(context).await?;
    let pooled = PooledConnection::new(name, &stream, false);
    let (sender, connection) = http1::Builder::new()
        .max_header_size(MAX_HEAD_BYTES as usize)
        .max_buf_size(MAX_BUFFER_BYTES)
        .handshake(TokioIo::new(UpstreamIo::new(stream)))
        .await
        .map_err(|error| Outcome::DialFailed.because(cause(&error)))?;
    pooled.task.execute(connection.with_upgrades());
    Ok(Lease { sender: Sender::Http1(sender), pooled, is_reused: false })
}

async fn dial_http2(
    upstreams: &Upstreams,
    context: DialContext<'_>,
    account: Option<Arc<str>>,
) -> Result<Multiplexed, CloseReason> {
    let (stream, name) = upstreams.connect(context).await?;
    if matches!(&stream, Stream::Tls(tls) if tls.alpn() != Some(HTTP2.as_bytes())) {
        return Err(
            Outcome::DialFailed.because(format_args!("upstream {name} doesn't offer HTTP/2"))
        );
    }
    let pooled = PooledConnection::new(name, &stream, true);
    let (sender, mut connection) = http2::Builder::new(pooled.task.clone())
        .max_header_list_size(MAX_HEAD_BYTES)
        .max_send_buf_size(MAX_BUFFER_BYTES)
        .initial_stream_window_size(STREAM_WINDOW)
        .initial_connection_window_size(CONNECTION_WINDOW)
        .handshake(TokioIo::new(stream))
        .await
        .map_err(|error| Outcome::DialFailed.because(cause(&error)))?;
    let streams = Arc::new(AtomicUsize::new(MAX_STREAMS as usize));
    let announced = streams.clone();
    tokio::spawn(poll_fn(move |cx| {
        announced.store(connection.current_max_send_streams(), Ordering::Relaxed);
        Pin::new(&mut connection).poll(cx)
    }));

    Ok(Multiplexed { account, sender, pooled, streams, open_streams: Tracker::default() })
}
