//! `HOME/control`: the key folder, the database, and what one replica keeps for itself.

pub(crate) mod key_folder;
pub(crate) mod keys;
pub(crate) mod new_keys;
pub(crate) mod shared_keys;

use std::collections::BTreeMap;
use std::fs::File;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use qshield_base::files;
use qshield_crypto::Algorithm;
use qshield_fleet::Address;
use qshield_fleet::clock::Millis;
use qshield_fleet::node::messages::Directive;
use qshield_net::framed;
use qshield_pki::{CertifiedKey, PassphraseSource, Request, Signer, TrustStore};

use self::key_folder::KeyFolder;
use self::new_keys::NextKeys;

/// Each revoked token's seal, and when the token expires.
pub(crate) type RevokedTokens = BTreeMap<String, Millis>;

const FORMAT: u32 = 1;
const REVOCATIONS: &str = "revoked-tokens.json";

/// With the passphrase of its keys.
#[derive(Clone)]
pub struct ControlHome(PathBuf, PassphraseSource);

impl ControlHome {
    pub fn of(home: &Path) -> Self {
        Self(home.join("control"), PassphraseSource::default())
    }

    pub fn with_passphrase(self, passphrase: PassphraseSource) -> Self {
        Self(self.0, passphrase)
    }

    pub(crate) fn keys(&self) -> KeyFolder {
        KeyFolder { path: self.0.join("keys"), passphrase: self.1.clone() }
    }

    pub(crate) fn database(&self) -> PathBuf {
        self.0.join("control.db")
    }

    /// What evidence is checked with.
    pub fn public_key(&self) -> PathBuf {
        self.keys().path.join(key_folder::PUBLIC_KEY)
    }

    /// Makes the folder if need be. The lock lasts as long as what this gives.
    pub(crate) fn lock(&self) -> Result<File> {
        files::make_folder(&self.0)?;
        files::mark_format(&self.0, FORMAT)?;
        let lock = File::open(&self.0)?;
        lock.try_lock().map(|()| lock).map_err(|_| {
            anyhow!(
                "{}: a control plane is running here already; a replica needs its own --home",
                self.0.display()
            )
        })
    }

    pub fn check_has_keys(&self) -> Result<()> {
        ensure!(
            self.keys().path.exists(),
            "{}: no control plane has run here; give its --home, or a token from `qshield control grant`",
            files::folder_of(&self.0).display()
        );
        Ok(())
    }

    pub fn administrator(&self) -> Result<(TrustStore, Vec<CertifiedKey>)> {
        self.keys().administrator()
    }

    /// Signs the present keys with a new root key, for the replica in this home to take up.
    pub fn prepare_root(&self, root: &Signer) -> Result<()> {
        self.keys().prepare_root(root)
    }

    /// Whether a command that was cut short has made this generation. The root key never signs one twice.
    pub fn has_prepared(&self, generation: u32) -> Result<bool> {
        Ok(self.keys().pending_set(generation)?.is_some())
    }

    /// Makes the next generation of keys, for the replica in this home to take up.
    pub fn prepare_rotation(&self, next: NextKeys) -> Result<()> {
        self.keys().prepare_rotation(next)
    }

    /// A signing request for the nodes' newest CA of this algorithm, as PEM.
    pub fn ca_request(&self, algorithm: &Algorithm) -> Result<String> {
        self.check_has_keys()?;
        let newest = self.keys().load_generation(self.keys().generation()?)?;
        let ca = newest
            .node_ca(algorithm)
            .with_context(|| format!("the fleet has no {algorithm} CA"))?;
        Ok(Request::sign_for_ca(
            ca.credential().key(),
            &ca.certificate().common_name().unwrap_or_default(),
        )?)
    }

    /// Where the commands in this home find the control plane: this replica first.
    pub fn addresses(&self) -> Result<Vec<Address>> {
        let path = self.0.join("addresses.json");
        serde_json::from_slice(&files::read(&path, 1 << 20)?)
            .with_context(|| path.display().to_string())
    }

    pub(crate) fn store_addresses(&self, addresses: &[Address]) -> Result<()> {
        Ok(files::write_public(&self.0.join("addresses.json"), &serde_json::to_string(addresses)?)?)
    }

    /// Kept outside the database, so that restoring that alone takes no revision back.
    pub(crate) fn last_revision(&self) -> Option<Directive> {
        serde_json::from_slice(
            &files::read(&self.0.join("last-revision.json"), framed::MAX_BYTES as u64).ok()?,
        )
        .ok()
    }

    /// Absent in a new home.
    pub(crate) fn revocations(&self) -> Result<Option<RevokedTokens>> {
        let path = self.0.join(REVOCATIONS);
        let read = || anyhow::Ok(serde_json::from_slice(&std::fs::read(&path)?)?);
        path.try_exists()?.then(read).transpose().with_context(|| {
            format!(
                "{} is damaged; copy it from another replica, or delete it, which may revoke every grant and open invite",
                path.display()
            )
        })
    }

    pub(crate) fn store_revocations(&self, seals: &RevokedTokens) -> Result<()> {
        Ok(files::write_public(&self.0.join(REVOCATIONS), &serde_json::to_string(seals)?)?)
    }

    pub(crate) fn store_last_revision(&self, last: &Directive) -> Result<()> {
        Ok(files::write_public(&self.0.join("last-revision.json"), &serde_json::to_string(last)?)?)
    }
}
