//! Connections to one address, kept between requests and across reloads.

use std::collections::{HashMap, VecDeque};
use std::error::Error;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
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
use qshield_tls::{Client, Session};
use tokio::task::AbortHandle;

use super::backend::Backend;
use super::interim::{InterimSink, InterimWatch};
use super::target::Target;
use super::upstream_io::{Downstream, Reader, Requester, UpstreamIo};
use super::{DialContext, DialMode, Upstreams};
use crate::config::http::HTTP2;
use crate::io::memory;
use crate::io::socket::Stream;
use crate::telemetry::outcome::{CloseReason, Outcome, cause};
use crate::tracker::{Tracked, Tracker};

const MAX_IDLE: usize = 1024;
/// An older connection takes no more requests, so that no session is used for long.
const MAX_AGE: Duration = Duration::from_secs(60);
const MAX_HEAD_BYTES: u32 = 64 << 10;
pub(crate) const MAX_BUFFER_BYTES: usize = 128 << 10;
pub(crate) const MAX_STREAMS: u32 = 100;
pub(crate) const STREAM_WINDOW: u32 = 256 << 10;
const LEAST_STREAM_WINDOW: u32 = 64 << 10;

/// What an HTTP/2 connection may have unread. Where memory allows, it is room for every stream's
/// window. It also sets how many small frames may wait unread: h2 counts each as 256 bytes, and closes
/// the connection at half of this.
pub(crate) fn connection_window() -> u32 {
    let share = u32::try_from(memory::limit() / 64).unwrap_or(u32::MAX);
    share.clamp(LEAST_STREAM_WINDOW * MAX_STREAMS, STREAM_WINDOW * MAX_STREAMS)
}

/// The HTTP/2 error behind one of hyper's, if there is one.
pub(crate) fn http2_cause<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a h2::Error> {
    std::iter::successors(Some(error), |error| (*error).source()).find_map(|it| it.downcast_ref())
}

/// Absent if the request has none, and then it can be sent again.
pub(crate) struct RequestBody(pub(crate) Option<BoxBody<Bytes, BoxError>>);

#[derive(Default)]
pub(crate) struct Pool {
    /// The one used last is at the back.
    idle: Mutex<VecDeque<Lease>>,
    multiplexed: Mutex<VecDeque<Multiplexed>>,
    http2_dials: Mutex<HashMap<Option<Arc<str>>, Weak<Http2Dial>>>,
}

/// Locked through one tenant's dial, so that a burst of its requests makes only one. It passes a
/// failure on to those that waited.
type Http2Dial = tokio::sync::Mutex<Option<CloseReason>>;

/// One request's need of a connection to an address.
#[derive(Clone, Copy)]
pub(crate) struct LeaseRequest<'a> {
    pub(crate) upstreams: &'a Upstreams,
    pub(crate) target: &'a Target,
    pub(crate) backend: &'a Backend,
    pub(crate) context: DialContext<'a>,
    /// Passes over the connections from before `now`.
    pub(crate) is_fresh: bool,
    pub(crate) now: Instant,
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
    pub(crate) resolved: Option<SocketAddr>,
    pub(crate) session: Option<Session>,
    /// The TLS settings that last allowed it.
    allowed_by: Option<Mutex<Arc<Client>>>,
    opened: Instant,
    is_shared: bool,
    /// New settings wouldn't make it, or the service has sent GOAWAY, so it takes no more requests.
    is_outdated: AtomicBool,
    /// It has a stream that will never end, so it takes no more and closes after its last request.
    is_broken: AtomicBool,
    task: FirstTask,
    reader: Reader,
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

