//! The names of CAs in `certificate_authorities`, by which a peer says which chains it can verify.

use qshield_pki::{CertifiedKey, TrustStore};
use rustls::DistinguishedName;

use crate::Policy;

/// A hello lists no CA if their names take more: about twenty.
pub(crate) const MAX_HELLO_BYTES: usize = 2 << 10;
/// The same for a hello that must fit in one segment.
pub(crate) const MAX_SMALL_HELLO_BYTES: usize = 128;
/// Of a peer's names. Real ones list a few hundred at most.
const MAX_READ: usize = 1024;

/// Every trusted CA that the policy permits, or none. Java's servers refuse a hello whose list lacks
/// their CA, so part of a list would lock out a chain that verifies.
pub(crate) fn of_trusted(
    trust: &TrustStore,
    policy: &Policy,
    max_bytes: usize,
) -> Vec<DistinguishedName> {
    let permitted = trust.anchors().iter().zip(trust.roots()).filter(|(_, root)| {
        root.public_key().algorithm().is_ok_and(|key| policy.permits_signature(key))
    });
    let names = Vec::from_iter(
        permitted.map(|(anchor, _)| DistinguishedName::in_sequence(&anchor.subject)),
    );
    let bytes: usize = names.iter().map(|name| 2 + name.as_ref().len()).sum();
    if bytes <= max_bytes { names } else { Vec::new() }
}

/// Whether one of these CAs issued a certificate of the chain.
pub(crate) fn include_issuer_of<'a>(
    names: impl Iterator<Item = &'a [u8]>,
    credential: &CertifiedKey,
) -> bool {
    names.take(MAX_READ).any(|name| credential.chain().iter().any(|one| one.issuer_der() == name))
}
