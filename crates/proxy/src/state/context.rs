//! What every connection of a gateway shares.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use parking_lot::Mutex;
use tokio::sync::{Semaphore, watch};

use super::listener::{ListenerHandle, ListenerState};
use super::mesh::MeshState;
use super::readiness::Readiness;
use crate::config::settings::{IpNet, Listener};
use crate::io::handshake_limiter::HandshakeLimiter;
use crate::telemetry::access_line::{Line, Record, Traffic};
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::metrics::{ListenerMetrics, Metrics};
use crate::telemetry::node_status::NodeStatus;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::tracker::Tracker;
use crate::upstream::resolver::Resolver;

pub(crate) struct GatewayContext {
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) access_log: AccessLog,
    pub(crate) stopping: watch::Sender<bool>,
    /// An old process answers these before it exits.
    pub(crate) admin_requests: Tracker,
    /// Present on a node of a fleet.
    pub(crate) node_status: Mutex<Option<NodeStatus>>,
    /// Connections check themselves one at a time, so that a reload doesn't stall traffic.
    pub(crate) recheck_turn: Semaphore,
    pub(crate) handshakes: HandshakeLimiter,
    /// Held from before the firewall's rules change until the listeners have followed them.
    pub(crate) switching: tokio::sync::Mutex<()>,
    pub(crate) resolver: Arc<Resolver>,
    pub(crate) mesh: MeshState,
    /// Absent until the first settings are applied, which in a fleet is after enrolment.
    listeners: Mutex<Option<Vec<Arc<ListenerHandle>>>>,
    /// The `accept_proxy` networks until then.
    first_proxies: Vec<IpNet>,
}

impl GatewayContext {
    pub(crate) fn new(access_log: AccessLog, listeners: &[Listener]) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        Arc::new(Self {
            metrics,
            access_log,
            stopping: watch::Sender::new(false),
            admin_requests: Tracker::default(),
            node_status: Mutex::default(),
            recheck_turn: Semaphore::new(1),
            handshakes: HandshakeLimiter::new(),
            switching: tokio::sync::Mutex::default(),
            resolver: Resolver::new(),
            mesh: MeshState::default(),
            listeners: Mutex::default(),
            first_proxies: listeners.iter().flat_map(|one| one.accept_proxy.clone()).collect(),
        })
    }

    pub(crate) fn set_listeners<'a>(
        &self,
        listeners: impl Iterator<Item = &'a Arc<ListenerHandle>>,
    ) {
        *self.listeners.lock() = Some(listeners.cloned().collect());
    }

    pub(crate) fn listeners(&self) -> Option<Vec<ListenerState>> {
        let listeners = self.listeners.lock();
        Some(listeners.as_ref()?.iter().map(|one| one.state.borrow().clone()).collect())
    }

    /// Whether any listener takes a PROXY header from this peer.
    pub(crate) fn is_proxy(&self, peer: SocketAddr) -> bool {
        match self.listeners() {
            Some(listeners) => listeners.iter().any(|one| one.service.is_proxy(Some(peer))),
            None => self.first_proxies.iter().any(|network| network.contains(&peer.ip())),
        }
    }

    pub(crate) fn readiness(&self, now: SystemTime) -> Readiness {
        match self.listeners() {
            _ if *self.stopping.borrow() => Readiness::not_ready("stopping"),
            None => Readiness::not_ready("starting, or not yet enrolled"),
            Some(listeners)
                if listeners.iter().any(|one| one.service.mesh().is_some())
                    && self.mesh.version().is_none() =>
            {
                Readiness::not_ready("the control plane hasn't sent the mesh's table yet")
            }
            Some(listeners) => Readiness::of(&listeners, now),
        }
    }

    /// Counts and logs a connection that has ended.
    pub(crate) fn record(
        &self,
        metrics: &ListenerMetrics,
        record: &Record,
        traffic: Option<Traffic<'_>>,
        ending: Option<&CloseReason>,
    ) {
        let outcome = ending.map_or(Outcome::Ok, |ending| ending.outcome);
        metrics.ended(outcome, traffic.map(|traffic| traffic.bytes).unwrap_or_default());
        let never_worked = traffic.is_none() || outcome == Outcome::PeerRefused;
        if let Some(suppressed) =
            self.access_log.admit(&metrics.label, record.peer, ending.filter(|_| never_worked))
        {
            self.access_log
                .write(|| Line::new(&metrics.label, record, traffic, ending, suppressed));
        }
    }
}
