//! Verifying the signature on an issuing CA once, and not again for each leaf under it.

use std::sync::LazyLock;

use rustls_pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm};

use super::cache::Cache;
use crate::Fingerprint;

const ENTRY_BYTES: usize = 128;

/// Each stands for an algorithm, a key, a message and a signature that were verified together.
static VERIFIED: LazyLock<Cache<Fingerprint, ()>> =
    LazyLock::new(|| Cache::new(1024 * ENTRY_BYTES));

#[derive(Debug)]
struct Remembering<'a> {
    verifier: &'a dyn SignatureVerificationAlgorithm,
    leaf: &'a [u8],
}

/// Lends out the same verifiers, which remember every good signature but the one on `leaf`.
pub(super) fn remembering<T>(
    verifiers: &[&dyn SignatureVerificationAlgorithm],
    leaf: &[u8],
    verify: impl FnOnce(&[&dyn SignatureVerificationAlgorithm]) -> T,
) -> T {
    let wrapped = Vec::from_iter(verifiers.iter().map(|&verifier| Remembering { verifier, leaf }));
    verify(&Vec::from_iter(wrapped.iter().map(|one| one as &dyn SignatureVerificationAlgorithm)))
}

impl SignatureVerificationAlgorithm for Remembering<'_> {
    fn verify_signature(
        &self,
        public_key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        let verify = || self.verifier.verify_signature(public_key, message, signature);
        // Leaves are many, and would push the CAs out.
        if self.leaf.ends_with(signature) {
            return verify();
        }
        let (key_kind, signature_kind) = (self.public_key_alg_id(), self.signature_alg_id());
        let parts = [&*key_kind, &*signature_kind, public_key, message, signature];
        let id = Fingerprint::of_list(parts.map(Fingerprint::of));
        if VERIFIED.get(&id).is_none() {
            verify()?;
            VERIFIED.insert(id, (), ENTRY_BYTES);
        }
        Ok(())
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.verifier.public_key_alg_id()
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.verifier.signature_alg_id()
    }
}
