//! Composite ML-DSA, as in draft-ietf-lamps-pq-composite-sigs-19.

use aws_lc_rs::digest::{self, SHA256, SHA512};
use aws_lc_rs::encoding::AsBigEndian;
use aws_lc_rs::signature::{EcdsaKeyPair, Ed25519KeyPair};
use zeroize::Zeroizing;

use super::signing_key::{Pair, ecdsa_curve};
use crate::algorithm::{self, Algorithm};
use crate::{Error, Half, SignatureError, SigningKey, verify};

const PREFIX: &[u8] = b"CompositeAlgorithmSignatures2025";
const SEED_LEN: usize = 32;

pub(super) struct Composite {
    algorithm: &'static Algorithm,
    ml_dsa: &'static Algorithm,
    classical: &'static Algorithm,
    pre_hash: &'static digest::Algorithm,
    /// What comes before and after the classical secret: for ECDSA, RFC 5915 with no public key.
    framing: [&'static [u8]; 2],
}

/// Its halves are never handed out, since the draft forbids using either alone.
pub(super) struct Key {
    composite: &'static Composite,
    ml_dsa: SigningKey,
    classical: SigningKey,
    pub(super) private_key: Zeroizing<Vec<u8>>,
    pub(super) public_key: Vec<u8>,
}

const P256_FRAMING: [&[u8]; 2] =
    [b"\x30\x31\x02\x01\x01\x04\x20", b"\xa0\x0a\x06\x08\x2a\x86\x48\xce\x3d\x03\x01\x07"];
const P384_FRAMING: [&[u8]; 2] =
    [b"\x30\x3e\x02\x01\x01\x04\x30", b"\xa0\x07\x06\x05\x2b\x81\x04\x00\x22"];

static COMPOSITES: [Composite; 4] = [
    Composite {
        algorithm: &algorithm::MLDSA44_ECDSA_P256,
        ml_dsa: &algorithm::ML_DSA_44,
        classical: &algorithm::ECDSA_P256,
        pre_hash: &SHA256,
        framing: P256_FRAMING,
    },
    Composite {
        algorithm: &algorithm::MLDSA65_ECDSA_P256,
        ml_dsa: &algorithm::ML_DSA_65,
        classical: &algorithm::ECDSA_P256,
        pre_hash: &SHA512,
        framing: P256_FRAMING,
    },
    Composite {
        algorithm: &algorithm::MLDSA65_ED25519,
        ml_dsa: &algorithm::ML_DSA_65,
        classical: &algorithm::ED25519,
        pre_hash: &SHA512,
        framing: [b"", b""],
    },
    Composite {
        algorithm: &algorithm::MLDSA87_ECDSA_P384,
        ml_dsa: &algorithm::ML_DSA_87,
        classical: &algorithm::ECDSA_P384,
        pre_hash: &SHA512,
        framing: P384_FRAMING,
    },
];

impl Composite {
    pub(super) fn of(algorithm: &Algorithm) -> Option<&'static Self> {
        COMPOSITES.iter().find(|composite| composite.algorithm == algorithm)
    }

    pub(super) fn verify(
        &self,
        public_key: &[u8],
        message: &[u8],
        context: &[u8],
        signature: &[u8],
    ) -> Result<(), SignatureError> {
        let signed = self.representative(message, context).ok_or(SignatureError::Invalid)?;
        let (ml_dsa_key, classical_key) = public_key
            .split_at_checked(self.ml_dsa.public_key_len().unwrap_or_default())
            .ok_or(SignatureError::Invalid)?;
        // One too short to hold an ML-DSA half may still be the classical half alone.
        let (first, second) = signature
            .split_at_checked(self.ml_dsa.output_len().unwrap_or_default())
            .unwrap_or((&[], signature));
        match (
            verify(self.ml_dsa, ml_dsa_key, &signed, &self.label(), first),
            verify(self.classical, classical_key, &signed, b"", second),
        ) {
            (Ok(()), Ok(())) => Ok(()),
            (Ok(()), Err(_)) => Err(SignatureError::BadHalf(Half::Classical)),
            (Err(_), Ok(())) => Err(SignatureError::BadHalf(Half::PostQuantum)),
            (Err(_), Err(_)) => Err(SignatureError::Invalid),
        }
    }

