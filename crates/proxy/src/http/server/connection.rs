//! A client's connection while it speaks HTTP, and after it upgrades to another protocol.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use http_body_util::Either;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::Service as HyperService;
use hyper::upgrade::Upgraded;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use qshield_sys::unsent_bytes;
use qshield_tls::TlsStream;
use tokio::io::{AsyncRead, AsyncWrite};

use super::client_io::{Activity, ClientIo};
use super::http2::Http2Server;
use crate::auth::challenge::EXPORTER_LABEL;
use crate::config::http::HTTP2;
use crate::config::settings::Timeouts;
use crate::http::admission::connection_state::ConnectionState;
use crate::http::admission::login::LoginState;
use crate::http::exchange::Exchange;
use crate::http::forward::body::Download;
use crate::http::forward::interim::Queue;
use crate::http::forward::{self, Upgrade, UpgradeSlot};
use crate::io::memory::{Account, REQUEST_BYTES};
use crate::io::relay::Relay;
use crate::io::socket::{Socket, Stream};
use crate::io::timeouts::Stall;
use crate::state::context::GatewayContext;
use crate::state::listener::{ListenerHandle, ListenerState};
use crate::state::recheck::{Supervised, Violation};
use crate::state::service::Service;
use crate::telemetry::access_line::Traffic;
use crate::telemetry::outcome::{CloseReason, Outcome, cause};
use crate::upstream::http_pool::MAX_BUFFER_BYTES;
use crate::upstream::upstream_io::UpstreamIo;

const MAX_HEAD_BYTES: u32 = 32 << 10;
/// hyper's own limit. Naming one would move every request's headers to the heap.
const MAX_HEADERS: usize = 100;
/// A connection closes when no request has been open for this long, one half sent included.
const KEEP_ALIVE_TIMEOUT: Duration = Duration::from_secs(75);
/// The time that an idle client gets to close properly.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(3);

pub(crate) struct HttpConnection {
    connection: Arc<ConnectionState>,
    activity: Arc<Mutex<Activity>>,
    slot: UpgradeSlot,
    stage: Stage,
    is_shutting_down: bool,
    /// Open for as long as hyper runs.
    socket: Option<RawFd>,
    responses: Stall,
    requests: Stall,
}

enum Stage {
    Http1(Pin<Box<http1::UpgradeableConnection<TokioIo<ClientIo>, Handler>>>),
    Http2(Http2Server),
    /// hyper has finished, and may have left an upgrade.
    Switching(Option<Upgrade>, Option<Box<Upgraded>>),
    Tunnel(Box<Relay>, Arc<Exchange>),
}

/// Answers HTTP/1 requests.
struct Handler(Arc<Http1Shared>);

struct Http1Shared {
    connection: Arc<ConnectionState>,
    slot: UpgradeSlot,
    interims: Arc<Queue<u8>>,
}

impl HttpConnection {
    /// `first` is the settings that the handshake ran under.
    pub(crate) fn new(
        client: Box<TlsStream<Socket>>,
        peer: Option<SocketAddr>,
        first: ListenerState,
        listener: Arc<ListenerHandle>,
        shared: Arc<GatewayContext>,
        account: Arc<Account>,
    ) -> Self {
        if first.service.limits.timeouts().idle.is_some() {
            client.get_ref().queue_little();
        }
        let is_http2 = client.alpn() == Some(HTTP2.as_bytes());
        let login = LoginState::new(client.exporter(EXPORTER_LABEL));
        let (connection, slot) = (
            ConnectionState::new(
                client.session(),
                peer,
                login,
                first,
                listener,
                shared,
                account.clone(),
            ),
            UpgradeSlot::default(),
        );
        let socket = client.get_ref().raw_fd();
        let interims = Arc::<Queue<u8>>::default();
        let (io, activity) = ClientIo::new(Stream::Tls(client), &account, interims.clone());
        let stage = if is_http2 {
            Stage::Http2(Http2Server::new(io, connection.clone(), MAX_HEAD_BYTES))
        } else {
            let shared =
                Http1Shared { connection: connection.clone(), slot: slot.clone(), interims };
            let connection = http1::Builder::new()
                .max_header_size(MAX_HEAD_BYTES as usize)
                .max_buf_size(MAX_BUFFER_BYTES)
                .header_read_timeout(None)
                .serve_connection(TokioIo::new(io), Handler(Arc::new(shared)));
            Stage::Http1(Box::pin(connection.with_upgrades()))
        };
        let (responses, requests) = Default::default();
        Self {
            connection,
            activity,
            slot,
            stage,
            is_shutting_down: false,
            socket,
            responses,
            requests,
        }
    }

