//! The end of a link that was dialled.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use hyper::{Request, Response, StatusCode};
use qshield_base::token_bucket::TokenBucket;
use qshield_net::address::canonical;
use qshield_tls::TlsStream;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::Instant;

use super::link_config::SessionParams;
use super::link_log::LinkLog;
use super::notice::{Announcer, Notice};
use super::pings::Keepalive;
use super::rekey::{self, PendingRekey, RekeyFailure};
use super::session_monitor::{Cause, SessionMonitor, next_settings};
use super::transport::{self, LinkTransport};
use crate::io::link_request::{LinkRequest, refusal};
use crate::io::link_state::{AdmissionState, Link};
use crate::io::proxy_protocol::Endpoints;
use crate::io::socket::{Socket, Stream};
use crate::io::timeouts::{in_time, until};
use crate::io::tunnel::Tunnel;
use crate::state::context::GatewayContext;
use crate::state::listener::{ListenerHandle, ListenerState};
use crate::telemetry::access_line::Record;
use crate::telemetry::outcome::{CloseReason, Outcome};

type Http2 = h2::server::Connection<LinkTransport, Bytes>;
type Exchange = (Request<RecvStream>, SendResponse<Bytes>);

/// Where a link came in.
pub(crate) struct LinkOrigin {
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) via: Option<SocketAddr>,
    /// The address that the peer dialled.
    pub(crate) dialled: Option<SocketAddr>,
    pub(crate) current: watch::Receiver<ListenerState>,
    pub(crate) listener: Arc<ListenerHandle>,
    pub(crate) shared: Arc<GatewayContext>,
    /// Starts a connection for a stream.
    pub(crate) on_stream: fn(IncomingStream, Record, &Arc<ListenerHandle>, &Arc<GatewayContext>),
}

/// A stream that a link's client has opened.
pub(crate) struct IncomingStream {
    pub(crate) link: Arc<Link>,
    tunnel: Box<Tunnel>,
    /// The address that its client dialled.
    pub(crate) dialled: Option<SocketAddr>,
}

struct Server {
    origin: LinkOrigin,
    link: Arc<Link>,
    transport: LinkTransport,
    monitor: SessionMonitor,
    log: LinkLog,
    announcer: Announcer,
    bucket: TokenBucket,
    rekey: Option<PendingRekey<()>>,
    /// Of the last re-key that was begun.
    planned: Option<(SessionParams, Cause)>,
    has_logged_no_key: bool,
    closing_since: Option<Instant>,
}

enum Event {
    Asked(Box<Exchange>),
    Switched,
    Closed,
}

/// Runs a link whose first handshake was made under `settings`, until it closes.
pub(crate) async fn serve(
    first: TlsStream<Socket>,
    settings: ListenerState,
    mut origin: LinkOrigin,
) {
    origin.dialled = origin.dialled.or_else(|| first.get_ref().local_address().map(canonical));
    let transport = LinkTransport::new(first);
    let session = transport.stream().session().clone();
    let link = Link::new(session.clone(), settings.since);
    let Ok(monitor) = SessionMonitor::new(settings, session) else { return };
    let mut server = Server {
        log: LinkLog::of_server(link.clone(), origin.peer, origin.shared.clone()),
        origin,
        link,
        transport,
        monitor,
        announcer: Announcer::default(),
        bucket: TokenBucket::new(rekey::BURST, rekey::SPACING),
        rekey: None,
        planned: None,
        has_logged_no_key: false,
        closing_since: None,
    };
    server.log.opened(&server.monitor.settings);
    let mut http2 = None;
    let ended = server.run(&mut http2).await;
    server.link.end(ended.as_ref().err());
    drop(http2);
    server.log.closed(&server.monitor.settings, ended.as_ref().err());
    let Server { transport, .. } = { server };
    if ended.is_ok() {
        transport.linger().await;
    }
}

impl IncomingStream {
    /// Waits until its link complies with the latest settings, and gives those very settings.
    pub(crate) async fn admit(
        mut self,
        current: &mut watch::Receiver<ListenerState>,
    ) -> Result<(Stream, ListenerState), CloseReason> {
        let mut changes = self.link.state.subscribe();
        loop {
            let settings = current.borrow_and_update().clone();
            match self.link.reserve_stream(settings.since)? {
                Some(_) if current.has_changed().unwrap_or(false) => {}
                Some(permit) => return Ok((permit.carry(self.tunnel), settings)),
                None => drop(self.tunnel.attending(changes.changed()).await),
            }
        }
    }
}

