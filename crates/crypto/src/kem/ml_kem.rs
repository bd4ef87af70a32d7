//! ML-KEM (FIPS 203). aws-lc has the faster code but makes no key from a seed, so RustCrypto's
//! expands each seed and aws-lc does the rest.
#![expect(deprecated, reason = "the expanded form is the only one that aws-lc takes")]

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::kem;
use ml_kem::{ExpandedKeyEncoding, KeyInit, MlKem512, MlKem768, MlKem1024, TryKeyInit};
use pkcs8::der::Decode;
use pkcs8::der::asn1::OctetStringRef;
use zeroize::Zeroizing;

use super::hpke::Suite;
use super::{Decapsulate, Encapsulated, Expanded, Kem, SharedSecret};
use crate::algorithm::{self, Algorithm};

pub(super) const SEED_LEN: usize = 64;
/// A seed's tag and length in PKCS#8 (RFC 9935).
pub(super) const SEED_START: &[u8] = &[0x80, SEED_LEN as u8];

/// One parameter set, with its types erased.
pub(super) struct Set {
    algorithm: &'static Algorithm,
    fast: &'static kem::Algorithm,
    expanded_form: fn(seed: &[u8]) -> Option<Zeroizing<Vec<u8>>>,
}

macro_rules! set {
    ($set:ident, $kem:ident, $algorithm:ident, $fast:ident, $portable:ty, $suite:expr) => {
        pub(super) static $set: Set = Set {
            algorithm: &algorithm::$algorithm,
            fast: &kem::$fast,
            expanded_form: |seed| {
                let key = ml_kem::DecapsulationKey::<$portable>::new_from_slice(seed).ok()?;
                Some(Zeroizing::new(key.to_expanded_bytes()).to_vec().into())
            },
        };

        pub(super) static $kem: Kem = Kem {
            algorithm: &algorithm::$algorithm,
            suite: $suite,
            seed_len: SEED_LEN,
            expand: |seed| $set.expand(seed),
            is_sound: |key| ml_kem::EncapsulationKey::<$portable>::new_from_slice(key).is_ok(),
            encapsulate: |key| $set.encapsulate(key),
        };
    };
}

set!(SET_512, KEM_512, MLKEM512, ML_KEM_512, MlKem512, Suite::aes_128(0x0040));
set!(SET_768, KEM_768, MLKEM768, ML_KEM_768, MlKem768, Suite::chacha(0x0041));
set!(SET_1024, KEM_1024, MLKEM1024, ML_KEM_1024, MlKem1024, Suite::aes_256(0x0042));

impl Set {
    pub(super) fn of(algorithm: &Algorithm) -> Option<&'static Self> {
        [&SET_512, &SET_768, &SET_1024].into_iter().find(|set| set.algorithm == algorithm)
    }

    pub(super) fn expand(&self, seed: &[u8]) -> Option<Expanded> {
        self.load(&(self.expanded_form)(seed)?)
    }

    /// With no seed to check it against, a key must recover a secret made for it.
    pub(super) fn load_expanded(&self, expanded: &[u8]) -> Option<Expanded> {
        let (key, public_key) = self.load(expanded)?;
        let (ciphertext, secret) = self.encapsulate(&public_key)?;
        (key.decapsulate(&ciphertext)? == secret).then_some((key, public_key))
    }

    /// The seed or else the expanded key, in a PKCS#8 field that holds either or both.
    pub(super) fn raw_in<'a>(&self, field: &'a [u8]) -> Option<&'a [u8]> {
        if let Some(seed) = field.strip_prefix(SEED_START) {
            return (seed.len() == SEED_LEN).then_some(seed);
        } else if let Ok(expanded) = <&OctetStringRef>::from_der(field) {
            return Some(expanded.as_bytes()).filter(|bytes| bytes.len() != SEED_LEN);
        }
        let [seed, expanded] = Vec::<&OctetStringRef>::from_der(field).ok()?[..] else {
            return None;
        };
        let expected = (self.expanded_form)(seed.as_bytes())?;
        verify_slices_are_equal(&expected, expanded.as_bytes()).ok().map(|()| seed.as_bytes())
    }

    pub(super) fn encapsulate(&self, public_key: &[u8]) -> Option<Encapsulated> {
        let key = kem::EncapsulationKey::new(self.fast, public_key).ok()?;
        let (ciphertext, secret) = key.encapsulate().ok()?;
        Some((ciphertext.as_ref().to_vec(), SharedSecret::new(secret.as_ref())?))
    }

    /// An expanded key ends with the public key, that key's hash, and 32 secret bytes.
    fn load(&self, expanded: &[u8]) -> Option<Expanded> {
        let key = kem::DecapsulationKey::new(self.fast, expanded).ok()?;
        let end = expanded.len() - 64;
        let public_key = &expanded[end - self.algorithm.public_key_len()?..end];
        Some((Box::new(key), public_key.to_vec()))
    }
}

impl Decapsulate for kem::DecapsulationKey {
    fn decapsulate(&self, ciphertext: &[u8]) -> Option<SharedSecret> {
        SharedSecret::new(Self::decapsulate(self, ciphertext.into()).ok()?.as_ref())
    }
}
