//! A listener's settings, with every file read and ready for connections.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use qshield_crypto::Algorithm;
use qshield_pki::Credential;
use qshield_tls::{Established, Peer, Policy, Server, matches_dns};
use tokio::sync::watch;

use crate::config::address::ListenAddress;
use crate::config::intercept::Intercepted;
use crate::config::settings::IpNet;
use crate::config::settings::{Limits, Listener, Protocol};
use crate::http::HttpRoute;
use crate::link::link_config::LinkServer;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::telemetry::usage::{ListenerTally, Tally};
use crate::upstream::Upstreams;

pub(crate) struct Service {
    pub(crate) label: Option<String>,
    pub(crate) listen: ListenAddress,
    pub(crate) intercepts: Option<Intercepted>,
    pub(crate) protocol: Protocol,
    pub(crate) accept_proxy: Vec<IpNet>,
    pub(crate) limits: Limits,
    pub(crate) routes: Vec<Route>,
    /// The root that a modern client needs, if some route's certificate comes from the local CA.
    pub(crate) local_root: Option<&'static Algorithm>,
    pub(crate) fleet: Option<InFleet>,
}

/// What a listener needs on a node of a fleet.
pub(crate) struct InFleet {
    pub(crate) tally: ListenerTally,
    /// Each dial under way holds a receiver.
    pub(crate) dials: watch::Sender<()>,
    edition: Arc<()>,
}

pub(crate) struct Route {
    /// Empty for the route that takes every other name.
    pub(crate) sni: Vec<String>,
    /// Absent where clients speak cleartext, and then this is the only route.
    pub(crate) server: Option<Server>,
    pub(crate) link: Option<LinkServer>,
    pub(crate) upstreams: Upstreams,
    pub(crate) http: Option<HttpRoute>,
}

/// Why a live connection would now be refused, and how long it has left.
#[derive(Clone)]
pub(crate) struct Violation {
    pub(crate) ending: CloseReason,
    pub(crate) drain: Duration,
}

/// One side of a live connection; absent if that side is cleartext.
type Side<'a> = Option<&'a dyn Established>;

impl Violation {
    /// A revoked key may be in a thief's hands, so it gets no time.
    pub(crate) fn new(CloseReason { outcome, reason }: CloseReason, policy: &Policy) -> Self {
        match outcome {
            Outcome::Revoked => {
                Self { ending: CloseReason { outcome, reason }, drain: Duration::ZERO }
            }
            _ => Self {
                ending: CloseReason { outcome: Outcome::Drained, reason },
                drain: policy.drain(),
            },
        }
    }
}

impl InFleet {
    pub(crate) fn new(tally: Arc<Tally>, edition: Arc<()>, listener: &Listener) -> Self {
        Self { tally: ListenerTally::new(tally, listener), dials: watch::Sender::new(()), edition }
    }
}

impl Service {
    pub(crate) fn intercepted(&self) -> Option<SocketAddr> {
        self.intercepts.map(|one| one.address)
    }

    /// Whether it has the same routes as `earlier`, and differs only in what the fleet gave.
    pub(crate) fn continues(&self, earlier: &Self) -> bool {
        let both = self.fleet.as_ref().zip(earlier.fleet.as_ref());
        both.is_some_and(|(ours, theirs)| Arc::ptr_eq(&ours.edition, &theirs.edition))
    }

    /// Whether a connection that `earlier` admitted may still start work, although it must drain.
    pub(crate) fn spares(&self, earlier: &Self, violation: &Violation) -> bool {
        self.continues(earlier) && !violation.drain.is_zero()
    }

    pub(crate) fn is_proxy(&self, peer: Option<SocketAddr>) -> bool {
        peer.is_some_and(|peer| {
            self.accept_proxy.iter().any(|network| network.contains(&peer.ip()))
        })
    }

    /// For one more connection, beside those that are `open`.
    pub(crate) fn check_room(&self, open: usize) -> Result<(), CloseReason> {
        let limit = self.limits.max_connections();
        if open < limit {
            return Ok(());
        }
        Err(Outcome::OverLimit
            .because(format_args!("{limit} connections are open; raise max_connections")))
    }

    /// The most bytes that it answers a usual hello with.
    pub(crate) fn largest_answer(&self) -> usize {
        let servers = self.routes.iter().filter_map(|route| route.server.as_ref());
        servers.map(Server::largest_flight_len).max().unwrap_or(0)
    }

    pub(crate) fn takes_tls(&self) -> bool {
        self.routes.iter().all(|route| route.server.is_some())
    }

