//! Counting what the network does to a TLS connection: retransmissions, and stalled handshakes.
//! They are only counted. Honest paths lose packets, so none is a reason to end a connection.

use std::sync::Arc;
use std::time::Duration;

use qshield_sys::TcpState;
use tokio::net::TcpStream;
use tokio::time::Instant;

use super::metrics::{ListenerMetrics, Role};

pub(crate) struct PathWatch {
    metrics: Arc<ListenerMetrics>,
    role: Role,
    /// Until the handshake is done.
    deadline: Option<Instant>,
    counted: u32,
}

impl PathWatch {
    /// Comes before the handshake's own timer is started, so that its deadline is no later.
    pub(crate) fn new(metrics: &Arc<ListenerMetrics>, role: Role, time_limit: Duration) -> Self {
        Self {
            metrics: metrics.clone(),
            role,
            deadline: Instant::now().checked_add(time_limit),
            counted: 0,
        }
    }

    pub(crate) fn handshake_done(&mut self, stream: &TcpStream) {
        self.deadline = None;
        self.count(stream);
    }

    /// Also for when the socket is dropped, which is how a handshake that timed out ends.
    pub(crate) fn count(&mut self, stream: &TcpStream) {
        let Ok(state) = TcpState::of(stream) else { return };
        let new = state
            .retransmissions
            .saturating_sub(std::mem::replace(&mut self.counted, state.retransmissions));
        if new > 0 {
            self.metrics.retransmitted(self.role, new);
        }
        if self.deadline.is_some_and(|deadline| deadline <= Instant::now()) {
            self.metrics.stalled(self.role, state.is_stuck);
        }
    }
}
