//! Following what other replicas write, and sending nodes elsewhere when that fails.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};
use tracing::{info, warn};

use crate::rollout::recovery::refresh;
use crate::state::ControlPlane;
use crate::state::failure_log::FailureLog;

/// How soon one replica sees what another has written.
const SHARED_POLL: Duration = Duration::from_millis(20);
const POLL: Duration = Duration::from_millis(250);
/// After this long, its nodes may be missing a revision or a removal.
const STALE_AFTER: Duration = Duration::from_secs(8);

/// A replica that is slower would hold the writers' lock for long, and so hold up the others.
const HEALTHY_TIME: Duration = Duration::from_secs(1);

pub(crate) async fn run(plane: Arc<ControlPlane>) {
    let (mut failures, mut refreshed) = (FailureLog::new("follow the database"), Instant::now());
    loop {
        let began = Instant::now();
        let mut attempt = std::pin::pin!(refresh(&plane));
        let in_time = timeout_at(refreshed + STALE_AFTER, &mut attempt).await;
        // With SQLite there is no other replica, and nothing that it could miss.
        if in_time.is_err()
            && plane.store.is_shared
            && plane.ready_since.send_replace(None).is_some()
        {
            warn!(
                "the database hasn't answered for {} seconds; sending nodes and commands to other replicas",
                STALE_AFTER.as_secs()
            );
        }
        let works = failures.note(if let Ok(result) = in_time { result } else { attempt.await });
        if works {
            refreshed = Instant::now();
            if !plane.is_ready() && began.elapsed() < HEALTHY_TIME {
                plane.ready_since.send_replace(Some(refreshed));
                info!("taking nodes and commands again");
            }
        }
        sleep(if works && plane.store.is_shared { SHARED_POLL } else { POLL }).await;
    }
}
