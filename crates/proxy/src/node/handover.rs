//! Passing a node's place in its fleet to a new binary.

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, mpsc, oneshot};
use zeroize::Zeroizing;

use super::FleetConfig;

/// A node's state, with its private keys. Only an agent reads it.
#[derive(Deserialize, Serialize)]
pub struct Snapshot(pub Zeroizing<String>);

/// What the new process's agent starts from.
pub struct Handover {
    pub snapshot: Snapshot,
    /// The open file that locks the node's home, if it has one.
    pub lock: Option<OwnedFd>,
}

/// How an old process reads the snapshots that the newest one sends it.
pub type ReadSnapshot = fn(&Snapshot) -> Result<FleetConfig>;

/// Its clones share one queue.
#[derive(Clone)]
pub struct PauseRequests(Arc<Mutex<mpsc::Receiver<PauseRequest>>>);

/// Asks the agent to leave the control plane and the home alone, for a new process to take over.
pub struct PauseRequest {
    answer: oneshot::Sender<Result<(Handover, ReadSnapshot)>>,
    replaced: oneshot::Receiver<()>,
}

#[derive(Clone)]
pub(crate) struct Pauser(mpsc::Sender<PauseRequest>);

/// Dropping it resumes the agent.
pub(crate) struct PausedAgent {
    replaced: oneshot::Sender<()>,
    read_snapshot: ReadSnapshot,
}

pub(super) fn pause_channel() -> (Pauser, PauseRequests) {
    let (sender, receiver) = mpsc::channel(1);
    (Pauser(sender), PauseRequests(Arc::new(Mutex::new(receiver))))
}

impl PauseRequests {
    /// It may be cancelled and called again.
    pub async fn next(&self) -> PauseRequest {
        match self.0.lock().await.recv().await {
            Some(request) => request,
            None => std::future::pending().await,
        }
    }
}

impl PauseRequest {
    /// Waits for the upgrade, and says whether it succeeded. If not, the agent must carry on.
    pub async fn hand_over(self, handover: Result<Handover>, read_snapshot: ReadSnapshot) -> bool {
        let _ = self.answer.send(handover.map(|handover| (handover, read_snapshot)));
        self.replaced.await.is_ok()
    }
}

impl Pauser {
    /// The gateway must go on taking updates meanwhile, since the agent may be in the middle of one.
    pub(crate) async fn pause(self) -> Result<(Handover, PausedAgent)> {
        let ((answer, answered), (replaced, outcome)) = (oneshot::channel(), oneshot::channel());
        // If the agent is gone, so is the answer.
        let _ = self.0.send(PauseRequest { answer, replaced: outcome }).await;
        let (handover, read_snapshot) = answered.await.context("the fleet's agent stopped")??;
        Ok((handover, PausedAgent { replaced, read_snapshot }))
    }
}

impl PausedAgent {
    /// Ends the agent, which says no goodbye to its fleet.
    pub(crate) fn replace(self) -> ReadSnapshot {
        let _ = self.replaced.send(());
        self.read_snapshot
    }
}
