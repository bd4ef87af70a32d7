//! The links to one address, and finding a new connection its place on one.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::client::SendRequest;
use qshield_qkd::SaeId;
use tokio::sync::watch;
use tokio::time::{Instant, timeout, timeout_at};

use crate::config::settings::Limits;
use crate::io::link_request::LinkRequest;
use crate::io::link_state::{Link, StreamPermit};
use crate::io::proxy_protocol::Endpoints;
use crate::io::socket::Stream;
use crate::io::tunnel::Tunnel;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// A client opens another link past this many streams.
const STREAMS_PER_LINK: usize = 256;

#[derive(Default)]
pub(crate) struct LinkPool {
    pub(crate) state: watch::Sender<LinkPoolState>,
    /// The peer that a QKD key was last drawn for.
    pub(crate) drew_for: watch::Sender<Option<SaeId>>,
}

#[derive(Default)]
pub(crate) struct LinkPoolState {
    /// Those that take streams, or will after a re-key. The oldest is filled first.
    pub(crate) links: Vec<PooledLink>,
    /// A connection waits for another link.
    pub(crate) is_wanted: bool,
    pub(crate) last_failure: Option<DialFailure>,
    /// No more links will be dialled.
    pub(crate) is_closed: bool,
}

pub(crate) struct DialFailure {
    pub(crate) at: Instant,
    /// When the settings that it was dialled by took effect.
    pub(crate) since: Instant,
    pub(crate) ending: CloseReason,
}

/// A link, and the means to open streams on it.
#[derive(Clone)]
pub(crate) struct PooledLink {
    pub(crate) link: Arc<Link>,
    pub(crate) opener: SendRequest<Bytes>,
}

/// Where else a connection could go.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(crate) enum Fallback {
    /// The route has one address.
    None,
    /// The others are unhealthy, or have been tried.
    Unhealthy,
    Healthy,
}

fn frozen() -> CloseReason {
    Outcome::LinkLost.because("the link's server has stopped answering")
}

pub(crate) fn unlisted() -> CloseReason {
    Outcome::DialFailed.because("it is no longer listed")
}

impl LinkPool {
    /// With no fallback, on a warm link this waits for nothing, and the stream takes writes at once.
    /// With one it waits for the server to take the stream, since a connection that has sent bytes
    /// can't move on.
    pub(super) async fn open(
        &self,
        limits: &Limits,
        since: Instant,
        endpoints: Option<Endpoints>,
        fallback: Fallback,
    ) -> Result<Stream, CloseReason> {
        let asked_at = Instant::now();
        let mut changes = self.state.subscribe();
        let reserved = async {
            loop {
                changes.mark_unchanged();
                if let Some(found) = self.find(since, asked_at, fallback).transpose() {
                    return found;
                }
                let _ = changes.changed().await;
            }
        };
        // A dial has limits of its own: on connecting, the handshake, the greeting and a first key.
        let limit = limits.dial_timeout() + 3 * limits.handshake_timeout();
        let late = |_| Outcome::DialTimeout.because("no link became ready in time");
        let (permit, pooled) = timeout(limit, reserved).await.map_err(late)??;
        pooled.link.expect_answer();
        let mut tunnel = Box::new(pooled.request(&LinkRequest::Stream(endpoints))?);
        if fallback != Fallback::None {
            let more =
                if fallback == Fallback::Healthy { Duration::ZERO } else { limits.dial_timeout() };
            timeout(limit, accepted(&pooled.link, &mut tunnel, more)).await.map_err(late)??;
        }
        Ok(permit.carry(tunnel))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.state.borrow().links.is_empty()
    }

    pub(crate) fn has_live_link(&self) -> bool {
        self.state.borrow().links.iter().any(|one| !one.link.is_frozen(Instant::now()))
    }

    fn find(
        &self,
        since: Instant,
        asked_at: Instant,
        fallback: Fallback,
    ) -> Result<Option<(StreamPermit, PooledLink)>, CloseReason> {
        let mut found = Ok(None);
        self.state.send_if_modified(|state| {
            let (mut is_coming, mut has_frozen, now) = (false, false, Instant::now());
            for pooled in state.links.iter().filter(|one| one.link.streams() < STREAMS_PER_LINK) {
                if pooled.link.is_frozen(now) {
                    has_frozen = true;
                    continue;
                }
                match pooled.link.reserve_stream(since) {
                    Ok(Some(permit)) => {
                        found = Ok(Some((permit, pooled.clone())));
                        return false;
                    }
                    Ok(None) => is_coming = true,
                    Err(_) => {}
                }
            }
            match &state.last_failure {
                _ if is_coming => {}
                Some(failure) if failure.at >= asked_at && failure.since >= since => {
                    found = Err(failure.ending.clone());
                }
                _ if has_frozen && fallback == Fallback::Healthy => found = Err(frozen()),
                _ if state.is_closed => found = Err(unlisted()),
                _ => return !std::mem::replace(&mut state.is_wanted, true),
            }
            false
        });
        found
    }

    /// Says that a link takes streams, for the first time or again.
    pub(crate) fn offer(&self, pooled: &PooledLink) {
        self.state.send_modify(|state| {
            if !state.links.iter().any(|ours| ours.link.id == pooled.link.id) {
                state.links.push(pooled.clone());
            }
            // Whoever still finds no room asks again.
            state.is_wanted = false;
        });
    }

    pub(crate) fn remove(&self, link: &Link) {
        self.state.send_modify(|state| state.links.retain(|pooled| pooled.link.id != link.id));
    }

    pub(crate) fn leads(&self, link: &Link) -> bool {
        self.state.borrow().links.first().is_none_or(|pooled| pooled.link.id == link.id)
    }
}

/// Waits for as long as the link's server sends anything, and for `more` after it seems frozen.
async fn accepted(link: &Link, tunnel: &mut Tunnel, more: Duration) -> Result<(), CloseReason> {
    let mut frozen_at = link.expect_answer();
    loop {
        if let Ok(answer) = timeout_at(frozen_at + more, tunnel.accepted()).await {
            let refused = |error| Outcome::UpstreamAborted.because(error);
            return answer
                .map_err(|error| link.ending().cloned().unwrap_or_else(|| refused(error)));
        }
        if link.is_frozen(Instant::now() - more) {
            return Err(frozen());
        }
        frozen_at = link.expect_answer();
    }
}

impl PooledLink {
    pub(crate) fn request(&self, request: &LinkRequest) -> Result<Tunnel, CloseReason> {
        let silence = self.link.silence.clone().notified_owned();
        let sent =
            self.opener.clone().send_request(request.encode(), *request == LinkRequest::Notices);
        let (answer, outgoing) = sent.map_err(|error| {
            let lost = || Outcome::LinkLost.because(format_args!("the link broke: {error}"));
            self.link.ending().cloned().unwrap_or_else(lost)
        })?;
        Ok(Tunnel::asked(outgoing, answer, silence))
    }
}
