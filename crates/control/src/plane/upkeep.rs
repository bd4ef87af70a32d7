//! What a replica does by the clock.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use qshield_base::distinct;
use qshield_fleet::Address;
use qshield_fleet::clock::{self, DAY, MINUTE, Millis};
use qshield_fleet::names::MAX_ADDRESSES;
use tokio::time::{Instant, sleep};
use tracing::{error, info};

use super::store::{Store, execute, fetch_all};
use super::{ControlPlane, findings, serve, sightings, traffic};

pub(super) const INTERVAL: Duration = Duration::from_secs(2);
/// How long a stopped replica's addresses still go to nodes and into tokens.
const ADDRESS_LASTS: Millis = 10 * MINUTE;
const PRUNE_INTERVAL: Duration = Duration::from_mins(10);

/// Logs when a repeated job starts to fail, and when it works again.
pub(super) struct FailureLog {
    job: &'static str,
    is_failing: bool,
}

impl FailureLog {
    pub(super) fn new(job: &'static str) -> Self {
        Self { job, is_failing: false }
    }

    /// Says whether it worked.
    pub(super) fn note(&mut self, result: Result<()>) -> bool {
        match (&result, self.is_failing) {
            (Err(cause), false) => error!("can't {}, and will keep trying: {cause:#}", self.job),
            (Ok(()), true) => info!("can {} again", self.job),
            _ => {}
        }
        self.is_failing = result.is_err();
        result.is_ok()
    }
}

pub(super) async fn keep_up(plane: Arc<ControlPlane>) {
    let (mut trouble, mut prune_at) =
        (FailureLog::new("keep the database in order"), Instant::now());
    let mut copying = FailureLog::new("copy the revoked tokens to the home");
    loop {
        sleep(INTERVAL).await;
        copying.note(plane.sync_revocations().await);
        let round = async {
            announce(&plane).await?;
            plane.raise_alerts().await?;
            if Instant::now() >= prune_at {
                prune_at = Instant::now() + PRUNE_INTERVAL;
                prune(&plane.store, clock::now()).await?;
            }
            Ok(())
        };
        trouble.note(round.await);
    }
}

pub(super) async fn keep_last_revision(plane: Arc<ControlPlane>) {
    let (mut heads, mut stored) = (plane.head.subscribe(), None);
    let mut trouble = FailureLog::new("keep the last revision in the home");
    loop {
        let head = heads.borrow_and_update().clone();
        if stored.replace(head.position()) != Some(head.position()) {
            let plane = plane.clone();
            let written = tokio::task::spawn_blocking(move || {
                plane.folder.store_last_revision(&head.directive())
            });
            if !trouble.note(async { written.await? }.await) {
                stored = None;
                sleep(INTERVAL).await;
                continue;
            }
        }
        if heads.changed().await.is_err() {
            return;
        }
    }
}

/// Shows that this replica runs, and learns where the others are.
pub(super) async fn announce(plane: &ControlPlane) -> Result<()> {
    let (own, now, mut tx) = (&plane.settings.advertise, clock::now(), plane.store.write().await?);
    execute!(
        tx,
        "INSERT INTO replicas VALUES ($1, $2, $3) ON CONFLICT (id) DO UPDATE SET seen_at = $3",
        &plane.replica,
        serde_json::to_string(own)?,
        now
    );
    execute!(tx, "DELETE FROM replicas WHERE seen_at < $1", now - ADDRESS_LASTS);
    let rows: Vec<(String,)> =
        fetch_all!(tx, "SELECT addresses FROM replicas ORDER BY seen_at / 60000 DESC, addresses");
    tx.commit().await?;

    let others = rows
        .iter()
        .flat_map(|(text,)| serde_json::from_str::<Vec<Address>>(text).unwrap_or_default());
    let mut all = distinct(own.iter().cloned().chain(others));
    all.truncate(MAX_ADDRESSES);
    if all != plane.addresses() {
        let local = serve::local_address(plane.settings.listen).to_string().parse();
        plane.folder.store_addresses(&distinct(local.into_iter().chain(all.iter().cloned())))?;
        *plane.addresses.lock() = all;
    }
    Ok(())
}

/// So that its nodes don't show as online, and its home has the other replicas' last revocations.
pub(super) async fn retire(plane: &ControlPlane) -> Result<()> {
    let mut tx = plane.store.write().await?;
    execute!(
        tx,
        "UPDATE nodes SET replica = NULL, seen_at = $1 WHERE replica = $2",
        clock::now(),
        &plane.replica
    );
    tx.commit().await?;
    plane.sync_revocations().await
}

async fn prune(store: &Store, now: Millis) -> Result<()> {
    let mut tx = store.write().await?;
    traffic::age(&mut tx, now).await?;
    execute!(
        tx,
        "DELETE FROM sightings WHERE last_seen < $1 AND (classical = 0 OR last_seen < $2)",
        now - sightings::KEPT,
        now - sightings::CLASSICAL_KEPT
    );
    execute!(
        tx,
        "DELETE FROM removed_nodes WHERE NOT EXISTS (SELECT 1 FROM sightings WHERE holder = removed_nodes.holder)"
    );
    execute!(tx, "DELETE FROM gaps WHERE until < $1", now - traffic::KEPT);
    execute!(tx, "DELETE FROM alerts WHERE at < $1", now - traffic::KEPT);
    execute!(tx, "DELETE FROM findings WHERE sent_at < $1", now - findings::KEPT);
    execute!(tx, "DELETE FROM invites WHERE expires_at < $1", now - 30 * DAY);
    Ok(tx.commit().await?)
}

#[cfg(test)]
mod tests {
    use super::super::schema;
    use super::*;

    #[tokio::test]
    async fn peers_last_7_days_findings_90_and_classical_peers_and_alerts_400() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let store = Store::sqlite(&folder.path().join("db")).await?;
        let mut tx = store.write().await?;
        schema::migrate(&mut tx, schema::MIGRATIONS).await?;
        execute!(tx, "INSERT INTO sightings VALUES ('', '', 1, 0, '', 0, 0, 1)");
        execute!(tx, "INSERT INTO sightings VALUES ('gone', '', 1, 1, '', 0, 0, 1)");
        execute!(tx, "INSERT INTO removed_nodes VALUES ('gone', '', 0)");
        execute!(tx, "INSERT INTO findings VALUES ('', '', 0, '', 0, 0, '', '')");
        execute!(tx, "INSERT INTO alerts VALUES (1, '', '', 0, '', 0)");
        tx.commit().await?;
        for (days, before, after) in [(7, 5, 4), (90, 4, 3), (400, 3, 0)] {
            for (now, expected) in [(days * DAY, before), (days * DAY + 1, after)] {
                prune(&store, now).await?;
                let mut db = store.read().await?;
                let rows: Vec<(i64,)> = fetch_all!(
                    db,
                    "SELECT 1 FROM sightings UNION ALL SELECT 1 FROM findings UNION ALL SELECT 1 FROM alerts \
                     UNION ALL SELECT 1 FROM removed_nodes"
                );
                assert_eq!(rows.len(), expected, "{days} days");
            }
        }
        Ok(())
    }
}
