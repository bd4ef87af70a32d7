//! Limits on the connections that aren't attached nodes, in all and for each source. At a limit, a connection
//! that has stalled makes room, so that idle sockets lock nobody out.

use std::collections::{BTreeMap, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

const MAX_IN_ALL: usize = 4096;
/// Nodes behind one address take turns, since those turned away try again.
const MAX_PER_SOURCE: usize = 512;
/// Longer than a handshake waits for a signature, so that a burst of nodes doesn't cancel itself.
const STALLED_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct PreAuthLimiter(Arc<Mutex<Connections>>);

#[derive(Default)]
struct Connections {
    count: usize,
    next_number: u64,
    /// Each source's, the oldest first.
    by_source: HashMap<IpAddr, BTreeMap<u64, Entry>>,
}

struct Entry {
    stage: Stage,
    opened: Instant,
    eviction: CancellationToken,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stage {
    Silent,
    SentHello,
    ShowedCertificate,
}

/// Counts one connection until it is dropped.
pub(crate) struct PreAuthPermit {
    all: Arc<Mutex<Connections>>,
    source: IpAddr,
    number: u64,
    /// Cancelled when the connection must close to make room.
    pub(crate) eviction: CancellationToken,
}

impl PreAuthLimiter {
    pub(crate) fn count(&self) -> usize {
        self.0.lock().count
    }

    /// This host's own commands get in even when the total is reached.
    pub(crate) fn admit(&self, peer: IpAddr, now: Instant) -> Option<PreAuthPermit> {
        let source = qshield_net::address::source_of(peer);
        let all = &mut *self.0.lock();
        let own = all.by_source.get(&source).map_or(0, BTreeMap::len);
        if own >= MAX_PER_SOURCE {
            all.evict(source, all.stalled(source, now))?;
        } else if all.count >= MAX_IN_ALL && !source.is_loopback() {
            let (&largest, theirs) = all.by_source.iter().max_by_key(|(_, theirs)| theirs.len())?;
            // A source far over its share loses a connection even if none has stalled.
            let oldest = theirs.keys().next().copied().filter(|_| theirs.len() > 2 * own + 1);
            all.evict(largest, all.stalled(largest, now).or(oldest))?;
        }
        let (number, eviction) = (all.next_number, CancellationToken::new());
        (all.count, all.next_number) = (all.count + 1, number + 1);
        let entry = Entry { stage: Stage::Silent, opened: now, eviction: eviction.clone() };
        all.by_source.entry(source).or_default().insert(number, entry);
        Some(PreAuthPermit { all: self.0.clone(), source, number, eviction })
    }
}

impl Connections {
    fn stalled(&self, source: IpAddr, now: Instant) -> Option<u64> {
        let has_stalled = |entry: &Entry| match entry.stage {
            Stage::Silent => true,
            Stage::SentHello => now - entry.opened >= STALLED_AFTER,
            Stage::ShowedCertificate => false,
        };
        self.by_source
            .get(&source)?
            .iter()
            .find(|(_, entry)| has_stalled(entry))
            .map(|(number, _)| *number)
    }

    fn evict(&mut self, source: IpAddr, number: Option<u64>) -> Option<()> {
        self.remove(source, number?).map(|entry| entry.eviction.cancel())
    }

    fn remove(&mut self, source: IpAddr, number: u64) -> Option<Entry> {
        let theirs = self.by_source.get_mut(&source)?;
        let entry = theirs.remove(&number)?;
        if theirs.is_empty() {
            self.by_source.remove(&source);
        }
        self.count -= 1;
        Some(entry)
    }
}

impl PreAuthPermit {
    pub(crate) fn reach(&self, stage: Stage) {
        let mut all = self.all.lock();
        if let Some(entry) =
            all.by_source.get_mut(&self.source).and_then(|theirs| theirs.get_mut(&self.number))
        {
            entry.stage = stage;
        }
    }
}

impl Drop for PreAuthPermit {
    fn drop(&mut self) {
        self.all.lock().remove(self.source, self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn flood(
        limiter: &PreAuthLimiter,
        network: u16,
        stage: Stage,
        now: Instant,
    ) -> Vec<PreAuthPermit> {
        let from = |host| IpAddr::from([0x2001, 0xdb8, 0, network, 0, 0, 0, host]);
        (0..1000)
            .filter_map(|host| limiter.admit(from(host), now))
            .inspect(|one| one.reach(stage))
            .collect()
    }

    fn open(permits: &[PreAuthPermit]) -> usize {
        permits.iter().filter(|one| !one.eviction.is_cancelled()).count()
    }

    #[test]
    fn at_a_sources_limit_only_stalled_connections_make_room() {
        let now = Instant::now();
        for (stage, admitted, later) in [
            (Stage::Silent, 1000, 512),
            (Stage::SentHello, 512, 512),
            (Stage::ShowedCertificate, 512, 0),
        ] {
            let limiter = PreAuthLimiter::default();
            let first = flood(&limiter, 0, stage, now);
            assert_eq!((first.len(), open(&first)), (admitted, 512));
            let second = flood(&limiter, 0, Stage::SentHello, now + STALLED_AFTER);
            assert_eq!((open(&second), limiter.count()), (later, 512));
            drop((first, second));
            assert!(limiter.0.lock().by_source.is_empty());
        }
    }

    #[test]
    fn eight_sources_fill_the_room_and_another_still_gets_in() {
        let (limiter, now) = (PreAuthLimiter::default(), Instant::now());
        let held = Vec::from_iter(
            (0..8).flat_map(|network| flood(&limiter, network, Stage::SentHello, now)),
        );
        let node = limiter.admit([192, 0, 2, 1].into(), now).unwrap();
        node.reach(Stage::SentHello);
        let _more =
            Vec::from_iter((0..8).map(|network| flood(&limiter, network, Stage::SentHello, now)));
        assert_eq!((held.len(), limiter.count(), open(&[node])), (MAX_IN_ALL, MAX_IN_ALL, 1));
    }
}
