//! `HOME/acme`, with a folder for each directory, and in it one for each name.

use std::fs::{self, File, TryLockError};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use instant_acme::AccountCredentials;
use qshield_base::files::{self, FileError};
use qshield_fetch::Url;
use qshield_pki::{Certificate, CertifiedKey, Fingerprint, SubjectName};
use rcgen::{CertificateParams, CustomExtension, KeyPair};
use zeroize::Zeroizing;

use crate::protocol::lifetime;

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;

#[derive(Clone, PartialEq)]
pub(super) struct Store {
    top: PathBuf,
    account: PathBuf,
    folder: PathBuf,
}

/// The certificate that is stored.
#[derive(Clone, PartialEq)]
pub(super) struct Held {
    pub(super) leaf: Certificate,
    pub(super) lifetime: Range<SystemTime>,
}

/// What a validator expects to find: a token, a dot, and the account key's thumbprint.
pub struct PendingChallenge(String);

/// Withdraws a challenge when dropped.
pub(super) struct Published(PathBuf);

impl Store {
    pub(super) fn new(home: &Path, directory: &Url, name: &SubjectName) -> Self {
        let id = Fingerprint::of(directory.to_string().as_bytes());
        let top = home.join("acme");
        let of_ca =
            top.join(format!("{:.64}-{}", directory.host.to_str(), hex::encode(&id.0[..8])));
        Self {
            top,
            account: of_ca.join("account.json"),
            folder: of_ca.join("names").join(name.to_string()),
        }
    }

    /// A file system can hang, and the gateway's workers mustn't.
    pub(super) async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Self) -> T + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        Ok(tokio::task::spawn_blocking(move || work(&store)).await?)
    }

    pub(super) fn prepare(&self) -> Result<(), FileError> {
        files::make_folder(&self.folder)?;
        files::mark_format(&self.top, FORMAT)
    }

    /// Absent while another process is ordering this name.
    pub(super) fn try_lock(&self) -> Result<Option<File>> {
        self.prepare()?;
        let folder =
            File::open(&self.folder).map_err(|why| files::unreadable(&self.folder, &why))?;
        match folder.try_lock() {
            Ok(()) => Ok(Some(folder)),
            Err(TryLockError::WouldBlock) => Ok(None),
            Err(why) => {
                Err(FileError::new(&self.folder, format_args!("can't lock it: {why}")).into())
            }
        }
    }

    pub(super) fn certificate_path(&self) -> PathBuf {
        self.folder.join("certificate.pem")
    }

    /// Absent if it is missing or damaged, since either way the cure is a new one.
    pub(super) fn held(&self) -> Option<Held> {
        let path = self.certificate_path();
        let chain = CertifiedKey::load(&path, &path).ok()?;
        let mut lifetime = lifetime(chain.leaf(), path.metadata().ok()?.modified().ok()?);
        lifetime.end = chain.not_after();
        Some(Held { leaf: chain.leaf().clone(), lifetime })
    }

    pub(super) fn account(&self) -> Result<Option<AccountCredentials>> {
        if !self.account.exists() {
            return Ok(None);
        }
        // The parser's own message could quote the key.
        let damaged = "it is damaged; restore it, or delete it to make a new account";
        let parsed = serde_json::from_slice(&files::read(&self.account, MAX_FILE_BYTES)?);
        Ok(parsed.map_err(|_| FileError::new(&self.account, damaged))?)
    }

    pub(super) fn keep_account(&self, account: &AccountCredentials) -> Result<()> {
        self.prepare()?;
        Ok(files::replace_secret(&self.account, &*Zeroizing::new(serde_json::to_vec(account)?))?)
    }

    /// Puts it aside, unless another name's task has already replaced the one at this URL.
    pub(super) fn retire_account(&self, url: &str) -> Result<()> {
        if serde_json::to_value(self.account()?)?["id"] != url {
            return Ok(());
        }
        let renamed = fs::rename(&self.account, self.account.with_extension("json.old"));
        renamed.with_context(|| format!("{}: can't rename it", self.account.display()))
    }

    pub(super) fn publish(&self, key_authorization: &str) -> Result<Published, FileError> {
        let path = self.folder.join("challenge");
        files::write_public(&path, key_authorization).map(|()| Published(path))
    }

    pub(super) fn challenge(&self) -> Option<PendingChallenge> {
        let text = files::read_text(&self.folder.join("challenge"), MAX_FILE_BYTES).ok()?;
        Some(PendingChallenge(text.to_string()))
    }
}

impl PendingChallenge {
    /// The body that answers HTTP-01, if this is its token.
    pub fn for_token(self, token: &str) -> Option<String> {
        (self.0.split_once('.')?.0 == token).then_some(self.0)
    }

    /// The certificate that answers TLS-ALPN-01 and its throwaway key, both as DER.
    pub fn certificate(&self, name: &SubjectName) -> Result<(Vec<u8>, Vec<u8>)> {
        let mut parameters = CertificateParams::new([name.to_string()])?;
        let digest = Fingerprint::of(self.0.as_bytes());
        parameters.custom_extensions.push(CustomExtension::new_acme_identifier(&digest.0));
        let key = KeyPair::generate()?;
        Ok((parameters.self_signed(&key)?.der().to_vec(), key.serialize_der()))
    }
}

impl Drop for Published {
    fn drop(&mut self) {
        // One that stays is harmless, and the next order replaces it.
        let _ = fs::remove_file(&self.0);
    }
}
