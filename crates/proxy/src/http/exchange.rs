//! One request and its answer, from the first byte to its line in the log.

use std::net::IpAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};
use std::time::{Instant, SystemTime};

use hyper::header::{CONTENT_LENGTH, HeaderValue};
use hyper::{HeaderMap, Method, Response, StatusCode, Uri, Version};
use parking_lot::Mutex;

use super::admission::caller::Caller;
use super::admission::config_snapshot::ConfigSnapshot;
use super::admission::connection_state::ConnectionState;
use super::forward::interim::Interims;
use super::headers;
use super::request_line::RequestLine;
use crate::auth::forwarded_for::ForwardedFor;
use crate::auth::rate_limit::Permit;
use crate::config::http::Forwarding;
use crate::io::memory::Charge;
use crate::telemetry::access_line::verdict;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::http_pool::{Lease, PooledConnection};
use crate::upstream::interim::InterimSink;
use crate::upstream::selection::Selection;

/// The answer's body holds this, so it is dropped, and logged, when that ends.
pub(crate) struct Exchange {
    pub(crate) connection: Arc<ConnectionState>,
    pub(crate) snapshot: Arc<ConfigSnapshot>,
    pub(crate) head: RequestHead,
    pub(crate) started: Instant,
    pub(crate) time: SystemTime,
    /// Present if trusted proxies named the client.
    pub(crate) proxied: Option<ForwardedFor>,
    pub(crate) interims: Interims,
    /// Among the paths of its snapshot's route.
    path_route: OnceLock<usize>,
    /// Unless it is WebSocket, which is always allowed.
    upgrade: OnceLock<HeaderValue>,
    progress: Mutex<Progress>,
    _charge: Charge,
}

/// The parts of a request that its admission rests on.
pub(crate) struct RequestHead {
    pub(crate) method: Method,
    pub(crate) uri: Uri,
    pub(crate) version: Version,
    pub(crate) is_grpc: bool,
    pub(crate) expects_continue: bool,
    pub(crate) authority: Result<HeaderValue, &'static str>,
    pub(crate) token: Option<HeaderValue>,
}

/// How far the request's body has got.
#[derive(Clone, Copy, Default, PartialEq)]
pub(crate) enum Sending {
    #[default]
    Done,
    AwaitsClient,
    AwaitsService,
}

#[derive(Default)]
pub(crate) struct Progress {
    pub(crate) caller: Option<Arc<Caller>>,
    pub(crate) is_downgrade: bool,
    is_named: bool,
    permit: Option<Permit>,
    pub(crate) pooled: Option<Arc<PooledConnection>>,
    lease: Option<Lease>,
    selection: Option<Selection>,
    pub(crate) status: Option<StatusCode>,
    sending: Sending,
    is_answered: bool,
    pub(crate) ending: Option<CloseReason>,
    pub(crate) bytes: (u64, u64),
    last_upload: Option<Instant>,
}

impl Exchange {
    pub(crate) fn new(
        connection: Arc<ConnectionState>,
        head: RequestHead,
        fields: &HeaderMap,
        _charge: Charge,
    ) -> Arc<Self> {
        let progress =
            Progress { is_downgrade: connection.session().is_downgrade(), ..Progress::default() };
        let (snapshot, started, time) = (connection.snapshot(), Instant::now(), SystemTime::now());
        let trusted = snapshot.resolved().map_or(&[][..], |it| &it.http.trusted_proxies);
        let proxied = connection.peer.filter(|_| !trusted.is_empty()).and_then(|peer| {
            ForwardedFor::read(peer.ip(), fields.get_all(&headers::FORWARDED_FOR).iter(), trusted)
        });
        Arc::new(Self {
            connection,
            snapshot,
            head,
            started,
            time,
            proxied,
            interims: Interims::default(),
            path_route: OnceLock::new(),
            upgrade: OnceLock::new(),
            progress: Mutex::new(progress),
            _charge,
        })
    }

    pub(crate) fn client(&self) -> Option<IpAddr> {
        let proxied = self.proxied.as_ref().map(|proxied| proxied.client);
        proxied.or(self.connection.peer.map(|peer| peer.ip()))
    }

