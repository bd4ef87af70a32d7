//! Makes enrolments take turns. Each costs an SLH-DSA signature before its token can be checked, and a flood
//! of them would otherwise take the signing threads and the connections that enrolled nodes need.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use qshield_net::address::source_of;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::state::weak_map::WeakMap;

/// Those turned away try again.
const MAX_OPEN: usize = 1024;
/// Half of the connections that one source may have.
const MAX_OPEN_PER_SOURCE: usize = 256;
/// Under a node's own timeout, so that nothing is signed for one that is about to give up.
const MAX_WAIT: Duration = Duration::from_secs(10);
/// So that a client that stalls its handshake doesn't keep its turn.
const LONGEST_TURN: Duration = Duration::from_secs(1);

pub(crate) struct EnrolmentQueue {
    all: Share,
    by_source: WeakMap<IpAddr, Share>,
}

struct Share {
    open: Arc<Semaphore>,
    turns: Semaphore,
}

/// Counts an enrolment until it is dropped.
pub(crate) struct EnrolmentPermit {
    _source: Arc<Share>,
    _places: [OwnedSemaphorePermit; 2],
}

impl Default for EnrolmentQueue {
    fn default() -> Self {
        Self { all: Share::new(MAX_OPEN, 4), by_source: WeakMap::default() }
    }
}

impl Share {
    /// More turns than cores, since a turn includes a round trip.
    fn new(open: usize, turns_per_core: usize) -> Self {
        Self {
            open: Arc::new(Semaphore::new(open)),
            turns: Semaphore::new(turns_per_core * super::cores()),
        }
    }
}

impl EnrolmentQueue {
    /// Runs `handshake` in its turn. A source waits behind its own enrolments, so it holds up no other.
    pub(crate) async fn run<T>(
        &self,
        peer: IpAddr,
        handshake: impl Future<Output = T>,
    ) -> Result<(T, EnrolmentPermit)> {
        const BUSY: &str = "turned away, since too many nodes are enrolling; it will try again";
        let source =
            self.by_source.get_or_insert(source_of(peer), || Share::new(MAX_OPEN_PER_SOURCE, 2));
        let place = |share: &Share| share.open.clone().try_acquire_owned().ok().context(BUSY);
        let places = [place(&source)?, place(&self.all)?];
        let turns = async { (source.turns.acquire().await, self.all.turns.acquire().await) };
        let turns = timeout(MAX_WAIT, turns).await.ok().context(BUSY)?;
        let mut handshake = std::pin::pin!(handshake);
        let in_turn = timeout(LONGEST_TURN, &mut handshake).await;
        drop(turns);
        let result = if let Ok(result) = in_turn { result } else { handshake.await };
        Ok((result, EnrolmentPermit { _source: source, _places: places }))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_source_that_fills_its_share_holds_up_no_other() {
        let (queue, flooder) = (EnrolmentQueue::default(), IpAddr::from([192, 0, 2, 1]));
        let stalled = || {
            Box::pin(tokio::task::unconstrained(queue.run(flooder, std::future::pending::<()>())))
        };
        let mut flood = Vec::from_iter((0..MAX_OPEN_PER_SOURCE).map(|_| stalled()));
        assert!(flood.iter_mut().all(|one| one.now_or_never().is_none()));
        assert!(stalled().now_or_never().unwrap().is_err());
        assert!(queue.run([192, 0, 2, 2].into(), async {}).now_or_never().unwrap().is_ok());
    }
}
