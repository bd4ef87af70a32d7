//! The end of a link that was dialled.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use hyper::{Request, Response, StatusCode};
use qshield_tls::TlsStream;
use tokio::io::AsyncWriteExt;
use tokio::sync::watch;
use tokio::time::Instant;

use super::link_config::Basis;
use super::link_log::Journal;
use super::notice::{Announcer, Notice};
use super::pings::Pulse;
use super::rekey::{self, Setback, Underway};
use super::session_monitor::{Cause, Warden, next_settings};
use super::transport::{self, Wire};
use crate::config::address::canonical;
use crate::io::link_request::{Ask, refusal};
use crate::io::link_state::{Gate, Link};
use crate::io::proxy_protocol::Endpoints;
use crate::io::relay::until;
use crate::io::socket::Socket;
use crate::io::tunnel::Tunnel;
use crate::server::connection::{Arrival, Connection, in_time};
use crate::server::gateway::{Current, Shared};
use crate::telemetry::access_line::Record;
use crate::telemetry::outcome::{Ending, Outcome};
use crate::token_bucket::Pace;

type Http2 = h2::server::Connection<Wire, Bytes>;
type Exchange = (Request<RecvStream>, SendResponse<Bytes>);

/// Where a link came in.
pub(crate) struct Host {
    pub(crate) peer: Option<SocketAddr>,
    pub(crate) via: Option<SocketAddr>,
    /// The address that the peer dialled.
    pub(crate) dialled: Option<SocketAddr>,
    pub(crate) current: watch::Receiver<Current>,
    pub(crate) listener: watch::Sender<Current>,
    pub(crate) shared: Arc<Shared>,
}

struct Server {
    host: Host,
    link: Arc<Link>,
    wire: Wire,
    warden: Warden,
    journal: Journal,
    announcer: Announcer,
    pace: Pace,
    rekey: Option<Underway<()>>,
    /// Of the last re-key that was begun.
    planned: Option<(Basis, Cause)>,
    has_told_of_no_key: bool,
    closing_since: Option<Instant>,
}

enum Event {
    Asked(Box<Exchange>),
    Switched,
    Closed,
}

/// Runs a link whose first handshake was made under `settings`, until it closes.
pub(crate) async fn serve(first: TlsStream<Socket>, settings: Current, mut host: Host) {
    host.dialled = host.dialled.or_else(|| first.get_ref().local_address().map(canonical));
    let wire = Wire::new(first);
    let transcript = wire.stream().transcript().clone();
    let link = Link::new(transcript.clone(), settings.since);
    let Ok(warden) = Warden::new(settings, transcript) else { return };
    let mut server = Server {
        journal: Journal::of_server(link.clone(), host.peer, host.shared.clone()),
        host,
        link,
        wire,
        warden,
        announcer: Announcer::default(),
        pace: Pace::new(rekey::BURST, rekey::SPACING),
        rekey: None,
        planned: None,
        has_told_of_no_key: false,
        closing_since: None,
    };
    server.journal.opened(&server.warden.settings);
    let mut http2 = None;
    let ended = server.run(&mut http2).await;
    server.link.end(ended.as_ref().err());
    drop(http2);
    server.journal.closed(&server.warden.settings, ended.as_ref().err());
    let Server { wire, host, .. } = { server };
    if ended.is_ok() {
        wire.linger().await;
    }
    drop(host);
}

