//! A listener's settings, with every file read and ready for connections.

use std::sync::Arc;
use std::time::Duration;

use qshield_crypto::Algorithm;
use qshield_pki::Credential;
use qshield_tls::{Policy, Server, matches_dns};

use crate::ListenAddress;
use crate::settings::{IpNet, Limits, Protocol};
use crate::socket::Stream;
use crate::upstream::Upstreams;

pub(crate) struct Service {
    pub(crate) label: Option<String>,
    pub(crate) listen: ListenAddress,
    pub(crate) protocol: Protocol,
    pub(crate) accept_proxy: Vec<IpNet>,
    pub(crate) limits: Limits,
    pub(crate) routes: Vec<Route>,
    /// The root that a modern client needs, if some route's certificate comes from the local CA.
    pub(crate) local_root: Option<&'static Algorithm>,
}

pub(crate) struct Route {
    /// Empty for the route that takes every other name.
    pub(crate) sni: Vec<String>,
    /// Absent where clients speak cleartext, and then this is the only route.
    pub(crate) server: Option<Server>,
    pub(crate) upstreams: Upstreams,
}

/// Why a live connection would now be refused, and how long it has left.
pub(crate) struct Violation {
    pub(crate) reason: String,
    pub(crate) drain: Duration,
}

impl Service {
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

    /// Judges a live connection as these settings would have when it was made.
    pub(crate) fn recheck(
        &self,
        client: &Stream,
        upstream: &Stream,
        upstream_name: Option<&str>,
    ) -> Result<(), Violation> {
        let route = self.recheck_client(client)?;
        route.upstreams.recheck(upstream)?;
        // The client picked its SNI. If its upstream now stands behind other routes only, their
        // rules guard it.
        let lists_it =
            |route: &&Route| upstream_name.is_some_and(|name| route.upstreams.lists(name));
        let guards = self.routes.iter().filter(|_| !lists_it(&route)).filter(lists_it);
        let verdicts = guards.map(|guard| {
            guard.recheck_client(client).and_then(|()| guard.upstreams.recheck(upstream))
        });
        verdicts.reduce(Result::or).unwrap_or(Ok(()))
    }

    pub(crate) fn recheck_client(&self, client: &Stream) -> Result<&Route, Violation> {
        let server_name = client.session().and_then(|session| session.server_name.as_deref());
        let removed =
            || Violation { reason: "its route was removed".to_owned(), drain: self.drain() };
        let route = self.route(server_name).ok_or_else(removed)?;
        route.recheck_client(client).map(|()| route)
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

    fn recheck_client(&self, client: &Stream) -> Result<(), Violation> {
        let reason = match (&self.server, client) {
            (Some(server), Stream::Tls(client)) => {
                server.recheck(client).err().map(|error| error.reason)
            }
            (None, Stream::Plain(_)) => None,
            _ => Some("its listener changed between serve and connect".to_owned()),
        };
        let drain = self.policy().map(|policy| policy.drain()).unwrap_or_default();
        reason.map_or(Ok(()), |reason| Err(Violation { reason, drain }))
    }

    /// One line for the operator.
    pub(crate) fn describe(&self) -> String {
        let names = match &self.sni[..] {
            [] => String::new(),
            names => format!("for {}: ", names.join(", ")),
        };
        let front = self.server.as_ref().map_or_else(
            || "cleartext".to_owned(),
            |server| format!("TLS (policy {})", server.policy().name()),
        );
        format!("{names}{front} to {}", self.upstreams.describe())
    }
}