impl LeaseRequest<'_> {
    pub(crate) async fn http1(self) -> Result<Lease, CloseReason> {
        while !self.is_fresh
            && let Some(lease) = self.backend.http.take_idle(self.now)
        {
            if lease.pooled.recheck(self.target) {
                return Ok(lease);
            }
        }
        // Boxed, so that a request on a kept connection doesn't pay for its size.
        Box::pin(async {
            let (stream, pooled) = self.dial(false).await?;
            start_http1(stream, pooled).await
        })
        .await
    }

    /// `account` is whose quota the request uses.
    pub(crate) async fn http2(self, account: Option<Arc<str>>) -> Result<Lease, CloseReason> {
        if let Some(lease) = self.find_http2(&account) {
            return Ok(lease);
        }
        let pool = &self.backend.http;
        let dial = pool.http2_dial(&account);
        let mut failure = dial.lock().await;
        if let Some(found) = self.find_http2(&account).map(Ok).or(failure.clone().map(Err)) {
            return found;
        }
        let new = self.dial_http2(account.clone()).await.inspect_err(|why| {
            *failure = Some(why.clone());
            pool.http2_dials.lock().remove(&account);
        })?;
        let mut open = pool.multiplexed.lock();
        if open.len() >= MAX_IDLE {
            open.pop_front();
        }
        Ok(open.push_back_mut(new).lease(false))
    }

    /// A connection that no other request shares.
    pub(crate) async fn http2_alone(self) -> Result<Lease, CloseReason> {
        Ok(self.dial_http2(None).await?.lease(false))
    }

    async fn dial_http2(&self, account: Option<Arc<str>>) -> Result<Multiplexed, CloseReason> {
        let (stream, pooled) = self.dial(true).await?;
        if matches!(&stream, Stream::Tls(tls) if tls.alpn() != Some(HTTP2.as_bytes())) {
            return Err(Outcome::DialFailed.because("it doesn't offer HTTP/2"));
        }
        start_http2(stream, pooled, account).await
    }

    fn find_http2(&self, account: &Option<Arc<str>>) -> Option<Lease> {
        let fits = |one: &&Multiplexed| {
            one.account == *account
                && one.has_room()
                && (!self.is_fresh || one.pooled.opened > self.now)
        };
        loop {
            let mut open = self.backend.http.multiplexed.lock();
            open.retain(|one| one.is_usable(self.now));
            let lease = open.iter().find(fits)?.lease(true);
            drop(open);
            if lease.pooled.recheck(self.target) {
                return Some(lease);
            }
        }
    }

    async fn dial(&self, is_http2: bool) -> Result<(Stream, Arc<PooledConnection>), CloseReason> {
        let mode = if is_http2 { DialMode::Http2 } else { DialMode::Direct(&[]) };
        let stream = self.upstreams.dial((self.target, self.backend), mode, self.context).await?;
        let pooled =
            PooledConnection::new(self.backend, &stream, is_http2, self.target.client(is_http2));
        Ok((stream, pooled))
    }
}

impl Pool {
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

    fn http2_dial(&self, account: &Option<Arc<str>>) -> Arc<Http2Dial> {
        let mut dials = self.http2_dials.lock();
        dials.retain(|_, dial| dial.strong_count() > 0);
        dials.get(account).and_then(Weak::upgrade).unwrap_or_else(|| {
            let dial = Arc::default();
            dials.insert(account.clone(), Arc::downgrade(&dial));
            dial
        })
    }

    /// Closes the connections that are too old, or that `target`'s settings don't allow.
    pub(crate) async fn sweep(&self, target: &Target) {
        let mut all = Vec::from_iter(self.idle.lock().iter().map(|one| one.pooled.clone()));
        all.extend(self.multiplexed.lock().iter().map(|one| one.pooled.clone()));
        for pooled in all {
            pooled.recheck(target);
            tokio::task::yield_now().await;
        }
        let now = Instant::now();
        self.idle.lock().retain(|one| one.is_usable(now));
        self.multiplexed.lock().retain(|one| one.is_usable(now));
    }

