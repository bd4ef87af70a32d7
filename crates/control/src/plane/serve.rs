//! The life of a control plane's process.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use parking_lot::Mutex;
use qshield_crypto::algorithm::ML_DSA_65;
use qshield_fleet::names::MAX_ADDRESSES;
use qshield_fleet::{Address, clock};
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, watch};
use tracing::info;

use super::head::Head;
use super::recovery::RevisionSource;
use super::revocations::Revocations;
use super::servers::Servers;
use super::store::{Store, execute, fetch_optional};
use super::{
    ControlHome, ControlPlane, DatabaseUrl, Keys, Refused, Unattended, confirmations, flows, keys,
    listener, rollout, schema, telemetry, upkeep,
};

pub const MAX_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(7 * 24);
pub const MAX_EXPIRED_GRACE: Duration = Duration::from_hours(30 * 24);
/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

pub struct Settings {
    pub home: PathBuf,
    pub listen: SocketAddr,
    /// Empty for the address that it listens on.
    pub advertise: Vec<Address>,
    /// Absent for SQLite in the home.
    pub database: Option<DatabaseUrl>,
    /// Chains and their keys, for browsers and other outside clients.
    pub certificates: Vec<(PathBuf, PathBuf)>,
    pub certificate_lifetime: Duration,
    pub expired_grace: Duration,
    pub unattended: Unattended,
}

/// Runs until SIGTERM or SIGINT.
pub fn serve(settings: Settings) -> Result<()> {
    // At least two, since signing takes one over.
    let runtime = qshield_net::prepare_process(Some(cores().max(2)))?;
    let result = runtime.block_on(async { tokio::spawn(run(settings)).await? });
    runtime.shutdown_timeout(Duration::from_millis(500));
    result
}

async fn run(mut settings: Settings) -> Result<()> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let folder = ControlHome::of(&settings.home);
    let _lock = folder.lock()?;
    let socket =
        bind(settings.listen).with_context(|| format!("can't listen on {}", settings.listen))?;
    settings.listen = socket.local_addr()?;
    if settings.advertise.is_empty() {
        settings.advertise.push(settings.listen.to_string().parse().map_err(anyhow::Error::msg)?);
    }
    ensure!(
        settings.advertise.len() <= MAX_ADDRESSES,
        "advertise at most {MAX_ADDRESSES} addresses"
    );

    let store = match &settings.database {
        Some(url) => Store::postgres(url).await?,
        None => Store::sqlite(&folder.database()).await?,
    };
    let (keys, head) = open_fleet(&store, &folder).await?;
    let revocations = Revocations::open(&store, &folder, &keys).await?;
    let (reports, deliveries) = mpsc::channel(telemetry::QUEUE);
    let plane = Arc::new(ControlPlane {
        replica: hex::encode(qshield_pki::random::<8>()?),
        started_at: clock::now(),
        addresses: Mutex::default(),
        head: watch::Sender::new(head),
        refreshing: Default::default(),
        sessions: Mutex::default(),
        confirmations: Default::default(),
        new_findings: Default::default(),
        signing: Semaphore::new(cores()),
        reading: Semaphore::new(2),
        keys: Arc::new(keys),
        settings,
        folder,
        store,
        reports,
        revocations,
        strangers: Default::default(),
    });
    let last = plane.folder.last_revision();
    match plane.hear_of(last, RevisionSource::Replica).await {
        Err(error) if error.is::<Refused>() => {
            return Err(error.context("this home served another fleet; use a new one"));
        }
        heard => heard?,
    }
    plane.sync_revocations().await?;
    upkeep::announce(&plane).await?;
    let servers = Servers::new(&plane.keys, &plane.settings, plane.head().channel())?;

    tokio::spawn(confirmations::keep_writing(plane.clone()));
    tokio::spawn(telemetry::keep_storing(plane.clone(), deliveries));
    tokio::spawn(upkeep::keep_up(plane.clone()));
    tokio::spawn(upkeep::keep_last_revision(plane.clone()));
    tokio::spawn(flows::keep_protecting(plane.clone()));
    greet(&plane);
    tokio::select! {
        result = listener::accept(plane.clone(), socket, servers) => result?,
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    info!("stopping; nodes keep their revision");
    let _ = tokio::time::timeout(Duration::from_secs(2), upkeep::retire(&plane)).await;
    Ok(())
}

/// Makes the keys and the first revision if there are none, and refuses keys of another fleet.
async fn open_fleet(store: &Store, folder: &ControlHome) -> Result<(Keys, Arc<Head>)> {
    let (path, mut tx) = (folder.keys(), store.write().await?);
    schema::migrate(&mut tx, schema::MIGRATIONS).await?;
    let fleet: Option<(String,)> = fetch_optional!(tx, "SELECT keys FROM fleet");
    let advice = "copy control/keys from the home of one of its replicas, or from the backup";
    if !path.exists() {
        ensure!(
            fleet.is_none(),
            "the database has a fleet, and {} is missing; {advice}",
            path.display()
        );
        Keys::create(&path)?;
        info!(
            "made the fleet's keys in {}; back that folder up, and keep it secret",
            path.display()
        );
    }
    let keys = Keys::load(&path)?;
    match fleet {
        Some((fingerprint,)) if fingerprint == keys.fingerprint() => {}
        Some(_) => {
            bail!("the keys in {} aren't those of the database's fleet; {advice}", path.display())
        }
        None => rollout::found_fleet(&mut tx, &keys).await?,
    }
    if !store.is_shared {
        execute!(tx, "DELETE FROM replicas");
    }
    let head = Head::read(&mut tx, &keys, None).await?;
    tx.commit().await?;
    Ok((keys, head))
}

fn greet(plane: &ControlPlane) {
    let head = plane.head();
    if plane.settings.certificates.is_empty() {
        let root = keys::key_path(&plane.folder.keys(), keys::CONTROL_CA, &ML_DSA_65)
            .with_extension("crt");
        info!("for Chromium, import {} at chrome://certificate-manager", root.display());
    }
    info!(
        "the dashboard is at https://{}/; its password is a token from `qshield control grant --name YOU`",
        plane.settings.advertise[0]
    );
    info!(
        "listening on {} (revision {}: {})",
        plane.settings.listen,
        head.revision().number,
        head.revision().rules.describe()
    );
}

/// Where this host's own commands reach a listener.
pub(super) fn local_address(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}

fn bind(address: SocketAddr) -> std::io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

fn cores() -> usize {
    std::thread::available_parallelism().map_or(1, NonZeroUsize::get)
}
