//! One request and its answer, from the first byte to its line in the log.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Instant, SystemTime};

use hyper::header::HeaderValue;
use hyper::{HeaderMap, Method, StatusCode, Uri, Version};
use serde::Serialize;

use super::caller::Caller;
use super::pool::{Lease, Link};
use super::quota::Permit;
use super::visit::{View, Visit};
use super::{headers, lock};
use crate::access_line::verdict;
use crate::outcome::{Ending, Outcome};

/// The client chooses its path, and a line in the log should stay short.
const MAX_LOGGED_BYTES: usize = 1000;

/// Both bodies hold this, so it is dropped, and logged, when the last of them ends.
pub(super) struct Exchange {
    pub(super) visit: Arc<Visit>,
    pub(super) view: Arc<View>,
    pub(super) asked: Asked,
    pub(super) started: Instant,
    pub(super) time: SystemTime,
    progress: Mutex<Progress>,
}

/// The parts of a request that its admission rests on.
pub(super) struct Asked {
    pub(super) method: Method,
    pub(super) uri: Uri,
    pub(super) version: Version,
    pub(super) authority: Result<HeaderValue, &'static str>,
    pub(super) token: Option<HeaderValue>,
}

#[derive(Default)]
struct Progress {
    caller: Option<Arc<Caller>>,
    is_downgrade: bool,
    is_named: bool,
    permit: Option<Permit>,
    link: Option<Arc<Link>>,
    lease: Option<Lease>,
    status: Option<StatusCode>,
    is_answered: bool,
    ending: Option<Ending>,
    bytes: (u64, u64),
    last_upload: Option<Instant>,
}

/// What the access log says of a request. Its fields are a promise to whoever parses them.
#[derive(Serialize)]
struct RequestLine<'a> {
    schema: u8,
    event: &'static str,
    time: String,
    listener: &'a str,
    peer: Option<SocketAddr>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    http: &'static str,
    method: &'a str,
    host: Option<&'a str>,
    path: &'a str,
    code: Option<u16>,
    identity: Option<&'a str>,
    tenant: Option<&'a str>,
    roles: Vec<&'a str>,
    serial: Option<String>,
    credential: Option<&'static str>,
    client_signature: Option<&'static str>,
    group: &'static str,
    status: &'static str,
    authentication: &'static str,
    downgrade: bool,
    upstream: Option<&'a str>,
    bytes_in: u64,
    bytes_out: u64,
    duration_ms: u128,
    #[serde(skip_serializing_if = "Option::is_none")]
    suppressed: Option<u64>,
}

impl Exchange {
    pub(super) fn new(visit: Arc<Visit>, asked: Asked) -> Arc<Self> {
        let progress =
            Progress { is_downgrade: visit.session().is_downgrade(), ..Progress::default() };
        let (view, started, time) = (visit.view(), Instant::now(), SystemTime::now());
        Arc::new(Self { visit, view, asked, started, time, progress: Mutex::new(progress) })
    }

    /// Notes who called, and says whether anything classical stands behind the request.
    pub(super) fn identify(&self, caller: Option<Arc<Caller>>) -> bool {
        let mut progress = lock(&self.progress);
        progress.is_downgrade |= caller.as_ref().is_some_and(|caller| caller.is_legacy());
        progress.caller = caller;
        progress.is_downgrade
    }

    pub(super) fn admit(&self, permit: Permit, is_named: bool) {
        let mut progress = lock(&self.progress);
        (progress.permit, progress.is_named) = (Some(permit), is_named);
    }

    pub(super) fn is_downgrade(&self) -> bool {
        lock(&self.progress).is_downgrade
    }

    pub(super) fn is_named(&self) -> bool {
        lock(&self.progress).is_named
    }

    /// Tells the backend who called.
    pub(super) fn introduce(&self, to: &mut HeaderMap) {
        let progress = lock(&self.progress);
        if let Some(caller) = progress.caller.as_ref().filter(|_| progress.is_named) {
            for (name, value) in &caller.headers {
                to.insert(*name, value.clone());
            }
            to.insert(
                &headers::AUTHENTICATION,
                HeaderValue::from_static(verdict(!progress.is_downgrade)),
            );
        }
    }

    pub(super) fn link(&self) -> Option<Arc<Link>> {
        lock(&self.progress).link.clone()
    }

    pub(super) fn use_link(&self, link: Arc<Link>) {
        lock(&self.progress).link = Some(link);
    }

