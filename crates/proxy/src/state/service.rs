//! A listener's settings, with every file read and ready for connections.

use std::collections::{BTreeMap, HashMap};
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use qshield_acme::client::ManagedName;
use qshield_crypto::Algorithm;
use qshield_net::address::ListenAddress;
use qshield_pki::CertifiedKey;
use qshield_tls::{Policy, Server, matches_dns};

use super::readiness::CrlLapse;
use crate::auth::rate_limit::RateLimiter;
use crate::auth::token::TokenIssuer;
use crate::config::http::Forwarding;
use crate::config::http::quota::Quota;
use crate::config::http::rule::{Prefix, Rule};
use crate::config::intercept::Intercepted;
use crate::config::settings::{IpNet, Limits, Listener, Protocol};
use crate::io::memory;
use crate::telemetry::access_line::Record;
use crate::telemetry::metrics::{Abilities, ListenerMetrics, Role};
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::telemetry::usage::{ListenerUsage, UsageCounters};
use crate::tracker::{Tracked, Tracker};
use crate::upstream::backend::BackendSet;
use crate::upstream::mesh::MeshUpstreams;
use crate::upstream::qkd::Qkd;
use crate::upstream::target::Target;
use crate::upstream::{DialContext, Upstreams};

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
    /// Present if that is all that it does.
    pub(crate) redirect: Option<Redirect>,
    /// The names whose ACME challenges it answers.
    pub(crate) acme: Arc<[ManagedName]>,
    pub(crate) is_for_acme_alone: bool,
    /// Each upstream's route, by the address of its `BackendSet`. Made once those are settled.
    pub(crate) upstream_index: OnceLock<HashMap<usize, usize>>,
}

/// What a listener needs on a node of a fleet.
pub(crate) struct InFleet {
    pub(crate) usage: ListenerUsage,
    /// The dials, and the links, that still go by these settings. A rollout's step waits for them.
    pub(crate) dials: Tracker,
    /// Of the operator's settings.
    generation: u64,
}

pub(crate) struct Route {
    /// Empty for the route that takes every other name.
    pub(crate) sni: Vec<String>,
    /// Absent where clients speak cleartext, and then this is the only route.
    pub(crate) server: Option<Server>,
    pub(crate) link: Option<LinkServer>,
    pub(crate) upstreams: Upstreams,
    pub(crate) http: Option<HttpRoute>,
    pub(crate) crl_lapse: Option<CrlLapse>,
}

/// What a route adds when its listener speaks HTTP.
pub(crate) struct HttpRoute {
    pub(crate) rules: Vec<Rule>,
    pub(crate) quotas: Vec<Quota>,
    pub(crate) rate_limiter: Arc<RateLimiter>,
    pub(crate) token_issuer: Option<TokenIssuer>,
    pub(crate) trusted_proxies: Vec<IpNet>,
    pub(crate) forwarding: Forwarding,
    /// The longest prefix is first.
    pub(crate) paths: Vec<PathUpstreams>,
}

/// Where the requests under a prefix go.
pub(crate) struct PathUpstreams {
    pub(crate) prefix: Prefix,
    pub(crate) upstreams: Upstreams,
    pub(crate) forwarding: Forwarding,
}

/// A route's own upstreams, or those of one of its paths.
#[derive(Clone, Copy)]
pub(crate) struct Destination<'a> {
    /// Empty for the route's own.
    pub(crate) prefix: &'a str,
    pub(crate) upstreams: &'a Upstreams,
    /// On an HTTP route.
    pub(crate) forwarding: Option<&'a Forwarding>,
}

/// Where a cleartext listener sends its clients.
pub(crate) struct Redirect {
    pub(crate) to: Arc<Service>,
    pub(crate) port: u16,
}

/// A route's settings for the links that it takes.
pub(crate) struct LinkServer {
    pub(crate) server: Server,
    pub(crate) qkd: Option<Arc<Qkd>>,
}

impl InFleet {
    pub(crate) fn new(usage: Arc<UsageCounters>, generation: u64, listener: &Listener) -> Self {
        Self { usage: ListenerUsage::new(usage, listener), dials: Tracker::default(), generation }
    }
}

impl Service {
    pub(crate) fn intercepted(&self) -> Option<SocketAddr> {
        self.intercepts.map(|one| one.address)
    }

    pub(crate) fn mesh(&self) -> Option<&MeshUpstreams> {
        self.routes.first()?.upstreams.mesh.as_ref()
    }

    /// Whether it has the same routes as `earlier`, and differs only in what the fleet gave.
    pub(crate) fn continues(&self, earlier: &Self) -> bool {
        let both = self.fleet.as_ref().zip(earlier.fleet.as_ref());
        both.is_some_and(|(ours, theirs)| ours.generation == theirs.generation)
    }

    pub(crate) fn dial_context<'a>(&'a self, metrics: &'a Arc<ListenerMetrics>) -> DialContext<'a> {
        let fleet = self.fleet.as_ref().map(|fleet| (&fleet.usage, &fleet.dials));
        DialContext { limits: &self.limits, protocol: self.protocol, metrics, fleet }
    }

