//! Limits on unfinished handshakes, against denial of service. Established connections get the CPU
//! first, and a stalled handshake is dropped when a new connection needs its place.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use qshield_net::address::source_of;
use tokio::sync::{Semaphore, oneshot};
use tokio::time::Instant;

use crate::telemetry::outcome::{CloseReason, Outcome};

/// A handshake younger than this may only be far away.
const STALLED_AFTER: Duration = Duration::from_millis(500);
/// Sources share these by a keyed hash, so there is no table for them to fill.
const QUEUES: usize = 256;
const TURNS_PER_CORE: usize = 2;

/// A listener's label, and a number in order of arrival.
type Place = (Arc<str>, u64);

pub(crate) struct HandshakeLimiter {
    waiting: Mutex<BTreeMap<Place, (Instant, oneshot::Sender<()>)>>,
    arrivals: AtomicU64,
    hasher: RandomState,
    by_source: Vec<Semaphore>,
    turns: Semaphore,
}

struct Registration<'a>(&'a HandshakeLimiter, Place);

impl HandshakeLimiter {
    pub(crate) fn new() -> Self {
        let turns = TURNS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            waiting: Mutex::default(),
            arrivals: AtomicU64::new(0),
            hasher: RandomState::new(),
            by_source: (0..QUEUES).map(|_| Semaphore::new(turns)).collect(),
            turns: Semaphore::new(turns),
        }
    }

    /// Runs a handshake, unless it stalls and its room is needed.
    pub(crate) async fn join<T>(
        &self,
        listener: Arc<str>,
        handshake: impl Future<Output = Result<T, CloseReason>>,
    ) -> Result<T, CloseReason> {
        let place = (listener, self.arrivals.fetch_add(1, Ordering::Relaxed));
        let (holder, evicted) = oneshot::channel();
        self.waiting.lock().insert(place.clone(), (Instant::now(), holder));
        let _leaving = Registration(self, place);
        tokio::select! {
            biased;
            done = handshake => done,
            _ = evicted => Err(Outcome::OverLimit.because("its handshake had stalled, and a newer connection needed the room")),
        }
    }

    /// Ends the oldest stalled handshake of a listener. Says whether there was one.
    pub(crate) fn evict_from(&self, listener: &Arc<str>) -> bool {
        let mut waiting = self.waiting.lock();
        let oldest = waiting.range((listener.clone(), 0)..=(listener.clone(), u64::MAX)).next();
        let stalled = oldest.filter(|(_, (since, _))| since.elapsed() >= STALLED_AFTER);
        stalled.map(|(place, _)| place.clone()).and_then(|place| waiting.remove(&place)).is_some()
    }

    /// The same for whichever listener has one.
    pub(crate) fn evict_any(&self) -> bool {
        let after = |listener: Option<&Arc<str>>| {
            let start = listener.map_or(Unbounded, |one| Excluded((one.clone(), u64::MAX)));
            self.waiting.lock().range((start, Unbounded)).next().map(|(place, _)| place.0.clone())
        };
        std::iter::successors(after(None), |last| after(Some(last)))
            .any(|one| self.evict_from(&one))
    }

    /// Comes before each costly step of a handshake. Few get through at once, and sources take turns,
    /// so a flood waits here and not in the scheduler's queue, ahead of everyone.
    pub(crate) async fn wait_for_turn(&self, peer: Option<SocketAddr>) {
        let source = peer.map(|peer| source_of(peer.ip()));
        let _own = self.by_source[self.hasher.hash_one(source) as usize % QUEUES].acquire().await;
        let _turn = self.turns.acquire().await;
        tokio::task::yield_now().await;
    }
}

impl Drop for Registration<'_> {
    fn drop(&mut self) {
        self.0.waiting.lock().remove(&self.1);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn another_source_goes_ahead_of_a_flood() {
        let (handshakes, order) =
            (Arc::new(HandshakeLimiter::new()), Arc::new(Mutex::new(Vec::new())));
        let flood: SocketAddr = "[fd00::1]:1".parse().unwrap();
        let queue_of = |peer: SocketAddr| {
            handshakes.hasher.hash_one(Some(source_of(peer.ip()))) as usize % QUEUES
        };
        let mut others = (1..=255).map(|host| SocketAddr::from(([10, 0, 0, host], 1)));
        let other = others.find(|other| queue_of(*other) != queue_of(flood)).unwrap();
        let (mut tasks, turns) =
            (tokio::task::JoinSet::new(), handshakes.turns.available_permits());
        let held = handshakes.turns.acquire_many(turns as u32).await.unwrap();
        for peer in vec![flood; 50 * turns].into_iter().chain([other]) {
            let (handshakes, order) = (handshakes.clone(), order.clone());
            tasks.spawn(async move {
                handshakes.wait_for_turn(Some(peer)).await;
                order.lock().push(peer);
            });
            tokio::task::yield_now().await;
        }
        drop(held);
        tasks.join_all().await;
        assert!(order.lock()[..3 * turns].contains(&other));
    }
}