    /// Keeps the upstream's connection until both bodies have ended.
    pub(super) fn hold(&self, lease: Lease) {
        lock(&self.progress).lease = Some(lease);
    }

    pub(super) fn answer(&self, status: StatusCode) {
        lock(&self.progress).status = Some(status);
    }

    pub(super) fn count_in(&self, bytes: u64) {
        let mut progress = lock(&self.progress);
        progress.bytes.0 += bytes;
        progress.last_upload = Some(Instant::now());
    }

    pub(super) fn count_out(&self, bytes: u64) {
        lock(&self.progress).bytes.1 += bytes;
    }

    pub(super) fn last_upload(&self) -> Option<Instant> {
        lock(&self.progress).last_upload
    }

    pub(super) fn finish(&self) {
        lock(&self.progress).is_answered = true;
    }

    /// The first cause stands, since later ones follow from it.
    pub(super) fn fail(&self, ending: Ending) {
        lock(&self.progress).ending.get_or_insert(ending);
    }

    fn line<'a>(
        &'a self,
        progress: &'a Progress,
        now: Instant,
        suppressed: u64,
    ) -> RequestLine<'a> {
        let short = |text: &'a str| &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)];
        let (asked, group) = (&self.asked, self.visit.session().group);
        let caller = progress.caller.as_deref();
        let peer = caller.map(|caller| &caller.peer);
        RequestLine {
            schema: 1,
            event: "request",
            time: crate::access_line::timestamp(),
            listener: &self.view.metrics.label,
            peer: self.visit.peer,
            outcome: progress.outcome().name(),
            reason: progress.ending.as_ref().map(|ending| ending.reason.as_str()),
            http: match asked.version {
                Version::HTTP_2 => "2",
                Version::HTTP_11 => "1.1",
                _ => "1.0",
            },
            method: short(asked.method.as_str()),
            host: asked.authority.as_ref().ok().and_then(|host| super::target::host(host).ok()),
            path: short(asked.uri.path()),
            code: progress.status.map(|status| status.as_u16()),
            identity: peer.map(|peer| peer.identity.as_str()),
            tenant: peer.and_then(|peer| Some(peer.claims.tenant.as_ref()?.as_str())),
            roles: peer
                .iter()
                .flat_map(|peer| &peer.claims.roles)
                .map(|role| role.as_str())
                .collect(),
            serial: peer.and_then(|peer| Some(peer.lineage.serial()?.to_string())),
            credential: caller
                .map(|caller| if caller.has_token() { "token" } else { "certificate" }),
            client_signature: peer.and_then(|peer| Some(peer.lineage.algorithms.first()?.name())),
            group: group.name(),
            status: verdict(group.is_quantum_safe()),
            authentication: caller.map_or("unknown", |_| verdict(!progress.is_downgrade)),
            downgrade: progress.is_downgrade,
            upstream: progress.link.as_ref().map(|link| &*link.name),
            bytes_in: progress.bytes.0,
            bytes_out: progress.bytes.1,
            duration_ms: (now - self.started).as_millis(),
            suppressed: Some(suppressed).filter(|count| *count > 0),
        }
    }
}

impl Progress {
    fn outcome(&self) -> Outcome {
        self.ending.as_ref().map_or(Outcome::Ok, |ending| ending.outcome)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut progress =
            std::mem::take(self.progress.get_mut().unwrap_or_else(PoisonError::into_inner));
        let now = Instant::now();
        self.visit.request_ended(now);
        if let (Some(lease), Ok(site)) = (progress.lease.take(), self.view.site()) {
            site.http.pool.give_back(lease, now);
        }
        if !progress.is_answered {
            progress.ending.get_or_insert_with(|| {
                Outcome::ClientAborted.because("the connection ended before the answer did")
            });
        }

        let (metrics, outcome) = (&self.view.metrics, progress.outcome());
        metrics.request(outcome, progress.status, progress.is_downgrade);
        // Anyone can cause these as fast as they like. What a known caller did is always logged.
        let may_flood = outcome == Outcome::RateLimited
            || (progress.caller.is_none() && progress.permit.is_none());
        let failure = progress.ending.as_ref().filter(|_| may_flood);
        let log = &self.visit.shared.access_log;
        if let Some(suppressed) = log.admit(&metrics.label, self.visit.peer, failure) {
            log.write(|| self.line(&progress, now, suppressed));
        }
    }
}
