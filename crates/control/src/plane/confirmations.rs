//! Writing what nodes confirm, many to a transaction.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::clock;
use qshield_fleet::node::messages::Status;
use qshield_pki::NodeId;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::ControlPlane;
use super::store::{execute, for_holders};
use super::upkeep::FailureLog;

/// How soon one replica sees what another has written.
const SHARED_POLL: Duration = Duration::from_millis(20);
const POLL: Duration = Duration::from_millis(250);

/// At most one entry for each node.
#[derive(Default)]
pub(super) struct Confirmations {
    pending: Mutex<HashMap<NodeId, Pending>>,
    wake: Notify,
}

#[derive(Default)]
struct Pending {
    status: Option<Status>,
    has_left: bool,
}

impl Confirmations {
    pub(super) fn add(&self, node_id: NodeId, status: Status) {
        self.pending.lock().entry(node_id).or_default().status = Some(status);
        self.wake.notify_one();
    }

    pub(super) fn leave(&self, node_id: NodeId) {
        self.pending.lock().entry(node_id).or_default().has_left = true;
        self.wake.notify_one();
    }
}

pub(super) async fn keep_writing(plane: Arc<ControlPlane>) {
    let mut trouble = FailureLog::new("follow the database");
    loop {
        let poll = if plane.store.is_shared { SHARED_POLL } else { POLL };
        let _ = timeout(poll, plane.confirmations.wake.notified()).await;
        if !trouble.note(async { write(&plane).await.and(plane.refresh().await) }.await) {
            sleep(POLL).await;
        }
    }
}

async fn write(plane: &ControlPlane) -> Result<()> {
    let head = plane.head();
    let may_time_out = head.is_forced && !head.is_finished;
    if plane.confirmations.pending.lock().is_empty() && !may_time_out {
        return Ok(());
    }
    // Taken only once it is our turn, so that the batch is as large as it can be.
    let mut tx = plane.store.write().await?;
    let batch = std::mem::take(&mut *plane.confirmations.pending.lock());
    let written = async {
        let (mut alike, mut left, now) =
            (HashMap::<&Status, Vec<String>>::new(), Vec::new(), clock::now());
        for (node_id, Pending { status, has_left }) in &batch {
            if let Some(status) = status {
                alike.entry(status).or_default().push(node_id.to_string());
            }
            if *has_left && !plane.sessions.lock().contains_key(node_id) {
                left.push(node_id.to_string());
            }
        }
        for (status, node_ids) in alike {
            let (rank, (refused, why)) =
                (status.confirmed.rank(), status.refused.clone().unwrap_or_default());
            let statement =
                "UPDATE nodes SET position = $1, furthest = $1 WHERE furthest < $1 AND holder IN";
            // Only new ground is progress, or one node could hold up a forced rollout.
            if for_holders(&mut tx, statement, (&[rank], &[]), &node_ids).await? > 0 {
                execute!(tx, "UPDATE progress SET moved_at = $1 WHERE position = $2", now, rank);
            }
            let statement = "UPDATE nodes SET position = CASE WHEN position < $1 THEN $1 ELSE position END, refused_revision = $2, refusal = $3 \
                             WHERE (position < $1 OR refused_revision != $2 OR refusal != $3) AND holder IN";
            for_holders(&mut tx, statement, (&[rank, refused.into()], &[&why]), &node_ids).await?;
        }
        let statement =
            "UPDATE nodes SET replica = NULL, seen_at = $1 WHERE replica = $2 AND holder IN";
        for_holders(&mut tx, statement, (&[now], &[&plane.replica]), &left).await?;
        plane.advance(&mut tx).await?;
        anyhow::Ok(tx.commit().await?)
    };
    let result = written.await;
    if result.is_err() {
        let mut pending = plane.confirmations.pending.lock();
        for (node_id, old) in batch {
            let entry = pending.entry(node_id).or_default();
            entry.status = entry.status.take().or(old.status);
            entry.has_left |= old.has_left;
        }
    }
    result
}
