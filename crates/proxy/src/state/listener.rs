//! A listener as its connections see it.

use std::sync::Arc;

use tokio::sync::watch;
use tokio::time::Instant;

use super::service::Service;
use crate::telemetry::metrics::ListenerMetrics;
use crate::tracker::Tracker;

/// It outlasts reloads, and lasts after the listener is removed until its connections have ended.
pub(crate) struct ListenerHandle {
    /// Each connection and link watches this, and checks itself again at each change.
    pub(crate) state: watch::Sender<ListenerState>,
    /// With the links that it has accepted. These count toward `max_connections`.
    pub(crate) connections: Tracker,
    pub(crate) dialled_links: Tracker,
}

/// A listener's settings now.
#[derive(Clone)]
pub(crate) struct ListenerState {
    pub(crate) service: Arc<Service>,
    pub(crate) metrics: Arc<ListenerMetrics>,
    pub(crate) since: Instant,
    /// When and why every connection must close, once the listener has.
    pub(crate) closing: Option<(Instant, &'static str)>,
    /// A newer process has its socket. Connections stay, but send new work there.
    pub(crate) is_handed_over: bool,
}

impl ListenerState {
    /// Whether no more clients will come.
    pub(crate) fn is_closed(&self) -> bool {
        self.closing.is_some() || self.is_handed_over
    }
}

impl ListenerHandle {
    pub(crate) fn new(state: ListenerState) -> Arc<Self> {
        let (connections, dialled_links) = Default::default();
        Arc::new(Self { state: watch::Sender::new(state), connections, dialled_links })
    }

    pub(crate) fn service(&self) -> Arc<Service> {
        self.state.borrow().service.clone()
    }

    /// An earlier deadline is kept.
    pub(crate) fn close_by(&self, deadline: Instant, why: &'static str) {
        self.state.send_modify(|state| {
            state.closing = state.closing.into_iter().chain([(deadline, why)]).min();
        });
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.connections.is_empty() && self.dialled_links.is_empty()
    }

    pub(crate) async fn emptied(&self) {
        self.connections.emptied().await;
        self.dialled_links.emptied().await;
    }
}
