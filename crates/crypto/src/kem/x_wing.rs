//! X-Wing (draft-connolly-cfrg-xwing-kem-10), which HPKE and age call MLKEM768-X25519. ML-KEM
//! comes first in the seeds, the key and the ciphertext.

use super::hpke::Suite;
use super::secret::stretch;
use super::{Decapsulate, Encapsulated, Expanded, Kem, SharedSecret, ml_kem, x25519};
use crate::algorithm;

const LABEL: &[u8] = br"\.//^\";

pub(super) static KEM: Kem = Kem {
    algorithm: &algorithm::X_WING,
    suite: Suite::chacha(0x647a),
    seed_len: 32,
    expand,
    is_sound: |public_key| {
        halves(public_key).is_some_and(|(first, point)| {
            (ml_kem::KEM_768.is_sound)(first) && x25519::is_sound(point)
        })
    },
    encapsulate,
};

struct Key(Box<dyn Decapsulate>, x25519::Pair);

fn expand(seed: &[u8]) -> Option<Expanded> {
    let seeds = stretch::<{ ml_kem::SEED_LEN + x25519::LEN }>(seed);
    let (ml_kem_seed, x25519_secret) = halves(&*seeds)?;
    let (ml_kem, mut public_key) = ml_kem::SET_768.expand(ml_kem_seed)?;
    let pair = x25519::Pair::from_secret(x25519_secret)?;
    public_key.extend(pair.public_key);
    Some((Box::new(Key(ml_kem, pair)), public_key))
}

fn encapsulate(public_key: &[u8]) -> Option<Encapsulated> {
    let (ml_kem_key, point) = halves(public_key)?;
    let (mut ciphertext, first) = ml_kem::SET_768.encapsulate(ml_kem_key)?;
    let (ephemeral, second) = x25519::encapsulate(point)?;
    ciphertext.extend(ephemeral);
    Some((ciphertext, combine(&first, &second, &ephemeral, point)?))
}

impl Decapsulate for Key {
    fn decapsulate(&self, ciphertext: &[u8]) -> Option<SharedSecret> {
        let (Self(ml_kem, pair), (first, ephemeral)) = (self, halves(ciphertext)?);
        combine(&ml_kem.decapsulate(first)?, &pair.agree(ephemeral)?, ephemeral, &pair.public_key)
    }
}

fn halves(bytes: &[u8]) -> Option<(&[u8], &[u8; x25519::LEN])> {
    bytes.split_last_chunk()
}

fn combine(
    ml_kem: &SharedSecret,
    x25519: &SharedSecret,
    ephemeral: &[u8],
    point: &[u8],
) -> Option<SharedSecret> {
    SharedSecret::combine(&[ml_kem.expose(), x25519.expose(), ephemeral, point, LABEL])
}
