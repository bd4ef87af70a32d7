//! The root and the issuing CAs: making them, and finding their keys.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use qshield_base::files;
use qshield_crypto::{Algorithm, Encoding, SigningKey};
use zeroize::Zeroizing;

use super::records::files_in;
use super::{
    CRLS, CRLS_DUE, Ca, ISSUED, ISSUING, REVOKED, ROOT_CERTIFICATE, ROOT_CRL, ROOT_KEY, UNFINISHED,
    first_certificate,
};
use crate::issue::authority::random;
use crate::issue::certified_key::key_pem;
use crate::x509::pem;
use crate::{Authority, BACKDATE, Certificate, CertifiedKey, Crl, Error, Reason, Serial};

const ROOT_SUFFIX: &str = " Root CA";

/// What `init` makes.
pub struct Plan {
    /// The start of each CA's name; one with a random part if not given.
    pub name: Option<String>,
    pub root_algorithm: &'static Algorithm,
    pub root_lifetime: Duration,
    pub algorithm: &'static Algorithm,
    pub lifetime: Duration,
    pub passphrase: Option<Passphrase>,
}

pub type Passphrase = Zeroizing<String>;

/// Where the root's key is, if not in the folder, and how to get its passphrase if it has one.
pub struct RootKey<'a> {
    pub path: Option<&'a Path>,
    pub passphrase: &'a dyn Fn() -> Result<Passphrase, String>,
}

/// An issuing CA. The one with the highest number signs new certificates.
pub(super) struct Issuer {
    pub(super) certificate: Certificate,
    pub(super) path: PathBuf,
}

impl Ca {
    /// Makes a new CA, with its root's key in the folder. It starts again over an unfinished one.
    pub fn init(folder: &Path, plan: &Plan, now: SystemTime) -> Result<Self, Error> {
        let _lock = files::make_and_lock(folder)?;
        let own = [ROOT_CERTIFICATE, ROOT_KEY, ROOT_CRL, CRLS, CRLS_DUE, "format"]
            .map(|name| folder.join(name));
        let folders = [ISSUING, ISSUED, REVOKED].map(|name| folder.join(name));
        if folder.join(UNFINISHED).exists() {
            let first_issuer = ["1.crt", "1.key"].map(|name| folder.join(ISSUING).join(name));
            own.iter().chain(&first_issuer).try_for_each(|path| files::remove(path))?;
        } else if let Some(taken) = own.iter().chain(&folders).find(|path| path.exists()) {
            return Err(Error::file(
                taken,
                "it exists, and a CA is never overwritten; choose another folder",
            ));
        }

        let name = match &plan.name {
            Some(name) => name.clone(),
            // Trust stores confuse roots that share a name.
            None => format!("qshield {}", hex::encode(random::<4>()?)),
        };
        let validity = now - BACKDATE..now + plan.root_lifetime;
        let root = Authority::new(None, plan.root_algorithm, &(name + ROOT_SUFFIX), 1, validity)?;
        let key = match &plan.passphrase {
            None => key_pem(root.0.key())?,
            Some(passphrase) => {
                let der = root.0.key().export_with_passphrase(Encoding::Der, passphrase)?;
                pem::encode(pem::ENCRYPTED_KEY, &der)?.into()
            }
        };

        let ca = Self { folder: folder.to_owned(), root: root.certificate().clone(), now, _lock };
        files::write_public(&ca.path(UNFINISHED), "")?;
        files::mark_format(folder, super::FORMAT)?;
        folders.iter().try_for_each(|folder| files::make_folder(folder))?;
        files::write_secret(&ca.path(ROOT_KEY), &key)?;
        files::write_new(&ca.root_path(), &ca.root.to_pem()?)?;
        ca.write_root_crl(&root, &BTreeMap::new(), None)?;
        ca.add_issuer(&root, plan.algorithm, plan.lifetime)?;
        files::remove(&ca.path(UNFINISHED))?;
        Ok(ca)
    }

    /// Adds an issuing CA, of the last one's algorithm unless given another. What earlier ones
    /// signed stays good, and they go on signing their CRLs until they expire.
    pub fn roll(
        &self,
        algorithm: Option<&'static Algorithm>,
        lifetime: Duration,
        root_key: &RootKey<'_>,
    ) -> Result<(), Error> {
        let last = self.current_issuer()?;
        let inherited =
            || last.certificate.key_algorithm().map_err(|why| Error::file(&last.path, why));
        self.add_issuer(
            &self.unlock_root(root_key)?,
            algorithm.map_or_else(inherited, Ok)?,
            lifetime,
        )
    }

