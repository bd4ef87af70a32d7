//! `acme/` in the CA's folder: binding keys, accounts, and who ordered each certificate.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use qshield_base::files::{self, FileError};
use qshield_pki::{Fingerprint, Serial, random};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::jws::Jwk;
use super::names::PermittedName;
use crate::protocol::encode;

const FORMAT: u32 = 1;
const MAX_FILE_BYTES: u64 = 1 << 20;
const KEYS: &str = "keys";
const ACCOUNTS: &str = "accounts";
const ISSUED: &str = "issued";

pub struct Folder(PathBuf);

/// A binding key's ID. It is safe as a file's name.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(transparent)]
pub struct KeyName(String);

/// A key for external account binding. Any number of hosts may share one.
#[derive(Deserialize, Serialize)]
pub struct BindingKey {
    /// In base64url, as clients take it.
    pub secret: Zeroizing<String>,
    /// Narrows the server's list, unless it is empty.
    pub allow: Vec<PermittedName>,
}

#[derive(Clone, Deserialize, Serialize)]
pub(super) struct Account {
    pub(super) jwk: Jwk,
    pub(super) key_name: KeyName,
    /// So that a new key under an old name revives none of its accounts.
    pub(super) key_digest: String,
    pub(super) contact: Vec<String>,
    pub(super) is_deactivated: bool,
}

#[derive(Deserialize, Serialize)]
pub(super) struct Issuance {
    pub(super) account: String,
    pub(super) chain: String,
}

impl Folder {
    /// The caller has checked that `ca` holds a CA.
    pub fn open(ca: &Path) -> Result<Self> {
        let folder = Self(ca.join("acme"));
        files::check_format(&folder.0, FORMAT)?;
        [KEYS, ACCOUNTS, ISSUED]
            .iter()
            .try_for_each(|part| files::make_folder(&folder.0.join(part)))?;
        files::mark_format(&folder.0, FORMAT)?;
        Ok(folder)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn add_key(&self, name: &KeyName, allow: Vec<PermittedName>) -> Result<BindingKey> {
        let path = self.file(KEYS, &name.0);
        ensure!(
            !path.exists(),
            "there is already a key named {name}; choose another name, or remove it first"
        );
        let key = BindingKey { secret: encode(Zeroizing::new(random::<32>()?)).into(), allow };
        files::write_secret(&path, &*Zeroizing::new(serde_json::to_vec(&key)?))?;
        Ok(key)
    }

    pub fn remove_key(&self, name: &KeyName) -> Result<()> {
        let path = self.file(KEYS, &name.0);
        ensure!(path.exists(), "there is no key named {name}; see `qshield ca acme list-keys`");
        Ok(files::remove(&path)?)
    }

    /// Each with its number of accounts.
    pub fn keys(&self) -> Result<Vec<(String, BindingKey, usize)>> {
        let accounts = self.accounts()?;
        let with_count = |(name, key): (String, BindingKey)| {
            let digest = key.digest();
            (name, key, accounts.iter().filter(|(_, one)| one.key_digest == digest).count())
        };
        Ok(self.all(KEYS)?.into_iter().map(with_count).collect())
    }

    /// Read for each request, so that adding or removing one takes no restart.
    pub(super) fn key(&self, name: &KeyName) -> Result<Option<BindingKey>> {
        read(&self.file(KEYS, &name.0))
    }

    pub(super) fn accounts(&self) -> Result<Vec<(String, Account)>> {
        self.all(ACCOUNTS)
    }

    pub(super) fn keep_account(&self, id: &str, account: &Account) -> Result<()> {
        Ok(files::replace_secret(&self.file(ACCOUNTS, id), &serde_json::to_vec(account)?)?)
    }

    pub(super) fn issuance(&self, serial: &Serial) -> Result<Option<Issuance>> {
        read(&self.file(ISSUED, &serial.to_string()))
    }

    pub(super) fn keep_issuance(&self, serial: &Serial, issuance: &Issuance) -> Result<()> {
        Ok(files::write_new(
            &self.file(ISSUED, &serial.to_string()),
            &serde_json::to_string(issuance)?,
        )?)
    }

    /// Orders and nonces are in memory, so a folder has one server.
    pub(super) fn lock_for_serving(&self) -> Result<File> {
        let path = self.0.join(ACCOUNTS);
        let lock = File::open(&path).map_err(|why| files::unreadable(&path, &why))?;
        lock.try_lock().with_context(|| {
            format!("{}: can't lock it; stop the other `qshield ca acme serve`", self.0.display())
        })?;
        Ok(lock)
    }

    fn file(&self, part: &str, name: &str) -> PathBuf {
        self.0.join(part).join(format!("{name}.json"))
    }

    fn all<T: DeserializeOwned>(&self, part: &str) -> Result<Vec<(String, T)>> {
        let folder = self.0.join(part);
        let mut found = Vec::new();
        for entry in fs::read_dir(&folder).map_err(|why| files::unreadable(&folder, &why))? {
            let entry = entry?;
            if let Some(name) = entry.file_name().to_string_lossy().strip_suffix(".json") {
                found.extend(read(&entry.path())?.map(|item| (name.to_owned(), item)));
            }
        }
        found.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(found)
    }
}

fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>> {
    if !path.try_exists().map_err(|why| files::unreadable(path, &why))? {
        return Ok(None);
    }
    // The parser's own message could quote a key.
    let parsed = serde_json::from_slice(&files::read(path, MAX_FILE_BYTES)?);
    Ok(Some(parsed.map_err(|_| FileError::new(path, "it is damaged; restore it, or delete it"))?))
}

impl BindingKey {
    pub(super) fn digest(&self) -> String {
        hex::encode(Fingerprint::of(self.secret.as_bytes()).0)
    }
}

impl FromStr for KeyName {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let label = text.parse::<qshield_pki::Label>().map(|label| Self(label.to_string()));
        label.map_err(|_| "use up to 64 letters, digits, dots, hyphens and underscores, a letter or digit first")
    }
}

impl std::fmt::Display for KeyName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}
