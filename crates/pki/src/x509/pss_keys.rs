//! Verifying with an RSA key that is marked for PSS alone (RFC 4055). webpki knows only plain RSA
//! keys, whose bits are the same.

use std::sync::LazyLock;

use rustls_pki_types::{AlgorithmIdentifier, InvalidSignature, SignatureVerificationAlgorithm};
use webpki::aws_lc_rs as plain;

/// id-RSASSA-PSS with no parameters, which leaves the hash to each signature.
const UNRESTRICTED: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x01\x0a";

pub(super) static VERIFIERS: LazyLock<Vec<PssKey>> = LazyLock::new(|| {
    let hashes = [
        plain::RSA_PSS_2048_8192_SHA256_LEGACY_KEY,
        plain::RSA_PSS_2048_8192_SHA384_LEGACY_KEY,
        plain::RSA_PSS_2048_8192_SHA512_LEGACY_KEY,
    ];
    // A restricted key has the parameters of its signatures.
    let both = |plain: &'static dyn SignatureVerificationAlgorithm| {
        [AlgorithmIdentifier::from_slice(UNRESTRICTED), plain.signature_alg_id()]
            .map(|key| PssKey { key, plain })
    };
    hashes.into_iter().flat_map(both).collect()
});

#[derive(Debug)]
pub(super) struct PssKey {
    key: AlgorithmIdentifier,
    plain: &'static dyn SignatureVerificationAlgorithm,
}

impl SignatureVerificationAlgorithm for PssKey {
    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.key
    }

    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        self.plain.verify_signature(key, message, signature)
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.plain.signature_alg_id()
    }
}