    /// Requests that are open go on.
    pub(crate) fn clear(&self) {
        self.idle.lock().clear();
        self.multiplexed.lock().clear();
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
    fn is_usable(&self, now: Instant) -> bool {
        !self.sender.is_closed() && self.pooled.takes_requests(now)
    }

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
    /// Its connection is in no pool, and is reset when this is dropped.
    pub(super) async fn for_one_request(
        backend: &Backend,
        stream: Stream,
        is_http2: bool,
    ) -> Result<Self, CloseReason> {
        let pooled = PooledConnection::new(backend, &stream, is_http2, None);
        pooled.is_broken.store(true, Ordering::Relaxed);
        match is_http2 {
            true => Ok(start_http2(stream, pooled, None).await?.lease(false)),
            false => start_http1(stream, pooled).await,
        }
    }

    /// After [`Self::for_one_request`], once the whole answer has come.
    pub(super) fn close_gracefully(self) {
        self.pooled.is_broken.store(false, Ordering::Relaxed);
    }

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
    fn new(
        backend: &Backend,
        stream: &Stream,
        is_shared: bool,
        client: Option<&Arc<Client>>,
    ) -> Arc<Self> {
        let (session, is_broken) = (stream.session().cloned(), AtomicBool::new(false));
        Arc::new(Self {
            name: backend.upstream.clone(),
            resolved: backend.resolved,
            session,
            allowed_by: client.cloned().map(Mutex::new),
            opened: Instant::now(),
            is_shared,
            is_outdated: AtomicBool::new(false),
            is_broken,
            task: FirstTask::default(),
            reader: Reader::default(),
        })
    }

    /// Has its reads keep pace with this client, and passes on the next request's 1xx responses.
    pub(crate) fn send_to(&self, client: &Arc<Downstream>, interims: Weak<dyn InterimSink>) {
        if !self.is_shared {
            let interims = Some(InterimWatch::new(interims));
            *self.reader.lock() = Requester { client: Arc::downgrade(client), interims };
        }
    }

    /// Requests that are open go on.
    pub(crate) fn take_no_more(&self) {
        self.is_outdated.store(true, Ordering::Relaxed);
    }

    /// Gives up a request in the middle. hyper alone would first wait to send what it holds.
    pub(crate) fn abort_request(&self, is_upload_stuck: bool) {
        if !self.is_shared {
            self.task.abort();
        } else if is_upload_stuck {
            self.is_broken.store(true, Ordering::Relaxed);
        }
    }

    /// Whether it may take a request under `target`'s settings: they would accept its server, and
    /// would make no other offer than the one that it was dialled with.
    fn recheck(&self, target: &Target) -> bool {
        let is_allowed = match (
            target.client(self.is_shared),
            self.allowed_by.as_ref().zip(self.session.as_ref()),
        ) {
            (None, None) => true,
            (Some(client), Some((allowed_by, session))) => {
                let mut earlier = allowed_by.lock();
                if Arc::ptr_eq(&earlier, client) {
                    return true;
                }
                let is_allowed = client.policy().key_exchange() == earlier.policy().key_exchange()
                    && client
                        .credentials()
                        .map(|one| one.leaf())
                        .eq(earlier.credentials().map(|one| one.leaf()))
                    && client.recheck(session, Some(client.server_name())).is_ok();
                if is_allowed {
                    *earlier = client.clone();
                }
                is_allowed
            }
            _ => false,
        };
        self.is_outdated.fetch_or(!is_allowed, Ordering::Relaxed);
        is_allowed
    }

    fn takes_requests(&self, now: Instant) -> bool {
        now < self.opened + MAX_AGE
            && !self.is_broken.load(Ordering::Relaxed)
            && !self.is_outdated.load(Ordering::Relaxed)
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

async fn start_http1(stream: Stream, pooled: Arc<PooledConnection>) -> Result<Lease, CloseReason> {
    // Or the kernel would keep megabytes for each upload that the service doesn't read.
    stream.socket().queue_little();
    let (sender, connection) = http1::Builder::new()
        .max_header_size(MAX_HEAD_BYTES as usize)
        .max_buf_size(MAX_BUFFER_BYTES)
        .handshake(TokioIo::new(UpstreamIo::new(stream, pooled.reader.clone())))
        .await
        .map_err(|error| Outcome::DialFailed.because(cause(&error)))?;
    pooled.task.execute(connection.with_upgrades());
    Ok(Lease { sender: Sender::Http1(sender), pooled, is_reused: false })
}

async fn start_http2(
    stream: Stream,
    pooled: Arc<PooledConnection>,
    account: Option<Arc<str>>,
) -> Result<Multiplexed, CloseReason> {
    let (sender, mut connection) = http2::Builder::new(pooled.task.clone())
        .max_header_list_size(MAX_HEAD_BYTES)
        .max_send_buf_size(MAX_BUFFER_BYTES)
        // Clients share the connection, so one that doesn't read mustn't use up its window.
        .initial_stream_window_size(connection_window() / MAX_STREAMS)
        .initial_connection_window_size(connection_window())
        .handshake(TokioIo::new(UpstreamIo::new(stream, Reader::default())))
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