    pub(crate) fn forwarded_for(&self) -> Option<&HeaderValue> {
        let proxied = self.proxied.as_ref().map(|proxied| &proxied.header);
        proxied.or(self.connection.forwarded_for.as_ref())
    }

    pub(crate) fn set_path_route(&self, index: Option<usize>) {
        let _ = index.map(|index| self.path_route.set(index));
    }

    pub(crate) fn path_route(&self) -> Option<usize> {
        self.path_route.get().copied()
    }

    /// Its path's once that is known, and until then its route's.
    pub(crate) fn forwarding(&self) -> Option<&Forwarding> {
        Some(self.snapshot.resolved().ok()?.destination(self.path_route()).1)
    }

    pub(crate) fn note_upgrade(&self, protocol: &HeaderValue) {
        let _ = self.upgrade.set(protocol.clone());
    }

    pub(crate) fn may_upgrade_by(&self, allowed: &[HeaderValue]) -> bool {
        self.upgrade.get().is_none_or(|protocol| allowed.contains(protocol))
    }

    /// Comes before the first read of the body. Over HTTP/1.1, that read has hyper send the 100.
    pub(crate) fn ask_for_body(&self) {
        if self.head.expects_continue && self.head.version == Version::HTTP_2 {
            self.interims.send_continue();
        }
    }

    /// Notes who called, and says whether the request relies on anything classical.
    pub(crate) fn identify(&self, caller: Option<Arc<Caller>>) -> bool {
        let mut progress = self.progress.lock();
        progress.is_downgrade |= caller.as_ref().is_some_and(|caller| caller.is_legacy());
        progress.caller = caller;
        progress.is_downgrade
    }

    pub(crate) fn admit(&self, permit: Permit, is_named: bool) {
        let mut progress = self.progress.lock();
        (progress.permit, progress.is_named) = (Some(permit), is_named);
    }

    pub(crate) fn is_downgrade(&self) -> bool {
        self.progress.lock().is_downgrade
    }

    pub(crate) fn is_named(&self) -> bool {
        self.progress.lock().is_named
    }

    /// Tells the backend who called.
    pub(crate) fn add_identity_headers(&self, to: &mut HeaderMap) {
        let progress = self.progress.lock();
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

    pub(crate) fn pooled(&self) -> Option<Arc<PooledConnection>> {
        self.progress.lock().pooled.clone()
    }

    /// The request counts toward that address's load until it ends, or moves to another.
    pub(crate) fn select(&self, selection: Selection) {
        let mut progress = self.progress.lock();
        (progress.selection, progress.pooled) = (Some(selection), None);
    }

    /// Passes on what the request has shown of its address, unless the client is to blame.
    pub(crate) fn report_health(&self, report: impl FnOnce(&mut Selection)) {
        let mut progress = self.progress.lock();
        if progress.ending.is_none()
            && let Some(selection) = &mut progress.selection
        {
            report(selection);
        }
    }

    pub(crate) fn is_sending(&self) -> bool {
        self.progress.lock().sending != Sending::Done
    }

    /// Whether the upstream is waiting for more of the request's body.
    pub(crate) fn awaits_client(&self) -> bool {
        self.progress.lock().awaits_client()
    }

    /// Whether the upstream has yet to take a part of the request's body.
    pub(crate) fn awaits_service(&self) -> bool {
        self.progress.lock().sending == Sending::AwaitsService
    }

    pub(crate) fn use_connection(self: &Arc<Self>, pooled: Arc<PooledConnection>) {
        pooled.send_to(&self.connection.downstream, Arc::<Self>::downgrade(self));
        self.progress.lock().pooled = Some(pooled);
    }

    /// Keeps the upstream's connection until the answer has ended.
    pub(crate) fn hold(&self, lease: Lease) {
        self.progress.lock().lease = Some(lease);
    }

    pub(crate) fn answer(&self, status: StatusCode) {
        self.progress.lock().status = Some(status);
    }

    pub(crate) fn set_sending(&self, sending: Sending) {
        self.progress.lock().sending = sending;
    }

    pub(crate) fn account(&self) -> Option<Arc<str>> {
        Some(self.progress.lock().caller.as_ref()?.account.clone())
    }

    pub(crate) fn count_in(&self, bytes: u64) {
        self.connection.uploaded.fetch_add(bytes as usize, Ordering::Relaxed);
        self.connection.downstream.account.moved();
        let mut progress = self.progress.lock();
        progress.bytes.0 += bytes;
        progress.last_upload = Some(Instant::now());
    }

    pub(crate) fn count_out(&self, bytes: u64) {
        self.progress.lock().bytes.1 += bytes;
    }

    pub(crate) fn last_upload(&self) -> Option<Instant> {
        self.progress.lock().last_upload
    }

    pub(crate) fn finish(&self) {
        self.progress.lock().is_answered = true;
    }

    /// The first cause is kept, since later ones follow from it.
    pub(crate) fn fail(&self, ending: CloseReason) {
        self.progress.lock().ending.get_or_insert(ending);
    }
}

impl InterimSink for Exchange {
    fn receive(&self, mut interim: Response<()>) {
        if interim.status() == StatusCode::CONTINUE {
            self.interims.agree();
        } else if self.head.version > Version::HTTP_10 {
            let fields = interim.headers_mut();
            headers::remove_hop_by_hop(fields);
            fields.remove(CONTENT_LENGTH);
            if let Some(forwarding) = self.forwarding() {
                headers::remove_edited(fields, &forwarding.response_headers);
            }
            self.interims.send(interim);
        }
    }
}

impl Progress {
    fn awaits_client(&self) -> bool {
        self.pooled.is_some() && self.sending == Sending::AwaitsClient
    }

