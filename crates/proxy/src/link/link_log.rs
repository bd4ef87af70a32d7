//! A link's lines in the access log, and its metrics. The fields are a promise to their readers.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use serde::Serialize;

use super::session_monitor::Cause;
use crate::io::link_state::Link;
use crate::state::context::GatewayContext;
use crate::state::listener::ListenerState;
use crate::telemetry::access_line::{Tls, timestamp};
use crate::telemetry::metrics::{LinkSeries, Role};
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::backend::Backend;

pub(super) struct LinkLog {
    link: Arc<Link>,
    role: Role,
    /// A client's address, or else the upstream's.
    peer: Option<SocketAddr>,
    upstream: Option<Arc<Backend>>,
    shared: Arc<GatewayContext>,
    shown: Option<LinkSeries>,
}

#[derive(Serialize)]
struct Line<'a> {
    schema: u8,
    event: &'static str,
    time: String,
    listener: &'a str,
    link: u64,
    role: &'static str,
    change: &'static str,
    cause: Option<Cause>,
    outcome: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    reason: Option<&'a str>,
    peer: Option<SocketAddr>,
    upstream: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_address: Option<SocketAddr>,
    #[serde(flatten)]
    tls: Tls<'a>,
    qkd: bool,
    rekeys: u64,
    streams: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    suppressed: Option<u64>,
}

impl LinkLog {
    pub(super) fn of_server(
        link: Arc<Link>,
        peer: Option<SocketAddr>,
        shared: Arc<GatewayContext>,
    ) -> Self {
        Self { link, role: Role::Server, peer, upstream: None, shared, shown: None }
    }

    pub(super) fn of_client(
        link: Arc<Link>,
        upstream: Arc<Backend>,
        shared: Arc<GatewayContext>,
    ) -> Self {
        Self { link, role: Role::Client, peer: None, upstream: Some(upstream), shared, shown: None }
    }

    pub(super) fn opened(&mut self, settings: &ListenerState) {
        self.show(settings);
        self.write(settings, "opened", None, None);
    }

    pub(super) fn rekeyed(&mut self, settings: &ListenerState, cause: Cause) {
        let (session, _) = self.link.present();
        settings.metrics.rekey(self.role, Ok(&session));
        if session.has_qkd_key {
            settings.metrics.qkd_key("used");
        }
        self.show(settings);
        self.write(settings, "rekeyed", Some(cause), None);
    }

    pub(super) fn rekey_failed(
        &self,
        settings: &ListenerState,
        cause: Cause,
        ending: &CloseReason,
    ) {
        settings.metrics.rekey(self.role, Err(ending));
        self.count_failure(settings, ending);
        self.write(settings, "rekey_failed", Some(cause), Some(ending));
    }

    /// The link carries on with post-quantum keys alone, although QKD is preferred.
    pub(super) fn unkeyed(&self, settings: &ListenerState, reason: &str) {
        let ending = Outcome::NoQkdKey.because(reason);
        self.count_failure(settings, &ending);
        self.write(settings, "unkeyed", None, Some(&ending));
    }

    pub(super) fn closed(&mut self, settings: &ListenerState, ending: Option<&CloseReason>) {
        self.shown = None;
        self.write(settings, "closed", None, ending);
    }

    /// Also after a reload, which may have changed the listener's label.
    pub(super) fn show(&mut self, settings: &ListenerState) {
        let (session, rekeys) = self.link.present();
        self.shown = None;
        self.shown = Some(settings.metrics.show_link(self.role, self.link.id, &session, rekeys));
    }

    fn count_failure(&self, settings: &ListenerState, ending: &CloseReason) {
        if ending.outcome.is_about_qkd() {
            settings.metrics.qkd_key("missing");
        }
        if let Some(fleet) = &settings.service.fleet {
            fleet.usage.failed(ending);
        }
    }

    fn write(
        &self,
        settings: &ListenerState,
        change: &'static str,
        cause: Option<Cause>,
        ending: Option<&CloseReason>,
    ) {
        let (log, listener) = (&self.shared.access_log, &settings.metrics.label);
        // A peer can repeat these at will, so they share the limit on refusals.
        let repeatable = ending.filter(|_| change != "closed");
        let subject = || format!("link {}", self.link.id);
        let Some(suppressed) = log.admit_about(listener, subject, repeatable) else { return };
        let (session, rekeys) = self.link.present();
        log.write(|| Line {
            schema: 1,
            event: "link",
            time: timestamp(),
            listener,
            link: self.link.id,
            role: self.role.name(),
            change,
            cause,
            outcome: ending.map_or(Outcome::Ok, |ending| ending.outcome).name(),
            reason: ending.map(|ending| ending.reason.as_str()),
            peer: self.peer,
            upstream: self.upstream.as_ref().map(|backend| &*backend.upstream),
            upstream_address: self.upstream.as_ref().and_then(|backend| backend.resolved),
            tls: Tls::of(Some(&session)),
            qkd: session.has_qkd_key,
            rekeys,
            streams: self.link.opened.load(Ordering::Relaxed),
            suppressed: Some(suppressed).filter(|count| *count > 0),
        });
    }
}
