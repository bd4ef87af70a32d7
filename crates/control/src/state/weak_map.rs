//! One shared value for each key that is in use, such as a caller's or a source's limit.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

/// A value is forgotten once nothing else holds it.
pub(crate) struct WeakMap<K, V>(Mutex<HashMap<K, Weak<V>>>);

impl<K, V> Default for WeakMap<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash, V> WeakMap<K, V> {
    pub(crate) fn get_or_insert(&self, key: K, new: impl FnOnce() -> V) -> Arc<V> {
        let mut all = self.0.lock();
        all.retain(|_, value| value.strong_count() > 0);
        let value = all.get(&key).and_then(Weak::upgrade).unwrap_or_else(|| Arc::new(new()));
        all.insert(key, Arc::downgrade(&value));
        value
    }
}
