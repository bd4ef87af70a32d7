//! One connection, from accept to its line in the log.

mod admission;
mod cancel;
mod challenge;
mod dialling;
mod first_answer;
mod mesh;
pub(crate) mod supervision;

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;

use qshield_tls::TlsStream;
use tokio::sync::watch;

use self::admission::{Admission, Admitted};
use self::cancel::CancelRequest;
use self::supervision::{Drain, Relayed};
use super::page;
use crate::config::settings::{Protocol, Timeouts};
use crate::http::server::connection::HttpConnection;
use crate::io::link_state::Link;
use crate::io::memory::Account;
use crate::io::postgres::{self, Answer, ClientKind};
use crate::io::relay::Relay;
use crate::io::socket::{Socket, Stream};
use crate::io::timeouts::in_time;
use crate::link;
use crate::link::server::{IncomingStream, LinkOrigin};
use crate::state::context::GatewayContext;
use crate::state::listener::{ListenerHandle, ListenerState};
use crate::state::recheck::{ClientSide, UpstreamSide};
use crate::state::service::{Route, Service};
use crate::telemetry::access_line::{Record, Traffic};
use crate::telemetry::metrics::{ListenerMetrics, Role};
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::telemetry::path_watch::PathWatch;
use crate::tracker::Tracked;
use crate::upstream::backend::Backend;
use crate::upstream::health::Fault;

/// A guess, kept low so that a stream that is known to be stalled is dropped first.
const UNREAD_BYTES: usize = 64 << 10;

pub(crate) struct Connection {
    record: Record,
    current: watch::Receiver<ListenerState>,
    listener: Arc<ListenerHandle>,
    /// Among its listener's connections.
    tracked: Tracked,
    link: Option<Arc<Link>>,
    metrics: Arc<ListenerMetrics>,
    shared: Arc<GatewayContext>,
    timeouts: Timeouts,
    account: Arc<Account>,
    drain: Option<Box<Drain>>,
}

pub(crate) enum Arrival {
    Socket(Socket),
    Stream(IncomingStream),
}

enum Ready {
    /// With the settings that it was admitted by, and the address that it dialled.
    Link(Box<(TlsStream<Socket>, ListenerState, Option<SocketAddr>)>),
    Relay(Box<Relayed>),
    Http(Box<HttpConnection>),
    /// A cancel request or a redirect, which has been handled and logged.
    Done,
}

impl Connection {
    pub(crate) fn new(
        record: Record,
        listener: &Arc<ListenerHandle>,
        shared: Arc<GatewayContext>,
    ) -> Self {
        let current = listener.state.subscribe();
        let metrics = current.borrow().metrics.clone();
        Self {
            record,
            current,
            listener: listener.clone(),
            tracked: listener.connections.track(),
            link: None,
            metrics,
            shared,
            timeouts: Timeouts::default(),
            account: Arc::default(),
            drain: None,
        }
    }

    pub(crate) async fn run(mut self, client: Arrival) {
        let live = self.metrics.count_live();
        // Boxed, so that the handshake's state is freed and not carried by an idle connection.
        match Box::pin(self.establish_unless_dropped(client)).await {
            Ok(Ready::Relay(mut relayed)) => {
                let ending = self.supervise(&mut *relayed).await.err();
                let ending = ending.map(|ending| self.close_reason(ending));
                self.log(Some(relayed.relay.traffic()), ending.as_ref());
            }
            Ok(Ready::Http(mut http)) => {
                let ending = Box::pin(self.supervise(&mut *http)).await.err();
                http.close(ending.as_ref());
                self.log(Some(http.traffic()), ending.as_ref());
            }
            Ok(Ready::Link(admitted)) => {
                drop(live);
                let (first, settings, dialled) = *admitted;
                let Self { record: Record { peer, via, .. }, current, listener, shared, .. } = self;
                let on_stream = Self::start_for_stream;
                let origin =
                    LinkOrigin { peer, via, dialled, current, listener, shared, on_stream };
                Box::pin(link::server::serve(first, settings, origin)).await;
                drop(self.tracked);
            }
            Ok(Ready::Done) => {}
            Err(ending) => self.log(None, Some(&ending)),
        }
    }

