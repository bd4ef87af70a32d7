//! The interface between a fleet's agent and its node's gateway.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use crate::state::context::GatewayContext;
use crate::tracker::Tracker;

pub use crate::load::endpoints::{Endpoint, Outline};
pub use crate::load::fleet_config::Provision;
pub use crate::telemetry::node_status::Standing;
pub use crate::telemetry::usage::Chain;

/// A dial that takes longer is stuck, and mustn't hold up a rollout.
const OLD_DIALS_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs beside the gateway, which opens no listener before its first update, and stops if it fails.
pub type Agent =
    Box<dyn FnOnce(Steering) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> + Send>;

/// The agent's end.
pub struct Steering {
    updates: mpsc::Sender<ConfigUpdate>,
    /// Absent until the listeners have opened.
    pub outline: watch::Receiver<Option<Outline>>,
    pub stopping: watch::Receiver<bool>,
    shared: Arc<GatewayContext>,
}

/// The gateway's end. Without an agent it gives no updates.
pub(crate) struct UpdateReceiver {
    updates: mpsc::Receiver<ConfigUpdate>,
    outline: watch::Sender<Option<Outline>>,
    agent: Option<JoinHandle<Result<()>>>,
}

/// Saves a revision in the node's home.
pub(crate) type Store = Box<dyn FnOnce() -> Result<()> + Send>;

pub(crate) struct ConfigUpdate {
    pub(crate) provision: Provision,
    pub(crate) store: Store,
    /// Takes the dials that began under the settings before.
    pub(crate) reply: oneshot::Sender<Result<Vec<Tracker>>>,
}

impl Steering {
    /// Applies it whole or not at all. `store` runs once it is known to work, and before it is in
    /// force. Returns when no handshake of ours still offers what the settings before did, or after
    /// `OLD_DIALS_TIMEOUT`.
    pub async fn enforce(
        &self,
        provision: Provision,
        store: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let (reply, answer) = oneshot::channel();
        // If the gateway is gone, so is the reply.
        let _ = self.updates.send(ConfigUpdate { provision, store: Box::new(store), reply }).await;
        let dials = answer.await.context("the gateway is stopping")??;
        let settled = async {
            for tracker in &dials {
                tracker.emptied().await;
            }
        };
        let _ = tokio::time::timeout(OLD_DIALS_TIMEOUT, settled).await;
        Ok(())
    }

    pub fn publish(&self, standing: Standing) {
        self.shared.metrics.stand(&standing);
        *self.shared.standing.lock() = Some(standing);
    }
}

impl UpdateReceiver {
    pub(crate) fn start(agent: Option<Agent>, shared: &Arc<GatewayContext>) -> Self {
        let ((sender, updates), outline) = (mpsc::channel(1), watch::Sender::new(None));
        let steering = Steering {
            updates: sender,
            outline: outline.subscribe(),
            stopping: shared.stopping.subscribe(),
            shared: shared.clone(),
        };
        Self { updates, outline, agent: agent.map(|agent| tokio::spawn(agent(steering))) }
    }

    pub(crate) async fn next_update(&mut self) -> Result<ConfigUpdate> {
        let Some(agent) = &mut self.agent else { return std::future::pending().await };
        if let Some(update) = self.updates.recv().await {
            return Ok(update);
        }
        agent.await??;
        bail!("the fleet's agent stopped")
    }

    pub(crate) fn describe(&self, outline: &Outline) {
        self.outline
            .send_if_modified(|known| known.replace(outline.clone()).as_ref() != Some(outline));
    }

    /// Waits for the agent's last report.
    pub(crate) async fn finish(&mut self) {
        self.updates.close();
        while self.updates.try_recv().is_ok() {}
        if let Some(agent) = self.agent.take() {
            let _ = agent.await;
        }
    }
}
