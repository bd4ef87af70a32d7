//! How a replica comes by new keys, and lets go of old ones.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use qshield_crypto::{KemKey, KemPublicKey, algorithm};
use qshield_fleet::base64;
use qshield_fleet::keys::{KeySet, KeyState, Phase};
use qshield_kubernetes::{Cluster, KeysSecret};
use tokio::task::block_in_place;
use tracing::{error, info};
use zeroize::Zeroizing;

use super::{ControlPlane, Settings};
use crate::home::key_folder::{Files, KeyFolder, digest_of};
use crate::home::keys::Keys;
use crate::home::shared_keys;
use crate::store::{Connection, key_sets};

const DELIVERY_CONTEXT: &[u8] = b"qshield key delivery";

/// Where a replica can get the files of a generation that another one began.
pub(crate) struct KeySources<'a> {
    pub(crate) folder: KeyFolder,
    /// Its ID, and the key that it holds in memory.
    pub(crate) delivery: Option<(&'a str, &'a KemKey)>,
    pub(crate) secret: Option<(&'a Cluster, &'a str)>,
}

impl KeySources<'_> {
    /// Follows the database's key sets from `have`, as far as the root key signed them.
    pub(crate) async fn take_up(&self, db: &mut Connection, have: &Keys) -> Result<Keys> {
        let (mut signed_sets, mut last) = (have.signed_sets.clone(), None::<KeySet>);
        for signed in key_sets::after(db, have.version()).await? {
            if let Some(set) =
                signed.verify(last.as_ref().or(have.set.as_ref()), have.newest.revision_key())
            {
                signed_sets.push(signed);
                last = Some(set);
            }
        }
        let advice = format!(
            "copy control/keys from a replica that runs, or from the last backup, to {}",
            self.folder.path.display()
        );
        let set = last.with_context(|| format!("the database has later keys than this replica, and its root key didn't sign them; {advice}"))?;
        let is_here = || {
            self.folder.generation().is_ok_and(|in_use| in_use >= set.generation())
                || self
                    .folder
                    .files_of(set.generation())
                    .is_ok_and(|files| digest_of(&files) == set.files)
        };
        if !is_here() {
            match (self.delivered(db, &set).await?, self.secret().await?) {
                (Some(files), _) => self.folder.store(&files)?,
                (None, Some(secret)) => shared_keys::fetch(&secret, &self.folder)?,
                (None, None) => {}
            }
        }
        ensure!(
            is_here(),
            "the fleet's keys have been rotated to generation {}, which this replica lacks; {advice}",
            set.generation()
        );
        let keys = block_in_place(|| self.folder.load_with(signed_sets, Some(have)))?;
        put_to_use(&self.folder, &keys).map(|()| keys)
    }

    pub(crate) async fn secret(&self) -> Result<Option<KeysSecret>> {
        let Some((cluster, name)) = self.secret else { return Ok(None) };
        cluster.keys_secret(name).await.map(Some)
    }

    /// Nothing in it is believed unless the root key signed its digest.
    async fn delivered(&self, db: &mut Connection, set: &KeySet) -> Result<Option<Files>> {
        let Some((replica, key)) = self.delivery else { return Ok(None) };
        let open = |sealed: String| {
            let json = Zeroizing::new(key.open(&base64::decode(&sealed)?, DELIVERY_CONTEXT).ok()?);
            serde_json::from_slice::<Files>(&json).ok()
        };
        Ok(key_sets::delivery(db, replica)
            .await?
            .and_then(open)
            .filter(|files| digest_of(files) == set.files))
    }
}

fn put_to_use(folder: &KeyFolder, keys: &Keys) -> Result<()> {
    folder.store_sets(keys)?;
    let root = keys.set.as_ref().map(|set| set.root.id()).unwrap_or_default();
    info!(
        "took up generation {} of the fleet's keys, under the root key {root}; back {} up again",
        keys.generation(),
        folder.path.display()
    );
    Ok(())
}

/// For the replica that published this key.
pub(crate) fn encrypt_for(delivery_key: &str, files: &Files) -> Result<String> {
    let key = KemPublicKey::from_bytes(
        &algorithm::X_WING,
        &base64::decode(delivery_key).unwrap_or_default(),
    )?;
    Ok(base64::encode(&key.seal(&Zeroizing::new(serde_json::to_vec(files)?), DELIVERY_CONTEXT)?))
}

impl Settings {
    pub(crate) fn keys_secret(&self) -> Option<&str> {
        self.kubernetes.as_ref()?.keys_secret.as_deref()
    }
}

impl ControlPlane {
    pub(crate) fn keys(&self) -> Arc<Keys> {
        self.keys.lock().clone()
    }

    pub(crate) fn key_sources(&self) -> KeySources<'_> {
        KeySources {
            folder: self.folder.keys(),
            delivery: Some((&self.replica, &self.delivery_key)),
            secret: self.cluster.as_ref().zip(self.settings.keys_secret()),
        }
    }

    /// Commits the first revision under these keys. If only that succeeds, they are taken up as another replica's would be.
    pub(crate) async fn switch_keys(
        &self,
        keys: Keys,
        commit: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let _turn = self.changing_keys.lock().await;
        commit.await?;
        put_to_use(&self.folder.keys(), &keys)?;
        *self.keys.lock() = Arc::new(keys);
        Ok(())
    }

    pub(super) async fn catch_up_on_keys(&self, db: &mut Connection, version: u32) -> Result<()> {
        let _turn = self.changing_keys.lock().await;
        let have = self.keys();
        if version > have.version() {
            let new = self.key_sources().take_up(db, &have).await?;
            *self.keys.lock() = Arc::new(new);
        }
        Ok(())
    }

    /// Brings the folder in line with a revision. A failure holds nothing up, and the next start tries again.
    pub(crate) async fn publish_keys(&self, state: KeyState) {
        let _turn = self.changing_keys.lock().await;
        let keys = self.keys();
        if state.generation == 1 || state.generation != keys.generation() {
            return;
        } else if let Err(cause) = block_in_place(|| self.folder.keys().publish(&keys, state)) {
            error!("can't update the CA bundles or delete the old keys: {cause:#}");
        }
        if state.phase == Phase::Done {
            *self.keys.lock() = Arc::new(Keys { previous: None, ..Keys::clone(&keys) });
        }
    }
}
