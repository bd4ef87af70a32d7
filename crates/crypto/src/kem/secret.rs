//! The two things that encapsulating gives: one to send, and one to keep.

use std::fmt;

use aws_lc_rs::constant_time::verify_slices_are_equal;
use aws_lc_rs::digest::{Context, SHA3_256};
use shake::Shake256;
use shake::digest::ExtendableOutput;
use zeroize::Zeroizing;

/// What the sender of a secret sends. It is public.
#[derive(Clone, Debug, Eq, PartialEq)]
pub struct Ciphertext(Vec<u8>);

/// 32 secret bytes that both ends hold. It compares in constant time, never prints them, and wipes
/// them when dropped.
pub struct SharedSecret(Box<Zeroizing<[u8; 32]>>);

impl Ciphertext {
    /// The bytes to send.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl From<Vec<u8>> for Ciphertext {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl SharedSecret {
    /// The secret itself, to key a cipher or a key derivation with.
    pub fn expose(&self) -> &[u8; 32] {
        &self.0
    }

    pub(super) fn new(bytes: &[u8]) -> Option<Self> {
        let mut secret = Box::new(Zeroizing::new([0; 32]));
        (bytes.len() == secret.len()).then(|| secret.copy_from_slice(bytes))?;
        Some(Self(secret))
    }

    /// A hybrid's secret: SHA3-256 of the parts, each of which has a fixed length.
    pub(super) fn combine(parts: &[&[u8]]) -> Option<Self> {
        let mut hash = Context::new(&SHA3_256);
        parts.iter().for_each(|part| hash.update(part));
        Self::new(hash.finish().as_ref())
    }
}

/// A hybrid's seeds, one after the other: SHAKE256 of its own.
pub(super) fn stretch<const N: usize>(seed: &[u8]) -> Zeroizing<[u8; N]> {
    let mut seeds = Zeroizing::new([0; N]);
    Shake256::digest_xof(seed, &mut *seeds);
    seeds
}

impl PartialEq for SharedSecret {
    fn eq(&self, other: &Self) -> bool {
        verify_slices_are_equal(self.expose(), other.expose()).is_ok()
    }
}

impl Eq for SharedSecret {}

impl fmt::Debug for SharedSecret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("SharedSecret(..)")
    }
}
