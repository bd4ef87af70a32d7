//! A replica's periodic jobs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use qshield_base::distinct;
use qshield_fleet::names::MAX_ADDRESSES;
use qshield_fleet::{base64, clock};
use tokio::time::{Instant, sleep};

use crate::membership::replicas::drop_vanished;
use crate::state::ControlPlane;
use crate::state::failure_log::FailureLog;
use crate::store::replicas::{self, HEARTBEAT_INTERVAL};
use crate::store::{self, retention};
use crate::telemetry::alerts::raise_alerts;

const PRUNE_INTERVAL: Duration = Duration::from_mins(10);

pub(crate) async fn run(plane: Arc<ControlPlane>) {
    let (mut failures, mut prune_at) =
        (FailureLog::new("keep the database in order"), Instant::now());
    let mut copying = FailureLog::new("copy the revoked tokens to the home");
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        plane.ready().await;
        copying.note(plane.sync_revocations().await);
        let round = async {
            plane.check_clock().await?;
            drop_vanished(&plane).await?;
            raise_alerts(&plane).await?;
            if Instant::now() >= prune_at {
                prune_at = Instant::now() + PRUNE_INTERVAL;
                let mut tx = plane.store.write().await?;
                retention::prune(&mut tx, plane.clock.at_least()).await?;
                tx.commit().await?;
            }
            Ok(())
        };
        failures.note(round.await);
    }
}

/// Apart from the other jobs, so that none of them can make this replica look dead.
pub(crate) async fn beat(plane: Arc<ControlPlane>) {
    let mut failures = FailureLog::new("show that this replica runs");
    loop {
        sleep(HEARTBEAT_INTERVAL).await;
        failures.note(heartbeat(&plane).await);
    }
}

pub(crate) async fn save_last_revision(plane: Arc<ControlPlane>) {
    let (mut heads, mut stored) = (plane.head.subscribe(), None);
    let mut failures = FailureLog::new("keep the last revision in the home");
    loop {
        let head = heads.borrow_and_update().clone();
        if stored.replace(head.current.position()) != Some(head.current.position()) {
            let plane = plane.clone();
            let written = tokio::task::spawn_blocking(move || {
                plane.folder.store_last_revision(&head.current.directive())
            });
            if !failures.note(async { written.await? }.await) {
                stored = None;
                sleep(HEARTBEAT_INTERVAL).await;
                continue;
            }
        }
        if heads.changed().await.is_err() {
            return;
        }
    }
}

/// Shows that this replica runs, and learns where the others are.
pub(crate) async fn heartbeat(plane: &ControlPlane) -> Result<()> {
    let (own, now, mut tx) =
        (&plane.settings.advertise, clock::now(), plane.store.write_own_rows().await?);
    let others = replicas::heartbeat(
        &mut tx,
        &plane.replica,
        own,
        &base64::encode(plane.delivery_key.public_key().as_bytes()),
        now,
    )
    .await?;
    tx.commit().await?;
    let mut all = distinct(own.iter().cloned().chain(others));
    all.truncate(MAX_ADDRESSES);
    if all != plane.addresses() {
        let local = local_address(plane.settings.listen).to_string().parse();
        plane.folder.store_addresses(&distinct(local.into_iter().chain(all.iter().cloned())))?;
        *plane.addresses.lock() = all;
    }
    Ok(())
}

/// So that its nodes don't show as online, and its home has the other replicas' last revocations.
pub(crate) async fn retire(plane: &ControlPlane) -> Result<()> {
    let mut tx = plane.store.write().await?;
    store::sessions::detach_all(&mut tx, &plane.replica).await?;
    tx.commit().await?;
    plane.sync_revocations().await
}

/// Where this host's own commands reach a listener.
fn local_address(listen: SocketAddr) -> SocketAddr {
    match listen.ip() {
        IpAddr::V4(ip) if ip.is_unspecified() => (Ipv4Addr::LOCALHOST, listen.port()).into(),
        IpAddr::V6(ip) if ip.is_unspecified() => (Ipv6Addr::LOCALHOST, listen.port()).into(),
        _ => listen,
    }
}