impl Server {
    async fn run(&mut self, http2: &mut Option<Http2>) -> Result<(), Ending> {
        let limit = self.warden.settings.service.limits.handshake_timeout();
        let http2 = http2.insert(in_time(limit, greet(self.wire.clone(), self.notice())).await?);
        let mut pulse = Pulse::new(http2.ping_pong());
        loop {
            self.review()?;
            pulse.beat(&self.wire, self.warden.settings.service.limits.keepalive())?;
            let next_time = self.warden.next_time().into_iter().chain([pulse.next]).min();
            let (notice, epoch) = (self.notice(), self.link.present().1);
            let traffic = poll_fn(|cx| {
                self.announcer.announce(notice, cx);
                poll_event(http2, &self.wire, epoch, cx)
            });
            // Traffic goes last, or under load it would use up every turn.
            tokio::select! {
                biased;
                settings = next_settings(&mut self.host.current) => {
                    self.warden.adopt(settings);
                    self.journal.show(&self.warden.settings);
                }
                () = until(next_time) => {}
                outcome = rekey::outcome_of(&mut self.rekey) => {
                    outcome.or_else(|setback| self.suffer(setback))?;
                }
                event = traffic => match event? {
                    Event::Asked(exchange) => self.review().map(|()| self.answer(*exchange))?,
                    Event::Switched => {}
                    Event::Closed => return self.review().or(Ok(())),
                },
            }
        }
    }

    /// Catches up with a switch of keys and with the time.
    fn review(&mut self) -> Result<(), Ending> {
        if self.link.follow(&self.wire) {
            let unplanned = || Outcome::Malformed.because("the link changed its keys unasked");
            let (basis, cause) = self.planned.take().ok_or_else(unplanned)?;
            self.warden.succeed(self.link.present().0, basis);
            self.journal.rekeyed(&self.warden.settings, cause);
            self.has_told_of_no_key = false;
            if self.link.streams() > 0 {
                self.tell_if_unkeyed();
            }
        }
        self.warden.tick()?;
        let settings = &self.warden.settings;
        // Streams that were on their way when the listener closed are still served.
        let closed = settings.closing.filter(|_| {
            let since = self.closing_since.get_or_insert_with(Instant::now);
            since.elapsed() > settings.service.limits.handshake_timeout()
        });
        let gate = match self.warden.breach() {
            None => closed.map_or(Gate::Open, |(_, why)| Gate::Shut(Outcome::Drained.because(why))),
            Some(ending) if ending.outcome == Outcome::NoQkdKey && self.warden.is_up_to_date() => {
                Gate::Shut(ending.clone())
            }
            Some(_) if self.warden.wish().is_some() => Gate::Held,
            Some(ending) => Gate::Shut(ending.clone()),
        };
        self.link.set_gate(gate, self.warden.settings.since);
        Ok(())
    }

    fn notice(&self) -> Notice {
        let qkd = self.warden.qkd();
        Notice {
            epoch: self.link.present().1,
            wants_rekey: self.warden.wish().is_some(),
            is_paused: self.warden.breach().is_some(),
            is_leaving: self.warden.leaving.is_some() || self.warden.settings.closing.is_some(),
            has_qkd: qkd.is_some(),
            needs_qkd: qkd.is_some_and(|qkd| qkd.is_required),
        }
    }

    fn answer(&mut self, (request, mut respond): Exchange) {
        let refused = match Ask::decode(&request) {
            Err(ending) => refusal(StatusCode::BAD_REQUEST, &ending.reason),
            Ok(Ask::Stream(endpoints)) => return self.take_stream((request, respond), endpoints),
            Ok(Ask::Notices) => {
                let stream = respond.send_response(Response::new(()), false);
                return self.announcer = Announcer::on(stream.ok());
            }
            Ok(Ask::Rekey { epoch, key }) => match self.plan_rekey(epoch) {
                Err((status, ending)) => {
                    self.journal.rekey_failed(&self.warden.settings, Cause::Peer, &ending);
                    refusal(status, &ending.reason)
                }
                Ok(()) => {
                    let link = (self.wire.clone(), self.warden.transcript.clone());
                    let (record, settings) = (Record::new(self.host.peer), &self.warden.settings);
                    let stream = (request.into_body(), respond);
                    let rekey = rekey::accept(stream, link, key, record, settings.clone());
                    return self.rekey = Some(Box::pin(rekey));
                }
            },
        };
        let _ = respond.send_response(refused, true);
    }