    pub(crate) fn outcome(&self) -> Outcome {
        self.ending.as_ref().map_or(Outcome::Ok, |ending| ending.outcome)
    }
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let mut progress = std::mem::take(self.progress.get_mut());
        let now = Instant::now();
        self.connection.request_ended(now);

        if progress.status.is_none() && !progress.awaits_client() {
            progress.selection.iter_mut().for_each(Selection::abandoned);
        }
        if !progress.is_answered {
            progress.ending.get_or_insert_with(|| {
                Outcome::ClientAborted.because("the connection ended before the answer did")
            });
        }

        let is_cut = progress.sending != Sending::Done;
        // A gRPC server may end a call whenever it likes.
        if is_cut && !self.head.is_grpc && progress.status.is_some_and(|status| status.is_success())
        {
            let reason =
                "the service answered before it had the whole request, and the rest was dropped";
            progress.ending.get_or_insert_with(|| Outcome::UpstreamAborted.because(reason));
        }
        if progress.ending.is_some() || is_cut {
            progress.pooled.iter().for_each(|pooled| {
                pooled.abort_request(progress.sending == Sending::AwaitsService)
            });
        } else if let (Some(lease), Some(selection)) = (progress.lease.take(), &progress.selection)
        {
            selection.backend.http.give_back(lease, now);
        }

        let (metrics, outcome) = (&self.snapshot.metrics, progress.outcome());
        metrics.request(outcome, progress.status, progress.is_downgrade);
        // An upgrade lasts as long as its connection.
        if progress.status.is_some_and(|status| status != StatusCode::SWITCHING_PROTOCOLS) {
            metrics.time_request(now.duration_since(self.started));
        }
        // Its connection was counted without knowing whose it was.
        if let Some(fleet) = &self.snapshot.service.fleet
            && let Some(caller) = progress.caller.as_ref().filter(|caller| caller.has_token())
        {
            fleet.usage.token_used(self.connection.session(), &caller.peer, progress.is_downgrade);
        }
        // Anyone can cause these as fast as they like. What a known caller did is always logged.
        let may_flood = outcome == Outcome::RateLimited
            || (progress.caller.is_none() && progress.permit.is_none());
        let failure = progress.ending.as_ref().filter(|_| may_flood);
        let log = &self.connection.shared.access_log;
        if let Some(suppressed) = log.admit(&metrics.label, self.connection.peer, failure) {
            log.write(|| RequestLine::new(self, &progress, now, suppressed));
        }
    }
}