    /// Holds up a rollout's next step until the result is dropped.
    pub(crate) fn track_dial(&self) -> Option<Tracked> {
        self.fleet.as_ref().map(|fleet| fleet.dials.track())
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
            return memory::check_room();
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

    /// The first server name of the route that a handshake asked for.
    pub(crate) fn route_name(&self, record: &Record) -> Option<&String> {
        self.route(record.offer.as_ref()?.server_name())?.sni.first()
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

    pub(crate) fn find_upstream(
        &self,
        set: &Arc<BackendSet>,
    ) -> Option<(Destination<'_>, &Target)> {
        let index = self.upstream_index.get_or_init(|| {
            let each = self.routes.iter().enumerate().flat_map(|(index, route)| {
                route.targets().map(move |(_, target)| (Arc::as_ptr(target.set()).addr(), index))
            });
            each.collect()
        });
        let route = self.routes.get(*index.get(&Arc::as_ptr(set).addr())?)?;
        route.targets().find(|(_, target)| Arc::ptr_eq(target.set(), set))
    }

    /// One line for each route.
    pub(crate) fn describe(&self) -> Vec<String> {
        match &self.redirect {
            Some(Redirect { port, .. }) => vec![format!("redirects to HTTPS on port {port}")],
            None if self.is_for_acme_alone => vec!["answers ACME's challenges".to_owned()],
            None => self.routes.iter().map(Route::describe).collect(),
        }
    }

    /// How long connections may live once their route or listener is gone.
    pub(crate) fn drain(&self) -> Duration {
        let policies = self.routes.iter().filter_map(Route::policy);
        policies.map(|policy| policy.drain()).min().unwrap_or_default()
    }

    /// For the metrics.
    pub(crate) fn abilities(&self) -> Abilities {
        let mut all = Abilities {
            is_http: self.protocol == Protocol::Http,
            is_postgres: self.protocol == Protocol::Postgres,
            has_acme: !self.acme.is_empty(),
            is_in_mesh: self.mesh().is_some(),
            dials_tls: self.mesh().is_some_and(MeshUpstreams::dials_tls),
            ..Abilities::default()
        };
        let mut accepts = BTreeMap::new();
        for server in self.routes.iter().filter_map(|route| route.server.as_ref()) {
            for key in server.credentials().map(|credential| credential.key().algorithm()) {
                let groups = server.policy().key_exchange().iter();
                accepts.extend(groups.map(|group| ((group.name(), key.name()), (*group, key))));
            }
        }
        all.accepts.extend(accepts.into_values());
        let upstreams =
            || self.routes.iter().flat_map(Route::destinations).map(|one| one.upstreams);
        all.dials_tls |= upstreams().any(|one| one.policy().is_some());
        all.upstreams.extend(upstreams().flat_map(Upstreams::targets).map(|one| one.name.clone()));
        all.links.extend(self.routes.iter().any(|one| one.link.is_some()).then_some(Role::Server));
        all.links.extend(upstreams().any(|one| one.is_linked).then_some(Role::Client));
        all
    }

    pub(crate) fn credentials(&self) -> impl Iterator<Item = &CertifiedKey> {
        self.routes.iter().flat_map(|route| {
            let serving = route.server.iter().flat_map(Server::credentials);
            serving.chain(route.destinations().flat_map(|one| one.upstreams.credentials()))
        })
    }
}

impl Route {
    /// Its own comes first.
    pub(crate) fn destinations(&self) -> impl Iterator<Item = Destination<'_>> {
        let forwarding = self.http.as_ref().map(|http| &http.forwarding);
        let own = Destination { prefix: "", upstreams: &self.upstreams, forwarding };
        let paths = self.http.iter().flat_map(|http| &http.paths).map(|path| Destination {
            prefix: &path.prefix.text,
            upstreams: &path.upstreams,
            forwarding: Some(&path.forwarding),
        });
        [own].into_iter().chain(paths)
    }

    pub(crate) fn targets(&self) -> impl Iterator<Item = (Destination<'_>, &Target)> {
        self.destinations()
            .flat_map(|one| one.upstreams.targets().iter().map(move |target| (one, target)))
    }

    /// The policy toward clients, or toward the upstream where clients speak cleartext.
    pub(crate) fn policy(&self) -> Option<&Arc<Policy>> {
        self.server.as_ref().map(Server::policy).or_else(|| self.upstreams.policy())
    }

    /// If so it serves only links, or a client that left `link` out would go without unnoticed.
    pub(crate) fn requires_qkd(&self) -> bool {
        self.link.iter().flat_map(|link| &link.qkd).any(|qkd| qkd.is_required)
    }

    fn describe(&self) -> String {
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
        let to = |one: Destination<'_>| format!("{} to {}", one.prefix, one.upstreams.describe());
        format!("{names}{http}{front}{}", Vec::from_iter(self.destinations().map(to)).join(", "))
    }
}
