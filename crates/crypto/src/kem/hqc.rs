//! HQC-3 alone, for qshield's hybrids to pair with X25519. It is not part of the stable API:
//! the code is unaudited and the specification still moves, so it must never be used by itself.

use hqc_kem::{Ciphertext, DecapsulationKey, EncapsulationKey, Hqc192, Hqc192Params};
use zeroize::Zeroizing;

use crate::Error;

const MESSAGE_LEN: usize = 24;

type Secret = Zeroizing<Vec<u8>>;

pub struct PrivateKey(DecapsulationKey<Hqc192Params>);

impl PrivateKey {
    pub fn generate() -> Result<Self, Error> {
        let seed = crate::random(32)?;
        Ok(Self::from_seed(seed[..].try_into().map_err(|_| Error::Failed)?))
    }

    pub(super) fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Hqc192::generate_key_deterministic(seed).1)
    }

    pub fn public_key(&self) -> &[u8] {
        self.0.encapsulation_key().as_ref()
    }

    /// Fails only on a wrong length. An altered ciphertext gives another secret.
    pub fn decapsulate(&self, ciphertext: &[u8]) -> Option<Secret> {
        let secret = self.0.decapsulate(&Ciphertext::try_from(ciphertext).ok()?);
        Some(secret.as_ref().to_vec().into())
    }
}

/// Gives a ciphertext and its secret.
pub fn encapsulate(public_key: &[u8]) -> Result<(Vec<u8>, Secret), Error> {
    encapsulate_with(public_key, &crate::random(MESSAGE_LEN + 16)?)
        .ok_or(Error::BadPublicKey(&crate::algorithm::X25519HQC3))
}

fn encapsulate_with(public_key: &[u8], randomness: &[u8]) -> Option<(Vec<u8>, Secret)> {
    let (message, salt) = randomness.split_last_chunk()?;
    let key = EncapsulationKey::<Hqc192Params>::try_from(public_key).ok()?;
    let (ciphertext, secret) = key.encapsulate_deterministic(message, salt).ok()?;
    Some((ciphertext.as_ref().to_vec(), secret.as_ref().to_vec().into()))
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::digest::{SHA256, digest};

    use super::*;

    /// Nodes of every release must agree on what `X25519HQC3` means.
    #[test]
    fn the_revision_never_changes() {
        let key = PrivateKey::from_seed(&[1; 32]);
        let (ciphertext, secret) = encapsulate_with(key.public_key(), &[2; 40]).unwrap();
        let all = digest(&SHA256, &[key.public_key(), &ciphertext, &secret].concat());
        assert_eq!(
            format!("{all:?}"),
            "SHA256:1db944c19a27fcfb66fa5d5e549d7569b630ed5df140e187344cfd4ebf2c8ebf"
        );
        assert_eq!(key.decapsulate(&ciphertext), Some(secret));
    }
}
