//! Nonces that each work once. One is a number under a MAC, so handing it out stores nothing.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicU64, Ordering};

use aws_lc_rs::hmac;
use parking_lot::Mutex;

use crate::protocol::{decode, encode};

/// A nonce goes stale once this many later ones have been used.
const MAX_USED: usize = 65_536;

pub(super) struct Nonces {
    key: hmac::Key,
    next: AtomicU64,
    used: Mutex<BTreeSet<u64>>,
}

impl Nonces {
    /// `secret` must be new at each start, since the used ones are forgotten.
    pub(super) fn new(secret: &[u8; 32]) -> Self {
        Self {
            key: hmac::Key::new(hmac::HMAC_SHA256, secret),
            next: AtomicU64::new(0),
            used: Mutex::default(),
        }
    }

    pub(super) fn issue(&self) -> String {
        let number = self.next.fetch_add(1, Ordering::Relaxed).to_be_bytes();
        encode([&number, hmac::sign(&self.key, &number).as_ref()].concat())
    }

    /// Says whether it is ours and unused, and uses it up.
    pub(super) fn redeem(&self, nonce: &str) -> bool {
        let bytes = decode(nonce).unwrap_or_default();
        let Some((number, mac)) = bytes.split_first_chunk() else { return false };
        if hmac::verify(&self.key, number, mac).is_err() {
            return false;
        }
        let (number, mut used) = (u64::from_be_bytes(*number), self.used.lock());
        // In a full set, the one that is pushed out is older than all that we remember.
        used.insert(number) && (used.len() <= MAX_USED || used.pop_first() != Some(number))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_nonce_works_once_even_after_it_is_forgotten() {
        let nonces = Nonces::new(&[1; 32]);
        let [used, unused] = [(); 2].map(|()| nonces.issue());
        assert!(nonces.redeem(&used) && !nonces.redeem(&used));
        assert!(!Nonces::new(&[2; 32]).redeem(&unused) && !nonces.redeem(""));
        assert!((0..MAX_USED).all(|_| nonces.redeem(&nonces.issue())));
        assert!(!nonces.redeem(&used) && !nonces.redeem(&unused));
        assert_eq!(nonces.used.lock().len(), MAX_USED);
    }
}
