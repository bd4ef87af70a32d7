//! A pair of key managers for trials. Their keys are ordinary random numbers from one process, and
//! give no quantum security.

pub(crate) mod call;
mod fibre;
mod https;
mod pool;
mod station;
mod trial_ca;

use std::net::SocketAddr;
use std::path::Path;
use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result, anyhow};
use parking_lot::Mutex;
use pool::Pool;
use qshield_tls::{ClientAuth, Policy, Server, ServerSettings};
use station::Station;
use tokio::net::TcpListener;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};
use trial_ca::TrialCa;

use crate::wire::SIMULATED;
use crate::{Manager, SaeId};

pub use fibre::Fibre;

pub const MAX_STOCK: u64 = 100_000;

pub struct Settings {
    pub a: Site,
    pub b: Site,
    /// The keys to start with.
    pub stock: u64,
    pub keys_per_second: f64,
}

/// A key manager, and the application that it serves.
pub struct Site {
    pub listen: SocketAddr,
    pub sae: SaeId,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
enum End {
    A,
    B,
}

impl End {
    fn other(self) -> Self {
        if self == Self::A { Self::B } else { Self::A }
    }

    fn letter(self) -> char {
        if self == Self::A { 'a' } else { 'b' }
    }

    /// Says what it is wherever a status is shown.
    fn manager_id(self) -> String {
        format!("{SIMULATED}{}", self.letter())
    }
}

/// Serves until a signal stops it.
pub async fn run(settings: Settings, home: &Path) -> Result<()> {
    let Settings { a, b, stock, keys_per_second } = settings;
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    // First, so that a second simulator on these ports leaves the first one's files alone.
    let (listener_a, listener_b) = (bind(a.listen).await?, bind(b.listen).await?);
    let ca = TrialCa::open(home, SystemTime::now())?;
    let policy = Arc::new(Policy::named(Manager::DEFAULT_POLICY).map_err(|why| anyhow!(why))?);

    warn!("this is a simulator: its keys are ordinary random numbers, with no quantum security");
    info!("{stock} keys in stock, and {}", pace(keys_per_second));
    info!("trust {}", ca.path().display());
    let pool = Arc::new(Mutex::new(Pool::new(stock, keys_per_second, Instant::now())));
    for (end, listener, own, peer) in [(End::A, listener_a, &a, &b), (End::B, listener_b, &b, &a)] {
        let trust = Arc::new(ca.trust());
        let settings = ServerSettings {
            policy: policy.clone(),
            credentials: vec![ca.issue_to_manager(own.listen.ip())?],
            client_auth: Some(ClientAuth { trust, allow: Vec::new(), required: true }),
            resumption: false,
            alpn: Vec::new(),
        };
        let server = Server::new(settings, &mut Vec::new())?;
        let certificate = ca.issue_to_application(end, &own.sae)?;
        let (own_sae, peer_sae) = (own.sae.to_string(), peer.sae.to_string());
        info!(
            "listening on {} as {}, for {own_sae} with {}",
            listener.local_addr()?,
            end.manager_id(),
            certificate.display()
        );
        let station = Station { end, own_sae, peer_sae, pool: pool.clone() };
        tokio::spawn(https::serve(listener, server, station));
    }
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = interrupt.recv() => Ok(()),
    }
}

async fn bind(address: SocketAddr) -> Result<TcpListener> {
    let bound = TcpListener::bind(address).await;
    bound.with_context(|| format!("can't listen on {address} (port 0 takes any that is free)"))
}

fn pace(keys_per_second: f64) -> String {
    if keys_per_second == 0.0 {
        "no more will be made".to_owned()
    } else if keys_per_second < 1.0 {
        format!("one more every {:.1} seconds", keys_per_second.recip())
    } else {
        format!("{keys_per_second:.1} more each second")
    }
}
