//! Our own certificates, as rustls uses them.

use std::sync::{Arc, OnceLock};

use qshield_pki::CertifiedKey;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::{Signer, SigningKey};
use rustls::{DistinguishedName, SignatureAlgorithm, SignatureScheme};

use crate::policy::SLH_DSA;
use crate::policy::offer::tls12_kind;
use crate::references::{name_for, reference_to};
use crate::{Policy, SetupError};

/// Keeps the credentials that the policy permits, and warns of each that it doesn't. They may stay
/// configured, so that tightening a policy takes no other change.
pub(crate) fn permitted(
    credentials: Vec<CertifiedKey>,
    policy: &Policy,
    warnings: &mut Vec<String>,
) -> Result<Vec<CertifiedKey>, SetupError> {
    let mut kept = Vec::new();
    let mut forbidden = Vec::new();
    for credential in credentials {
        match policy.forbidden_in(credential.algorithms()) {
            None => kept.push(credential),
            Some(algorithm) => forbidden.push(format!(
                "{}: the chain uses {algorithm}, which policy {} forbids",
                credential.origin(),
                policy.name()
            )),
        }
    }
    if kept.is_empty() && !forbidden.is_empty() {
        return Err(SetupError(format!(
            "{}; give a chain made only of {}, or choose another policy",
            forbidden.join("; "),
            policy.signature_names()
        )));
    }
    for credential in kept.iter().filter(|one| SLH_DSA.contains(&one.key().algorithm())) {
        let name = credential.key().algorithm().name();
        warnings.extend(name.strip_suffix('s').map(|set| {
            format!(
                "{}: {name} takes a core for long at each handshake; use {set}f for a leaf",
                credential.origin()
            )
        }));
    }
    warnings.extend(forbidden.into_iter().map(|problem| format!("{problem}; it won't be used")));
    Ok(kept)
}

#[derive(Debug)]
pub(crate) struct Presentable {
    pub(crate) credential: CertifiedKey,
    /// rustls needs a copy of the chain. It is made on first use, since thousands of routes may share one.
    whole: OnceLock<Arc<rustls::sign::CertifiedKey>>,
    /// By which a peer says that it has each certificate.
    names: OnceLock<Vec<DistinguishedName>>,
}

impl Presentable {
    pub(crate) fn new(credential: CertifiedKey) -> Self {
        Self { credential, whole: OnceLock::new(), names: OnceLock::new() }
    }

    pub(crate) fn can_sign(&self, schemes: &[SignatureScheme]) -> bool {
        let ours = self.credential.key().algorithm().tls_codes();
        ours.iter().any(|code| schemes.contains(&(*code).into()))
    }

    /// The chain, with a reference in place of each certificate that the peer lists.
    pub(crate) fn for_peer_that_lists<'a>(
        &self,
        listed: impl Iterator<Item = &'a [u8]> + Clone,
    ) -> Arc<rustls::sign::CertifiedKey> {
        let fingerprints = self.credential.fingerprints();
        let names = self.names.get_or_init(|| fingerprints.iter().copied().map(name_for).collect());
        let is_listed = |name: &DistinguishedName| listed.clone().any(|one| one == name.as_ref());
        let build = || {
            let all = self.credential.chain().iter().zip(fingerprints.iter()).zip(names);
            let chain = all.map(|((certificate, fingerprint), name)| match is_listed(name) {
                true => reference_to(*fingerprint),
                false => certificate.der().clone(),
            });
            let key = Arc::new(Key(self.credential.key().clone()));
            Arc::new(rustls::sign::CertifiedKey::new(chain.collect(), key))
        };
        if names.iter().any(is_listed) { build() } else { self.whole.get_or_init(build).clone() }
    }
}

impl ResolvesServerCert for Presentable {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<rustls::sign::CertifiedKey>> {
        let listed = hello.certificate_authorities().unwrap_or_default();
        Some(self.for_peer_that_lists(listed.iter().map(AsRef::as_ref)))
    }
}

#[derive(Debug)]
struct Key(qshield_pki::Signer);

impl SigningKey for Key {
    fn choose_scheme(&self, offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        let mut ours = self.0.algorithm().tls_codes().iter().copied().map(SignatureScheme::from);
        let scheme = ours.find(|scheme| offered.contains(scheme))?;
        Some(Box::new(KeyAndScheme(self.0.clone(), scheme)))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        tls12_kind(self.0.algorithm())
    }
}

#[derive(Debug)]
struct KeyAndScheme(qshield_pki::Signer, SignatureScheme);

impl Signer for KeyAndScheme {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        let signature = self.0.sign_tls(self.1.into(), message);
        signature.map_err(|error| rustls::Error::General(error.to_string()))
    }

    fn scheme(&self) -> SignatureScheme {
        self.1
    }
}