    fn start_for_stream(
        stream: IncomingStream,
        record: Record,
        listener: &Arc<ListenerHandle>,
        shared: &Arc<GatewayContext>,
    ) {
        tokio::spawn(Self::new(record, listener, shared.clone()).run(Arrival::Stream(stream)));
    }

    fn log(&mut self, traffic: Option<Traffic<'_>>, ending: Option<&CloseReason>) {
        self.record.link = self.link.as_deref().map(Link::summary);
        self.shared.record(&self.metrics, &self.record, traffic, ending);
    }

    /// A stream that fails with its link sees only that the link is gone, and not why.
    fn close_reason(&self, ending: CloseReason) -> CloseReason {
        let is_abort = matches!(ending.outcome, Outcome::ClientAborted | Outcome::UpstreamAborted);
        let of_link = self.link.as_ref().and_then(|link| link.ending());
        of_link.filter(|_| is_abort).cloned().unwrap_or(ending)
    }

    /// A link's stream may fill its window while its upstream is dialled.
    async fn establish_unless_dropped(&mut self, client: Arrival) -> Result<Ready, CloseReason> {
        let account = self.account.clone();
        let _unread = matches!(client, Arrival::Stream(_)).then(|| account.charge(UNREAD_BYTES));
        tokio::select! {
            biased;
            ready = self.establish(client) => ready,
            ending = account.dropped() => Err(ending),
        }
    }

