//! A socket that the firewall redirects to. It hands each connection to the listener for the address
//! that was dialled.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;

use parking_lot::Mutex;

use super::accept::{AcceptLoop, start_connection};
use crate::io::listen::{Accepted, ListenSocket};
use crate::state::context::GatewayContext;
use crate::state::listener::ListenerHandle;
use crate::telemetry::access_line::Record;
use crate::telemetry::metrics::ListenerMetrics;
use crate::telemetry::outcome::{CloseReason, Outcome};

pub(crate) type Listeners = HashMap<SocketAddr, Arc<ListenerHandle>>;

pub(crate) struct RedirectListener {
    pub(crate) socket: Arc<ListenSocket>,
    listeners: Arc<Mutex<Listeners>>,
    accept_loop: AcceptLoop,
}

impl RedirectListener {
    pub(crate) fn open(
        socket: Arc<ListenSocket>,
        listeners: Listeners,
        shared: &Arc<GatewayContext>,
    ) -> Self {
        let listeners = Arc::new(Mutex::new(listeners));
        let accept_loop = accept(socket.clone(), listeners.clone(), shared.clone());
        Self { socket, listeners, accept_loop }
    }

    pub(crate) fn lead_to(&self, listeners: Listeners) {
        *self.listeners.lock() = listeners;
    }

    pub(crate) async fn close(self) {
        self.accept_loop.stop().await;
    }
}

fn accept(
    socket: Arc<ListenSocket>,
    listeners: Arc<Mutex<Listeners>>,
    shared: Arc<GatewayContext>,
) -> AcceptLoop {
    let metrics = Arc::new(shared.metrics.listener(socket.address.to_string().into(), None));
    AcceptLoop::start(socket, shared, move |accepted, shared| {
        dispatch(accepted, listeners.clone(), metrics.clone(), shared.clone())
    })
}

async fn dispatch(
    accepted: Result<Accepted, CloseReason>,
    listeners: Arc<Mutex<Listeners>>,
    metrics: Arc<ListenerMetrics>,
    shared: Arc<GatewayContext>,
) {
    let (client, peer) = match accepted {
        Ok(accepted) => accepted,
        Err(why) => return shared.record(&metrics, &Record::new(None), None, Some(&why)),
    };
    // A direct connection has this socket's own address, which no listener has.
    let dialled = peer.and_then(|peer| client.original_destination(peer.is_ipv4()));
    let find = || dialled.and_then(|dialled| listeners.lock().get(&dialled).cloned());
    let mut listener = find();
    if listener.is_none() && dialled != client.local_address() {
        // A new rule redirects a moment before its listener is here.
        drop(shared.switching.lock().await);
        listener = find();
    }
    if let Some(listener) = listener {
        return start_connection(client, peer, &listener, &shared);
    }
    let dialled = dialled.map_or_else(|| metrics.label.to_string(), |one| one.to_string());
    let ending = Outcome::NoRoute.because(format_args!(
        "it dialled {dialled}, which no rule lists; the sidecar's port takes only what its rules redirect"
    ));
    shared.record(&metrics, &Record::new(peer), None, Some(&ending));
}
