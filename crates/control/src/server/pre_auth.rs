//! Limits on the connections that aren't attached nodes, in all and for each source.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::IpAddr;
use std::sync::Arc;

use parking_lot::Mutex;

const MAX_IN_ALL: usize = 4096;
/// Nodes behind one address take turns, since those turned away try again.
const MAX_PER_SOURCE: usize = 512;

#[derive(Default)]
pub(crate) struct PreAuthLimiter(Arc<Mutex<Counts>>);

#[derive(Default)]
struct Counts {
    all: usize,
    by_source: HashMap<IpAddr, usize>,
}

/// Counts one connection until it is dropped.
pub(crate) struct PreAuthPermit(Arc<Mutex<Counts>>, IpAddr);

impl PreAuthLimiter {
    pub(crate) fn count(&self) -> usize {
        self.0.lock().all
    }

    /// This host's own commands get in even at the limit.
    pub(crate) fn admit(&self, peer: IpAddr) -> Option<PreAuthPermit> {
        let source = qshield_net::address::source_of(peer);
        let counts = &mut *self.0.lock();
        let is_full = counts.all >= MAX_IN_ALL && !source.is_loopback();
        if is_full || counts.by_source.get(&source) >= Some(&MAX_PER_SOURCE) {
            return None;
        }
        counts.all += 1;
        *counts.by_source.entry(source).or_default() += 1;
        Some(PreAuthPermit(self.0.clone(), source))
    }
}

impl Drop for PreAuthPermit {
    fn drop(&mut self) {
        let counts = &mut *self.0.lock();
        counts.all -= 1;
        if let Entry::Occupied(mut entry) = counts.by_source.entry(self.1) {
            *entry.get_mut() -= 1;
            if *entry.get() == 0 {
                entry.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_source_fills_the_room_and_a_full_one_still_takes_this_host() {
        let limiter = PreAuthLimiter::default();
        let flood = |network: u16| {
            let from = |host| IpAddr::from([0x2001, 0xdb8, 0, network, 0, 0, 0, host]);
            (0..1000).filter_map(|host| limiter.admit(from(host))).collect::<Vec<_>>()
        };
        let held: Vec<_> = (0..9).map(flood).collect();
        assert_eq!(
            held.iter().map(Vec::len).collect::<Vec<_>>(),
            [512, 512, 512, 512, 512, 512, 512, 512, 0]
        );
        assert!(limiter.admit([127, 0, 0, 1].into()).is_some());
        drop(held);
        assert!(limiter.0.lock().by_source.is_empty() && flood(8).len() == 512);
    }
}
