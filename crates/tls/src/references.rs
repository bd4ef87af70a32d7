//! Leaving out the certificates that a peer already has.
//!
//! An end lists the hashes of those that it holds, as names in `certificate_authorities`. Its peer
//! then sends a short reference in place of each. The handshake's transcript covers the hash, and
//! the whole chain is verified as if it had been sent. Other programs ignore the names.

use qshield_pki::{Fingerprint, MAX_PEER_CERTIFICATES, SharedCertificate};
use rustls::DistinguishedName;
use rustls::pki_types::CertificateDer;

/// A private signature scheme in a server's certificate request, which says that it reads the names.
/// A client lists none until it has seen this, since some servers refuse a hello that doesn't name
/// their CA.
pub(crate) const SENDS_REFERENCES: u16 = 0xfe52;

/// No certificate starts with these bytes.
const REFERENCE_START: &[u8] = b"qshield-ref";
/// The DER of `O=qshield cache, serialNumber=`, which the hash follows in hex.
const NAME_START: &[u8] = b"\x31\x16\x30\x14\x06\x03\x55\x04\x0a\x0c\x0dqshield cache\
    \x31\x49\x30\x47\x06\x03\x55\x04\x05\x13\x40";

/// The certificates that an end holds, and the names that it sends. It never changes, so a reference
/// that answers those names can always be resolved.
#[derive(Clone, Debug, Default)]
pub(crate) struct KnownCertificates {
    certificates: Vec<SharedCertificate>,
    names: Vec<DistinguishedName>,
}

impl KnownCertificates {
    /// Holds none yet, and sends these names ahead of any that it adds.
    pub(crate) fn after(names: Vec<DistinguishedName>) -> Self {
        Self { certificates: Vec::new(), names }
    }

    pub(crate) fn with(mut self, certificate: &SharedCertificate) -> Self {
        self.names.push(name_for(certificate.fingerprint()));
        self.certificates.push(certificate.clone());
        self
    }

    pub(crate) fn names(&self) -> &[DistinguishedName] {
        &self.names
    }

    pub(crate) fn has_certificates(&self) -> bool {
        !self.certificates.is_empty()
    }

    /// The names that it began with.
    pub(crate) fn ca_names(&self) -> &[DistinguishedName] {
        &self.names[..self.names.len() - self.certificates.len()]
    }

    pub(crate) fn get(&self, fingerprint: Fingerprint) -> Option<&SharedCertificate> {
        self.certificates.iter().find(|one| one.fingerprint() == fingerprint)
    }

    /// The chain that a peer means. A reference to anything else stays, and is no certificate.
    pub(crate) fn resolve<'a>(
        &self,
        shown: impl IntoIterator<Item = &'a CertificateDer<'a>>,
    ) -> Vec<SharedCertificate> {
        let resolve = |one: &CertificateDer<'_>| {
            let held = referred_to(one).and_then(|fingerprint| self.get(fingerprint));
            held.cloned().unwrap_or_else(|| SharedCertificate::new(one))
        };
        // One more than the limit is enough to be refused.
        shown.into_iter().take(MAX_PEER_CERTIFICATES + 1).map(resolve).collect()
    }
}

pub(crate) fn name_for(fingerprint: Fingerprint) -> DistinguishedName {
    DistinguishedName::in_sequence(&[NAME_START, hex::encode(fingerprint.0).as_bytes()].concat())
}

pub(crate) fn reference_to(fingerprint: Fingerprint) -> CertificateDer<'static> {
    [REFERENCE_START, &fingerprint.0].concat().into()
}

pub(crate) fn referred_to(entry: &[u8]) -> Option<Fingerprint> {
    entry.strip_prefix(REFERENCE_START)?.try_into().ok().map(Fingerprint)
}

/// A list of certificates as TLS 1.2 sends it, which is how rustls writes one in a session.
pub(crate) fn encode_chain<'a>(chain: impl IntoIterator<Item = &'a CertificateDer<'a>>) -> Vec<u8> {
    let length = |count: usize| [(count >> 16) as u8, (count >> 8) as u8, count as u8];
    let mut encoded = vec![0; 3];
    for certificate in chain {
        encoded.extend_from_slice(&length(certificate.len()));
        encoded.extend_from_slice(certificate);
    }
    let total = length(encoded.len() - 3);
    encoded[..3].copy_from_slice(&total);
    encoded
}
