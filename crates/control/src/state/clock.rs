//! What the control plane believes about the time. A clock can jump either way, also while it is stopped.

use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::clock::{self, Millis};
use serde_json::json;
use tokio::time::Instant;
use tracing::warn;

use super::ControlPlane;
use crate::store::clock::TOLERANCE;
use crate::store::replicas::HEARTBEAT_INTERVAL;
use crate::store::{self, audit};

/// Follows the host's clock forward, a little faster than time really passes, and never back.
pub(crate) struct TrustedClock {
    /// The trusted time, and when it was last moved.
    state: Mutex<(Millis, Instant)>,
    /// A time in the future that some replica's clock has reached, and since when it has been the latest.
    ahead: tokio::sync::Mutex<Option<(Millis, Instant)>>,
    is_behind: AtomicBool,
}

impl TrustedClock {
    pub(crate) fn new(stored: Millis) -> Self {
        // A quick restart leaves nothing to catch up on.
        let stored =
            if clock::now() - stored <= TOLERANCE { stored.max(clock::now()) } else { stored };
        Self {
            state: Mutex::new((stored, Instant::now())),
            ahead: Default::default(),
            is_behind: AtomicBool::new(false),
        }
    }

    pub(crate) fn trusted(&self) -> Millis {
        let (mut state, instant) = (self.state.lock(), Instant::now());
        let elapsed = clock::span(instant - state.1);
        // Shorter steps would round to nothing.
        if elapsed >= 100 {
            *state = (follow(state.0, clock::now(), elapsed), instant);
        }
        state.0
    }

    /// Takes up what another replica has stored.
    pub(crate) fn raise(&self, stored: Millis) {
        let mut state = self.state.lock();
        state.0 = state.0.max(stored);
    }

    /// It is at least this late. Whatever is deleted or refused for its age goes by this.
    pub(crate) fn at_least(&self) -> Millis {
        clock::now().min(self.trusted())
    }

    /// The host's time, unless that has jumped back. New records are dated by this.
    pub(crate) fn present(&self) -> Millis {
        clock::now().max(self.trusted())
    }
}

impl ControlPlane {
    /// Stores the trusted time, and corrects the dates of a clock that has come back from the future.
    pub(crate) async fn check_clock(&self) -> Result<()> {
        let mut tx = self.store.write_own_rows().await?;
        let (trusted, latest) =
            store::clock::advance(&mut tx, self.clock.trusted(), clock::now()).await?;
        tx.commit().await?;
        self.clock.raise(trusted);
        let is_behind = trusted - clock::now() > TOLERANCE;
        if !self.clock.is_behind.swap(is_behind, Ordering::Relaxed) && is_behind {
            warn!(
                "this host's clock is behind {}, which the fleet has already reached; correct it. If the fleet was created under a wrong clock, create it again",
                clock::date(trusted)
            );
        }
        let mut ahead = self.clock.ahead.lock().await;
        match *ahead {
            // If this clock is the wrong one, those dates are right.
            _ if is_behind || latest - self.clock.present() <= TOLERANCE => *ahead = None,
            // While it moves, another replica's clock is still wrong.
            Some((known, since)) if known == latest && since.elapsed() < 2 * HEARTBEAT_INTERVAL => {
            }
            Some((known, _)) if known == latest => self.correct_dates(latest).await?,
            _ if !self.store.is_shared => self.correct_dates(latest).await?,
            _ => *ahead = Some((latest, Instant::now())),
        }
        Ok(())
    }

    async fn correct_dates(&self, latest: Millis) -> Result<()> {
        let (mut tx, reached) = (self.store.write().await?, clock::date(latest));
        store::clock::correct_dates(&mut tx, self.clock.present()).await?;
        audit::append(
            &mut tx,
            &self.keys(),
            audit::SELF,
            audit::CLOCK,
            json!({ "reached": reached }),
        )
        .await?;
        tx.commit().await?;

        warn!(
            "a control plane's clock had run ahead to {reached}; what it recorded then is now dated to the present"
        );
        Ok(())
    }
}

/// The extra tenth catches up on the time for which no replica ran.
fn follow(trusted: Millis, now: Millis, elapsed: Millis) -> Millis {
    now.clamp(trusted, trusted + elapsed + elapsed / 10)
}

#[cfg(test)]
mod tests {
    use qshield_fleet::clock::{DAY, SECOND};

    use super::*;

    #[test]
    fn it_ignores_jumps_and_catches_up_on_an_outage() {
        assert_eq!(follow(0, 500 * DAY, 10 * SECOND), 11 * SECOND);
        assert_eq!(follow(500 * DAY, 0, 10 * SECOND), 500 * DAY);
        let after = |days| (1..=days).fold(0, |trusted, day| follow(trusted, (1 + day) * DAY, DAY));
        assert!(after(9) < 10 * DAY && after(10) == 11 * DAY && after(20) == 21 * DAY);
    }
}