    async fn answer_requests(&mut self, timeouts: Timeouts) -> Result<(), CloseReason> {
        loop {
            self.check_stalls(timeouts.write)?;
            let (deadline, limit) = self.idle_deadline(timeouts.idle);
            let wake = match Instant::now() {
                now if now < deadline => deadline,
                now if now < deadline + CLOSE_TIMEOUT && self.connection.idle_since().is_some() => {
                    self.shut_down_gracefully();
                    deadline + CLOSE_TIMEOUT
                }
                _ => {
                    return Err(Outcome::IdleTimeout
                        .because(format_args!("idle for {}", humantime::format_duration(limit))));
                }
            };
            let wake = timeouts
                .write
                .map_or(wake, |limit| wake.min(Instant::now() + Stall::interval(limit)));
            tokio::select! {
                biased;
                ended = poll_fn(|cx| self.poll_server(cx)) => return ended,
                () = tokio::time::sleep_until(wake.into()) => {}
            }
        }
    }

    /// Streams share the socket and its window, so one that moves keeps the connection open.
    fn check_stalls(&mut self, limit: Option<Duration>) -> Result<(), CloseReason> {
        let (activity, downstream) = (*self.activity.lock(), &self.connection.downstream);
        let sent = downstream.sent.load(Ordering::Relaxed);
        let is_waiting = activity.is_blocked || downstream.unsent.load(Ordering::Relaxed) > 0;
        // While the socket has room, what is written may be no more than answers to pings.
        let written = if activity.is_blocked { activity.bytes.1 as usize } else { 0 };
        let socket = self.socket.filter(|_| is_waiting);
        let progress = socket.map(|socket| [sent, written, unsent_bytes(socket).unwrap_or(0)]);
        self.responses.check(progress, limit, "client")?;

        // A service may stop reading because its answer is waiting for the client.
        let is_stuck =
            !is_waiting && self.connection.open_requests().iter().any(|one| one.awaits_service());
        let progress = [self.connection.uploaded.load(Ordering::Relaxed), sent, 0];
        self.requests.check(is_stuck.then_some(progress), limit, "upstream")
    }

    /// The earliest time that it could count as idle, and the limit that says so.
    fn idle_deadline(&self, idle_timeout: Option<Duration>) -> (Instant, Duration) {
        let unused = (
            self.connection.idle_since().unwrap_or_else(Instant::now) + KEEP_ALIVE_TIMEOUT,
            KEEP_ALIVE_TIMEOUT,
        );
        idle_timeout
            .map_or(unused, |limit| unused.min((self.activity.lock().last_moved + limit, limit)))
    }

    fn poll_server(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), CloseReason>> {
        let poll = match &mut self.stage {
            Stage::Http1(connection) => {
                let poll = connection.as_mut().poll(cx);
                poll.map(|ended| ended.or_else(|error| self.explain(&error)))
            }
            Stage::Http2(server) => server.poll(cx).map(|ended| match ended {
                Err(error) if error.is_io() => self.client_left(cause(&error)),
                ended => ended.map_err(|error| Outcome::Malformed.because(cause(&error))),
            }),
            _ => return Poll::Ready(Ok(())),
        };
        if poll.is_pending()
            && !self.is_shutting_down
            && self.connection.should_close.load(Ordering::Relaxed)
        {
            self.shut_down_gracefully();
            return self.poll_server(cx);
        }
        poll
    }

    fn explain(&self, error: &hyper::Error) -> Result<(), CloseReason> {
        let reason = cause(error);
        let is_io =
            std::error::Error::source(error).is_some_and(|source| source.is::<std::io::Error>());
        if error.is_parse_too_large() {
            Err(Outcome::Malformed.because(format_args!(
                "a request's head is over the limit of {} KiB or {MAX_HEADERS} headers",
                MAX_HEAD_BYTES >> 10
            )))
        } else if error.is_user() {
            Err(Outcome::UpstreamAborted.because(reason))
        } else if !is_io && !error.is_incomplete_message() {
            Err(Outcome::Malformed.because(reason))
        } else {
            self.client_left(reason)
        }
    }

    /// Most clients leave without close_notify, which between requests cuts nothing short.
    fn client_left(&self, reason: String) -> Result<(), CloseReason> {
        match self.connection.idle_since() {
            Some(_) => Ok(()),
            None => Err(Outcome::ClientAborted.because(reason)),
        }
    }