    fn plan_rekey(&mut self, epoch: u64) -> Result<(), (StatusCode, Ending)> {
        let conflict = |reason: &str| (StatusCode::CONFLICT, Outcome::BadRequest.because(reason));
        self.pace.admit(Instant::now().into()).map_err(|_| {
            (StatusCode::TOO_MANY_REQUESTS, Outcome::RateLimited.because("too many re-keys"))
        })?;
        if epoch != self.link.present().1 + 1 {
            return Err(conflict("the re-key isn't for the link's next session"));
        }
        let basis = self.warden.next_basis().ok_or_else(|| conflict("the link is closing"))?;
        // The client has given up on any earlier one.
        self.wire.stream().expect(None);
        self.planned = Some((basis, self.warden.wish().unwrap_or(Cause::Peer)));
        Ok(())
    }

    fn suffer(&mut self, setback: Setback) -> Result<(), Ending> {
        let cause = self.planned.as_ref().map_or(Cause::Peer, |(_, cause)| *cause);
        self.journal.rekey_failed(&self.warden.settings, cause, setback.ending());
        self.warden.suffer(setback)
    }

    fn tell_if_unkeyed(&mut self) {
        if self.warden.qkd().is_some_and(|qkd| !qkd.is_required)
            && !self.warden.session().has_qkd_key
            && !std::mem::replace(&mut self.has_told_of_no_key, true)
        {
            let reason = "the client brought no QKD key for this session";
            self.journal.unkeyed(&self.warden.settings, reason);
        }
    }

    fn take_stream(&mut self, (request, mut respond): Exchange, endpoints: Option<Endpoints>) {
        self.tell_if_unkeyed();
        let Host { peer, via, dialled, listener, shared, .. } = &self.host;
        let settings = &self.warden.settings;
        // Only a listed proxy may say where its streams came from.
        let is_proxy = via.is_none() && settings.service.is_proxy(*peer);
        let (record, dialled) = match endpoints.filter(|_| is_proxy) {
            Some((source, to)) => (Record { via: *peer, ..Record::new(Some(source)) }, Some(to)),
            None => (Record { via: *via, ..Record::new(*peer) }, *dialled),
        };
        if let Err(ending) = settings.service.check_room(listener.receiver_count()) {
            let answer = refusal(StatusCode::SERVICE_UNAVAILABLE, &ending.reason);
            let _ = respond.send_response(answer, true);
            return shared.record(&settings.metrics, &record, None, Some(&ending));
        }
        let Ok(outgoing) = respond.send_response(Response::new(()), false) else { return };
        let tunnel = Box::new(Tunnel::answered(outgoing, request.into_body()));
        let arrival = Arrival::Stream { link: self.link.clone(), tunnel, dialled };
        tokio::spawn(Connection::new(record, listener, shared.clone()).run(arrival));
    }
}

async fn greet(mut wire: Wire, notice: Notice) -> Result<Http2, Ending> {
    wire.write_all(&notice.encode()).await?;
    wire.flush().await?;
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
        .handshake(wire.clone());
    handshake.await.map_err(|error| wire.blame(error))
}

fn poll_event(
    http2: &mut Http2,
    wire: &Wire,
    epoch: u64,
    cx: &mut Context<'_>,
) -> Poll<Result<Event, Ending>> {
    match http2.poll_accept(cx) {
        Poll::Ready(Some(Ok(exchange))) => Poll::Ready(Ok(Event::Asked(Box::new(exchange)))),
        Poll::Ready(Some(Err(error))) => Poll::Ready(Err(wire.blame(error))),
        Poll::Ready(None) => Poll::Ready(wire.verdict(Ok(())).map(|()| Event::Closed)),
        Poll::Pending => wire.poll_past(epoch, cx).map_ok(|()| Event::Switched),
    }
}
