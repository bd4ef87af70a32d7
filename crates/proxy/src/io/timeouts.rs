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

/// Notices a write that makes no progress, from a look at it every so often.
#[derive(Default)]
pub(crate) struct Stall(Option<Box<([usize; 3], Instant)>>);

impl Stall {
    /// The time between looks.
    pub(crate) fn interval(limit: Duration) -> Duration {
        limit / 4
    }

    /// `progress` is absent unless data waits for `peer`, and changes when that takes some.
    pub(crate) fn check(
        &mut self,
        progress: Option<[usize; 3]>,
        limit: Option<Duration>,
        peer: &str,
    ) -> Result<(), CloseReason> {
        match (self.0.as_deref(), progress.zip(limit)) {
            (_, None) => self.0 = None,
            (Some((before, since)), Some((progress, limit))) if *before == progress => {
                if since.elapsed() >= limit {
                    let limit = humantime::format_duration(limit);
                    return Err(Outcome::WriteTimeout
                        .because(format_args!("the {peer} took no data for {limit}")));
                }
            }
            (_, Some((progress, _))) => self.0 = Some(Box::new((progress, Instant::now()))),
        }
        Ok(())
    }
}
