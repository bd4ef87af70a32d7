//! The background work for a listener's upstreams: following DNS, health checks, trials and links.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use qshield_base::backoff::Backoff;
use qshield_net::address::UpstreamAddress;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::config::http::UpstreamHttp;
use crate::link::pool_supply::{PoolOwner, maintain_pool};
use crate::state::context::GatewayContext;
use crate::state::listener::{ListenerHandle, ListenerState};
use crate::state::service::{Destination, Route, Service};
use crate::telemetry::outcome::Outcome;
use crate::upstream::Upstreams;
use crate::upstream::backend::{Backend, BackendSet};
use crate::upstream::health::Health;
use crate::upstream::probe::Prober;
use crate::upstream::resolver::WatchedName;

const FIRST_TRIAL_WAIT: Duration = Duration::from_secs(1);
const LONGEST_TRIAL_WAIT: Duration = Duration::from_secs(4);
/// An address that flaps gets no more lines than one in this time.
const LOG_INTERVAL: Duration = Duration::from_secs(1);
const POOL_SWEEP_INTERVAL: Duration = Duration::from_secs(30);

/// How a listener's upstreams differ from those of its last settings.
pub(super) struct UpstreamChanges {
    added: Vec<(Arc<BackendSet>, Option<WatchedName>)>,
    removed: Vec<Arc<BackendSet>>,
}

/// One upstream, and the listener that it belongs to.
#[derive(Clone)]
struct Owner {
    set: Arc<BackendSet>,
    listener: Arc<ListenerHandle>,
    shared: Arc<GatewayContext>,
}

impl UpstreamChanges {
    /// Hands what is known of each upstream on to the new settings, before they are published.
    pub(super) fn carry_over(
        new: &Service,
        old: Option<&Service>,
        shared: &GatewayContext,
    ) -> Self {
        let mut old_routes = Vec::from_iter(old.iter().flat_map(|old| &old.routes).map(Some));
        let mut by_name = HashMap::new();
        for (index, route) in old_routes.iter().flatten().enumerate() {
            by_name.extend(names_of(route).map(|name| (name, index)));
        }
        let mut changes = Self { added: Vec::new(), removed: Vec::new() };
        for route in &new.routes {
            let old = names_of(route).find_map(|name| old_routes[*by_name.get(name)?].take());
            let old = old.into_iter().flat_map(Route::destinations);
            let mut old: HashMap<_, _> = old.map(|one| (one.prefix, one.upstreams)).collect();
            let mut added = Vec::new();
            for Destination { prefix, upstreams, .. } in route.destinations() {
                let (new, removed) = upstreams.inherit(old.remove(prefix));
                added.extend(new);
                changes.removed.extend(removed);
            }
            let gone = old.into_values().flat_map(Upstreams::targets);
            changes.removed.extend(gone.map(|target| target.set().clone()));
            for set in added {
                let name = match &set.address {
                    UpstreamAddress::Named(host, _) => Some(shared.resolver.watch(host)),
                    _ => None,
                };
                changes.added.push((set, name));
            }
        }
        let gone = old_routes.iter().flatten().flat_map(|route| route.targets());
        changes.removed.extend(gone.map(|(_, target)| target.set().clone()));
        changes
    }

    /// For once the new settings are published.
    pub(super) fn apply(self, listener: &Arc<ListenerHandle>, shared: &Arc<GatewayContext>) {
        self.removed.iter().for_each(|set| set.retired.cancel());
        // An intercepted address is its listener's only upstream, and needs nothing.
        if listener.service().intercepts.is_none() {
            for (set, name) in self.added {
                let owner = Owner { set, listener: listener.clone(), shared: shared.clone() };
                tokio::spawn(owner.run(name));
            }
        }
    }
}

/// The route for all other names has the empty one.
fn names_of(route: &Route) -> impl Iterator<Item = &str> {
    route.sni.iter().map(String::as_str).chain(route.sni.is_empty().then_some(""))
}

impl Owner {
    async fn run(self, name: Option<WatchedName>) {
        let closed = async {
            let _ = self.listener.state.subscribe().wait_for(ListenerState::is_closed).await;
            self.listener.connections.emptied().await;
        };
        tokio::select! {
            () = self.set.retired.cancelled() => {}
            () = closed => self.set.retired.cancel(),
            () = self.follow_addresses(name) => {}
        }
    }

    async fn follow_addresses(&self, name: Option<WatchedName>) {
        self.set.backends().iter().for_each(|backend| self.start(backend.clone()));
        let (Some(WatchedName { mut answers, hurry }), UpstreamAddress::Named(_, port)) =
            (name, &self.set.address)
        else {
            return std::future::pending().await;
        };
        answers.mark_changed();
        loop {
            tokio::select! {
                () = self.set.may_be_stale.notified() => hurry.notify_one(),
                Ok(()) = answers.changed() => {
                    let answer = answers.borrow_and_update().clone();
                    if !answer.addresses.is_empty() || answer.error.is_some() {
                        self.set.update(&answer, *port).into_iter().for_each(|new| self.start(new));
                    }
                }
            }
        }
    }

