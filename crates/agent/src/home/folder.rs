//! `HOME/node`: who a node is, and where its control plane is.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use qshield_base::{distinct, files};
use qshield_fleet::keys::{KeySet, KeyUpdate, RevisionKey};
use qshield_fleet::member::Member;
use qshield_fleet::token::ca_suffix;
use qshield_fleet::{Address, Token, sha256};
use qshield_pki::CertifiedKey;
use serde::{Deserialize, Serialize};

const FORMAT: u32 = 1;
pub(crate) const IDENTITY: &str = "identity.json";
const REPLICAS: &str = "replicas.json";

#[derive(Clone)]
pub(crate) struct NodeHome(PathBuf);

/// What enrolment fixed. Only the fleet's root key can change its keys later, and nothing else changes.
#[derive(Clone, Deserialize, Serialize)]
pub(crate) struct Identity {
    pub(crate) member: Member,
    pub(crate) addresses: Vec<Address>,
    #[serde(with = "qshield_fleet::base64")]
    pub(crate) revision_key: Vec<u8>,
    /// A digest of the invite's secret.
    pub(crate) invite: String,
    /// As PEM.
    pub(crate) control_roots: String,
    /// The latest. Absent until the fleet has a root key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) key_set: Option<KeySet>,
}

impl Identity {
    pub(crate) fn came_from(&self, token: &Token) -> bool {
        self.invite == sha256(&*token.secret)
    }

    /// One for each generation of the fleet's keys that it knows of.
    pub(crate) fn revision_keys(&self) -> Vec<RevisionKey> {
        self.key_set.as_ref().map_or_else(
            || vec![RevisionKey(self.revision_key.clone())],
            |set| set.revision_keys.clone(),
        )
    }

    pub(crate) fn generation(&self) -> u32 {
        self.key_set.as_ref().map_or(1, KeySet::generation)
    }

    /// Of the CA that issued it.
    pub(crate) fn generation_of(&self, credential: &CertifiedKey) -> u32 {
        let Some(set) = &self.key_set else { return 1 };
        let issuer = credential.root_name();
        set.revision_keys
            .iter()
            .zip(1..)
            .find_map(|(key, generation)| {
                issuer.ends_with(&ca_suffix(&key.0)).then_some(generation)
            })
            .unwrap_or(1)
    }

    /// Absent unless the update takes it further.
    pub(crate) fn updated(&self, update: &KeyUpdate) -> Option<Self> {
        let set = update.follow(self.key_set.as_ref(), &self.revision_key)?;
        Some(Self {
            key_set: Some(set),
            control_roots: update.control_roots.clone(),
            ..self.clone()
        })
    }
}

impl NodeHome {
    pub(crate) fn of(home: &Path) -> Self {
        Self(home.join("node"))
    }

    /// A folder that can't be looked at counts, or the node would start as a gateway open to all.
    pub(crate) fn exists(&self) -> bool {
        let is_absent = |path: &Path| {
            use std::io::ErrorKind::{NotADirectory, NotFound};
            path.symlink_metadata()
                .is_err_and(|error| matches!(error.kind(), NotFound | NotADirectory))
        };
        !is_absent(&self.0)
    }

    /// The lock file says so, since it is outside the folder and outlasts its loss.
    pub(crate) fn has_existed(&self) -> bool {
        self.lock_path().metadata().is_ok_and(|file| file.len() > 0)
    }

    /// Call it with the lock held.
    pub(crate) fn mark_as_enrolled(&self) -> Result<()> {
        if !self.has_existed() {
            let path = self.lock_path();
            fs::write(&path, "enrolled\n").with_context(|| path.display().to_string())?;
        }
        Ok(())
    }

    pub(crate) fn check_exists(&self) -> Result<()> {
        ensure!(
            self.exists(),
            "{} is missing, and this home was a node; restore that folder, or give --join with a new \
             invite, or delete {} to run outside the fleet",
            self.0.display(),
            self.lock_path().display()
        );
        Ok(())
    }

    /// Following the old control plane in silence would leave the node outside the new one's policies.
    pub(crate) fn check_same_fleet(&self, identity: &Identity, token: &Token) -> Result<()> {
        let (name, folder) = (&identity.member.name, self.0.display());
        ensure!(
            identity
                .revision_keys()
                .iter()
                .any(|key| key.0 == token.revision_key || Some(key) == token.first_key.as_ref()),
            "the invite is from another control plane than the one that enrolled this home as {name}. To \
             move the node, run `qshield control remove {name}` at the old control plane if it still \
             exists, delete {folder}, and run this again. To stay in the old fleet, leave the invite out"
        );
        Ok(())
    }

    pub(crate) fn damaged_revision(&self) -> String {
        format!("the stored revision in {} is damaged", self.0.display())
    }

    fn lock_path(&self) -> PathBuf {
        self.0.with_extension("lock")
    }

    pub(crate) fn path(&self, name: &str) -> PathBuf {
        self.0.join(name)
    }

    pub(crate) fn lock(&self) -> Result<File> {
        let (home, path) = (files::folder_of(&self.0), self.lock_path());
        files::make_folder(home)?;
        let file = File::options()
            .append(true)
            .create(true)
            .open(&path)
            .with_context(|| path.display().to_string())?;
        file.try_lock().map(|()| file).map_err(|_| {
            anyhow!(
                "{}: another process is this home's node; give each node its own --home, or put \
                 the listeners in one file for `qshield run`",
                home.display()
            )
        })
    }

    /// Where an enrolment is put together, so that the real folder appears whole.
    pub(crate) fn staging(&self) -> Result<Self> {
        let staging = Self(self.0.with_extension("new"));
        files::make_folder(&staging.0)?;
        files::mark_format(&staging.0, FORMAT)?;
        Ok(staging)
    }

    pub(crate) fn replace_with(&self, staging: &Self) -> Result<()> {
        let replace = || {
            if self.exists() {
                fs::remove_dir_all(&self.0)?;
            }
            fs::rename(&staging.0, &self.0)?;
            File::open(files::folder_of(&self.0))?.sync_all()
        };
        replace().with_context(|| self.0.display().to_string())
    }

    pub(crate) fn identity(&self) -> Result<Identity> {
        self.check_exists()?;
        files::check_format(&self.0, FORMAT)?;
        let path = self.path(IDENTITY);
        let read = || anyhow::Ok(serde_json::from_slice(&files::read(&path, 1 << 20)?)?);
        read().with_context(|| {
            format!(
                "{} is damaged; restore it, or remove the node and this folder and invite it again",
                self.0.display()
            )
        })
    }

    pub(crate) fn store_identity(&self, identity: &Identity) -> Result<()> {
        Ok(files::write_public(&self.path(IDENTITY), &serde_json::to_string_pretty(identity)?)?)
    }

    /// The replicas last reported by the control plane, and those in the invite.
    pub(crate) fn replicas(&self, identity: &Identity) -> Vec<Address> {
        let bytes = files::read(&self.path(REPLICAS), 1 << 20).unwrap_or_default();
        let heard: Vec<Address> = serde_json::from_slice(&bytes).unwrap_or_default();
        distinct(identity.addresses.iter().cloned().chain(heard))
    }

    pub(crate) fn store_replicas(&self, addresses: &[Address]) -> Result<()> {
        Ok(files::write_public(&self.path(REPLICAS), &serde_json::to_string(addresses)?)?)
    }
}
