//! Signing certificates for servers and clients.

use std::path::{Path, PathBuf};
use std::time::Duration;

use humantime::format_rfc3339_seconds as date;
use qshield_base::files::{self, StagedPair};
use qshield_crypto::{Algorithm, SigningKey};

use super::Ca;
use crate::x509::pem;
use crate::{BACKDATE, Certificate, Error, IssuerChain, PublicKey, Request, Subject, key_pem};

/// With more, a certificate's tokens and headers would outgrow a request's head.
const MAX_ROLES: usize = 64;
const MAX_NAMES: usize = 100;

pub enum KeySource<'a> {
    /// A new key, of the issuing CA's algorithm unless given another.
    Generate(Option<&'static Algorithm>),
    Request(&'a Request),
    /// One that is on a token, or was certified before.
    Existing(PublicKey),
}

pub struct Issued {
    pub certificate: Certificate,
    pub chain_path: PathBuf,
    pub key_path: Option<PathBuf>,
    pub warnings: Vec<String>,
}

impl Ca {
    /// Writes the chain to `out` with `.crt` added, and a new key with `.key` added.
    pub fn issue(
        &self,
        key: &KeySource<'_>,
        subject: &Subject,
        lifetime: Duration,
        out: &Path,
    ) -> Result<Issued, Error> {
        self.issue_to(key, subject, lifetime, &out.with_added_extension("crt"))
    }

    pub(super) fn issue_to(
        &self,
        key: &KeySource<'_>,
        subject: &Subject,
        lifetime: Duration,
        chain_path: &Path,
    ) -> Result<Issued, Error> {
        let (chain_path, key_path) = (chain_path.to_owned(), chain_path.with_extension("key"));
        if subject.claims.roles.len() > MAX_ROLES || subject.names.len() > MAX_NAMES {
            let problem =
                format!("a certificate takes at most {MAX_NAMES} names and {MAX_ROLES} roles");
            return Err(Error::file(&chain_path, problem));
        }
        if matches!(key, KeySource::Generate(_)) && key_path.exists() {
            let problem = "it exists, and a key is never overwritten; move it away, or choose another `--out`";
            return Err(Error::file(&key_path, problem));
        }
        check_replaceable(&chain_path)?;

        let issuer = self.current_issuer()?;
        let end = issuer
            .above
            .iter()
            .map(Certificate::not_after)
            .fold(issuer.certificate.not_after(), Ord::min);
        if self.now > end || self.revoked_issuers()?.contains_key(&issuer.certificate.serial()) {
            let problem = "this issuing CA has expired or is revoked; if the clock is right, make the next with `qshield ca roll`";
            return Err(Error::file(&issuer.path, problem));
        }
        if self.now < issuer.certificate.not_before() {
            let problem = format!(
                "this issuing CA isn't valid until {}; if the clock is right, make the next with `qshield ca roll`",
                date(issuer.certificate.not_before())
            );
            return Err(Error::file(&issuer.path, problem));
        }
        let warning = (self.now + lifetime > end).then(|| {
            format!(
                "the certificate ends with its issuing CA, at {}; run `qshield ca roll`",
                date(end)
            )
        });

        let authority = self.unlock(&issuer)?;
        let (public_key, private_key) = match key {
            KeySource::Request(request) => (request.key.clone(), None),
            KeySource::Existing(key) => (key.clone(), None),
            KeySource::Generate(algorithm) => {
                let key =
                    SigningKey::generate_for(algorithm.unwrap_or(authority.0.key().algorithm()))?;
                (PublicKey::of(key.public_key())?, Some(key))
            }
        };
        let validity = self.now - BACKDATE..end.min(self.now + lifetime);
        let certificate = authority.certify(&public_key, subject, validity)?;

        let above = IssuerChain {
            certificates: [&[issuer.certificate][..], &issuer.above].concat(),
            root: self.root.clone(),
        };
        // Another CA may have limited the names and the usage.
        for usage in subject.usages.iter().filter(|_| self.is_subordinate()) {
            above.verify(&certificate, Some(*usage), self.now).map_err(|why| {
                Error::file(
                    &issuer.path,
                    format_args!(
                        "its chain doesn't allow such a certificate, so none was issued: {why}"
                    ),
                )
            })?;
        }
        let chain = [&certificate]
            .into_iter()
            .chain(&above.certificates)
            .map(Certificate::to_pem)
            .collect::<Result<String, _>>()?;
        let secret = private_key.as_ref().map(key_pem).transpose()?;
        let staged = secret.map(|key| StagedPair::new((&key_path, &key), (&chain_path, &chain)));
        let staged = staged.transpose()?;
        files::write_new(&self.issued_path(&certificate.serial()), &certificate.to_pem()?)?;
        staged.map_or_else(|| files::write_public(&chain_path, &chain), StagedPair::commit)?;
        let key_path = private_key.map(|_| key_path);
        Ok(Issued { certificate, chain_path, key_path, warnings: Vec::from_iter(warning) })
    }
}

/// A renewal replaces a leaf's chain. Anything else under that name would be lost.
pub(super) fn check_replaceable(path: &Path) -> Result<(), Error> {
    if !files::folder_of(path).is_dir() {
        return Err(Error::file(
            path,
            "its folder doesn't exist; make it, or choose another `--out`",
        ));
    }
    let is_leafs_chain = || {
        let bytes = files::read(path, crate::MAX_FILE_BYTES).ok()?;
        let first = Certificate::parse_all(&bytes).ok()?.swap_remove(0);
        Some(!first.is_ca() && pem::labels(&bytes).iter().all(|label| label == pem::CERTIFICATE))
    };
    if path.exists() && is_leafs_chain() != Some(true) {
        return Err(Error::file(
            path,
            "it exists and holds more than a leaf's chain; choose another `--out`",
        ));
    }
    Ok(())
}
