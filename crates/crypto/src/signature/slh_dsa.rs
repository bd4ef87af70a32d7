//! The twelve parameter sets of SLH-DSA (FIPS 205), behind one type.

#[cfg(feature = "slh-dsa")]
use slh_dsa::{ParameterSet, Signature, SigningKey, VerifyingKey};
use zeroize::Zeroizing;

use crate::Algorithm;
use crate::Error;
#[cfg(feature = "slh-dsa")]
use crate::algorithm;

/// One parameter set, with its types erased.
pub(super) struct Set {
    algorithm: &'static Algorithm,
    expand: fn(seeds: &[u8]) -> Zeroizing<Vec<u8>>,
    sign: Sign,
    pub(super) verify: Verify,
}

type Sign = fn(private_key: &[u8], message: &[u8], context: &[u8], salt: &[u8]) -> Option<Vec<u8>>;
type Verify = fn(public_key: &[u8], message: &[u8], context: &[u8], signature: &[u8]) -> bool;

/// Four parts of one length: two secret seeds, the public seed and the public root.
pub(super) struct Key {
    set: &'static Set,
    bytes: Zeroizing<Vec<u8>>,
}

#[cfg(not(feature = "slh-dsa"))]
static SETS: [Set; 0] = [];

#[cfg(feature = "slh-dsa")]
static SETS: [Set; 12] = [
    Set::new::<slh_dsa::Sha2_128s>(&algorithm::SLH_DSA_SHA2_128S),
    Set::new::<slh_dsa::Sha2_128f>(&algorithm::SLH_DSA_SHA2_128F),
    Set::new::<slh_dsa::Sha2_192s>(&algorithm::SLH_DSA_SHA2_192S),
    Set::new::<slh_dsa::Sha2_192f>(&algorithm::SLH_DSA_SHA2_192F),
    Set::new::<slh_dsa::Sha2_256s>(&algorithm::SLH_DSA_SHA2_256S),
    Set::new::<slh_dsa::Sha2_256f>(&algorithm::SLH_DSA_SHA2_256F),
    Set::new::<slh_dsa::Shake128s>(&algorithm::SLH_DSA_SHAKE_128S),
    Set::new::<slh_dsa::Shake128f>(&algorithm::SLH_DSA_SHAKE_128F),
    Set::new::<slh_dsa::Shake192s>(&algorithm::SLH_DSA_SHAKE_192S),
    Set::new::<slh_dsa::Shake192f>(&algorithm::SLH_DSA_SHAKE_192F),
    Set::new::<slh_dsa::Shake256s>(&algorithm::SLH_DSA_SHAKE_256S),
    Set::new::<slh_dsa::Shake256f>(&algorithm::SLH_DSA_SHAKE_256F),
];

impl Set {
    pub(super) fn of(algorithm: &Algorithm) -> Option<&'static Self> {
        SETS.iter().find(|set| set.algorithm == algorithm)
    }

    #[cfg(feature = "slh-dsa")]
    const fn new<P: ParameterSet>(algorithm: &'static Algorithm) -> Self {
        Self {
            algorithm,
            expand: |seeds| {
                let part = |index: usize| &seeds[index * seeds.len() / 3..][..seeds.len() / 3];
                SigningKey::<P>::slh_keygen_internal(part(0), part(1), part(2)).to_vec().into()
            },
            sign: |private_key, message, context, salt| {
                let key = SigningKey::<P>::try_from(private_key).ok()?;
                Some(key.try_sign_with_context(message, context, Some(salt)).ok()?.to_vec())
            },
            verify: |public_key, message, context, signature| {
                VerifyingKey::<P>::try_from(public_key).is_ok_and(|key| {
                    Signature::try_from(signature)
                        .and_then(|parsed| key.try_verify_with_context(message, context, &parsed))
                        .is_ok()
                })
            },
        }
    }

    fn part_len(&self) -> usize {
        self.algorithm.public_key_len().unwrap_or_default() / 2
    }
}

impl Key {
    pub(super) fn generate(set: &'static Set) -> Result<Self, Error> {
        Ok(Self { set, bytes: (set.expand)(&crate::random(3 * set.part_len())?) })
    }

    /// A key whose root doesn't follow from its seeds would make signatures that never verify.
    pub(super) fn from_bytes(set: &'static Set, bytes: &[u8]) -> Option<Self> {
        let expanded = (set.expand)(bytes.get(..3 * set.part_len())?);
        (*expanded == bytes).then_some(Self { set, bytes: expanded })
    }

    pub(super) fn private_key(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn public_key(&self) -> &[u8] {
        &self.bytes[2 * self.set.part_len()..]
    }

    pub(super) fn sign(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        let salt = crate::random(self.set.part_len())?;
        (self.set.sign)(&self.bytes, message, context, &salt).ok_or(Error::Failed)
    }
}
