//! Deadlines for the steps of a connection.

use std::time::Duration;

use tokio::time::{Instant, sleep_until, timeout};

use crate::telemetry::outcome::{CloseReason, Outcome};

pub(crate) async fn in_time<T>(
    limit: Duration,
    step: impl Future<Output = Result<T, CloseReason>>,
) -> Result<T, CloseReason> {
    timeout(limit, step).await.unwrap_or_else(|_| {
        let limit = humantime::format_duration(limit);
        Err(Outcome::HandshakeTimeout
            .because(format_args!("the handshake wasn't finished within {limit}")))
    })
}

/// Sleeps until the deadline, or for ever if there is none.
pub(crate) async fn until(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => sleep_until(deadline).await,
        None => std::future::pending().await,
    }
}
