//! A server's certificates, and the weakest thing about them.

use std::cmp::Reverse;

use aws_lc_rs::digest::{SHA256, digest};
use qshield_crypto::algorithm;
use qshield_findings::algorithms::signature_status;
use qshield_findings::{ChainLink, NetworkFinding, Status, text};
use qshield_pki::Certificate;

/// Nothing is verified: this tells what a client is shown, and not whether it should trust that.
pub(crate) fn record_chain(finding: &mut NetworkFinding, chain: &[Vec<u8>]) {
    finding.chain = chain.iter().filter_map(|der| link(der)).collect();
    let is_whole = finding.chain.len() == chain.len();
    if !is_whole {
        finding.note("a certificate in its chain couldn't be read");
    }
    let Some(leaf) = finding.chain.first() else { return };
    if chain.first().is_some_and(|der| fingerprint(der) == leaf.sha256) {
        finding.signature = leaf.key.clone().or(finding.signature.take());
    }
    let parts = finding.chain.iter().flat_map(|link| {
        let bits = link.key_bits.map(|bits| format!("-{bits}")).unwrap_or_default();
        let key = link.key.as_deref().unwrap_or("an unknown algorithm");
        let holder =
            link.subject.split(',').find(|part| part.starts_with("CN=")).unwrap_or(&link.subject);
        let own = (key, link.key_bits, format!("{key}{bits}, the key of {holder}"));
        // Nobody checks a root's signature on itself.
        let signed = (link.subject != link.issuer).then(|| {
            (&*link.signature, None, format!("{}, the signature on {holder}", link.signature))
        });
        [own].into_iter().chain(signed)
    });
    let weakest = parts.min_by_key(|(name, bits, _)| {
        let category = algorithm::by_name(name).map(|row| row.category());
        (Reverse(signature_status(name)), category, bits.unwrap_or(usize::MAX))
    });
    if let Some((name, _, words)) = weakest {
        let unread = if is_whole { Status::QuantumSafe } else { Status::Unknown };
        (finding.authentication, finding.weakest_link) =
            (signature_status(name).max(unread), Some(words));
    }
}

pub(crate) fn link(der: &[u8]) -> Option<ChainLink> {
    let certificate = Certificate::from_der(der.to_vec().into()).ok()?;
    let key = certificate.public_key();
    Some(ChainLink {
        subject: text(certificate.subject().to_string().as_bytes()),
        issuer: text(certificate.issuer().to_string().as_bytes()),
        key: key.algorithm().ok().map(ToString::to_string),
        key_bits: key.rsa_bits(),
        signature: certificate.signature().0,
        not_after: certificate.not_after().try_into().ok(),
        sha256: fingerprint(der),
    })
}

fn fingerprint(der: &[u8]) -> String {
    hex::encode(digest(&SHA256, der))
}
