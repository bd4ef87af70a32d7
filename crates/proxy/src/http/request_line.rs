//! What the access log says of a request. Its fields are a promise to whoever parses them.

use std::net::{IpAddr, SocketAddr};
use std::time::Instant;

use hyper::Version;
use serde::Serialize;

use super::exchange::{Exchange, Progress};
use crate::config::http::path;
use crate::telemetry::access_line::{timestamp, verdict};

/// The client chooses its path, and a line in the log should stay short.
const MAX_LOGGED_BYTES: usize = 1000;

#[derive(Serialize)]
pub(super) struct RequestLine<'a> {
    schema: u8,
    event: &'static str,
    time: String,
    listener: &'a str,
    peer: Option<SocketAddr>,
    #[serde(skip_serializing_if = "Option::is_none")]
    client: Option<IpAddr>,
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
    #[serde(skip_serializing_if = "Option::is_none")]
    upstream_address: Option<SocketAddr>,
    bytes_in: u64,
    bytes_out: u64,
    duration_ms: u128,
    #[serde(skip_serializing_if = "Option::is_none")]
    suppressed: Option<u64>,
}

impl<'a> RequestLine<'a> {
    pub(super) fn new(
        exchange: &'a Exchange,
        progress: &'a Progress,
        now: Instant,
        suppressed: u64,
    ) -> Self {
        let short = |text: &'a str| &text[..text.floor_char_boundary(MAX_LOGGED_BYTES)];
        let (head, group) = (&exchange.head, exchange.connection.session().group);
        let caller = progress.caller.as_deref();
        let peer = caller.map(|caller| &caller.peer);
        Self {
            schema: 1,
            event: "request",
            time: timestamp(),
            listener: &exchange.snapshot.metrics.label,
            peer: exchange.connection.peer,
            client: exchange.proxied.as_ref().map(|proxied| proxied.client),
            outcome: progress.outcome().name(),
            reason: progress.ending.as_ref().map(|ending| ending.reason.as_str()),
            http: match head.version {
                Version::HTTP_2 => "2",
                Version::HTTP_11 => "1.1",
                _ => "1.0",
            },
            method: short(head.method.as_str()),
            host: head.authority.as_ref().ok().and_then(|host| path::host(host).ok()),
            path: short(head.uri.path()),
            code: progress.status.map(|status| status.as_u16()),
            identity: peer.map(|peer| peer.identity.as_str()),
            tenant: peer.and_then(|peer| Some(peer.claims.tenant.as_ref()?.as_str())),
            roles: peer
                .iter()
                .flat_map(|peer| &peer.claims.roles)
                .map(|role| role.as_str())
                .collect(),
            serial: peer.and_then(|peer| Some(peer.chain_summary.serial()?.to_string())),
            credential: caller
                .map(|caller| if caller.has_token() { "token" } else { "certificate" }),
            client_signature: peer
                .and_then(|peer| Some(peer.chain_summary.algorithms.first()?.name())),
            group: group.name(),
            status: verdict(group.is_quantum_safe()),
            authentication: caller.map_or("unknown", |_| verdict(!progress.is_downgrade)),
            downgrade: progress.is_downgrade,
            upstream: progress.pooled.as_ref().map(|pooled| &*pooled.name),
            upstream_address: progress.pooled.as_ref().and_then(|pooled| pooled.resolved),
            bytes_in: progress.bytes.0,
            bytes_out: progress.bytes.1,
            duration_ms: (now - exchange.started).as_millis(),
            suppressed: Some(suppressed).filter(|count| *count > 0),
        }
    }
}