impl Server {
    async fn run(&mut self, http2: &mut Option<Http2>) -> Result<(), CloseReason> {
        let limit = self.monitor.settings.service.limits.handshake_timeout();
        let http2 =
            http2.insert(in_time(limit, start_http2(self.transport.clone(), self.notice())).await?);
        let mut keepalive = Keepalive::new(http2.ping_pong());
        loop {
            self.update()?;
            keepalive.tick(&self.transport, self.monitor.settings.service.limits.keepalive())?;
            let next_time = self.monitor.next_time().into_iter().chain([keepalive.next]).min();
            let (notice, epoch) = (self.notice(), self.link.present().1);
            let traffic = poll_fn(|cx| {
                self.announcer.announce(notice, cx);
                poll_event(http2, &self.transport, epoch, cx)
            });
            // Traffic goes last, or under load it would use up every turn.
            tokio::select! {
                biased;
                settings = next_settings(&mut self.origin.current) => {
                    self.monitor.adopt(settings);
                    self.log.show(&self.monitor.settings);
                }
                () = until(next_time) => {}
                outcome = rekey::outcome_of(&mut self.rekey) => {
                    outcome.or_else(|failure| self.on_rekey_error(failure))?;
                }
                event = traffic => match event? {
                    Event::Asked(exchange) => self.update().map(|()| self.answer(*exchange))?,
                    Event::Switched => {}
                    Event::Closed => return self.update().or(Ok(())),
                },
            }
        }
    }

    /// Catches up with a switch of keys and with the time.
    fn update(&mut self) -> Result<(), CloseReason> {
        let has_switched = self.link.follow(&self.transport.stream());
        if has_switched {
            let unplanned = || Outcome::Malformed.because("the link changed its keys unasked");
            let (params, cause) = self.planned.take().ok_or_else(unplanned)?;
            self.monitor.succeed(self.link.present().0, params);
            self.log.rekeyed(&self.monitor.settings, cause);
            self.has_logged_no_key = false;
            if self.link.streams() > 0 {
                self.log_if_unkeyed();
            }
        }
        self.monitor.tick()?;
        let settings = &self.monitor.settings;
        // Streams that were on their way when the listener closed are still served.
        let closed = settings.closing.filter(|_| {
            let since = self.closing_since.get_or_insert_with(Instant::now);
            since.elapsed() > settings.service.limits.handshake_timeout()
        });
        let admission = match self.monitor.violation() {
            None => closed.map_or(AdmissionState::Open, |(_, why)| {
                AdmissionState::Closed(Outcome::Drained.because(why))
            }),
            Some(ending) if ending.outcome == Outcome::NoQkdKey && self.monitor.is_up_to_date() => {
                AdmissionState::Closed(ending.clone())
            }
            Some(_) if self.monitor.rekey_cause().is_some() => AdmissionState::Paused,
            Some(ending) => AdmissionState::Closed(ending.clone()),
        };
        self.link.set_admission(admission, self.monitor.settings.since);
        Ok(())
    }

    fn notice(&self) -> Notice {
        let qkd = self.monitor.qkd();
        Notice {
            epoch: self.link.present().1,
            wants_rekey: self.monitor.rekey_cause().is_some(),
            is_paused: self.monitor.violation().is_some(),
            is_leaving: self.monitor.leaving.is_some() || self.monitor.settings.is_closed(),
            has_qkd: qkd.is_some(),
            needs_qkd: qkd.is_some_and(|qkd| qkd.is_required),
        }
    }

    fn answer(&mut self, (request, mut respond): Exchange) {
        let refused = match LinkRequest::decode(&request) {
            Err(ending) => refusal(StatusCode::BAD_REQUEST, &ending.reason),
            Ok(LinkRequest::Stream(endpoints)) => {
                return self.take_stream((request, respond), endpoints);
            }
            Ok(LinkRequest::Notices) => {
                let stream = respond.send_response(Response::new(()), false);
                return self.announcer = Announcer::on(stream.ok());
            }
            Ok(LinkRequest::Rekey { epoch, key }) => match self.plan_rekey(epoch) {
                Err((status, ending)) => {
                    self.log.rekey_failed(&self.monitor.settings, Cause::Peer, &ending);
                    refusal(status, &ending.reason)
                }
                Ok(()) => {
                    let link = (self.transport.clone(), self.monitor.session.clone());
                    let (record, settings) =
                        (Record::new(self.origin.peer), &self.monitor.settings);
                    let stream = (request.into_body(), respond);
                    let rekey = rekey::accept(stream, link, key, record, settings.clone());
                    return self.rekey = Some(Box::pin(rekey));
                }
            },
        };
        let _ = respond.send_response(refused, true);
    }

