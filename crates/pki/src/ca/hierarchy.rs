//! The root and the issuing CAs: making them, and finding their keys.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use qshield_base::files;
use qshield_crypto::Algorithm;

use super::records::files_in;
use super::{
    CRLS, CRLS_DUE, Ca, ISSUED, ISSUING, REVOKED, ROOT_CERTIFICATE, ROOT_CRL, ROOT_KEY,
    SUBORDINATE, UNFINISHED,
};
use crate::issue::authority::random;
use crate::key::file::KeyFile;
use crate::{
    Authority, BACKDATE, Certificate, CertifiedKey, Crl, Error, KeyStorage, PassphraseSource,
    Pkcs11Uri, Reason, Serial, Signer,
};

const ROOT_SUFFIX: &str = " Root CA";
pub(super) const ISSUER_INFIX: &str = " Issuing CA ";

/// What `init` makes.
pub struct Plan {
    /// The start of each CA's name; one with a random part if not given.
    pub name: Option<String>,
    pub root_algorithm: &'static Algorithm,
    pub root_lifetime: Duration,
    pub root_storage: KeyStorage,
    pub issuer: IssuerPlan,
}

/// A new issuing CA. What isn't given is as for the last one.
pub struct IssuerPlan {
    pub algorithm: Option<&'static Algorithm>,
    pub lifetime: Duration,
    pub key: Option<Pkcs11Uri>,
}

/// Where the root's key is, if not in the folder, and how to get its passphrase if it has one.
pub struct RootKey {
    pub location: Option<PathBuf>,
    pub passphrase: PassphraseSource,
}

/// An issuing CA. The one with the highest number signs new certificates.
pub(super) struct Issuer {
    pub(super) certificate: Certificate,
    /// Between it and the root.
    pub(super) above: Vec<Certificate>,
    pub(super) path: PathBuf,
}

impl Ca {
    /// Makes a new CA, with its root's key in the folder. It starts again over an unfinished one.
    pub fn init(
        folder: &Path,
        plan: &Plan,
        passphrase: PassphraseSource,
        now: SystemTime,
    ) -> Result<Self, Error> {
        let _lock = claim_folder(folder)?;
        let (name, validity) =
            (plan.name()? + ROOT_SUFFIX, now - BACKDATE..now + plan.root_lifetime);
        let root = Authority::with_key(
            None,
            plan.root_storage.make_key(plan.root_algorithm)?,
            &name,
            1,
            validity,
        )?;
        let key = plan.root_storage.text_of(root.0.key())?;
        let issuer_key = plan.first_key(&passphrase)?;
        let ca = Self {
            folder: folder.to_owned(),
            root: root.certificate().clone(),
            now,
            passphrase,
            _lock,
        };
        begin_folder(folder)?;
        files::write_secret(&ca.path(ROOT_KEY), &key)?;
        files::write_new(&ca.root_path(), &ca.root.to_pem()?)?;
        ca.write_root_crl(&root, &BTreeMap::new(), None)?;
        ca.add_issuer(&root, issuer_key, 1, plan.issuer.lifetime)?;
        files::remove(&ca.path(UNFINISHED))?;
        Ok(ca)
    }

    /// Adds an issuing CA. What earlier ones signed stays good, and they go on signing their CRLs
    /// until they expire.
    pub fn roll(&self, plan: &IssuerPlan, root_key: &RootKey) -> Result<(), Error> {
        let root = self.unlock_root(root_key)?;
        self.root.check_dates(self.now).map_err(|why| Error::file(&self.root_path(), why))?;
        let (key, number) = self.next_key(plan)?;
        self.add_issuer(&root, key, number, plan.lifetime)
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
        let read = |path: PathBuf| {
            let mut above = Certificate::load_all(&path)?;
            Ok(Issuer { certificate: above.remove(0), above, path })
        };
        self.numbered("crt")?.into_values().map(read).collect()
    }

    pub(super) fn current_issuer(&self) -> Result<Issuer, Error> {
        let missing =
            || Error::file(&self.path(ISSUING), "no issuing CA is left; restore it from a backup");
        self.issuers()?.pop().ok_or_else(missing)
    }

    pub(super) fn unlock(&self, issuer: &Issuer) -> Result<Authority, Error> {
        CertifiedKey::unlock(&issuer.path, &issuer.path.with_extension("key"), &self.passphrase)
            .map(Authority)
    }

