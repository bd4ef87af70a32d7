//! Revoked grants, and invites that were used or withdrawn. Each replica keeps the list in its home
//! as well as in the database, so that restoring the database revives no token.
//!
//! If the home's copy was lost too, nothing says which tokens ended after the backup, so all are revoked.

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::clock::{DAY, Millis};
use serde_json::json;
use tracing::{error, warn};

use super::ControlPlane;
use crate::home::keys::Keys;
use crate::home::{ControlHome, RevokedTokens};
use crate::store::revocations::{self, Marker, Summary};
use crate::store::{Connection, Store, audit};

/// The audit log's action for tokens that were revoked because of a restore.
pub(crate) const RESTORE: &str = "restore";
/// After the token expires, in case a clock is put back.
const KEPT: Millis = 30 * DAY;

pub(crate) struct Revocations {
    known: Mutex<RevokedTokens>,
    /// The tokens that were valid when this replica started.
    found_at_start: RevokedTokens,
    /// The database as of the last copy to the home.
    synced: tokio::sync::Mutex<Option<Summary>>,
}

impl Revocations {
    pub(crate) async fn open(store: &Store, folder: &ControlHome, keys: &Keys) -> Result<Self> {
        let (saved, mut tx) = (folder.revocations()?, store.write().await?);
        let found_at_start = revocations::valid_tokens(&mut tx).await?;
        let marker = revocations::read_marker(&mut tx, store).await?;
        // A new home is usual for a replica, but SQLite's database is made in the home that has its list.
        let is_restored =
            marker == Marker::Restored || (marker == Marker::Present && !store.is_shared);
        let is_list_lost = is_restored && saved.is_none();
        let list = Self {
            known: Mutex::new(saved.unwrap_or_default()),
            found_at_start,
            synced: Default::default(),
        };
        if is_list_lost {
            list.revoke_all(&mut tx, keys).await?;
            revocations::write_marker(&mut tx, store).await?;
        }
        tx.commit().await?;
        Ok(list)
    }

    pub(crate) fn has(&self, seal: &str) -> bool {
        self.known.lock().contains_key(&seal.to_ascii_lowercase())
    }

    /// For a restore that this home can't make up for. Tokens made since the start stay.
    pub(crate) async fn revoke_all(&self, db: &mut Connection, keys: &Keys) -> Result<()> {
        revocations::insert(db, &self.found_at_start).await?;
        let why = "the database was restored, and this home doesn't know which tokens were revoked after the backup";
        delete_revoked(db, keys, why).await
    }
}

impl ControlPlane {
    /// Before a revocation is acknowledged. It is in force even if this fails, and maintenance tries again.
    pub(crate) async fn save_revocations(&self) {
        if let Err(cause) = self.sync_revocations().await {
            error!("can't copy the revoked tokens to the home yet: {cause:#}");
        }
    }

    /// Gives the database and the home each what only the other has.
    pub(crate) async fn sync_revocations(&self) -> Result<()> {
        let mut synced = self.revocations.synced.lock().await;
        let mut db = self.store.read().await?;
        let is_marked = revocations::read_marker(&mut db, &self.store).await? == Marker::Present;
        if is_marked && *synced == Some(revocations::summary(&mut db).await?) {
            return Ok(());
        }
        drop(db);

        let (mut tx, oldest) = (self.store.write().await?, self.clock.at_least() - KEPT);
        let mut all = revocations::prune_and_list(&mut tx, oldest).await?;
        let mut lost = self.revocations.known.lock().clone();
        lost.retain(|seal, expires_at| *expires_at >= oldest && !all.contains_key(seal));
        revocations::insert(&mut tx, &lost).await?;
        let why = "the database has tokens that had been revoked or used, as after a restore";
        delete_revoked(&mut tx, &self.keys(), why).await?;
        let now = revocations::summary(&mut tx).await?;
        tx.commit().await?;

        all.extend(lost);
        self.revocations.known.lock().clone_from(&all);
        tokio::task::block_in_place(|| self.folder.store_revocations(&all))?;
        if !is_marked {
            let mut tx = self.store.write().await?;
            revocations::write_marker(&mut tx, &self.store).await?;
            tx.commit().await?;
        }
        *synced = Some(now);
        Ok(())
    }
}

async fn delete_revoked(db: &mut Connection, keys: &Keys, why: &str) -> Result<()> {
    let [grants, invites] = revocations::delete_revoked(db).await?;
    if grants.is_empty() && invites.is_empty() {
        return Ok(());
    }

    warn!("{why}; revoked the grants {grants:?} and the invites {invites:?}");
    let detail = json!({ "revoked_grants": grants, "revoked_invites": invites });
    audit::append(db, keys, audit::SELF, RESTORE, detail).await
}