    fn plan_rekey(&mut self, epoch: u64) -> Result<(), (StatusCode, CloseReason)> {
        let conflict = |reason: &str| (StatusCode::CONFLICT, Outcome::BadRequest.because(reason));
        self.bucket.admit(Instant::now().into()).map_err(|_| {
            (StatusCode::TOO_MANY_REQUESTS, Outcome::RateLimited.because("too many re-keys"))
        })?;
        if epoch != self.link.present().1 + 1 {
            return Err(conflict("the re-key isn't for the link's next session"));
        }
        let params = self.monitor.next_params().ok_or_else(|| conflict("the link is closing"))?;
        // The client has given up on any earlier one.
        self.transport.stream().expect(None);
        self.planned = Some((params, self.monitor.rekey_cause().unwrap_or(Cause::Peer)));
        Ok(())
    }

    fn on_rekey_error(&mut self, failure: RekeyFailure) -> Result<(), CloseReason> {
        let cause = self.planned.as_ref().map_or(Cause::Peer, |(_, cause)| *cause);
        self.log.rekey_failed(&self.monitor.settings, cause, failure.ending());
        self.monitor.on_rekey_error(failure)
    }

    fn log_if_unkeyed(&mut self) {
        if self.monitor.qkd().is_some_and(|qkd| !qkd.is_required)
            && !self.monitor.session().has_qkd_key
            && !std::mem::replace(&mut self.has_logged_no_key, true)
        {
            let reason = "the client brought no QKD key for this session";
            self.log.unkeyed(&self.monitor.settings, reason);
        }
    }

    fn take_stream(&mut self, (request, mut respond): Exchange, endpoints: Option<Endpoints>) {
        self.log_if_unkeyed();
        let LinkOrigin { peer, via, dialled, listener, shared, on_stream, .. } = &self.origin;
        let settings = &self.monitor.settings;
        // Only a listed proxy may say where its streams came from.
        let is_proxy = via.is_none() && settings.service.is_proxy(*peer);
        let (record, dialled) = match endpoints.filter(|_| is_proxy) {
            Some((source, to)) => (Record { via: *peer, ..Record::new(Some(source)) }, Some(to)),
            None => (Record { via: *via, ..Record::new(*peer) }, *dialled),
        };
        if let Err(ending) = settings.service.check_room(listener.connections.len()) {
            let answer = refusal(StatusCode::SERVICE_UNAVAILABLE, &ending.reason);
            let _ = respond.send_response(answer, true);
            return shared.record(&settings.metrics, &record, None, Some(&ending));
        }
        let Ok(outgoing) = respond.send_response(Response::new(()), false) else { return };
        let tunnel = Box::new(Tunnel::answered(outgoing, request.into_body()));
        on_stream(
            IncomingStream { link: self.link.clone(), tunnel, dialled },
            record,
            listener,
            shared,
        );
    }
}

async fn start_http2(mut transport: LinkTransport, notice: Notice) -> Result<Http2, CloseReason> {
    transport.write_all(&notice.encode()).await?;
    transport.flush().await?;
    let handshake = h2::server::Builder::new()
        .initial_window_size(transport::STREAM_WINDOW)
        .initial_connection_window_size(transport::LINK_WINDOW)
        .max_concurrent_streams(transport::MAX_STREAMS)
        .max_frame_size(transport::FRAME_BYTES)
        .max_send_buffer_size(transport::SEND_BUFFER_BYTES)
        .max_header_list_size(transport::MAX_HEADER_BYTES)
        .max_concurrent_reset_streams(transport::REMEMBERED_RESETS)
        .reset_stream_duration(transport::RESET_MEMORY)
        // The applications' resets are passed on, and many of them are no attack.
        .max_pending_accept_reset_streams(transport::REMEMBERED_RESETS)
        .max_local_error_reset_streams(transport::MAX_STRAY_FRAMES)
        .handshake(transport.clone());
    handshake.await.map_err(|error| transport.close_reason(error))
}

fn poll_event(
    http2: &mut Http2,
    transport: &LinkTransport,
    epoch: u64,
    cx: &mut Context<'_>,
) -> Poll<Result<Event, CloseReason>> {
    match http2.poll_accept(cx) {
        Poll::Ready(Some(Ok(exchange))) => Poll::Ready(Ok(Event::Asked(Box::new(exchange)))),
        Poll::Ready(Some(Err(error))) => Poll::Ready(Err(transport.close_reason(error))),
        Poll::Ready(None) => Poll::Ready(transport.verdict(Ok(())).map(|()| Event::Closed)),
        Poll::Pending => transport.poll_past(epoch, cx).map_ok(|()| Event::Switched),
    }
}
