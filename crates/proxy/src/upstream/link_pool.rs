//! The links to one upstream, and finding a new connection its place on one.

use std::sync::Arc;

use bytes::Bytes;
use h2::client::SendRequest;
use qshield_qkd::SaeId;
use tokio::sync::watch;
use tokio::time::{Instant, timeout};

use crate::config::settings::Limits;
use crate::io::link_request::LinkRequest;
use crate::io::link_state::{Link, StreamPermit};
use crate::io::proxy_protocol::Endpoints;
use crate::io::socket::Stream;
use crate::io::tunnel::Tunnel;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// A client opens another link past this many streams.
const STREAMS_PER_LINK: usize = 256;

/// A listener's pools, one for each upstream. Each outlives reloads for as long as its upstream is listed.
#[derive(Clone, Default)]
pub(crate) struct LinkPools(Arc<[Arc<LinkPool>]>);

pub(crate) struct LinkPool {
    pub(crate) upstream: Arc<str>,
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

impl LinkPools {
    /// Those for these upstreams, and which of them are new.
    pub(crate) fn carry_over<'a>(
        &self,
        upstreams: impl Iterator<Item = &'a Arc<str>>,
    ) -> (Self, Vec<Arc<LinkPool>>) {
        let mut new = Vec::new();

        let link_pools = upstreams.map(|upstream| {
            let mut known = self.0.iter().chain(&new);
            known.find(|pool| pool.upstream == *upstream).cloned().unwrap_or_else(|| {
                let (state, drew_for) = Default::default();
                new.push_mut(Arc::new(LinkPool { upstream: upstream.clone(), state, drew_for }))
                    .clone()
            })
        });
        (Self(link_pools.collect()), new)
    }

    pub(crate) fn has(&self, pool: &Arc<LinkPool>) -> bool {
        self.0.iter().any(|ours| Arc::ptr_eq(ours, pool))
    }

    pub(crate) async fn open(
        &self,
        upstream: &str,
        limits: &Limits,
        since: Instant,
        endpoints: Option<Endpoints>,
    ) -> Result<Stream, CloseReason> {
        let pool = self.0.iter().find(|pool| *pool.upstream == *upstream);
        pool.ok_or_else(unlisted)?.open(limits, since, endpoints).await
    }
}

pub(crate) fn unlisted() -> CloseReason {
    Outcome::DialFailed.because("it is no longer listed")
}

impl LinkPool {
    /// On a warm link this waits for nothing, and the stream takes writes at once.
    async fn open(
        &self,
        limits: &Limits,
        since: Instant,
        endpoints: Option<Endpoints>,
    ) -> Result<Stream, CloseReason> {
        let asked_at = Instant::now();
        let mut changes = self.state.subscribe();
        let reserved = async {
            loop {
                changes.mark_unchanged();
                if let Some(found) = self.find(since, asked_at).transpose() {
                    return found;
                }
                let _ = changes.changed().await;
            }
        };
        // A dial has limits of its own: on connecting, the handshake, the greeting and a first key.
        let limit = limits.dial_timeout() + 3 * limits.handshake_timeout();
        let late = |_| Outcome::DialTimeout.because("no link became ready in time");
        let (permit, pooled) = timeout(limit, reserved).await.map_err(late)??;
        Ok(permit.carry(Box::new(pooled.request(&LinkRequest::Stream(endpoints))?)))
    }

    fn find(
        &self,
        since: Instant,
        asked_at: Instant,
    ) -> Result<Option<(StreamPermit, PooledLink)>, CloseReason> {
        let mut found = Ok(None);
        self.state.send_if_modified(|state| {
            let mut is_coming = false;
            for pooled in state.links.iter().filter(|one| one.link.streams() < STREAMS_PER_LINK) {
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
