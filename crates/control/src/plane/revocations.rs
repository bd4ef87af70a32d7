//! Revoked grants, and invites that were used or withdrawn. Each replica keeps the list in its home
//! as well as in the database, so that restoring the database revives no token.
//!
//! If the home's copy was lost too, nothing says which tokens ended after the backup, so all are revoked.

use std::collections::BTreeMap;

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::clock::{self, DAY, Millis};
use serde_json::json;
use tracing::{error, warn};

use super::store::{Connection, Store, execute, fetch_all, fetch_one, fetch_optional};
use super::{ControlHome, ControlPlane, Keys, audit};

/// The audit log's action for tokens that were revoked because of a restore.
pub(super) const RESTORE: &str = "restore";
/// After the token expires, in case a clock is put back.
const KEPT: Millis = 30 * DAY;

/// Each token's seal, and when it expires.
pub(super) type Seals = BTreeMap<String, Millis>;
/// Changes when the table does, or when a revoked token's row comes back.
type Summary = (i64, i64, i64);

pub(super) struct Revocations {
    known: Mutex<Seals>,
    /// The tokens that were valid when this replica started.
    found_at_start: Seals,
    /// The database as of the last copy to the home.
    synced: tokio::sync::Mutex<Option<Summary>>,
}

#[derive(PartialEq)]
enum Marker {
    /// No replica has copied the list yet: the database is new, or from the first release.
    Absent,
    Present,
    /// Another transaction wrote it than the one that it names, so it came from a dump.
    Restored,
}

impl Revocations {
    pub(super) async fn open(store: &Store, folder: &ControlHome, keys: &Keys) -> Result<Self> {
        let (saved, mut tx) = (folder.revocations()?, store.write().await?);
        let valid: Vec<(String, Millis)> = fetch_all!(
            tx,
            "SELECT seal, expires_at FROM grants UNION SELECT seal, expires_at FROM invites WHERE used_by IS NULL"
        );
        let marker = read_marker(&mut tx, store).await?;
        // A new home is usual for a replica, but SQLite's database is made in the home that has its list.
        let is_restored =
            marker == Marker::Restored || (marker == Marker::Present && !store.is_shared);
        let is_list_lost = is_restored && saved.is_none();
        let revocations = Self {
            known: Mutex::new(saved.unwrap_or_default()),
            found_at_start: valid.into_iter().collect(),
            synced: Default::default(),
        };
        if is_list_lost {
            revocations.revoke_all(&mut tx, keys).await?;
            write_marker(&mut tx, store).await?;
        }
        tx.commit().await?;
        Ok(revocations)
    }

    pub(super) fn has(&self, seal: &str) -> bool {
        self.known.lock().contains_key(&seal.to_ascii_lowercase())
    }

    /// For a restore that this home can't make up for. Tokens made since the start stay.
    pub(super) async fn revoke_all(&self, db: &mut Connection, keys: &Keys) -> Result<()> {
        insert(db, &self.found_at_start).await?;
        let why = "the database was restored, and this home doesn't know which tokens were revoked after the backup";
        delete_revoked(db, keys, why).await
    }
}

/// Call it before the grant's row is deleted.
pub(super) async fn add_grant(db: &mut Connection, name: &str) -> Result<()> {
    execute!(
        db,
        "INSERT INTO revocations SELECT seal, expires_at FROM grants WHERE name = $1 ON CONFLICT DO NOTHING",
        name
    );
    Ok(())
}

/// Call it as the invite is used, or before its row is deleted.
pub(super) async fn add_invite(db: &mut Connection, name: &str) -> Result<()> {
    execute!(
        db,
        "INSERT INTO revocations SELECT seal, expires_at FROM invites WHERE name = $1 ON CONFLICT DO NOTHING",
        name
    );
    Ok(())
}

impl ControlPlane {
    /// Before a revocation is acknowledged. It is in force even if this fails, and upkeep tries again.
    pub(super) async fn save_revocations(&self) {
        if let Err(cause) = self.sync_revocations().await {
            error!("can't copy the revoked tokens to the home yet: {cause:#}");
        }
    }

