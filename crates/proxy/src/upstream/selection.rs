//! The address that a connection or a request was given, and what it then shows of that address.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use super::backend::Backend;
use super::health::{CallerId, Fault};
use super::link_pool::Fallback;

/// Clients often time out before qshield would. One that leaves sooner than this didn't wait.
const SHORTEST_WAIT: Duration = Duration::from_millis(500);

/// Counts toward its address's load until dropped.
pub(crate) struct Selection {
    pub(crate) backend: Arc<Backend>,
    pub(crate) fallback: Fallback,
    pub(crate) is_trial: bool,
    caller: CallerId,
    began: Instant,
    has_verdict: bool,
}

impl Selection {
    pub(super) fn new(
        backend: Arc<Backend>,
        (fallback, is_trial): (Fallback, bool),
        caller: CallerId,
        began: Instant,
    ) -> Self {
        backend.active.fetch_add(1, Ordering::Relaxed);
        backend.selections.fetch_add(1, Ordering::Relaxed);
        if is_trial {
            backend.report(|health| health.begin_trial(began));
        }
        Self { backend, fallback, is_trial, caller, began, has_verdict: false }
    }

    /// A route's only address gets the traffic whatever its answers are. They matter only to end an
    /// ejection from when there were others.
    pub(crate) fn affects_health(&self) -> bool {
        self.fallback != Fallback::None || !self.backend.is_healthy()
    }

    pub(crate) fn answered(&mut self) {
        if self.affects_health() {
            self.has_verdict = true;
            self.backend.report(|health| health.answered(self.began, Instant::now()));
        }
    }

    pub(crate) fn failed(&mut self, fault: Fault, reason: &str) {
        if self.fallback != Fallback::None && !std::mem::replace(&mut self.has_verdict, true) {
            let (caller, began, now) = (self.caller, self.began, Instant::now());
            self.backend.report(|health| health.failed(caller, (fault, reason), began, now));
        }
    }

    pub(crate) fn has_waited(&self) -> bool {
        self.began.elapsed() >= SHORTEST_WAIT
    }

    /// For a client that left while it was the upstream's turn.
    pub(crate) fn abandoned(&mut self) {
        if self.has_waited() {
            self.failed(Fault::Silence, "clients gave up waiting for its answer");
        }
    }
}

impl Drop for Selection {
    fn drop(&mut self) {
        self.backend.active.fetch_sub(1, Ordering::Relaxed);
        if self.is_trial && !self.has_verdict {
            self.backend.report(|health| health.cancel_trial(self.began));
        }
    }
}
