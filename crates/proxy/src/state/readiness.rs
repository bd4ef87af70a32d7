//! Whether a gateway can serve, for a load balancer in front of it.

use std::path::PathBuf;
use std::time::SystemTime;

use humantime::format_rfc3339_seconds as date;
use qshield_pki::CertifiedKey;

use super::listener::ListenerState;
use super::service::{Destination, Route};

pub(crate) struct Readiness {
    pub(crate) is_ready: bool,
    /// One line for each route that can't serve.
    pub(crate) problems: Vec<String>,
}

/// When the first of a route's CRLs runs out of grace.
#[derive(Eq, Ord, PartialEq, PartialOrd)]
pub(crate) struct CrlLapse {
    pub(crate) at: SystemTime,
    pub(crate) file: PathBuf,
}

impl Readiness {
    pub(crate) fn not_ready(reason: &str) -> Self {
        Self { is_ready: false, problems: vec![reason.to_owned()] }
    }

    /// A listener can serve while any of its routes or paths can. Otherwise one service's outage would take
    /// every gateway, and so every other service, out of the load balancer.
    pub(crate) fn of(listeners: &[ListenerState], now: SystemTime) -> Self {
        let mut readiness = Self { is_ready: true, problems: Vec::new() };
        for ListenerState { service, metrics, .. } in listeners {
            let mut can_serve = false;
            for route in &service.routes {
                let mut report = |prefix: &str, problem: String| {
                    let name = route.sni.first().map_or("", String::as_str).to_owned() + prefix;
                    let name = if name.is_empty() { name } else { format!(", route {name}") };
                    readiness.problems.push(format!("listener {}{name}: {problem}", metrics.label));
                };
                if let Some(problem) = why_untrusted(route, !service.acme.is_empty(), now) {
                    report("", problem);
                    continue;
                }
                for Destination { prefix, upstreams, .. } in route.destinations() {
                    // A sidecar's addresses are other programs', and it isn't theirs to take out.
                    let why_down = || upstreams.why_down().filter(|_| service.intercepts.is_none());
                    match why_expired(upstreams.credentials(), now).or_else(why_down) {
                        Some(problem) => report(prefix, problem),
                        None => can_serve = true,
                    }
                }
            }
            readiness.is_ready &= can_serve;
        }
        readiness
    }
}

/// With ACME, a load balancer must let the validator through to cure an expired certificate.
fn why_untrusted(route: &Route, has_acme: bool, now: SystemTime) -> Option<String> {
    let serving = route.server.iter().filter(|_| !has_acme).flat_map(|server| server.credentials());
    let lapse = route.crl_lapse.as_ref().filter(|lapse| lapse.at < now);
    let lapsed = |CrlLapse { at, file }: &CrlLapse| {
        format!("the CRL in {} lapsed at {}; publish a new one", file.display(), date(*at))
    };
    why_expired(serving, now).or_else(|| lapse.map(lapsed))
}

/// Any chain that is in date will do.
fn why_expired<'a>(
    chains: impl Iterator<Item = &'a CertifiedKey>,
    now: SystemTime,
) -> Option<String> {
    let last = chains.max_by_key(|one| one.not_after()).filter(|last| last.not_after() < now)?;
    Some(format!(
        "the certificate {} expired at {}; renew it",
        last.origin(),
        date(last.not_after())
    ))
}