    fn start(&self, backend: Arc<Backend>) {
        if let Some(pool) = backend.links.clone() {
            let (listener, shared) = (self.listener.clone(), self.shared.clone());
            tokio::spawn(maintain_pool(PoolOwner::new(backend.clone(), pool, listener, shared)));
        }
        let owner = self.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = backend.retired.cancelled() => backend.http.clear(),
                () = owner.check_health(&backend) => {}
                () = owner.make_trials(&backend) => {}
                () = owner.sweep_pool(&backend) => {}
                () = owner.log_changes(&backend) => {}
            }
        });
    }

    /// A reload neither delays nor cancels a check, so that a run of reloads hides no failure.
    async fn check_health(&self, backend: &Backend) {
        let (mut current, mut last_began) = (self.listener.state.subscribe(), None::<Instant>);
        loop {
            let settings = current.borrow_and_update().clone();
            let prober = self.prober(&settings, backend);
            let Some(prober) = prober.filter(|one| one.upstreams.health_check.is_on()) else {
                backend.report(Health::forget_checks);
                let _ = current.changed().await;
                continue;
            };
            let check = &prober.upstreams.health_check;
            if let Some(began) = last_began
                && timeout_at(began + check.interval(), current.changed()).await.is_ok()
            {
                continue;
            }
            last_began = Some(Instant::now());
            match Box::pin(prober.check()).await {
                // The shortage is this process's own.
                Err(why) if why.outcome == Outcome::OverLimit => {}
                result => {
                    let result = result.map_err(|why| format!("health check: {}", why.reason));
                    backend.report(|health| health.checked(result, check.rise(), check.fall()));
                }
            }
        }
    }

    async fn make_trials(&self, backend: &Backend) {
        let mut changes = backend.changes.subscribe();
        loop {
            let _ = changes.wait_for(|()| backend.health(Health::is_unreachable)).await;
            backend.http.clear();
            self.set.may_be_stale.notify_one();
            let mut backoff = Backoff::new(FIRST_TRIAL_WAIT, LONGEST_TRIAL_WAIT);
            loop {
                sleep(backoff.next_delay()).await;
                if !backend.health(Health::is_unreachable) {
                    break;
                }
                let settings = self.listener.state.borrow().clone();
                // A route's only address is tried by each connection anyway.
                let is_needed = |prober: &Prober<'_>| {
                    backend.is_trial_wanted.swap(false, Ordering::Relaxed)
                        || prober.upstreams.has_choice()
                        || prober.upstreams.health_check.is_on()
                };
                if let Some(prober) = self.prober(&settings, backend).filter(is_needed) {
                    Box::pin(prober.trial()).await;
                }
            }
        }
    }

    /// Closes the pooled HTTP connections that are too old, or that new settings don't allow.
    async fn sweep_pool(&self, backend: &Backend) {
        let mut current = self.listener.state.subscribe();
        loop {
            let settings = current.borrow_and_update().clone();
            let found = settings.service.find_upstream(&self.set);
            if let Some((_, target)) = found.filter(|(to, _)| to.forwarding.is_some()) {
                backend.http.sweep(target).await;
                let _ = timeout(POOL_SWEEP_INTERVAL, current.changed()).await;
            } else {
                backend.http.clear();
                let _ = current.changed().await;
            }
        }
    }

    async fn log_changes(&self, backend: &Backend) {
        let (mut changes, mut was_healthy) = (backend.changes.subscribe(), true);
        loop {
            let problem = backend.health(|health| health.why_unhealthy().map(str::to_owned));
            if std::mem::replace(&mut was_healthy, problem.is_none()) == problem.is_none() {
                let _ = changes.changed().await;
                continue;
            }
            let label = self.listener.state.borrow().metrics.label.clone();
            match problem {
                Some(why) => tracing::warn!("{label}: upstream {backend} is unhealthy: {why}"),
                None => tracing::info!("{label}: upstream {backend} is healthy again"),
            }
            sleep(LOG_INTERVAL).await;
        }
    }

    fn prober<'a>(&self, settings: &'a ListenerState, backend: &'a Backend) -> Option<Prober<'a>> {
        let (Destination { upstreams, forwarding, .. }, target) =
            settings.service.find_upstream(&self.set)?;
        let version = forwarding.and_then(|forwarding| forwarding.upstream_http);
        Some(Prober {
            upstreams,
            target,
            backend,
            context: settings.service.dial_context(&settings.metrics),
            since: settings.since,
            is_http2: matches!(version, Some(UpstreamHttp::Http2)),
        })
    }
}
