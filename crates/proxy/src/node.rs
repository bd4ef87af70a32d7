//! How an agent steers a gateway that is a node of a fleet.

use std::pin::Pin;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use qshield_pki::{Credential, Trust};
use qshield_tls::Policy;
use serde_json::json;
use tokio::sync::{mpsc, oneshot, watch};
use tokio::task::JoinHandle;

use crate::config::intercept::Addresses;
pub use crate::load::endpoints::{Chain, Endpoint, Outline};
use crate::lock;
use crate::server::gateway::GatewayContext;
use crate::telemetry::usage::Tally;

/// A dial that takes longer is stuck, and mustn't hold up a rollout.
const OLD_DIALS_TIMEOUT: Duration = Duration::from_secs(1);

/// Runs beside the gateway, which opens no listener before its first order, and stops if it fails.
pub type Agent =
    Box<dyn FnOnce(Steering) -> Pin<Box<dyn Future<Output = Result<()>> + Send>> + Send>;

/// What a fleet gives a node in place of a policy, certificates and CAs of its own.
#[derive(Clone)]
pub struct Provision {
    pub policy: Arc<Policy>,
    /// In order of preference.
    pub credentials: Vec<Credential>,
    pub trust: Arc<Trust>,
    /// What to intercept, if the node takes orders.
    pub orders: Addresses,
    /// Gives connections that no longer comply no drain.
    pub at_once: bool,
    pub tally: Arc<Tally>,
}

/// What a node tells its own operator.
pub struct Standing {
    pub name: String,
    pub revision: u32,
    pub step: &'static str,
    pub policy: String,
    /// The one that it is connected to.
    pub control_plane: Option<String>,
    pub certificate_expires: SystemTime,
}

/// The agent's end.
pub struct Steering {
    updates: mpsc::Sender<ConfigUpdate>,
    /// Absent until the listeners have opened.
    pub outline: watch::Receiver<Option<Outline>>,
    pub stopping: watch::Receiver<bool>,
    shared: Arc<GatewayContext>,
}

/// The gateway's end. Without an agent it gives no orders.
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
    /// Takes the registers of the dials that began under the settings before.
    pub(crate) reply: oneshot::Sender<Result<Vec<watch::Sender<()>>>>,
}

impl Provision {
    /// Whether a gateway would act the same under both.
    pub fn is_like(&self, other: &Self) -> bool {
        let leaves = self.credentials.iter().map(Credential::leaf);
        self.policy == other.policy
            && leaves.eq(other.credentials.iter().map(Credential::leaf))
            && self.trust.is_like(&other.trust)
            && self.orders == other.orders
    }

    pub(crate) fn policy_now(&self) -> Arc<Policy> {
        if self.at_once { Arc::new(self.policy.without_drain()) } else { self.policy.clone() }
    }
}

impl Standing {
    pub(crate) fn to_json(&self) -> String {
        let left = self.certificate_expires.duration_since(SystemTime::now()).unwrap_or_default();
        let fields = json!({
            "schema": 1,
            "name": self.name,
            "revision": self.revision,
            "step": self.step,
            "policy": self.policy,
            "control_plane": self.control_plane,
            "certificate_expires": humantime::format_rfc3339_seconds(self.certificate_expires).to_string(),
            "certificate_seconds_left": left.as_secs(),
        });
        format!("{fields}\n")
    }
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
            for register in &dials {
                register.closed().await;
            }
        };
        let _ = tokio::time::timeout(OLD_DIALS_TIMEOUT, settled).await;
        Ok(())
    }

    pub fn publish(&self, standing: Standing) {
        self.shared.metrics.stand(&standing);
        *lock(&self.shared.standing) = Some(standing);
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
