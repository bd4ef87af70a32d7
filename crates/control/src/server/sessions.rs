//! The nodes that are attached to this replica, and what they confirm, written many to a transaction.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use anyhow::Result;
use parking_lot::Mutex;
use qshield_fleet::clock::Millis;
use qshield_fleet::node::messages::Status;
use qshield_pki::NodeId;
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{sleep, timeout};

use super::enrolment_queue::EnrolmentQueue;
use super::pre_auth::PreAuthLimiter;
use crate::rollout::advance;
use crate::rollout::recovery::refresh;
use crate::state::ControlPlane;
use crate::state::failure_log::FailureLog;
use crate::store::{self, earlier_sessions, participants};
use crate::telemetry::ingest::Delivery;

const POLL: Duration = Duration::from_millis(250);
/// Copies of a node stay attached side by side, so that each hears of revocations.
const MAX_SESSIONS_PER_NODE: usize = 8;

const MAX_PENDING_UNADMITTED: usize = 10_000;

pub(crate) struct Sessions {
    /// The oldest first.
    attached: Mutex<HashMap<NodeId, Vec<Arc<SessionHandle>>>>,
    pub(crate) pre_auth: PreAuthLimiter,
    pub(crate) enrolments: EnrolmentQueue,
    pub(crate) reports: mpsc::Sender<Delivery>,
    /// Not written yet, by node and session.
    pending: Mutex<HashMap<(NodeId, i64), Pending>>,
    wake: Notify,
}

pub(crate) struct SessionHandle {
    pub(crate) node_id: NodeId,
    /// Random, since the database has those of every replica.
    pub(crate) id: i64,
    pub(crate) state: watch::Sender<SessionState>,
    /// Set by each message from the node once the session is superseded.
    pub(crate) has_answered: AtomicBool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SessionState {
    Latest,
    /// The node has attached again. If this one still answers, the two are different processes.
    Superseded,
    /// The later one has gone, so this one is to attach again and take its place.
    Orphaned,
    Evicted,
}

#[derive(Clone, Copy)]
pub(crate) enum SessionEnd {
    Detached {
        heard_at: Millis,
    },
    /// A service's replica has stopped for good.
    Left,
}

#[derive(Default)]
struct Pending {
    status: Option<Status>,
    end: Option<SessionEnd>,
}

impl Sessions {
    pub(crate) fn new(reports: mpsc::Sender<Delivery>) -> Self {
        let (attached, pre_auth, enrolments, pending, wake) = Default::default();
        Self { attached, pre_auth, enrolments, reports, pending, wake }
    }

    pub(crate) fn open(&self, node_id: NodeId) -> Result<Arc<SessionHandle>> {
        let handle = Arc::new(SessionHandle {
            node_id,
            id: i64::from_le_bytes(qshield_pki::random()?),
            state: watch::Sender::new(SessionState::Latest),
            has_answered: AtomicBool::new(false),
        });
        let mut attached = self.attached.lock();
        let all = attached.entry(node_id).or_default();
        if all.len() == MAX_SESSIONS_PER_NODE {
            all.remove(0).state.send_replace(SessionState::Evicted);
        }
        all.push(handle.clone());
        Ok(handle)
    }

    pub(crate) fn find(&self, node_id: NodeId, id: i64) -> Option<Arc<SessionHandle>> {
        self.attached.lock().get(&node_id)?.iter().find(|one| one.id == id).cloned()
    }

    pub(crate) fn count_nodes(&self) -> usize {
        self.attached.lock().len()
    }

    pub(crate) fn confirm(&self, session: &SessionHandle, status: Status) {
        self.pending.lock().entry((session.node_id, session.id)).or_default().status = Some(status);
        self.wake.notify_one();
    }

    pub(crate) fn close(&self, session: &SessionHandle, end: SessionEnd, was_admitted: bool) {
        let mut attached = self.attached.lock();
        if let Some(all) = attached.get_mut(&session.node_id) {
            all.retain(|one| one.id != session.id);
            if all.is_empty() {
                attached.remove(&session.node_id);
            }
        }
        let mut pending = self.pending.lock();
        // While the database fails, each attempt to attach ends a session that it never knew.
        if was_admitted || pending.len() < MAX_PENDING_UNADMITTED {
            pending.entry((session.node_id, session.id)).or_default().end = Some(end);
        }
        self.wake.notify_one();
    }
}

pub(crate) async fn write_confirmations(plane: Arc<ControlPlane>, sessions: Arc<Sessions>) {
    let mut failures = FailureLog::new("store what nodes confirm");
    loop {
        let _ = timeout(POLL, sessions.wake.notified()).await;
        plane.ready().await;
        // Time alone can end a step, if the rollout is forced or waits for a replica that has vanished.
        if plane.head().is_finished && sessions.pending.lock().is_empty() {
            continue;
        }
        let written = async { write(&plane, &sessions).await.and(refresh(&plane).await) };
        if !failures.note(written.await) {
            sleep(POLL).await;
        }
    }
}

async fn write(plane: &ControlPlane, sessions: &Sessions) -> Result<()> {
    // Taken only once it is our turn, so that the batch is as large as it can be.
    let mut tx = plane.store.write().await?;
    let batch = std::mem::take(&mut *sessions.pending.lock());
    let written = async {
        let superseded = earlier_sessions::list(&mut tx).await?;
        let superseded: HashSet<i64> = superseded.iter().map(|one| one.session).collect();
        let mut alike = HashMap::<&Status, Vec<String>>::new();
        for ((node_id, session), Pending { status, .. }) in &batch {
            if let Some(status) = status.as_ref().filter(|_| !superseded.contains(session)) {
                alike.entry(status).or_default().push(node_id.to_string());
            }
        }
        for (status, node_ids) in alike {
            participants::confirm(&mut tx, status, &node_ids).await?;
        }
        for ((node_id, session), Pending { end, .. }) in &batch {
            match end {
                Some(SessionEnd::Left) => {
                    store::sessions::leave(&mut tx, &node_id.to_string(), *session).await?
                }
                Some(SessionEnd::Detached { heard_at }) => {
                    store::sessions::detach(&mut tx, &node_id.to_string(), *session, *heard_at)
                        .await?
                }
                None => {}
            }
        }
        advance(plane, &mut tx).await?;
        tx.commit().await
    };
    let result = written.await;
    if result.is_err() {
        let mut pending = sessions.pending.lock();
        for (key, old) in batch {
            let entry = pending.entry(key).or_default();
            entry.status = entry.status.take().or(old.status);
            entry.end = entry.end.or(old.end);
        }
    }
    result
}
