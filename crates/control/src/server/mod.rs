//! Starting and stopping a replica, and its listener and background tasks.

mod admin;
mod copies;
mod database_watch;
mod enrolment_queue;
mod listener;
mod maintenance;
mod opening;
mod pre_auth;
mod requests;
mod session;
mod sessions;
mod tls;
mod webhook;

use std::net::SocketAddr;
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use qshield_crypto::KemKey;
use qshield_crypto::algorithm::{ML_DSA_65, X_WING};
use qshield_fleet::names::MAX_ADDRESSES;
use qshield_kubernetes::Cluster;
use qshield_net::systemd;
use tokio::net::{TcpListener, TcpSocket};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::Instant;
use tracing::info;

use self::admin::Admin;
use self::sessions::Sessions;
use self::tls::{Issuers, TlsServers};
use crate::error::Refused;
use crate::flows::unattended;
use crate::home::ControlHome;
use crate::home::key_folder::CONTROL_CA;
use crate::kubernetes;
use crate::rollout::recovery::{RevisionSource, hear_of};
use crate::state::clock::TrustedClock;
use crate::state::key_changes::KeySources;
use crate::state::revocations::Revocations;
use crate::state::{ControlPlane, Settings};
use crate::store::Store;
use crate::telemetry::{alert_delivery, ingest};

/// The kernel lowers this to its own limit.
const BACKLOG: u32 = 65_535;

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
    // These mean something to a gateway, and `pkill qshield` sends them here too.
    let _ignored = [
        signal(SignalKind::hangup())?,
        signal(SignalKind::user_defined1())?,
        signal(SignalKind::user_defined2())?,
    ];
    let folder = ControlHome::of(&settings.home).with_passphrase(settings.passphrase.clone());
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

    let open_admin = |address| {
        Admin::start(bind(address).with_context(|| format!("can't listen on {address}"))?)
    };
    let admin = settings.admin.map(open_admin).transpose()?;

    let store = match &settings.database {
        Some(url) => Store::postgres(url).await?,
        None => Store::sqlite(&folder.database()).await?,
    };
    let cluster = match settings.kubernetes {
        Some(_) => Some(Cluster::new(qshield_kubernetes::connect(None, None).await?)),
        None => None,
    };
    let sources = KeySources {
        folder: folder.keys(),
        delivery: None,
        secret: cluster.as_ref().zip(settings.keys_secret()),
    };
    let (keys, head) = opening::open_fleet(&store, &folder, &sources, &settings).await?;
    let revocations = Revocations::open(&store, &folder, &keys).await?;
    let clock = TrustedClock::new(crate::store::clock::trusted(&mut *store.read().await?).await?);
    let (reports, deliveries) = mpsc::channel(ingest::QUEUE);
    let sessions = Arc::new(Sessions::new(reports));
    let plane = Arc::new(ControlPlane {
        replica: hex::encode(qshield_pki::random::<8>()?),
        clock,
        ready_since: watch::Sender::new(Some(Instant::now())),
        addresses: Mutex::default(),
        head: watch::Sender::new(head),
        refreshing: Default::default(),

        new_findings: Default::default(),
        signing: Semaphore::new(cores()),

        keys: Mutex::new(Arc::new(keys)),
        changing_keys: Default::default(),
        delivery_key: KemKey::generate_for(&X_WING)?,
        settings,
        folder,
        store,
        revocations,
        cluster,
    });
    let last = plane.folder.last_revision();
    match hear_of(&plane, last, RevisionSource::Replica).await {
        Err(error) if error.is::<Refused>() => {
            return Err(error.context("this home served another fleet; use a new one"));
        }
        heard => heard?,
    }
    plane.publish_keys(plane.head().revision().keys).await;
    plane.sync_revocations().await?;
    plane.check_clock().await?;
    maintenance::heartbeat(&plane).await?;
    let servers = TlsServers::new(&Issuers::of(&plane), &plane.settings, plane.head().channel())?;

    tokio::spawn(sessions::write_confirmations(plane.clone(), sessions.clone()));
    tokio::spawn(database_watch::run(plane.clone()));
    tokio::spawn(copies::run(plane.clone(), sessions.clone()));
    tokio::spawn(ingest::run(plane.clone(), deliveries));
    tokio::spawn(maintenance::beat(plane.clone()));
    tokio::spawn(maintenance::run(plane.clone()));
    tokio::spawn(maintenance::save_last_revision(plane.clone()));
    tokio::spawn(unattended::run(plane.clone()));
    tokio::spawn(alert_delivery::run(plane.clone()));
    serve_cluster(&plane)?;
    if let Some(admin) = admin {
        admin.follow(plane.clone(), servers.web.subscribe()).await;
    }
    log_start(&plane);
    systemd::ready();
    tokio::select! {
        () = listener::accept(plane.clone(), sessions, socket, servers) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    systemd::stopping();
    info!("stopping; nodes keep their revision");
    let _ = tokio::time::timeout(Duration::from_secs(2), maintenance::retire(&plane)).await;
    Ok(())
}

fn serve_cluster(plane: &Arc<ControlPlane>) -> Result<()> {
    let Some(settings) = &plane.settings.kubernetes else { return Ok(()) };
    let listener = bind(settings.webhook_listen)
        .with_context(|| format!("can't listen on {}", settings.webhook_listen))?;
    webhook::start(plane, settings, listener)?;
    tokio::spawn(kubernetes::policies::run(plane.clone()));
    let (plane, run) = (plane.clone(), u64::from_le_bytes(qshield_pki::random()?));
    tokio::spawn(async move {
        if let Some(cluster) = &plane.cluster {
            cluster.follow(run).await;
        }
    });
    Ok(())
}

fn log_start(plane: &ControlPlane) {
    let head = plane.head();
    if plane.settings.certificates.is_empty() {
        let root = plane.folder.keys().root_path(CONTROL_CA, &ML_DSA_65);
        info!("for Chromium, import {} at chrome://certificate-manager", root.display());
    }
    if plane.keys().set.is_none() {
        info!(
            "the fleet has no root key; add one with `qshield control add-root`, so that stolen keys can be replaced"
        );
    }
    info!(
        "the dashboard is at https://{}/; sign in with a token from `qshield control grant --name YOU`",
        plane.settings.advertise[0]
    );
    info!(
        "listening on {} (revision {}: {})",
        plane.settings.listen,
        head.revision().number,
        head.revision().rules.describe()
    );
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