    /// Takes both streams back from hyper, so that the new protocol is relayed like any other bytes.
    async fn open_tunnel(&mut self) -> Result<(), CloseReason> {
        let Stage::Switching(Some(upgrade), upstream) = &mut self.stage else { return Ok(()) };
        let failed = |error: hyper::Error| Outcome::UpstreamAborted.because(cause(&error));
        if upstream.is_none() {
            *upstream = Some(Box::new((&mut upgrade.upstream).await.map_err(failed)?));
        }
        let client = (&mut upgrade.client).await.map_err(failed)?;
        let ends = take_apart::<ClientIo>(client)
            .zip(upstream.take().and_then(|end| take_apart::<UpstreamIo>(*end)));
        let ((client, from_client), (upstream, from_upstream)) =
            ends.ok_or_else(|| Outcome::UpstreamAborted.because("the upgrade gave no stream"))?;
        let account = &self.connection.downstream.account;
        let mut relay = Box::new(Relay::new(client.stream, upstream.stream, account));
        relay.start_with(from_client, from_upstream);
        self.stage = Stage::Tunnel(relay, upgrade.exchange.clone());
        Ok(())
    }

    /// Gives the requests that are still open the connection's own ending.
    pub(crate) fn close(&self, ending: Option<&CloseReason>) {
        if let Stage::Tunnel(relay, exchange) = &self.stage {
            exchange.count_in(relay.bytes().0);
            exchange.count_out(relay.bytes().1);
        }
        if let Some(ending) = ending {
            self.connection
                .open_requests()
                .iter()
                .for_each(|exchange| exchange.fail(ending.clone()));
        }
    }

    pub(crate) fn traffic(&self) -> Traffic<'_> {
        let (requests, tunnelled) = match &self.stage {
            Stage::Tunnel(relay, _) => (self.activity.lock().bytes, relay.bytes()),
            _ => (self.activity.lock().bytes, (0, 0)),
        };
        Traffic {
            front: Some(self.connection.session()),
            back: None,
            bytes: (requests.0 + tunnelled.0, requests.1 + tunnelled.1),
        }
    }
}

impl Supervised for HttpConnection {
    async fn carry(&mut self, timeouts: Timeouts) -> Result<(), CloseReason> {
        if matches!(self.stage, Stage::Http1(_) | Stage::Http2(_)) {
            self.answer_requests(timeouts).await?;
            self.stage = Stage::Switching(self.slot.lock().take(), None);
        }
        self.open_tunnel().await?;
        match &mut self.stage {
            Stage::Tunnel(relay, _) => relay.run(timeouts).await,
            _ => Ok(()),
        }
    }

    fn recheck(&self, _service: &Service, _upstream: Option<&str>) -> Result<(), Violation> {
        self.connection.recheck()
    }

    fn takes_last_request(&self) -> bool {
        self.connection.snapshot().outdated.is_some()
    }

    /// An idle HTTP/1 client may be sending a request just now, so its next response tells it.
    fn send_new_work_elsewhere(&mut self) {
        if matches!(self.stage, Stage::Http2(_)) && !self.is_shutting_down {
            self.shut_down_gracefully();
        }
    }

    fn shut_down_gracefully(&mut self) {
        self.is_shutting_down = true;
        match &mut self.stage {
            Stage::Http1(connection) => connection.as_mut().graceful_shutdown(),
            Stage::Http2(server) => server.shut_down_gracefully(),
            _ => {}
        }
    }
}

impl HyperService<Request<Incoming>> for Handler {
    type Response = Response<Download>;
    type Error = std::convert::Infallible;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Self::Error>> + Send>>;

    fn call(&self, request: Request<Incoming>) -> Self::Future {
        let (shared, (head, body)) = (self.0.clone(), request.into_parts());
        let charge = shared.connection.downstream.account.charge(REQUEST_BYTES);
        let (exchange, received) =
            forward::begin(shared.connection.clone(), head, Either::Left(body), charge);
        Box::pin(async move {
            let answer = pin!(forward::answer(&exchange, received, Some(&shared.slot)));
            Ok(exchange.interims.write_until(answer, &shared.interims).await)
        })
    }
}

/// A stream, and what hyper had read of it past the HTTP.
fn take_apart<IO: AsyncRead + AsyncWrite + Unpin + 'static>(
    upgraded: Upgraded,
) -> Option<(IO, Vec<u8>)> {
    let parts = upgraded.downcast::<TokioIo<IO>>().ok()?;
    Some((parts.io.into_inner(), parts.read_buf.to_vec()))
}
