//! Asking the nodes to report now, and waiting for them.

use std::time::Duration;

use anyhow::Result;
use tokio::time::{Instant, sleep};

use crate::rollout::recovery::refresh;
use crate::state::ControlPlane;
use crate::store::{replicas, reports};

const COLLECT_TIMEOUT: Duration = Duration::from_secs(3);

/// Has every attached node report now. Gives the names of all that didn't.
pub(crate) async fn collect(plane: &ControlPlane) -> Result<Vec<String>> {
    collect_from(plane, |_| true, Duration::MAX).await
}

/// The same, waiting only for the nodes that `is_wanted` picks by name, and no longer than `limit`.
pub(crate) async fn collect_from(
    plane: &ControlPlane,
    is_wanted: impl Fn(&str) -> bool,
    limit: Duration,
) -> Result<Vec<String>> {
    let mut tx = plane.store.write().await?;
    let number = replicas::request_reports(&mut tx).await?;
    tx.commit().await?;
    refresh(plane).await?;

    let (began, mut fewest, mut deadline) = (Instant::now(), usize::MAX, Instant::now());
    let mut pause = Duration::ZERO;
    loop {
        pause = (pause + Duration::from_millis(2)).min(Duration::from_millis(50));
        sleep(pause).await;
        let mut silent = reports::unanswered(&mut *plane.store.read().await?, number).await?;
        silent.retain(|(name, _)| is_wanted(name));
        let waiting = silent.iter().filter(|(_, is_online)| *is_online).count();
        if waiting < fewest {
            (fewest, deadline) = (waiting, Instant::now() + COLLECT_TIMEOUT);
        }
        if waiting == 0 || Instant::now() >= deadline || began.elapsed() >= limit {
            return Ok(silent.into_iter().map(|(name, _)| name).collect());
        }
    }
}
