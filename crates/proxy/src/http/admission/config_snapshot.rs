//! A connection as one set of settings sees it: its route, and who showed a certificate.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hyper::StatusCode;
use hyper::header::RETRY_AFTER;
use qshield_net::address::source_of;
use qshield_tls::{Peer, Server, Session};

use super::caller::Caller;
use crate::auth::rate_limit::{AccountId, LimitExceeded, Permit};
use crate::config::http::ambiguity::{self, Decision};
use crate::config::http::quota::Quota;
use crate::config::http::{Forwarding, path, rule};
use crate::http::exchange::RequestHead;
use crate::http::refusal::Refusal;
use crate::state::listener::ListenerState;
use crate::state::recheck::{ClientSide, UpstreamSide, Violation};
use crate::state::service::{HttpRoute, Route, Service};
use crate::telemetry::metrics::ListenerMetrics;
use crate::telemetry::outcome::Outcome;
use crate::upstream::Upstreams;

pub(crate) struct ConfigSnapshot {
    pub(crate) service: Arc<Service>,
    pub(crate) metrics: Arc<ListenerMetrics>,
    admission: Result<Admission, Violation>,
    /// Why it drains, if a step of a rollout left it behind. Until then it may make a last request,
    /// since its client may already be sending one.
    pub(crate) outdated: Option<Violation>,
}

#[derive(Clone)]
struct Admission {
    route: usize,
    certified: Option<Arc<Caller>>,
}

/// A route that is known to speak HTTP.
#[derive(Clone, Copy)]
pub(crate) struct ResolvedRoute<'a> {
    pub(crate) service: &'a Service,
    pub(crate) route: &'a Route,
    pub(crate) server: &'a Server,
    pub(crate) http: &'a HttpRoute,
    /// Whoever showed a certificate in the handshake.
    pub(crate) certified: Option<&'a Arc<Caller>>,
    pub(crate) is_outdated: bool,
}

impl ConfigSnapshot {
    pub(crate) fn new(
        admitted: Result<(&Route, Option<Peer>), Violation>,
        current: &ListenerState,
    ) -> Arc<Self> {
        let admission = admitted.map(|(route, peer)| Admission {
            route: current.service.routes.element_offset(route).unwrap_or(usize::MAX),
            certified: peer.map(|peer| Caller::new(peer, None)),
        });
        Arc::new(Self {
            service: current.service.clone(),
            metrics: current.metrics.clone(),
            admission,
            outdated: None,
        })
    }

    /// The same connection under new settings.
    pub(crate) fn renewed(&self, client: &Session, current: &ListenerState) -> Arc<Self> {
        match current.service.recheck(ClientSide::Http(client), UpstreamSide::None) {
            Err(violation)
                if current.service.allows_new_work(&self.service, &violation)
                    && self.admission.is_ok() =>
            {
                Arc::new(Self {
                    service: current.service.clone(),
                    metrics: current.metrics.clone(),
                    admission: self.admission.clone(),
                    outdated: Some(violation),
                })
            }
            admitted => Self::new(admitted, current),
        }
    }

    pub(crate) fn resolved(&self) -> Result<ResolvedRoute<'_>, Violation> {
        let (service, admission) =
            (&*self.service, self.admission.as_ref().map_err(Violation::clone)?);
        match service.routes.get(admission.route) {
            Some(route @ Route { server: Some(server), http: Some(http), .. }) => {
                Ok(ResolvedRoute {
                    service,
                    route,
                    server,
                    http,
                    certified: admission.certified.as_ref(),
                    is_outdated: self.outdated.is_some(),
                })
            }
            _ => Err(service.violation("its listener no longer speaks HTTP")),
        }
    }
}

impl<'a> ResolvedRoute<'a> {
    pub(crate) fn destination(&self, path_route: Option<usize>) -> (&'a Upstreams, &'a Forwarding) {
        match path_route.and_then(|index| self.http.paths.get(index)) {
            Some(path) => (&path.upstreams, &path.forwarding),
            None => (&self.route.upstreams, &self.http.forwarding),
        }
    }

    /// What the rules say of a request, and where it would go.
    pub(crate) fn decide(
        &self,
        head: &RequestHead,
        caller: Option<&Caller>,
        is_legacy: bool,
    ) -> Result<Decision, Refusal> {
        let claims = caller.map(|caller| &caller.peer.claims);
        let prefixes = self.http.paths.iter().map(|path| &path.prefix);
        let decision = ambiguity::decide(head.uri.path(), prefixes, |path, extent| {
            rule::decide(&self.http.rules, claims, is_legacy, &head.method, path, extent)
        });
        decision.map_err(Refusal::bad_request)
    }

    /// The handshake met this route's policy and no other's, so the request must stay on it.
    pub(crate) fn check_host<'h>(&self, head: &'h RequestHead) -> Result<&'h str, Refusal> {
        let host = head.authority.as_ref().map_err(|why| *why).and_then(path::host);
        let host = host.map_err(Refusal::bad_request)?;
        if self.service.route(Some(host)).is_some_and(|route| std::ptr::eq(route, self.route)) {
            return Ok(host);
        }
        let reason =
            format!("this connection wasn't made for {host}; open one with that server name");
        Err(Refusal::new(StatusCode::MISDIRECTED_REQUEST, Outcome::Misdirected.because(reason)))
    }

    /// An anonymous request counts against its `client` address.
    pub(crate) fn take_quota(
        &self,
        caller: Option<&Caller>,
        client: Option<IpAddr>,
        now: Instant,
    ) -> Result<Permit, Refusal> {
        let account = || match caller {
            Some(caller) => AccountId::Named(caller.account.clone()),
            None => AccountId::Address(client.map(source_of)),
        };
        let quota = Quota::find(
            &self.http.quotas,
            caller.and_then(|caller| caller.peer.claims.tenant.as_ref()),
        );
        let limited = |reason: String, wait: Duration| {
            let seconds = (wait.as_millis() as u64).div_ceil(1000).max(1);
            Refusal::new(StatusCode::TOO_MANY_REQUESTS, Outcome::RateLimited.because(reason))
                .with(RETRY_AFTER, seconds.into())
        };
        let quota = quota.map(|quota| (quota, account()));
        let permit = self.http.rate_limiter.take(quota, self.service.limits.max_connections(), now);
        permit.map_err(|exceeded| match exceeded {
            LimitExceeded::Rate(wait) => {
                limited(format!("over the rate limit for {}; slow down", account()), wait)
            }
            LimitExceeded::Concurrent(limit) => limited(
                format!("{limit} requests are open for {}; wait for one to end", account()),
                Duration::ZERO,
            ),
            LimitExceeded::Route => Refusal::new(
                StatusCode::SERVICE_UNAVAILABLE,
                Outcome::OverLimit.because("the route has as many requests or callers as it takes"),
            ),
        })
    }
}
