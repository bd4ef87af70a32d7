//! Exponential backoff, with jitter so that a fleet's retries don't come at once.

use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

pub struct Backoff {
    first: Duration,
    longest: Duration,
    current: Duration,
}

impl Backoff {
    pub fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest, current: first }
    }

    pub fn reset(&mut self) {
        self.current = self.first;
    }

    /// Between half and all of the current delay.
    pub fn delay(&self) -> Duration {
        self.current / 2 + jitter(self.current / 2)
    }

    /// As [`Self::delay`], and doubles the next one.
    pub fn next_delay(&mut self) -> Duration {
        let delay = self.delay();
        self.current = self.longest.min(self.current * 2);
        delay
    }
}

/// A random time below `limit`.
pub fn jitter(limit: Duration) -> Duration {
    limit.mul_f64(f64::from(RandomState::new().hash_one(()) as u16) / 65_536.0)
}