    async fn establish(&mut self, client: Arrival) -> Result<Ready, CloseReason> {
        let mut first = self.current.borrow_and_update().clone();
        let mut service = first.service.clone();
        let time_limit = service.limits.handshake_timeout();

        let admitted = match client {
            Arrival::Socket(mut socket) => {
                if service.takes_tls() {
                    socket.watch(PathWatch::new(&self.metrics, Role::Server, time_limit));
                }
                let (shared, label) = (self.shared.clone(), self.metrics.label.clone());
                let admitted = {
                    let admission = pin!(self.admit(socket, &service));
                    in_time(time_limit, shared.handshakes.join(label, admission)).await
                };
                let admitted = match admitted {
                    Ok(Admission::Client(admitted)) => Ok(admitted),
                    Ok(Admission::Cancel(request)) => {
                        // It has no server name. A route that needs QKD keys serves only links.
                        let routes = service.routes.iter().filter(|route| !route.requires_qkd());
                        let routes = Vec::from_iter(routes);
                        Box::pin(self.forward_cancel(request, &routes, &first)).await?;
                        return Ok(Ready::Done);
                    }
                    Ok(Admission::Redirected(bytes)) => {
                        self.log(Some(Traffic { front: None, back: None, bytes }), None);
                        return Ok(Ready::Done);
                    }
                    Ok(Admission::Validator(ending)) => return Err(ending),
                    Err(ending) => Err(ending),
                };
                self.count_handshake(&service, admitted.as_ref().map(|one| &one.client));
                admitted?
            }
            Arrival::Stream(stream) => {
                self.link = Some(stream.link.clone());
                let dialled = stream.dialled;
                let client;
                (client, first) = in_time(time_limit, stream.admit(&mut self.current)).await?;
                service = first.service.clone();
                self.admit_stream(client, dialled, &service)?
            }
        };
        let Admitted { client, route, dialled, startup, opens_link } = admitted;
        self.record.offer = None;
        self.timeouts = service.limits.timeouts();
        let mut client = match client {
            Stream::Tls(client) if opens_link => {
                return Ok(Ready::Link(Box::new((*client, first, dialled))));
            }
            Stream::Tls(client) if route.http.is_some() => {
                let (listener, shared) = (self.listener.clone(), self.shared.clone());
                return Ok(Ready::Http(Box::new(HttpConnection::new(
                    client,
                    self.record.peer,
                    first,
                    listener,
                    shared,
                    self.account.clone(),
                ))));
            }
            client => client,
        };

        let kind = match client.session() {
            None => ClientKind::Cleartext,
            Some(session) if session.peer.is_some() => ClientKind::WithCertificate,
            Some(_) => ClientKind::WithoutCertificate,
        };
        let startup = match startup {
            None if service.protocol == Protocol::Postgres => {
                let read = in_time(time_limit, postgres::read_startup(&mut client, kind)).await;
                Some(read.inspect_err(|_| self.keep_session_of(&client))?)
            }
            read => read,
        };

        let latest = self.catch_up(&client, route, &service);
        let latest = latest.inspect_err(|_| self.keep_session_of(&client))?;
        let (route, settings) = match &latest {
            Some(latest) => {
                let route = latest.service.route_of(client.session());
                (
                    route
                        .map_err(|gone| gone.ending)
                        .inspect_err(|_| self.keep_session_of(&client))?,
                    latest,
                )
            }
            None => (route, &first),
        };
        if let Some(packet) = startup.clone().filter(|packet| postgres::is_cancel(packet)) {
            let request = CancelRequest { client, packet, dialled };
            Box::pin(self.forward_cancel(request, &[route], settings)).await?;
            return Ok(Ready::Done);
        }

        if let Some(mesh) = &route.upstreams.mesh {
            let upstream =
                Box::pin(self.reach_in_mesh(&mut client, &mesh.role, &settings.service)).await;
            let upstream = upstream.inspect_err(|_| self.keep_session_of(&client))?;
            return Ok(Ready::Relay(Relayed::new(
                Relay::new(client, upstream, &self.account),
                None,
            )));
        }
        let upstream = async {
            let (mut upstream, mut selection) = match (client.session(), route.policy()) {
                (Some(session), Some(policy)) if route.upstreams.is_empty() => {
                    return Ok((page::open(session, policy), None, Vec::new()));
                }
                _ => self.reach(&client, route, settings, dialled).await?,
            };
            self.note_upstream(&upstream, &selection.backend);
            let Some(startup) = &startup else {
                return Ok((upstream, Some(selection), Vec::new()));
            };
            let login = in_time(time_limit, postgres::start_session(&mut upstream, startup, kind));
            let answer = login.await.inspect_err(|why| {
                let fault = if why.outcome.is_timeout() { Fault::Silence } else { Fault::Error };
                selection.failed(fault, &why.reason);
            })?;
            match answer {
                Answer::Relay(answer) => Ok((upstream, Some(selection), answer)),
                Answer::Unauthenticated => {
                    in_time(time_limit, async {
                        Err(postgres::refuse_unauthenticated(&mut client).await)
                    })
                    .await
                }
            }
        };
        let (upstream, selection, answer) =
            upstream.await.inspect_err(|_| self.keep_session_of(&client))?;
        let mut relay = Relay::new(client, upstream, &self.account);
        relay.resume_after(startup.map_or(0, |sent| sent.len()), answer);
        Ok(Ready::Relay(Relayed::new(relay, selection)))
    }

    /// For the log line of a connection that fails before its relay starts.
    fn keep_session_of(&mut self, client: &Stream) {
        self.record.session = client.session().cloned().map(Box::new);
    }

    fn note_upstream(&mut self, upstream: &Stream, backend: &Backend) {
        self.link = upstream.link().cloned().or(self.link.take());
        self.record.upstream = Some(backend.upstream.clone());
        self.record.upstream_address = backend.resolved;
    }

    /// Checks a handshake during which the settings changed. After a reload it gets no drain. The steps
    /// of a rollout follow each other too closely for that, so there it drains like any other
    /// connection, and dials by the new settings, which this gives. Links know only the newest.
    fn catch_up(
        &self,
        client: &Stream,
        route: &Route,
        first: &Service,
    ) -> Result<Option<ListenerState>, CloseReason> {
        if client.link().is_some() || !self.current.has_changed().unwrap_or(false) {
            return Ok(None);
        }
        let latest = self.current.borrow().clone();
        let is_linked =
            latest.service.routes.iter().chain([route]).any(|one| one.upstreams.is_linked);
        match latest.service.recheck(ClientSide::of_relay(client.session()), UpstreamSide::None) {
            Err(violation) if !latest.service.allows_new_work(first, &violation) => {
                Err(violation.ending)
            }
            _ => Ok((latest.service.continues(first) || is_linked).then_some(latest)),
        }
    }
}
