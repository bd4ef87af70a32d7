//! A cache with a limit in bytes, which drops what was used longest ago.

use std::hash::Hash;

use hashlink::LruCache;
use parking_lot::Mutex;

pub(super) struct Cache<K, V> {
    max_bytes: usize,
    state: Mutex<State<K, V>>,
}

struct State<K, V> {
    entries: LruCache<K, (V, usize)>,
    bytes: usize,
}

impl<K: Eq + Hash, V: Clone> Cache<K, V> {
    pub(super) fn new(max_bytes: usize) -> Self {
        Self {
            max_bytes,
            state: Mutex::new(State { entries: LruCache::new_unbounded(), bytes: 0 }),
        }
    }

    pub(super) fn get(&self, key: &K) -> Option<V> {
        self.state.lock().entries.get(key).map(|(value, _)| value.clone())
    }

    pub(super) fn insert(&self, key: K, value: V, bytes: usize) {
        let mut state = self.state.lock();
        let replaced = state.entries.insert(key, (value, bytes));
        state.bytes = state.bytes + bytes - replaced.map_or(0, |(_, bytes)| bytes);
        while state.bytes > self.max_bytes
            && let Some((_, (_, freed))) = state.entries.remove_lru()
        {
            state.bytes -= freed;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn it_keeps_the_latest_used_entries_that_fit(
            steps in prop::collection::vec((0..12u8, prop::option::of(1..120usize)), 0..60),
        ) {
            let (cache, mut model) = (Cache::new(100), Vec::<(u8, usize)>::new());
            for (key, size) in steps {
                let held = model.iter().position(|one| one.0 == key).map(|at| model.remove(at).1);
                match size {
                    Some(size) => cache.insert(key, size, size),
                    None => prop_assert_eq!(cache.get(&key), held),
                }
                model.extend(size.or(held).map(|size| (key, size)));
                while model.iter().map(|one| one.1).sum::<usize>() > 100 {
                    model.remove(0);
                }
                prop_assert_eq!(cache.state.lock().entries.len(), model.len());
            }
        }
    }
}
