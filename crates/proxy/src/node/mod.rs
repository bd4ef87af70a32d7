//! The interface between a fleet's agent and its node's gateway.

mod handover;

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use qshield_fleet::mesh::table::{PendingChanges, UpdateEnd, Version};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use crate::state::context::GatewayContext;
use crate::tracker::Tracker;

pub use self::handover::{Handover, PauseRequest, PauseRequests, ReadSnapshot, Snapshot};
pub(crate) use self::handover::{PausedAgent, Pauser};
pub use crate::load::endpoints::NodeDescription;
pub use crate::load::fleet_config::FleetConfig;
pub use crate::telemetry::node_status::NodeStatus;
pub use crate::telemetry::usage::UsageCounters;

/// A dial that takes longer is stuck, and mustn't hold up a rollout.
const OLD_DIALS_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs beside the gateway, which opens no listener before its first update, and stops if it fails.
pub type Agent =
    Box<dyn FnOnce(GatewayHandle) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> + Send>;

/// The agent's end.
pub struct GatewayHandle {
    updates: mpsc::Sender<ConfigUpdate>,
    /// Absent until the listeners have opened.
    pub description: watch::Receiver<Option<NodeDescription>>,
    /// Set once the gateway has stopped, and its connections have ended.
    pub stopping: watch::Receiver<bool>,
    pub pauses: PauseRequests,
    /// Present after an upgrade. The agent must not attach until its first update has been applied.
    pub handover: Option<Handover>,
    shared: Arc<GatewayContext>,
}

/// The gateway's end. Without an agent it gives no updates.
pub(crate) struct UpdateReceiver {
    updates: mpsc::Receiver<ConfigUpdate>,
    description: watch::Sender<Option<NodeDescription>>,
    stopping: watch::Sender<bool>,
    pauser: Pauser,
    agent: Option<JoinHandle<Result<()>>>,
}

/// Saves a revision in the node's home.
pub(crate) type Store = Box<dyn FnOnce() -> Result<()> + Send>;

pub(crate) struct ConfigUpdate {
    pub(crate) fleet_config: FleetConfig,
    /// The same, for the old processes.
    pub(crate) snapshot: Snapshot,
    pub(crate) store: Store,
    /// Takes the dials that began under the settings before.
    pub(crate) reply: oneshot::Sender<Result<Vec<Tracker>>>,
}

impl GatewayHandle {
    /// Applies it whole or not at all. `store` runs once it is known to work, and before it is in
    /// force. Returns when no handshake of ours still offers what the settings before did, or after
    /// `OLD_DIALS_TIMEOUT`. Old processes apply `snapshot`, and are waited for too.
    pub async fn enforce(
        &self,
        fleet_config: FleetConfig,
        snapshot: Snapshot,
        store: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        // If the gateway is gone, so is the reply.
        let update = ConfigUpdate { fleet_config, snapshot, store: Box::new(store), reply };
        let _ = self.updates.send(update).await;
        wait_for_dials(answer.await.context("the gateway is stopping")??).await;
        Ok(())
    }

    pub fn update_table(&self, changes: PendingChanges, end: UpdateEnd) {
        let count = changes.count();
        self.shared.metrics.mesh_table_changed(count, self.shared.mesh.apply(changes, end));
    }

    pub fn table_version(&self) -> Option<Version> {
        self.shared.mesh.version()
    }

    /// The identities that a pod has reached.
    pub fn mesh_peers(&self) -> Vec<String> {
        self.shared.mesh.peers()
    }

    pub fn publish(&self, node_status: NodeStatus) {
        self.shared.metrics.set_node_status(&node_status);
        *self.shared.node_status.lock() = Some(node_status);
    }
}

pub(crate) async fn wait_for_dials(dials: Vec<Tracker>) {
    let settled = async {
        for tracker in &dials {
            tracker.emptied().await;
        }
    };
    let _ = tokio::time::timeout(OLD_DIALS_TIMEOUT, settled).await;
}

impl UpdateReceiver {
    pub(crate) fn start(
        agent: Option<Agent>,
        handover: Option<Handover>,
        shared: &Arc<GatewayContext>,
    ) -> Self {
        let (pauser, pauses) = handover::pause_channel();
        let ((sender, updates), description) = (mpsc::channel(1), watch::Sender::new(None));
        let stopping = watch::Sender::new(false);
        let gateway = GatewayHandle {
            updates: sender,
            description: description.subscribe(),
            stopping: stopping.subscribe(),
            pauses,
            handover,
            shared: shared.clone(),
        };
        Self {
            updates,
            description,
            stopping,
            pauser,
            agent: agent.map(|agent| tokio::spawn(agent(gateway))),
        }
    }

    /// Absent outside a fleet.
    pub(crate) fn pauser(&self) -> Option<Pauser> {
        self.agent.is_some().then(|| self.pauser.clone())
    }

    pub(crate) async fn next_update(&mut self) -> Result<ConfigUpdate> {
        let Some(agent) = &mut self.agent else { return std::future::pending().await };
        if let Some(update) = self.updates.recv().await {
            return Ok(update);
        }
        let ended = agent.await;
        self.agent = None;
        ended??;
        bail!("the fleet's agent stopped")
    }

    pub(crate) fn describe(&self, description: &NodeDescription) {
        self.description.send_if_modified(|known| {
            known.replace(description.clone()).as_ref() != Some(description)
        });
    }

    /// Waits for the agent's last report.
    pub(crate) async fn finish(&mut self) {
        self.stopping.send_replace(true);
        self.updates.close();
        while self.updates.try_recv().is_ok() {}
        if let Some(agent) = self.agent.take() {
            let _ = agent.await;
        }
    }
}
