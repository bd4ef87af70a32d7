//! A time by the wall clock, which may jump.

use std::time::SystemTime;

/// When to load again. It also comes due if the clock goes back past the time that it was set:
/// what was issued then isn't valid yet, and what had expired then may be good again.
#[derive(Clone, Copy)]
pub(crate) struct Deadline {
    pub(crate) set_at: SystemTime,
    pub(crate) due_at: Option<SystemTime>,
}

impl Deadline {
    pub(crate) fn is_due(self, now: SystemTime) -> bool {
        now < self.set_at || self.due_at.is_some_and(|at| at <= now)
    }
}