    /// The certificate that signs new ones, and its file.
    pub fn issuing_ca(&self) -> Result<(Certificate, PathBuf), Error> {
        self.current_issuer().map(|issuer| (issuer.certificate, issuer.path))
    }

    pub fn root_key_path(&self) -> PathBuf {
        self.path(ROOT_KEY)
    }

    /// Oldest first.
    pub(super) fn issuers(&self) -> Result<Vec<Issuer>, Error> {
        let read =
            |(_, path): (u32, PathBuf)| Ok(Issuer { certificate: first_certificate(&path)?, path });
        self.numbered("crt")?.into_iter().map(read).collect()
    }

    pub(super) fn current_issuer(&self) -> Result<Issuer, Error> {
        let missing =
            || Error::file(&self.path(ISSUING), "no issuing CA is left; restore it from a backup");
        self.issuers()?.pop().ok_or_else(missing)
    }

    pub(super) fn unlock_root(&self, source: &RootKey<'_>) -> Result<Authority, Error> {
        let path = source.path.map_or_else(|| self.root_key_path(), Path::to_owned);
        if !path.exists() {
            return Err(Error::file(
                &path,
                "this needs the root's key, which isn't here; name its file with `--root-key`",
            ));
        }
        let bytes = files::read(&path, crate::MAX_FILE_BYTES)?;
        let read = || -> Result<SigningKey, String> {
            match pem::find_key(&bytes)? {
                (der, true) => SigningKey::import_with_passphrase(&der, &(source.passphrase)()?),
                (der, false) => SigningKey::from_der(&der),
            }
            .map_err(|error| error.to_string())
        };
        let key = read().map_err(|problem| Error::file(&path, problem))?;
        CertifiedKey::pair(vec![self.root.clone()], &self.root_path(), key, &path).map(Authority)
    }

    /// It lasts as long as the root, so that the root's key can stay offline.
    pub(super) fn write_root_crl(
        &self,
        root: &Authority,
        revoked: &BTreeMap<Serial, (SystemTime, Option<Reason>)>,
        previous: Option<&Crl>,
    ) -> Result<(), Error> {
        let crl = Crl::sign(
            root.certificate(),
            root.credential().key(),
            revoked,
            self.now..self.root.not_after(),
            previous,
        )?;
        Ok(files::write_public(&self.path(ROOT_CRL), &crl.to_pem()?)?)
    }

    fn add_issuer(
        &self,
        root: &Authority,
        algorithm: &'static Algorithm,
        lifetime: Duration,
    ) -> Result<(), Error> {
        self.root.check_dates(self.now).map_err(|why| Error::file(&self.root_path(), why))?;
        // A key with no certificate is left by a roll that was cut short, and keeps its number.
        let taken = self.numbered("key")?.into_keys().chain(self.numbered("crt")?.into_keys());
        let number = taken.max().unwrap_or(0).saturating_add(1);
        let root_name = self.root.common_name().unwrap_or_default();
        let name = format!("{} Issuing CA {number}", root_name.trim_end_matches(ROOT_SUFFIX));
        let validity = self.now - BACKDATE..self.root.not_after().min(self.now + lifetime);
        let issuer = Authority::new(Some(root), algorithm, &name, 0, validity)?;

        let path = self.path(ISSUING).join(format!("{number}.crt"));
        files::write_secret(&path.with_extension("key"), &key_pem(issuer.0.key())?)?;
        let added =
            self.change_crls(|| Ok(files::write_new(&path, &issuer.certificate().to_pem()?)?));
        if added.is_err() && !path.exists() {
            let _ = files::remove(&path.with_extension("key"));
        }
        added
    }

    fn numbered(&self, extension: &str) -> Result<BTreeMap<u32, PathBuf>, Error> {
        files_in(&self.path(ISSUING), extension)
    }
}

impl Issuer {
    pub(super) fn unlock(&self) -> Result<Authority, Error> {
        CertifiedKey::load(&self.path, &self.path.with_extension("key")).map(Authority)
    }
}
