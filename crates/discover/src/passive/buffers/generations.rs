//! A map that stays bounded by forgetting what hasn't been touched for a generation.

use std::collections::HashMap;
use std::collections::hash_map::Drain;
use std::hash::Hash;

pub(crate) struct GenerationalMap<K, V> {
    current: HashMap<K, V>,
    old: HashMap<K, V>,
}

impl<K, V> Default for GenerationalMap<K, V> {
    fn default() -> Self {
        Self { current: HashMap::new(), old: HashMap::new() }
    }
}

impl<K: Copy + Eq + Hash, V> GenerationalMap<K, V> {
    pub(crate) fn current_len(&self) -> usize {
        self.current.len()
    }

    pub(crate) fn get(&self, key: &K) -> Option<&V> {
        self.current.get(key).or_else(|| self.old.get(key))
    }

    /// Also says whether it is new to this generation.
    pub(crate) fn touch(&mut self, key: K, new: impl FnOnce() -> V) -> (&mut V, bool) {
        let mut is_new = false;
        let value = self.current.entry(key).or_insert_with(|| {
            is_new = true;
            self.old.remove(&key).unwrap_or_else(new)
        });
        (value, is_new)
    }

    pub(crate) fn remove(&mut self, key: &K) {
        self.current.remove(key);
    }

    /// Begins a generation, and gives up what the last one didn't touch.
    pub(crate) fn rotate(&mut self) -> Drain<'_, K, V> {
        std::mem::swap(&mut self.current, &mut self.old);
        self.current.drain()
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = (&K, &mut V)> {
        self.current.iter_mut().chain(&mut self.old)
    }
}
