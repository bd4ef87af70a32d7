//! Going through a route's addresses until one takes a connection or a request.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use futures_util::future::select_all;
use tokio::time::timeout;

use super::backend::{Backend, Members};
use super::balance::{Candidate, choose};
use super::health::{CallerId, Standing};
use super::link_pool::Fallback;
use super::resolver::SHORTEST_INTERVAL;
use super::selection::Selection;
use super::target::{MAX_SILENT_ADDRESSES, Target};
use super::{DialContext, Upstreams};
use crate::telemetry::outcome::{CloseReason, Outcome};

/// How long a connection that every address has failed waits for DNS to name others.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(1);

static LAST_TURN: AtomicU64 = AtomicU64::new(0);

pub(crate) struct Attempts<'a, F> {
    upstreams: &'a Upstreams,
    context: DialContext<'a>,
    /// Called only where there is a choice of addresses.
    caller: F,
    tried: Vec<Arc<Backend>>,
    failures: Vec<CloseReason>,
    has_awaited_lookup: bool,
}

impl<'a, F: Fn() -> CallerId> Attempts<'a, F> {
    pub(crate) fn new(upstreams: &'a Upstreams, context: DialContext<'a>, caller: F) -> Self {
        let (tried, failures) = Default::default();
        Self { upstreams, context, caller, tried, failures, has_awaited_lookup: false }
    }

    /// The best address that is left, or else why each has failed.
    pub(crate) async fn next(&mut self) -> Result<(&'a Target, Selection), CloseReason> {
        if let ([target], []) = (&self.upstreams.targets[..], &self.tried[..])
            && let [only] = &target.set().members.borrow().backends[..]
        {
            let (role, caller) = ((Fallback::None, false), CallerId::default());
            return Ok((target, Selection::new(only.clone(), role, caller, Instant::now())));
        }
        // A standby mustn't get traffic just because the primary's name is still being looked up.
        for target in &self.upstreams.targets {
            if target.set().members.borrow().is_pending() {
                Box::pin(target.first_lookup(self.context.limits)).await;
                self.has_awaited_lookup = true;
            }
            if !target.set().members.borrow().backends.is_empty() {
                break;
            }
        }
        if let Some(found) = self.select() {
            return Ok(found);
        }
        if !std::mem::replace(&mut self.has_awaited_lookup, true) {
            Box::pin(self.next_lookup()).await;
        }
        self.select().ok_or_else(|| self.give_up())
    }

    /// That address isn't tried again.
    pub(crate) fn failed(&mut self, backend: &Arc<Backend>, why: CloseReason) {
        let reason = format!("upstream {backend}: {}", why.reason);
        self.failures.push(CloseReason { reason, ..why });
        self.tried.push(backend.clone());
    }

    fn select(&self) -> Option<(&'a Target, Selection)> {
        let targets = &self.upstreams.targets;
        let timeouts = self.failures.iter().filter(|failure| failure.outcome.is_timeout());
        if timeouts.count() >= targets.len().max(MAX_SILENT_ADDRESSES) {
            return None;
        }
        let lists = Vec::from_iter(targets.iter().map(|target| target.set().backends()));
        let mut left = Vec::new();
        for (target, list) in targets.iter().zip(&lists) {
            let is_new = |one: &&Arc<Backend>| !self.tried.iter().any(|old| Arc::ptr_eq(old, one));
            left.extend(list.iter().filter(is_new).map(|backend| (target, backend)));
        }

        let (caller, now) = ((self.caller)(), Instant::now());
        // Or connections that come together would take the same turn, or each make the one trial.
        let _selecting = self.upstreams.selecting.lock();
        let candidates = Vec::from_iter(left.iter().map(|(_, backend)| Candidate {
            standing: backend.health(|health| health.standing(caller, now)),
            needs_link: backend.links.as_ref().is_some_and(|pool| pool.is_empty()),
            active: backend.active.load(Ordering::Relaxed),
            last_turn: backend.last_turn.load(Ordering::Relaxed),
        }));
        let index = choose(self.upstreams.balance, &candidates)?;
        let fallback = match candidates.iter().filter(|one| one.is_available()).count() {
            _ if left.len() + self.tried.len() == 1 => Fallback::None,
            0 | 1 => Fallback::Unhealthy,
            _ => Fallback::Healthy,
        };
        let (target, backend) = left[index];
        backend.last_turn.store(LAST_TURN.fetch_add(1, Ordering::Relaxed) + 1, Ordering::Relaxed);
        let role = (fallback, candidates[index].standing == Standing::TrialDue);
        Some((target, Selection::new(backend.clone(), role, caller, now)))
    }

    /// Looks the names up again, in case their servers have moved.
    async fn next_lookup(&mut self) {
        let (mut awaited, mut time_limit) = (Vec::new(), REFRESH_TIMEOUT);
        for set in self.upstreams.targets.iter().map(Target::set) {
            let changes = set.members.subscribe();
            let members = changes.borrow().clone();
            if members.backends.is_empty() {
                time_limit = self.context.limits.dial_timeout();
            }
            let is_old = members.looked_up.is_some_and(|time| time.elapsed() >= SHORTEST_INTERVAL);
            if is_old || members.is_pending() {
                set.may_be_stale.notify_one();
                awaited.push(changes);
            }
        }
        if !awaited.is_empty() {
            let any = select_all(awaited.iter_mut().map(|members| Box::pin(members.changed())));
            let _ = timeout(time_limit, any).await;
        }
    }

    fn give_up(&mut self) -> CloseReason {
        for target in &self.upstreams.targets {
            let Members { backends, lookup_error, .. } = target.set().members.borrow().clone();
            if backends.is_empty() {
                let (outcome, why) = match lookup_error {
                    Some(error) => (Outcome::DialFailed, error),
                    None => (Outcome::DialTimeout, "no answer within the dial timeout".to_owned()),
                };
                self.context.metrics.upstream_failed(&target.name, outcome);
                let reason = format!("upstream {}: can't resolve its name: {why}", target.name);
                self.failures.push(CloseReason { outcome, reason });
            }
        }
        CloseReason::of_failed_dials(&self.failures)
    }
}
