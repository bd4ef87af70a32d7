//! Keeping a pool supplied with links.

use std::sync::Arc;
use std::time::Duration;

use qshield_base::backoff::Backoff;
use tokio::sync::{oneshot, watch};
use tokio::time::{Instant, timeout};

use super::session_monitor::next_settings;
use super::{client, dialling};
use crate::io::timeouts::until;
use crate::state::context::GatewayContext;
use crate::state::listener::{ListenerHandle, ListenerState};
use crate::telemetry::outcome::CloseReason;
use crate::tracker::Tracked;
use crate::upstream::backend::Backend;
use crate::upstream::link_pool::{DialFailure, LinkPool};

/// Between dials that connections wait for. With none waiting, the waits grow to the longest.
const SHORTEST_WAIT: Duration = Duration::from_millis(100);
const LONGEST_WAIT: Duration = Duration::from_secs(10);
/// A dial that failed over its QKD key may have used one up.
const WAIT_AFTER_KEY_FAILURE: Duration = Duration::from_secs(1);
const STOCK_INTERVAL: Duration = Duration::from_secs(10);

/// The listener that a pool and its links belong to.
#[derive(Clone)]
pub(crate) struct PoolOwner {
    pub(super) backend: Arc<Backend>,
    pub(super) pool: Arc<LinkPool>,
    pub(super) current: watch::Receiver<ListenerState>,
    pub(super) listener: Arc<ListenerHandle>,
    pub(super) shared: Arc<GatewayContext>,
    /// Keeps the gateway from exiting.
    _tracked: Tracked,
}

impl PoolOwner {
    pub(crate) fn new(
        backend: Arc<Backend>,
        pool: Arc<LinkPool>,
        listener: Arc<ListenerHandle>,
        shared: Arc<GatewayContext>,
    ) -> Self {
        let (current, _tracked) = (listener.state.subscribe(), listener.dialled_links.track());
        Self { backend, pool, current, listener, shared, _tracked }
    }
}

/// Runs until the address is no longer listed, or the listener has closed and emptied.
pub(crate) async fn maintain_pool(owner: PoolOwner) {
    tokio::select! {
        () = owner.backend.retired.cancelled() => {}
        () = supply(owner.clone()) => {}
        () = watch_stock(&owner) => {}
    }
    owner.pool.state.send_modify(|state| state.is_closed = true);
}

async fn supply(mut owner: PoolOwner) {
    let mut changes = owner.pool.state.subscribe();
    let mut backoff = Backoff::new(SHORTEST_WAIT, LONGEST_WAIT);
    let (mut if_wanted, mut if_empty) = (Instant::now(), Instant::now());
    let mut is_failing = false;
    loop {
        let is_open = !owner.current.borrow().is_closed();
        let due = match &*changes.borrow_and_update() {
            state if state.is_wanted => Some(if_wanted),
            state => (is_open && state.links.is_empty()).then_some(if_empty),
        };
        tokio::select! {
            biased;
            _ = next_settings(&mut owner.current) => {
                backoff.reset();
                if_empty = if_wanted;
                continue;
            }
            _ = changes.changed() => continue,
            () = until(due) => {}
        }
        if if_wanted.elapsed() > 2 * LONGEST_WAIT {
            backoff.reset();
        }
        let settings = owner.current.borrow_and_update().clone();
        let (since, label) = (settings.since, settings.metrics.label.clone());
        let began = std::time::Instant::now();
        let failure = establish(&owner, settings).await.err();
        let spent_key = failure.as_ref().is_some_and(|ending| ending.outcome.is_about_qkd());
        if_wanted = Instant::now() + if spent_key { WAIT_AFTER_KEY_FAILURE } else { SHORTEST_WAIT };
        if_empty = (Instant::now() + backoff.next_delay()).max(if_wanted);
        let was_failing = std::mem::replace(&mut is_failing, failure.is_some());
        let upstream = &owner.backend;
        match &failure {
            None => upstream.report(|health| health.reached(std::time::Instant::now())),
            Some(_) if owner.pool.has_live_link() => {}
            Some(why) => upstream.report(|health| health.not_reached(began, &why.reason)),
        }
        match failure {
            None if was_failing => tracing::info!("{label}: the link to {upstream} is up"),
            // More connections than a link holds may be waiting.
            None if owner.pool.state.borrow().links.len() > 1 => if_wanted = Instant::now(),
            None => {}
            Some(ending) => {
                if !was_failing {
                    tracing::warn!("{label}: no link to {upstream}, retrying: {}", ending.reason);
                }
                owner.pool.state.send_modify(|state| {
                    state.last_failure = Some(DialFailure { at: Instant::now(), since, ending });
                    state.is_wanted = false;
                });
            }
        }
    }
}

async fn establish(owner: &PoolOwner, settings: ListenerState) -> Result<(), CloseReason> {
    let _dialling = settings.service.track_dial();
    let established = Box::pin(dialling::dial(&owner.backend, settings)).await?;
    let (opening, refusal) = oneshot::channel();
    tokio::spawn(client::run(established, owner.clone(), opening));
    refusal.await.map_or(Ok(()), Err)
}

/// Asks the key manager after each key that was drawn, and now and then.
async fn watch_stock(owner: &PoolOwner) {
    let mut drew_for = owner.pool.drew_for.subscribe();
    let mut _shown = None;
    loop {
        let _ = timeout(STOCK_INTERVAL, drew_for.changed()).await;
        let (settings, peer) =
            (owner.current.borrow().clone(), drew_for.borrow_and_update().clone());
        let qkd = settings.service.link_client().ok().and_then(|ours| ours.qkd);
        let stock = match qkd.zip(peer) {
            Some((qkd, peer)) => Some(qkd.stock(&peer).await),
            None => None,
        };
        _shown = None;
        _shown = stock.map(|stock| settings.metrics.show_stock(&owner.backend.upstream, stock));
    }
}