    /// Gives the database and the home each what only the other has.
    pub(super) async fn sync_revocations(&self) -> Result<()> {
        let mut synced = self.revocations.synced.lock().await;
        let mut db = self.store.read().await?;
        let is_marked = read_marker(&mut db, &self.store).await? == Marker::Present;
        if is_marked && *synced == Some(summary(&mut db).await?) {
            return Ok(());
        }
        drop(db);

        let (mut tx, oldest) = (self.store.write().await?, clock::now() - KEPT);
        execute!(tx, "DELETE FROM revocations WHERE expires_at < $1", oldest);
        let stored: Vec<(String, Millis)> =
            fetch_all!(tx, "SELECT seal, expires_at FROM revocations");
        let mut all = Seals::from_iter(stored);
        let mut lost = self.revocations.known.lock().clone();
        lost.retain(|seal, expires_at| *expires_at >= oldest && !all.contains_key(seal));
        insert(&mut tx, &lost).await?;
        let why = "the database has tokens that had been revoked or used, as after a restore";
        delete_revoked(&mut tx, &self.keys, why).await?;
        let now = summary(&mut tx).await?;
        tx.commit().await?;

        all.extend(lost);
        self.revocations.known.lock().clone_from(&all);
        tokio::task::block_in_place(|| self.folder.store_revocations(&all))?;
        if !is_marked {
            let mut tx = self.store.write().await?;
            write_marker(&mut tx, &self.store).await?;
            tx.commit().await?;
        }
        *synced = Some(now);
        Ok(())
    }
}

async fn insert(db: &mut Connection, seals: &Seals) -> Result<()> {
    for (seal, expires_at) in seals {
        execute!(
            db,
            "INSERT INTO revocations VALUES ($1, $2) ON CONFLICT DO NOTHING",
            seal,
            *expires_at
        );
    }
    Ok(())
}

async fn delete_revoked(db: &mut Connection, keys: &Keys, why: &str) -> Result<()> {
    let grants: Vec<(String,)> = fetch_all!(
        db,
        "DELETE FROM grants WHERE seal IN (SELECT seal FROM revocations) RETURNING name"
    );
    let invites: Vec<(String,)> = fetch_all!(
        db,
        "DELETE FROM invites WHERE used_by IS NULL AND seal IN (SELECT seal FROM revocations) RETURNING name"
    );
    if grants.is_empty() && invites.is_empty() {
        return Ok(());
    }
    let [grants, invites] = [grants, invites].map(|rows| {
        let mut names = Vec::from_iter(rows.into_iter().map(|(name,)| name));
        names.sort();
        names
    });
    warn!("{why}; revoked the grants {grants:?} and the invites {invites:?}");
    let detail = json!({ "revoked_grants": grants, "revoked_invites": invites });
    audit::append(db, keys, audit::SELF, RESTORE, detail).await
}

async fn summary(db: &mut Connection) -> Result<Summary> {
    Ok(fetch_one!(
        db,
        "SELECT COUNT(*), CAST(COALESCE(SUM(expires_at % 1000000007), 0) AS BIGINT), \
         (SELECT COUNT(*) FROM grants JOIN revocations USING (seal)) \
         + (SELECT COUNT(*) FROM invites JOIN revocations USING (seal) WHERE used_by IS NULL) FROM revocations"
    ))
}

/// Vacuuming and physical replication keep a row's `xmin`. Loading a dump doesn't.
async fn read_marker(db: &mut Connection, store: &Store) -> Result<Marker> {
    let query = match store.is_shared {
        true => "SELECT written_by - CAST(CAST(xmin AS TEXT) AS BIGINT) FROM restore_marker",
        false => "SELECT written_by FROM restore_marker",
    };
    let difference: Option<(i64,)> = fetch_optional!(db, query);
    Ok(match difference {
        None => Marker::Absent,
        Some((0,)) => Marker::Present,
        Some(_) => Marker::Restored,
    })
}

async fn write_marker(db: &mut Connection, store: &Store) -> Result<()> {
    execute!(db, "DELETE FROM restore_marker");
    match store.is_shared {
        // `xmin` has only the low 32 bits.
        true => execute!(db, "INSERT INTO restore_marker VALUES (txid_current() % 4294967296)"),
        false => execute!(db, "INSERT INTO restore_marker VALUES (0)"),
    };
    Ok(())
}
