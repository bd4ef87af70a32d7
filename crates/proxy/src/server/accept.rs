//! Taking clients off a listening socket, and starting a connection for each that there is room for.

use std::net::SocketAddr;
use std::sync::Arc;

use tokio::task::JoinHandle;

use super::connection::{Arrival, Connection};
use crate::io::listen::{Accepted, ListenSocket};
use crate::io::socket::Socket;
use crate::state::context::GatewayContext;
use crate::state::listener::ListenerHandle;
use crate::telemetry::access_line::Record;
use crate::telemetry::outcome::{CloseReason, Outcome};

pub(crate) struct AcceptLoop(JoinHandle<()>);

impl AcceptLoop {
    /// `take` gets each client, or why one had to be turned away.
    pub(crate) fn start<Taken: Future<Output = ()> + Send>(
        socket: Arc<ListenSocket>,
        shared: Arc<GatewayContext>,
        take: impl Fn(Result<Accepted, CloseReason>, &Arc<GatewayContext>) -> Taken + Send + 'static,
    ) -> Self {
        let no_files = |error| {
            Outcome::OverLimit.because(format_args!("{error}; raise the limit on open files"))
        };
        Self(tokio::spawn(async move {
            loop {
                let accepted = socket.accept_among(&shared.handshakes).await;
                take(accepted.map_err(no_files), &shared).await;
            }
        }))
    }

    /// For a socket that has one listener.
    pub(crate) fn for_listener(
        socket: Arc<ListenSocket>,
        listener: Arc<ListenerHandle>,
        shared: Arc<GatewayContext>,
    ) -> Self {
        Self::start(socket, shared, move |accepted, shared| {
            match accepted {
                Ok((client, peer)) => start_connection(client, peer, &listener, shared),
                Err(why) => reject(None, &why, &listener, shared),
            }
            std::future::ready(())
        })
    }

    /// Returns once the task has let go of the socket.
    pub(crate) async fn stop(self) {
        self.0.abort();
        let _ = self.0.await;
    }
}

pub(crate) fn start_connection(
    client: Socket,
    peer: Option<SocketAddr>,
    listener: &Arc<ListenerHandle>,
    shared: &Arc<GatewayContext>,
) {
    let room = listener.state.borrow().service.check_room(listener.connections.len());
    match room {
        Err(full) if !shared.handshakes.evict_from(&listener.state.borrow().metrics.label) => {
            reject(peer, &full, listener, shared)
        }
        _ => {
            let connection = Connection::new(Record::new(peer), listener, shared.clone());
            tokio::spawn(connection.run(Arrival::Socket(client)));
        }
    }
}

fn reject(
    peer: Option<SocketAddr>,
    why: &CloseReason,
    listener: &Arc<ListenerHandle>,
    shared: &GatewayContext,
) {
    let metrics = listener.state.borrow().metrics.clone();
    shared.record(&metrics, &Record::new(peer), None, Some(why));
}
