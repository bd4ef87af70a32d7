//! Remembers keys by their hashes, so that a faulty key manager can't make us use one twice.

use std::sync::LazyLock;

use aws_lc_rs::digest::{Context, SHA256};
use parking_lot::Mutex;

use crate::recent::Recent;
use crate::{Key, ManagerUrl};

const REMEMBERED_KEYS: usize = 65_536;

/// One for the process, since a reload makes new clients.
pub(crate) static LEDGER: LazyLock<Mutex<Ledger>> = LazyLock::new(Mutex::default);

type Fingerprint = [u8; 16];

pub(crate) struct Ledger(Recent<Fingerprint, State>);

#[derive(Clone, Copy)]
pub(crate) enum Receipt {
    Drawn,
    Redeemed,
}

enum State {
    /// One process may be both ends of a link, so another key manager may give this key once more.
    DrawnAt(Fingerprint),
    Spent,
}

impl Ledger {
    /// Notes a key, and says whether it may be used.
    pub(crate) fn admit(&mut self, key: &Key, receipt: Receipt, from: &ManagerUrl) -> bool {
        let (key, from) = (fingerprint(key.as_slice()), fingerprint(from.to_string().as_bytes()));
        let state = match (self.0.get(&key), receipt) {
            (None, Receipt::Drawn) => State::DrawnAt(from),
            (None, Receipt::Redeemed) => State::Spent,
            (Some(State::DrawnAt(origin)), Receipt::Redeemed) if *origin != from => State::Spent,
            _ => return false,
        };
        self.0.insert(key, state);
        true
    }
}

impl Default for Ledger {
    fn default() -> Self {
        Self(Recent::new(REMEMBERED_KEYS))
    }
}

fn fingerprint(bytes: &[u8]) -> Fingerprint {
    let mut hash = Context::new(&SHA256);
    hash.update(b"qshield QKD ledger\0");
    hash.update(bytes);
    let hash = hash.finish();
    std::array::from_fn(|index| hash.as_ref()[index])
}

#[cfg(test)]
mod tests {
    use super::Receipt::{Drawn, Redeemed};
    use super::*;

    fn key(number: usize) -> Key {
        let mut key = Key::default();
        key[..8].copy_from_slice(&(number as u64).to_le_bytes());
        key
    }

    #[test]
    fn a_key_serves_each_end_of_one_session_and_no_more() {
        let [a, b]: [ManagerUrl; 2] = ["https://a", "https://b"].map(|url| url.parse().unwrap());
        let mut ledger = Ledger::default();
        for (number, receipt, from, expected) in [
            (1, Drawn, &a, true),
            (1, Drawn, &a, false),
            (1, Drawn, &b, false),
            (1, Redeemed, &a, false),
            (1, Redeemed, &b, true),
            (1, Redeemed, &b, false),
            (2, Redeemed, &a, true),
            (2, Redeemed, &b, false),
            (2, Drawn, &b, false),
        ] {
            assert_eq!(ledger.admit(&key(number), receipt, from), expected, "{number} at {from}");
        }
    }

    #[test]
    fn only_the_oldest_key_is_forgotten_at_the_limit() {
        let (url, mut ledger) = ("https://a".parse().unwrap(), Ledger::default());
        assert!((0..=REMEMBERED_KEYS).all(|number| ledger.admit(&key(number), Drawn, &url)));
        assert!(!ledger.admit(&key(1), Drawn, &url));
        assert!(ledger.admit(&key(0), Drawn, &url));
    }
}
