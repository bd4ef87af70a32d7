//! X25519 with HQC-3, for the day that lattices break. No standard has it, so it is qshield's own.
//!
//! X25519 comes first in the seeds, the key and the ciphertext. The secret hashes both whole keys
//! and ciphertexts, so it needs nothing of HQC beyond what any KEM promises.

use super::hpke::Suite;
use super::secret::stretch;
use super::{Decapsulate, Encapsulated, Expanded, Kem, SharedSecret, hqc, x25519};
use crate::algorithm;

const LABEL: &[u8] = b"qshield X25519HQC3 v1";

pub(super) static KEM: Kem = Kem {
    algorithm: &algorithm::X25519HQC3,
    // Unassigned in HPKE, and the same number as the TLS group's.
    suite: Suite::chacha(0xfe50),
    seed_len: 32,
    expand,
    is_sound: |public_key| public_key.get(..x25519::LEN).is_some_and(x25519::is_sound),
    encapsulate,
};

struct Key(x25519::Pair, hqc::PrivateKey);

fn expand(seed: &[u8]) -> Option<Expanded> {
    let seeds = stretch::<64>(seed);
    let (x25519_secret, hqc_seed) = seeds.split_last_chunk()?;
    let key = Key(x25519::Pair::from_secret(x25519_secret)?, hqc::PrivateKey::from_seed(hqc_seed));
    let public_key = key.public_key();
    Some((Box::new(key), public_key))
}

fn encapsulate(public_key: &[u8]) -> Option<Encapsulated> {
    let (point, hqc_key) = public_key.split_at_checked(x25519::LEN)?;
    let (ephemeral, first) = x25519::encapsulate(point)?;
    let (rest, second) = hqc::encapsulate(hqc_key).ok()?;
    let ciphertext = [&ephemeral[..], &rest].concat();
    let secret = SharedSecret::combine(&[first.expose(), &second, &ciphertext, public_key, LABEL])?;
    Some((ciphertext, secret))
}

impl Key {
    fn public_key(&self) -> Vec<u8> {
        [&self.0.public_key, self.1.public_key()].concat()
    }
}

impl Decapsulate for Key {
    fn decapsulate(&self, ciphertext: &[u8]) -> Option<SharedSecret> {
        let (ephemeral, rest) = ciphertext.split_at_checked(x25519::LEN)?;
        let (first, second) = (self.0.agree(ephemeral)?, self.1.decapsulate(rest)?);
        SharedSecret::combine(&[first.expose(), &second, ciphertext, &self.public_key(), LABEL])
    }
}