    fn label(&self) -> Vec<u8> {
        [b"COMPSIG-", self.algorithm.name().as_bytes()].concat()
    }

    /// What both halves sign.
    fn representative(&self, message: &[u8], context: &[u8]) -> Option<Vec<u8>> {
        let length = [u8::try_from(context.len()).ok()?];
        let hash = digest::digest(self.pre_hash, message);
        Some([PREFIX, &self.label(), &length, context, hash.as_ref()].concat())
    }
}

impl Key {
    pub(super) fn generate(composite: &'static Composite) -> Result<Self, Error> {
        let secret = match ecdsa_curve(composite.classical) {
            Some(curve) => EcdsaKeyPair::generate(curve)
                .and_then(|pair| pair.private_key().as_be_bytes())
                .map(|scalar| Zeroizing::new(scalar.as_ref().to_vec()))
                .map_err(|_| Error::Failed)?,
            None => crate::random(SEED_LEN)?,
        };
        let ([before, after], seed) = (composite.framing, crate::random(SEED_LEN)?);
        let bytes = Zeroizing::new([&seed, before, &secret, after].concat());
        Self::from_bytes(composite, &bytes).ok_or(Error::Failed)
    }

    pub(super) fn from_bytes(composite: &'static Composite, bytes: &[u8]) -> Option<Self> {
        let (seed, rest) = bytes.split_at_checked(SEED_LEN)?;
        let ml_dsa = SigningKey::from_seed(composite.ml_dsa, seed).ok()?;
        let classical = match ecdsa_curve(composite.classical) {
            Some(curve) => Pair::Ecdsa(EcdsaKeyPair::from_private_key_der(curve, rest).ok()?),
            None if rest.len() != SEED_LEN => return None,
            None => Pair::Ed25519(Ed25519KeyPair::from_seed_unchecked(rest).ok()?),
        };
        let classical = SigningKey::new(composite.classical, classical);
        let public_key = [&ml_dsa, &classical].map(|half| half.public_key().as_bytes()).concat();
        Some(Self { composite, ml_dsa, classical, private_key: bytes.to_vec().into(), public_key })
    }

    pub(super) fn sign(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        let signed = self.composite.representative(message, context).ok_or(Error::Failed)?;
        let first = self.ml_dsa.sign_with_context(&signed, &self.composite.label())?;
        Ok([first, self.classical.sign(&signed)?].concat())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_half_never_passes_and_is_named() {
        for composite in &COMPOSITES {
            let key = SigningKey::generate_for(composite.algorithm).unwrap();
            let (good, other) = (key.sign(b"message").unwrap(), key.sign(b"other").unwrap());
            let at = composite.ml_dsa.output_len().unwrap();
            let bad = |half| Err(SignatureError::BadHalf(half));
            for (signature, expected) in [
                (good.clone(), Ok(())),
                ([&good[..at], &other[at..]].concat(), bad(Half::Classical)),
                ([&other[..at], &good[at..]].concat(), bad(Half::PostQuantum)),
                (good[..at].to_vec(), bad(Half::Classical)),
                (good[at..].to_vec(), bad(Half::PostQuantum)),
                ([&good[..], &[0]].concat(), bad(Half::Classical)),
                (other.clone(), Err(SignatureError::Invalid)),
                (Vec::new(), Err(SignatureError::Invalid)),
            ] {
                let verdict = key.public_key().verify(b"message", &signature);
                assert_eq!(verdict, expected, "{}", composite.algorithm);
            }
        }
    }
}
