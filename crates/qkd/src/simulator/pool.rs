//! The stock that both key managers share, and the keys that one end has yet to redeem.

use std::time::Instant;

use aws_lc_rs::rand;
use hashlink::LruCache;
use zeroize::Zeroizing;

use super::{End, MAX_STOCK};
use crate::KEY_BITS;

const MAX_UNREDEEMED: usize = 65_536;
const CAPACITY_BITS: f64 = (MAX_STOCK * KEY_BITS) as f64;

pub(super) struct Pool {
    bits: f64,
    bits_per_second: f64,
    counted_at: Instant,
    /// With the end that may redeem each.
    unredeemed: LruCache<String, (End, Secret)>,
}

pub(super) type Secret = Zeroizing<Vec<u8>>;

#[derive(Debug, Eq, PartialEq)]
pub(super) enum Denial {
    TooFewKeys,
    NoRandomness,
    UnknownKey,
    AnothersKey,
}

impl Pool {
    pub(super) fn new(keys: u64, keys_per_second: f64, now: Instant) -> Self {
        Self {
            bits: keys as f64 * KEY_BITS as f64,
            bits_per_second: keys_per_second * KEY_BITS as f64,
            counted_at: now,
            unredeemed: LruCache::new(MAX_UNREDEEMED),
        }
    }

    /// In whole keys of [`KEY_BITS`].
    pub(super) fn stock(&mut self, now: Instant) -> u64 {
        self.refill(now);
        self.bits as u64 / KEY_BITS
    }

    /// Gives all the keys or none.
    pub(super) fn draw(
        &mut self,
        by: End,
        number: u16,
        bytes_each: u16,
        now: Instant,
    ) -> Result<Vec<(String, Secret)>, Denial> {
        self.refill(now);
        let bits = f64::from(number) * f64::from(bytes_each) * 8.0;
        if bits > self.bits {
            return Err(Denial::TooFewKeys);
        }
        let keys: Option<Vec<_>> = (0..number).map(|_| new_key(bytes_each)).collect();
        let keys = keys.ok_or(Denial::NoRandomness)?;
        self.bits -= bits;
        for (id, key) in &keys {
            self.unredeemed.insert(id.clone(), (by.other(), key.clone()));
        }
        Ok(keys)
    }

    /// Gives all the keys or none.
    pub(super) fn redeem(
        &mut self,
        by: End,
        ids: &[String],
    ) -> Result<Vec<(String, Secret)>, Denial> {
        let mut keys: Vec<(String, Secret)> = Vec::new();
        for id in ids.iter().map(|id| id.to_ascii_lowercase()) {
            let is_new = keys.iter().all(|(taken, _)| *taken != id);
            match self.unredeemed.peek(&id).filter(|_| is_new) {
                Some((owner, key)) if *owner == by => keys.push((id, key.clone())),
                Some(_) => return Err(Denial::AnothersKey),
                None => return Err(Denial::UnknownKey),
            }
        }
        keys.iter().for_each(|(id, _)| drop(self.unredeemed.remove(id)));
        Ok(keys)
    }

    fn refill(&mut self, now: Instant) {
        let made = now.duration_since(self.counted_at).as_secs_f64() * self.bits_per_second;
        self.bits = (self.bits + made).min(CAPACITY_BITS);
        self.counted_at = self.counted_at.max(now);
    }
}

fn new_key(bytes: u16) -> Option<(String, Secret)> {
    let (mut id, mut key) = ([0; 16], Zeroizing::new(vec![0; bytes.into()]));
    rand::fill(&mut id).and_then(|()| rand::fill(&mut key)).ok()?;
    // A random UUID has its version and variant in these bits.
    (id[6], id[8]) = (id[6] & 0x0f | 0x40, id[8] & 0x3f | 0x80);
    let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&id[group]));
    Some((groups.join("-"), key))
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;
    use std::time::Duration;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn the_stock_grows_at_its_rate_up_to_its_capacity() {
        let start = Instant::now();
        let mut pool = Pool::new(1, 0.25, start);
        for (seconds, stock) in [(0, 1), (3, 1), (4, 2), (2, 2), (8, 3), (9_999_999, MAX_STOCK)] {
            assert_eq!(pool.stock(start + Duration::from_secs(seconds)), stock, "at {seconds}");
        }
    }

    #[test]
    fn a_refused_request_takes_nothing() {
        let now = Instant::now();
        let mut pool = Pool::new(3, 0.0, now);
        assert_eq!(pool.draw(End::A, 2, 64, now), Err(Denial::TooFewKeys));
        let keys = pool.draw(End::A, 1, 64, now).unwrap();
        assert_eq!(pool.stock(now), 1);

        let id = &keys[0].0;
        for second in [id, "unknown"] {
            assert_eq!(pool.redeem(End::B, &[id.clone(), second.into()]), Err(Denial::UnknownKey));
        }
        assert_eq!(pool.redeem(End::B, &[id.to_uppercase()]), Ok(keys));
    }

    #[test]
    fn a_key_is_forgotten_once_65_536_more_are_drawn() {
        let now = Instant::now();
        let mut pool = Pool::new(MAX_STOCK, 0.0, now);
        let oldest = pool.draw(End::A, 2, 8, now).unwrap();
        pool.draw(End::A, 65_535, 8, now).unwrap();
        assert_eq!(pool.redeem(End::B, &[oldest[0].0.clone()]), Err(Denial::UnknownKey));
        assert_eq!(pool.redeem(End::B, &[oldest[1].0.clone()]).unwrap(), oldest[1..]);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_key_goes_once_to_each_end(
            steps in prop::collection::vec((any::<bool>(), prop::option::of(0..9usize)), 0..60),
        ) {
            let now = Instant::now();
            let (mut pool, mut ids, mut owed) = (Pool::new(9, 0.0, now), Vec::new(), HashMap::new());
            for (is_a, redeemed) in steps {
                let end = if is_a { End::A } else { End::B };
                if let Some(id) = redeemed.and_then(|index| ids.get(index)) {
                    let expected = match owed.get(id) {
                        None => Err(Denial::UnknownKey),
                        Some((drawer, _)) if *drawer == end => Err(Denial::AnothersKey),
                        Some(_) => Ok(owed.remove(id).unwrap().1),
                    };
                    prop_assert_eq!(pool.redeem(end, std::slice::from_ref(id)), expected);
                } else if let Ok(keys) = pool.draw(end, 1, 32, now) {
                    ids.push(keys[0].0.clone());
                    owed.insert(keys[0].0.clone(), (end, keys));
                } else {
                    prop_assert_eq!(ids.len(), 9);
                }
                prop_assert_eq!(pool.stock(now) as usize + ids.len(), 9);
            }
        }
    }
}
