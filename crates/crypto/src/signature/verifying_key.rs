use std::fmt;
use std::sync::Arc;

use aws_lc_rs::signature::{self, ParsedPublicKey, PqdsaVerifier, VerificationAlgorithm};

use super::composite::Composite;
use super::slh_dsa;
use crate::algorithm::{self, Algorithm};
use crate::{Error, SignatureError};

/// A public key that verifies signatures.
#[derive(Clone, Eq, PartialEq)]
pub struct VerifyingKey {
    pub(super) algorithm: &'static Algorithm,
    pub(super) bytes: Arc<[u8]>,
}

static VERIFIERS: [(&Algorithm, &dyn VerificationAlgorithm); 8] = [
    (&algorithm::ML_DSA_44, &signature::ML_DSA_44),
    (&algorithm::ML_DSA_65, &signature::ML_DSA_65),
    (&algorithm::ML_DSA_87, &signature::ML_DSA_87),
    (&algorithm::ECDSA_P256, &signature::ECDSA_P256_SHA256_ASN1),
    (&algorithm::ECDSA_P384, &signature::ECDSA_P384_SHA384_ASN1),
    (&algorithm::ECDSA_P521, &signature::ECDSA_P521_SHA512_ASN1),
    (&algorithm::ED25519, &signature::ED25519),
    (&algorithm::RSA, &signature::RSA_PSS_2048_8192_SHA256),
];

impl VerifyingKey {
    /// Reads a bare key, as [`as_bytes`](Self::as_bytes) gives it.
    pub fn from_bytes(algorithm: &'static Algorithm, bytes: &[u8]) -> Result<Self, Error> {
        if !Self::offers(algorithm) {
            return Err(Error::Unsupported(algorithm));
        } else if algorithm.public_key_len().is_some_and(|length| length != bytes.len()) {
            return Err(Error::BadPublicKey(algorithm));
        }
        Ok(Self { algorithm, bytes: bytes.into() })
    }

    /// The bare key, as it appears in the bit string of a SubjectPublicKeyInfo.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.algorithm
    }

    /// Verifies what [`SigningKey::sign`](crate::SigningKey::sign) made.
    pub fn verify(&self, message: &[u8], signature: &[u8]) -> Result<(), SignatureError> {
        self.verify_with_context(message, b"", signature)
    }

    /// Verifies a signature that was made under this context string.
    pub fn verify_with_context(
        &self,
        message: &[u8],
        context: &[u8],
        signature: &[u8],
    ) -> Result<(), SignatureError> {
        verify(self.algorithm, &self.bytes, message, context, signature)
    }

    pub(super) fn offers(algorithm: &Algorithm) -> bool {
        VERIFIERS.iter().any(|(row, _)| *row == algorithm)
            || Composite::of(algorithm).is_some()
            || slh_dsa::Set::of(algorithm).is_some()
    }
}

/// For a key that is used once, straight from a certificate or a message.
pub fn verify(
    algorithm: &'static Algorithm,
    public_key: &[u8],
    message: &[u8],
    context: &[u8],
    signature: &[u8],
) -> Result<(), SignatureError> {
    let invalid = SignatureError::Invalid;
    // aws-lc would also take a key in other encodings, giving one key several identities.
    if algorithm.public_key_len().is_some_and(|length| length != public_key.len()) {
        return Err(invalid);
    }
    if let Some(composite) = Composite::of(algorithm) {
        return composite.verify(public_key, message, context, signature);
    }
    if let Some(set) = slh_dsa::Set::of(algorithm) {
        return (set.verify)(public_key, message, context, signature).then_some(()).ok_or(invalid);
    }
    let unsupported = SignatureError::Unsupported(algorithm);
    let (_, verifier) = VERIFIERS.iter().find(|(row, _)| *row == algorithm).ok_or(unsupported)?;
    let key = ParsedPublicKey::new(*verifier, public_key).map_err(|_| invalid)?;
    match context {
        [] => key.verify_sig(message, signature),
        _ => PqdsaVerifier::new(&key)
            .map_err(|_| unsupported)?
            .verify_with_context(message, context, signature),
    }
    .map_err(|_| invalid)
}

impl fmt::Debug for VerifyingKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "VerifyingKey({}, {})", self.algorithm, self.id())
    }
}
