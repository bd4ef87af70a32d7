//! The nodes that are attached to this replica, and what they confirm, written many to a transaction.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::node::messages::Status;
use qshield_pki::NodeId;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::pre_auth::PreAuthLimiter;
use crate::rollout::advance;
use crate::rollout::recovery::refresh;
use crate::state::ControlPlane;
use crate::state::failure_log::FailureLog;
use crate::store::{nodes, participants};
use crate::telemetry::ingest::Delivery;

/// How soon one replica sees what another has written.
const SHARED_POLL: Duration = Duration::from_millis(20);
const POLL: Duration = Duration::from_millis(250);

pub(crate) struct Sessions {
    /// Each attached node's session ends when its entry is replaced.
    pub(crate) attached: Mutex<HashMap<NodeId, watch::Sender<()>>>,
    pub(crate) pre_auth: PreAuthLimiter,
    pub(crate) reports: mpsc::Sender<Delivery>,
    /// Not written yet.
    pending: Mutex<HashMap<NodeId, Pending>>,
    wake: Notify,
}

#[derive(Default)]
struct Pending {
    status: Option<Status>,
    has_left: bool,
}

impl Sessions {
    pub(crate) fn new(reports: mpsc::Sender<Delivery>) -> Self {
        let (attached, pre_auth, pending, wake) = Default::default();
        Self { attached, pre_auth, reports, pending, wake }
    }

    pub(crate) fn confirm(&self, node_id: NodeId, status: Status) {
        self.pending.lock().entry(node_id).or_default().status = Some(status);
        self.wake.notify_one();
    }

    pub(crate) fn leave(&self, node_id: NodeId) {
        self.pending.lock().entry(node_id).or_default().has_left = true;
        self.wake.notify_one();
    }
}

pub(crate) async fn write_confirmations(plane: Arc<ControlPlane>, sessions: Arc<Sessions>) {
    let mut failures = FailureLog::new("follow the database");
    loop {
        let poll = if plane.store.is_shared { SHARED_POLL } else { POLL };
        let _ = timeout(poll, sessions.wake.notified()).await;
        if !failures.note(async { write(&plane, &sessions).await.and(refresh(&plane).await) }.await)
        {
            sleep(POLL).await;
        }
    }
}

async fn write(plane: &ControlPlane, sessions: &Sessions) -> Result<()> {
    let head = plane.head();
    let may_time_out = head.is_forced && !head.is_finished;
    if sessions.pending.lock().is_empty() && !may_time_out {
        return Ok(());
    }
    // Taken only once it is our turn, so that the batch is as large as it can be.
    let mut tx = plane.store.write().await?;
    let batch = std::mem::take(&mut *sessions.pending.lock());
    let written = async {
        let (mut alike, mut left) = (HashMap::<&Status, Vec<String>>::new(), Vec::new());
        for (node_id, Pending { status, has_left }) in &batch {
            if let Some(status) = status {
                alike.entry(status).or_default().push(node_id.to_string());
            }
            if *has_left && !sessions.attached.lock().contains_key(node_id) {
                left.push(node_id.to_string());
            }
        }
        for (status, node_ids) in alike {
            participants::confirm(&mut tx, status, &node_ids).await?;
        }
        nodes::detach(&mut tx, &left, &plane.replica).await?;
        advance(plane, &mut tx).await?;
        anyhow::Ok(tx.commit().await?)
    };
    let result = written.await;
    if result.is_err() {
        let mut pending = sessions.pending.lock();
        for (node_id, old) in batch {
            let entry = pending.entry(node_id).or_default();
            entry.status = entry.status.take().or(old.status);
            entry.has_left |= old.has_left;
        }
    }
    result
}
