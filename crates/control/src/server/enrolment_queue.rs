//! Makes enrolments take turns. Each costs an SLH-DSA signature before its token can be checked, and a flood
//! of them would otherwise take the signing threads and the connections that enrolled nodes need.

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

/// Half of what one source may have open. Those turned away try again.
const MAX_OPEN: usize = 256;
/// Under a node's own timeout, so that nothing is signed for one that is about to give up.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// So that a client that stalls its handshake doesn't keep its turn.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub(crate) struct EnrolmentQueue {
    open: Semaphore,
    turns: Semaphore,
}

impl Default for EnrolmentQueue {
    fn default() -> Self {
        // Twice the cores, since a turn includes a round trip.
        Self { open: Semaphore::new(MAX_OPEN), turns: Semaphore::new(2 * super::cores()) }
    }
}

impl EnrolmentQueue {
    /// Runs `handshake` in its turn. The permit is for the rest of the enrolment.
    pub(crate) async fn run<T>(
        &self,
        handshake: impl Future<Output = T>,
    ) -> Result<(T, SemaphorePermit<'_>)> {
        const BUSY: &str = "turned away, since too many nodes are enrolling; it will try again";
        let place = self.open.try_acquire().ok().context(BUSY)?;
        let turn = timeout(MAX_WAIT, self.turns.acquire()).await.ok().context(BUSY)??;
        let mut handshake = std::pin::pin!(handshake);
        let in_turn = timeout(LONGEST_TURN, &mut handshake).await;
        drop(turn);
        Ok((if let Ok(result) = in_turn { result } else { handshake.await }, place))
    }
}
