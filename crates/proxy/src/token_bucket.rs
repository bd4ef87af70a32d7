//! Letting a burst through, and then one at each interval.

use std::time::{Duration, Instant};

/// A token bucket, kept as the time at which it is full again.
pub(crate) struct TokenBucket {
    burst: u32,
    interval: Duration,
    full_at: Option<Instant>,
}

impl TokenBucket {
    pub(crate) fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, full_at: None }
    }

    /// An error is the time to ask again.
    pub(crate) fn admit(&mut self, now: Instant) -> Result<(), Instant> {
        let full_at = self.full_at.unwrap_or(now).max(now) + self.interval;
        let wait = full_at.saturating_duration_since(now + self.interval * self.burst);
        if !wait.is_zero() {
            return Err(now + wait);
        }
        self.full_at = Some(full_at);
        Ok(())
    }
}
