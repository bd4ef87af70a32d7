use std::path::Path;
use std::sync::Arc;
use std::time::SystemTime;

use qshield_base::files;
use qshield_crypto::{Algorithm, VerifyingKey};
use zeroize::Zeroizing;

use crate::key::file::{KeyFile, is_pkcs12};
use crate::{
    Certificate, Error, Fingerprint, PassphraseSource, Pkcs11Uri, Rejection, Signer, Usage,
};

/// A TLS handshake message stops at 64 KiB; this leaves room for its framing.
const MAX_CHAIN_BYTES: usize = 63 << 10;

/// A certificate chain, leaf first and without its root, and the leaf's key.
#[derive(Clone, Debug)]
pub struct CertifiedKey {
    origin: String,
    chain: Arc<[Certificate]>,
    fingerprints: Arc<[Fingerprint]>,
    key: Signer,
    algorithms: Arc<[&'static Algorithm]>,
}

impl CertifiedKey {
    /// Reads a chain, in any order, and its key. The two may be one file.
    pub fn load(chain_file: &Path, key_file: &Path) -> Result<Self, Error> {
        Self::unlock(chain_file, key_file, &PassphraseSource::default())
    }

    /// The same for a key that may be encrypted or on a token. A PKCS#12 file may hold both.
    pub fn unlock(
        chain_file: &Path,
        key_file: &Path,
        passphrase: &PassphraseSource,
    ) -> Result<Self, Error> {
        if Pkcs11Uri::is(chain_file) {
            return Err(Error::Token("a certificate isn't read from a token; give its file as `cert`, and the URI as `key`".to_owned()));
        }
        let in_pem = Certificate::load_all(chain_file);
        let may_be_pkcs12 = || {
            chain_file == key_file
                && files::read(chain_file, crate::MAX_FILE_BYTES)
                    .is_ok_and(|bytes| is_pkcs12(&bytes))
        };
        let in_pem = if in_pem.is_err() && may_be_pkcs12() { Vec::new() } else { in_pem? };
        let key = KeyFile::read(key_file, passphrase)?;
        let certificates = match &key {
            KeyFile::Pkcs12(_, all) if in_pem.is_empty() => {
                let parsed = all.iter().map(|der| Certificate::from_der(der.clone().into()));
                parsed.collect::<Result<_, _>>().map_err(|why| Error::file(chain_file, why))?
            }
            _ => in_pem,
        };
        let leaf = certificates
            .iter()
            .find(|one| !certificates.iter().any(|other| other != *one && other.names_issuer(one)));
        let public_key = leaf.and_then(|leaf| {
            VerifyingKey::from_bytes(leaf.key_algorithm().ok()?, leaf.public_key().bytes()).ok()
        });
        Self::pair(certificates, chain_file, key.open(public_key, passphrase)?, key_file)
    }

    /// With more certificates after its own, for peers that trust a root further up.
    pub fn with_issuers(&self, issuers: &[Certificate]) -> Result<Self, Error> {
        Self::new(self.origin.clone(), [&self.chain, issuers].concat(), self.key.clone())
    }

    /// The paths are for messages.
    pub fn pair(
        mut certificates: Vec<Certificate>,
        chain_file: &Path,
        key: impl Into<Signer>,
        key_file: &Path,
    ) -> Result<Self, Error> {
        let key = key.into();
        let leaf = certificates
            .iter()
            .position(|one| one.public_key().bytes() == key.public_key().as_bytes());
        let leaf = leaf.ok_or_else(|| {
            let problem = format!(
                "this {} key doesn't match the certificate in {}; use the key that it was issued for",
                key.algorithm(),
                chain_file.display()
            );
            Error::file(key_file, problem)
        })?;
        let chain = order_chain(certificates.remove(leaf), certificates);

        let bytes: usize = chain.iter().map(|certificate| certificate.der().len() + 5).sum();
        if bytes > MAX_CHAIN_BYTES {
            let problem = format!(
                "the chain is {bytes} bytes, and TLS carries at most {MAX_CHAIN_BYTES}; leave out \
                 certificates that peers don't need"
            );
            return Err(Error::file(chain_file, problem));
        }
        Self::new(chain_file.display().to_string(), chain, key)
    }