    /// An exact name wins over a wildcard, and that over the route for all other names.
    pub(crate) fn route(&self, server_name: Option<&str>) -> Option<&Route> {
        let with = |fits: fn(&str, &str) -> bool| {
            let name = server_name?;
            self.routes.iter().find(|route| route.sni.iter().any(|pattern| fits(pattern, name)))
        };
        with(str::eq_ignore_ascii_case)
            .or_else(|| with(matches_dns))
            .or_else(|| self.routes.iter().find(|route| route.sni.is_empty()))
    }

    /// Judges a live connection's client as these settings would have when it was made. Gives its
    /// route, and whom it would be admitted as.
    pub(crate) fn recheck_client(
        &self,
        client: Side<'_>,
        speaks_http: bool,
    ) -> Result<(&Route, Option<Peer>), Violation> {
        let route = self.route_of(client)?;
        let peer = self.recheck_on(route, client)?;
        if speaks_http != route.http.is_some() {
            return Err(self.violation("its listener's protocol changed"));
        }
        Ok((route, peer))
    }

    /// Judges the way from a client's route to the upstream that it reached, other than by a link.
    pub(crate) fn recheck_upstream(
        &self,
        route: &Route,
        client: Side<'_>,
        upstream: Side<'_>,
        upstream_name: Option<&str>,
    ) -> Result<(), Violation> {
        route.upstreams.recheck(upstream)?;
        if route
            .upstreams
            .link_client()
            .and_then(|ours| ours.qkd)
            .is_some_and(|qkd| qkd.is_required)
        {
            return Err(self.violation("a QKD key is now required, and only a link has one"));
        }
        // The client picked its SNI. If its upstream now stands behind other routes only, their
        // rules guard it.
        let lists_it =
            |route: &&Route| upstream_name.is_some_and(|name| route.upstreams.lists(name));
        let guards = self.routes.iter().filter(|_| !lists_it(&route)).filter(lists_it);
        let verdicts = guards.map(|guard| match guard.http {
            Some(_) => Err(self.violation("its upstream moved to another route")),
            None => self.recheck_on(guard, client).and_then(|_| guard.upstreams.recheck(upstream)),
        });
        verdicts.reduce(Result::or).unwrap_or(Ok(()))
    }

    pub(crate) fn route_of(&self, client: Side<'_>) -> Result<&Route, Violation> {
        let server_name = client.and_then(|client| client.session().server_name.as_deref());
        self.route(server_name).ok_or_else(|| self.violation("its route was removed"))
    }

    pub(crate) fn violation(&self, reason: &str) -> Violation {
        Violation { ending: Outcome::Drained.because(reason), drain: self.drain() }
    }

    fn recheck_on(&self, route: &Route, client: Side<'_>) -> Result<Option<Peer>, Violation> {
        match (&route.server, client) {
            (_, Some(client)) if route.requires_qkd() && !client.session().has_qkd_key => {
                Err(self.violation("a QKD key is now required"))
            }
            (Some(server), Some(client)) => server
                .recheck(client)
                .map_err(|error| Violation::new(error.into(), server.policy())),
            (None, None) => Ok(None),
            _ => Err(self.violation("its listener changed between serve and connect")),
        }
    }

    /// How long connections may live once their route or listener is gone.
    pub(crate) fn drain(&self) -> Duration {
        let policies = self.routes.iter().filter_map(Route::policy);
        policies.map(|policy| policy.drain()).min().unwrap_or_default()
    }

    pub(crate) fn credentials(&self) -> impl Iterator<Item = &Credential> {
        self.routes.iter().flat_map(|route| {
            let serving = route.server.iter().flat_map(Server::credentials);
            serving.chain(route.upstreams.credentials())
        })
    }
}

impl Route {
    /// The policy toward clients, or toward the upstream where clients speak cleartext.
    pub(crate) fn policy(&self) -> Option<&Arc<Policy>> {
        self.server.as_ref().map(Server::policy).or_else(|| self.upstreams.policy())
    }

    /// If so it serves only links, or a client that left `link` out would go without unnoticed.
    pub(crate) fn requires_qkd(&self) -> bool {
        self.link.iter().flat_map(|link| &link.qkd).any(|qkd| qkd.is_required)
    }

    /// One line for the operator.
    pub(crate) fn describe(&self) -> String {
        let names = match &self.sni[..] {
            [] => String::new(),
            names => format!("for {}: ", names.join(", ")),
        };
        let speaks = match self.link {
            Some(_) if self.requires_qkd() => "links with QKD keys",
            Some(_) => "TLS or links",
            None => "TLS",
        };
        let front = self.server.as_ref().map_or_else(
            || "cleartext".to_owned(),
            |server| format!("{speaks} (policy {})", server.policy().name()),
        );
        let http = if self.http.is_some() { "HTTP over " } else { "" };
        format!("{names}{http}{front} to {}", self.upstreams.describe())
    }
}
