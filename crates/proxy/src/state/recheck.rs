//! Whether a live connection is still allowed. TCP, HTTP and links all ask [`Service::recheck`].

use std::time::Duration;

use qshield_tls::{Peer, Policy, Server, Session};

use super::service::{LinkServer, Route, Service};
use crate::config::settings::Timeouts;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::{LinkClient, Upstreams};

const LINKS_OFF: &str = "links were turned off";

/// A connection's side toward its client.
#[derive(Clone, Copy)]
pub(crate) enum ClientSide<'a> {
    Cleartext,
    /// It relays bytes.
    Tls(&'a Session),
    Http(&'a Session),
    /// A link itself, at its server.
    Link(&'a Session),
    /// A stream on a link, or a request on an HTTP connection. That is checked by itself, so here its
    /// session only picks the route.
    Checked(&'a Session),
}

/// A connection's side toward its upstream.
#[derive(Clone, Copy)]
pub(crate) enum UpstreamSide<'a> {
    /// It has none yet, or that is a stream on a link, which is checked by itself.
    None,
    /// `session` is absent for cleartext.
    Direct { session: Option<&'a Session>, name: Option<&'a str> },
    /// A request's, with the upstreams that its path now leads to.
    Request { session: Option<&'a Session>, name: &'a str, upstreams: &'a Upstreams },
    /// A link itself, at its client.
    Link(&'a Session),
}

/// Why a live connection would now be refused, and how long it has left.
#[derive(Clone)]
pub(crate) struct Violation {
    pub(crate) ending: CloseReason,
    pub(crate) drain: Duration,
}

/// What carries an established connection's traffic.
pub(crate) trait Supervised {
    /// Runs until the connection ends. It may be cancelled and called again.
    async fn carry(&mut self, timeouts: Timeouts) -> Result<(), CloseReason>;

    /// Checks it against new settings.
    fn recheck(&self, service: &Service, upstream: Option<&str>) -> Result<(), Violation>;

    /// Ends it as soon as that cuts nothing short, if the protocol shows when that is.
    fn shut_down_gracefully(&mut self) {}

    /// Asks the client to reconnect, if the protocol can do that without failing a request.
    fn send_new_work_elsewhere(&mut self) {}

    /// Whether it will wind down by itself, after one more request.
    fn takes_last_request(&self) -> bool {
        false
    }
}

impl Service {
    /// Checks a connection as these settings would have when it was made. Gives its route, and whom it
    /// would be admitted as.
    pub(crate) fn recheck(
        &self,
        client: ClientSide<'_>,
        upstream: UpstreamSide<'_>,
    ) -> Result<(&Route, Option<Peer>), Violation> {
        let route = self.route_of(client.session())?;
        let peer = match client {
            ClientSide::Checked(_) => None,
            ClientSide::Link(session) => check_client(&self.link_server(session)?.server, session)?,
            _ => {
                let peer = self.check_on_route(route, client.session())?;
                if matches!(client, ClientSide::Http(_)) != route.http.is_some() {
                    return Err(self.violation("its listener's protocol changed"));
                }
                peer
            }
        };
        match upstream {
            UpstreamSide::None => {}
            UpstreamSide::Link(session) => check_upstream(&route.upstreams, Some(session))?,
            UpstreamSide::Direct { session, name } => {
                check_upstream(&route.upstreams, session)?;
                self.check_direct_upstream(route, client.session(), session, name)?;
            }
            UpstreamSide::Request { session, name, upstreams } => {
                check_upstream(upstreams, session)?;
                self.check_direct_upstream(route, client.session(), session, Some(name))?;
            }
        }
        Ok((route, peer))
    }

    /// Whether a connection that `earlier` admitted may still start work, although it must drain. A
    /// rollout's steps follow each other too closely to refuse it.
    pub(crate) fn allows_new_work(&self, earlier: &Self, violation: &Violation) -> bool {
        self.continues(earlier) && !violation.drain.is_zero()
    }

    pub(crate) fn route_of(&self, client: Option<&Session>) -> Result<&Route, Violation> {
        let server_name = client.and_then(|client| client.server_name.as_deref());
        self.route(server_name).ok_or_else(|| self.violation("its route was removed"))
    }

    pub(crate) fn link_server(&self, session: &Session) -> Result<&LinkServer, Violation> {
        self.route_of(Some(session))?.link.as_ref().ok_or_else(|| self.violation(LINKS_OFF))
    }

    pub(crate) fn link_client(&self) -> Result<LinkClient<'_>, Violation> {
        let client = self.route(None).and_then(|route| route.upstreams.link_client());
        client.ok_or_else(|| self.violation(LINKS_OFF))
    }

    pub(crate) fn violation(&self, reason: &str) -> Violation {
        Violation { ending: Outcome::Drained.because(reason), drain: self.drain() }
    }

    fn check_on_route(
        &self,
        route: &Route,
        client: Option<&Session>,
    ) -> Result<Option<Peer>, Violation> {
        match (&route.server, client) {
            (_, Some(client)) if route.requires_qkd() && !client.has_qkd_key => {
                Err(self.violation("a QKD key is now required"))
            }
            (Some(server), Some(client)) => check_client(server, client),
            (None, None) => Ok(None),
            _ => Err(self.violation("its listener changed between serve and connect")),
        }
    }

    fn check_direct_upstream(
        &self,
        route: &Route,
        client: Option<&Session>,
        upstream: Option<&Session>,
        name: Option<&str>,
    ) -> Result<(), Violation> {
        let qkd = route.upstreams.link_client().and_then(|ours| ours.qkd);
        if qkd.is_some_and(|qkd| qkd.is_required) {
            return Err(self.violation("a QKD key is now required, and only a link has one"));
        }
        // The client picked its SNI. If its upstream is now behind other routes only, their
        // rules guard it.
        let lists_it = |route: &&Route| {
            name.is_some_and(|name| route.destinations().any(|one| one.upstreams.lists(name)))
        };
        let guards = self.routes.iter().filter(|_| !lists_it(&route)).filter(lists_it);
        let verdicts = guards.map(|guard| match guard.http {
            Some(_) => Err(self.violation("its upstream moved to another route")),
            None => self
                .check_on_route(guard, client)
                .and_then(|_| check_upstream(&guard.upstreams, upstream)),
        });
        verdicts.reduce(Result::or).unwrap_or(Ok(()))
    }
}

impl<'a> ClientSide<'a> {
    /// For a connection that relays bytes, and isn't on a link.
    pub(crate) fn of_relay(session: Option<&'a Session>) -> Self {
        session.map_or(Self::Cleartext, Self::Tls)
    }

    fn session(self) -> Option<&'a Session> {
        match self {
            Self::Cleartext => None,
            Self::Tls(session)
            | Self::Http(session)
            | Self::Link(session)
            | Self::Checked(session) => Some(session),
        }
    }
}

impl Violation {
    /// A revoked key may be in a thief's hands, so it gets no time.
    pub(crate) fn new(CloseReason { outcome, reason }: CloseReason, policy: &Policy) -> Self {
        let (outcome, drain) = match outcome {
            Outcome::Revoked => (outcome, Duration::ZERO),
            _ => (Outcome::Drained, policy.drain()),
        };
        Self { ending: CloseReason { outcome, reason }, drain }
    }
}

fn check_client(server: &Server, client: &Session) -> Result<Option<Peer>, Violation> {
    server.recheck(client).map_err(|error| Violation::new(error.into(), server.policy()))
}

/// A connection stays with its upstream even if that is no longer listed, while it complies.
fn check_upstream(upstreams: &Upstreams, upstream: Option<&Session>) -> Result<(), Violation> {
    // A pod's connection to anything that isn't meshed is cleartext under any settings.
    let is_passed = upstreams.mesh.is_some() && upstream.is_none();
    let Some((client, server_name)) = upstreams.tls().filter(|_| !is_passed) else {
        return Ok(());
    };
    upstream
        .ok_or_else(|| Outcome::Drained.because("its upstream must now speak TLS"))
        .and_then(|upstream| Ok(client.recheck(upstream, server_name)?))
        .map_err(|ending| Violation::new(ending, client.policy()))
}
