//! A chain as webpki gets it, with the extensions that we enforce ourselves hidden.

use rustls_pki_types::{
    AlgorithmIdentifier, CertificateDer, InvalidSignature, SignatureVerificationAlgorithm,
};

use crate::x509::relaxed;

#[derive(Debug)]
pub(super) struct WebpkiInput<'a> {
    originals: Vec<&'a [u8]>,
    /// The leaf, and then the others.
    pub(super) shown: Vec<CertificateDer<'a>>,
}

#[derive(Debug)]
struct OnOriginal<'a> {
    verifier: &'a dyn SignatureVerificationAlgorithm,
    input: &'a WebpkiInput<'a>,
}

impl<'a> WebpkiInput<'a> {
    pub(super) fn new(leaf: &'a [u8], others: &'a [CertificateDer<'_>]) -> Self {
        let originals = Vec::from_iter([leaf].into_iter().chain(others.iter().map(|one| &one[..])));
        let show = |der: &&'a [u8]| relaxed::for_webpki(der).map_or((*der).into(), Into::into);
        Self { shown: originals.iter().map(show).collect(), originals }
    }

    /// What the peer sent in place of this part of `shown`.
    pub(super) fn original<'b>(&'b self, part: &'b [u8]) -> &'b [u8] {
        let mut both = self.shown.iter().zip(&self.originals);
        let found = both.find_map(|(shown, original)| {
            original.get(shown.element_offset(part.first()?)?..)?.get(..part.len())
        });
        found.unwrap_or(part)
    }

    /// Lends out the same verifiers, which check each signature on the original bytes.
    pub(super) fn on_originals<T>(
        &self,
        verifiers: &[&dyn SignatureVerificationAlgorithm],
        verify: impl FnOnce(&[&dyn SignatureVerificationAlgorithm]) -> T,
    ) -> T {
        let all =
            Vec::from_iter(verifiers.iter().map(|&verifier| OnOriginal { verifier, input: self }));
        verify(&Vec::from_iter(all.iter().map(|one| one as &dyn SignatureVerificationAlgorithm)))
    }
}

impl SignatureVerificationAlgorithm for OnOriginal<'_> {
    fn verify_signature(
        &self,
        key: &[u8],
        message: &[u8],
        signature: &[u8],
    ) -> Result<(), InvalidSignature> {
        self.verifier.verify_signature(key, self.input.original(message), signature)
    }

    fn signature_alg_id(&self) -> AlgorithmIdentifier {
        self.verifier.signature_alg_id()
    }

    fn public_key_alg_id(&self) -> AlgorithmIdentifier {
        self.verifier.public_key_alg_id()
    }
}