    pub(super) fn unlock_root(&self, source: &RootKey) -> Result<Authority, Error> {
        let location = source.location.clone().unwrap_or_else(|| self.root_key_path());
        if self.is_subordinate() {
            return Err(Error::file(
                &self.root_path(),
                "this needs the root's key, which another CA has; ask that CA",
            ));
        } else if !Pkcs11Uri::is(&location) && !location.exists() {
            return Err(Error::file(
                &location,
                "this needs the root's key, which isn't here; name its file with `--root-key`",
            ));
        }
        CertifiedKey::unlock(&self.root_path(), &location, &source.passphrase).map(Authority)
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

    /// The next issuing CA's key, and its number.
    pub(super) fn next_key(&self, plan: &IssuerPlan) -> Result<(NewKey, u32), Error> {
        // A key with no certificate is left by a roll that was cut short, and keeps its number.
        let taken = self.numbered("key")?.into_keys().chain(self.numbered("crt")?.into_keys());
        let number = taken.max().unwrap_or(0).saturating_add(1);
        let last = self.current_issuer()?;
        let algorithm =
            last.certificate.key_algorithm().map_err(|why| Error::file(&last.path, why))?;
        // Its file shows how keys are kept. The key itself may have expired with a token that is gone.
        let last_file = last.path.with_extension("key");
        let kept = (plan.key.is_none() && last_file.exists())
            .then(|| KeyFile::read(&last_file, &self.passphrase));
        let token = match kept.transpose()? {
            Some(KeyFile::Token(uri)) => Some(uri),
            _ => None,
        };
        let key = plan.make_key(algorithm, token, number, &self.passphrase)?;
        if self
            .issuers()?
            .iter()
            .any(|one| one.certificate.public_key().bytes() == key.signer.public_key().as_bytes())
        {
            return Err(Error::Token(
                "an earlier issuing CA has that key; give `--key` a new `object`".to_owned(),
            ));
        }
        Ok((key, number))
    }

    fn add_issuer(
        &self,
        root: &Authority,
        key: NewKey,
        number: u32,
        lifetime: Duration,
    ) -> Result<(), Error> {
        if key.signer.public_key() == root.0.key().public_key() {
            return Err(Error::Token(
                "that is the root's key; give `--key` another `object`".to_owned(),
            ));
        }
        let root_name = self.root.common_name().unwrap_or_default();
        let name = format!("{}{ISSUER_INFIX}{number}", root_name.trim_end_matches(ROOT_SUFFIX));
        let validity = self.now - BACKDATE..self.root.not_after().min(self.now + lifetime);
        let issuer = Authority::with_key(Some(root), key.signer, &name, 0, validity)?;
        let path = self.path(ISSUING).join(format!("{number}.crt"));
        files::write_secret(&path.with_extension("key"), &key.text)?;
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

/// A key, and the text of its file.
pub(super) struct NewKey {
    pub(super) signer: Signer,
    pub(super) text: zeroize::Zeroizing<String>,
}

impl Plan {
    pub(super) fn first_key(&self, passphrase: &PassphraseSource) -> Result<NewKey, Error> {
        self.issuer.make_key(&qshield_crypto::algorithm::ML_DSA_65, None, 1, passphrase)
    }

    pub(super) fn name(&self) -> Result<String, Error> {
        // Trust stores confuse roots that share a name.
        self.name.clone().map_or_else(|| Ok(format!("qshield {}", hex::encode(random::<4>()?))), Ok)
    }
}

impl IssuerPlan {
    /// It is kept as safely as the last: on its token, or under its passphrase.
    pub(super) fn make_key(
        &self,
        usual: &'static Algorithm,
        last_token: Option<Pkcs11Uri>,
        number: u32,
        passphrase: &PassphraseSource,
    ) -> Result<NewKey, Error> {
        let label = format!("qshield-issuing-ca-{number}-{}", hex::encode(random::<4>()?));
        let storage = match self.key.clone().or_else(|| Some(last_token?.with_label(&label))) {
            Some(uri) => KeyStorage::Token(uri.into(), passphrase.clone()),
            None => {
                KeyStorage::File(passphrase.for_new_key().map_err(qshield_crypto::Error::Refused)?)
            }
        };

        let signer = storage.make_key(self.algorithm.unwrap_or(usual))?;
        Ok(NewKey { text: storage.text_of(&signer)?, signer })
    }
}

/// Locks a folder that has no CA, or one that was never finished.
pub(super) fn claim_folder(folder: &Path) -> Result<File, Error> {
    let lock = files::make_and_lock(folder)?;
    let own = [ROOT_CERTIFICATE, ROOT_KEY, ROOT_CRL, CRLS, CRLS_DUE, SUBORDINATE, "format"]
        .map(|name| folder.join(name));
    let folders = [ISSUING, ISSUED, REVOKED].map(|name| folder.join(name));
    if folder.join(UNFINISHED).exists() {
        let first_issuer = ["1.crt", "1.csr", "1.key"].map(|name| folder.join(ISSUING).join(name));
        own.iter().chain(&first_issuer).try_for_each(|path| files::remove(path))?;
    } else if let Some(taken) = own.iter().chain(&folders).find(|path| path.exists()) {
        return Err(Error::file(
            taken,
            "it exists, and a CA is never overwritten; choose another folder",
        ));
    }
    Ok(lock)
}

pub(super) fn begin_folder(folder: &Path) -> Result<(), Error> {
    files::write_public(&folder.join(UNFINISHED), "")?;
    files::mark_format(folder, super::FORMAT)?;
    [ISSUING, ISSUED, REVOKED]
        .iter()
        .try_for_each(|name| Ok(files::make_folder(&folder.join(name))?))
}