    pub(crate) fn new(origin: String, chain: Vec<Certificate>, key: Signer) -> Result<Self, Error> {
        let algorithms = chain
            .iter()
            .map(Certificate::key_algorithm)
            .chain(chain.iter().map(Certificate::signature_algorithm))
            .collect::<Result<_, _>>()
            .map_err(|rejection| Error::file(origin.as_ref(), rejection))?;
        let fingerprints = chain.iter().map(|one| Fingerprint::of(one.der())).collect();
        Ok(Self { origin, fingerprints, chain: chain.into(), key, algorithms })
    }

    pub fn check_dates(&self, now: SystemTime) -> Result<(), Error> {
        self.chain
            .iter()
            .try_for_each(|one| one.check_dates(now).map_err(|why| self.fault(one, &why)))
    }

    pub fn check_usage(&self, usage: Usage) -> Result<(), Error> {
        self.leaf().check_usage(usage).map_err(|why| self.fault(self.leaf(), &why))
    }

    fn fault(&self, certificate: &Certificate, why: &Rejection) -> Error {
        Error::file(self.origin.as_ref(), format_args!("{}: {why}", certificate.subject()))
    }

    /// The file that it came from, or the CA that made it.
    pub fn origin(&self) -> &str {
        &self.origin
    }

    pub fn leaf(&self) -> &Certificate {
        &self.chain[0]
    }

    pub fn chain(&self) -> &[Certificate] {
        &self.chain
    }

    /// Of each certificate in the chain.
    pub fn fingerprints(&self) -> &Arc<[Fingerprint]> {
        &self.fingerprints
    }

    pub fn key(&self) -> &Signer {
        &self.key
    }

    /// What each key in the chain is, leaf first, and then what each certificate was signed with.
    pub fn algorithms(&self) -> &Arc<[&'static Algorithm]> {
        &self.algorithms
    }

    /// The name of the root that a peer must trust.
    pub fn root_name(&self) -> String {
        self.chain.last().unwrap_or(self.leaf()).issuer().to_string()
    }

    /// When the first of its certificates expires.
    pub fn not_after(&self) -> SystemTime {
        self.chain.iter().map(Certificate::not_after).fold(self.leaf().not_after(), Ord::min)
    }

    /// The chain alone, as PEM.
    pub fn chain_pem(&self) -> Result<String, Error> {
        self.chain.iter().map(Certificate::to_pem).collect()
    }

    /// The private key and then the chain, as PEM.
    pub fn to_pem(&self) -> Result<Zeroizing<String>, Error> {
        let key = self.key.to_text(None)?;
        Ok(Zeroizing::new([key.as_str(), &self.chain_pem()?].concat()))
    }
}

/// Puts each issuer after what it issued. A root is dropped: a peer must hold it already, and a
/// post-quantum one would add kilobytes to every handshake.
pub(crate) fn order_chain(leaf: Certificate, mut rest: Vec<Certificate>) -> Vec<Certificate> {
    rest.retain(|certificate| !certificate.is_self_issued());
    let mut chain = vec![leaf];
    while let Some(last) = chain.last().filter(|_| !rest.is_empty()) {
        // What issues nothing here may be a cross-certificate that some peer needs, so it stays.
        let next = rest.remove(rest.iter().position(|one| last.names_issuer(one)).unwrap_or(0));
        if chain.iter().all(|kept| kept.der() != next.der()) {
            chain.push(next);
        }
    }
    chain
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use qshield_crypto::SigningKey;

    use qshield_crypto::algorithm::{ECDSA, ECDSA_P256, ML_DSA_44};

    use super::*;
    use crate::Authority;

    #[test]
    fn a_stray_certificate_at_the_end_hides_no_signature_before_it() {
        let validity = || SystemTime::now()..SystemTime::now() + Duration::from_secs(60);
        let [classical, stray] = [&ECDSA_P256, &ML_DSA_44].map(|algorithm| {
            let root = Authority::root(algorithm, "Root", validity()).unwrap();
            root.issue(&["a".parse().unwrap()], Usage::Server, validity()).unwrap().leaf().clone()
        });
        let key = SigningKey::generate_for(&ECDSA_P256).unwrap();
        let credential =
            CertifiedKey::new(String::new(), vec![classical, stray], key.into()).unwrap();
        assert!(credential.algorithms().contains(&&ECDSA));
    }
}
