//! X25519: half of each hybrid, and by itself RFC 9180's DHKEM, for data from before a migration.

use aws_lc_rs::agreement::{self, UnparsedPublicKey, X25519};

use super::hpke::{Labelled, Suite};
use super::{Decapsulate, Kem, SharedSecret};
use crate::algorithm;

pub(super) const LEN: usize = 32;
const KEM_ID: u16 = 0x0020;

pub(super) static KEM: Kem = Kem {
    algorithm: &algorithm::X25519,
    suite: Suite::chacha(KEM_ID),
    seed_len: LEN,
    expand: |seed| {
        let pair = Pair::from_secret(seed)?;
        let public_key = pair.public_key.to_vec();
        Some((Box::new(pair), public_key))
    },
    is_sound,
    encapsulate: |public_key| {
        let (ephemeral, agreed) = encapsulate(public_key)?;
        Some((ephemeral.to_vec(), derive(&agreed, &ephemeral, public_key)?))
    },
};

pub(super) struct Pair {
    private_key: agreement::PrivateKey,
    pub(super) public_key: [u8; LEN],
}

impl Pair {
    pub(super) fn from_secret(secret: &[u8]) -> Option<Self> {
        Self::new(agreement::PrivateKey::from_private_key(&X25519, secret).ok()?)
    }

    fn new(private_key: agreement::PrivateKey) -> Option<Self> {
        let public_key = private_key.compute_public_key().ok()?.as_ref().try_into().ok()?;
        Some(Self { private_key, public_key })
    }

    /// Fails for a point of small order, whose result anyone could compute.
    pub(super) fn agree(&self, peer: &[u8]) -> Option<SharedSecret> {
        let peer = UnparsedPublicKey::new(&X25519, peer);
        agreement::agree(&self.private_key, peer, (), |bytes| Ok(SharedSecret::new(bytes))).ok()?
    }
}

impl Decapsulate for Pair {
    fn decapsulate(&self, ephemeral: &[u8]) -> Option<SharedSecret> {
        derive(&self.agree(ephemeral)?, ephemeral, &self.public_key)
    }
}

/// A fresh public key, and what it agrees on with `public_key`.
pub(super) fn encapsulate(public_key: &[u8]) -> Option<([u8; LEN], SharedSecret)> {
    let ephemeral = Pair::new(agreement::PrivateKey::generate(&X25519).ok()?)?;
    Some((ephemeral.public_key, ephemeral.agree(public_key)?))
}

pub(super) fn is_sound(public_key: &[u8]) -> bool {
    encapsulate(public_key).is_some()
}

fn derive(agreed: &SharedSecret, ephemeral: &[u8], public_key: &[u8]) -> Option<SharedSecret> {
    let kdf = Labelled::for_kem(KEM_ID);
    let extracted = kdf.extract(b"", b"eae_prk", agreed.expose());
    let context = [ephemeral, public_key].concat();
    SharedSecret::new(&kdf.expand(extracted.as_ref(), b"shared_secret", &context, LEN)?)
}
