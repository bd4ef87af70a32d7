//! A rate limiter: it admits a burst, and then one event in each interval.

use std::time::{Duration, Instant};

/// A token bucket, kept as the time at which it is full again.
pub struct TokenBucket {
    burst: u32,
    interval: Duration,
    full_at: Option<Instant>,
}

impl TokenBucket {
    pub fn new(burst: u32, interval: Duration) -> Self {
        Self { burst, interval, full_at: None }
    }

    /// Changes the limit, and keeps what has been used.
    pub fn set_rate(&mut self, burst: u32, interval: Duration) {
        (self.burst, self.interval) = (burst, interval);
    }

    pub fn is_full(&self, now: Instant) -> bool {
        self.full_at.is_none_or(|at| at <= now)
    }

    /// An error is the time to ask again.
    pub fn admit(&mut self, now: Instant) -> Result<(), Instant> {
        let full_at = self.full_at.unwrap_or(now).max(now) + self.interval;
        let wait = full_at.saturating_duration_since(now + self.interval * self.burst);
        if !wait.is_zero() {
            return Err(now + wait);
        }
        self.full_at = Some(full_at);
        Ok(())
    }
}
