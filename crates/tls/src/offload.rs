//! Running the steps of a handshake that may sign with SLH-DSA, or on a token, away from the I/O threads.

use std::num::NonZeroUsize;
use std::sync::LazyLock;
use std::time::Duration;

use qshield_pki::CertifiedKey;
use tokio::sync::Semaphore;

use crate::context::HandshakeContext;
use crate::policy::SLH_DSA;
use crate::{Error, Failure};

/// One for each core. Those who wait are connections in their handshake, which has a time limit.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, NonZeroUsize::get))
});

/// A thread that waits for a token takes no CPU, and a network HSM works on many signatures at once.
static TOKEN_TURNS: Semaphore = Semaphore::const_new(64);

/// How long a key takes to sign, the quickest first.
#[derive(Clone, Copy, Debug, Default, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Signing {
    #[default]
    Quick,
    /// SLH-DSA takes a core from milliseconds to seconds.
    Slow,
    OnToken,
}

impl Signing {
    pub(crate) fn of(credential: &CertifiedKey) -> Self {
        match credential.key() {
            key if key.uri().is_some() => Self::OnToken,
            key if SLH_DSA.contains(&key.algorithm()) => Self::Slow,
            _ => Self::Quick,
        }
    }
}

/// How long a server waits for a turn. With no limit, a flood would have it sign only for peers that
/// are about to give up, and no handshake would ever finish.
pub(crate) const SERVER_SIGNING_TIMEOUT: Duration = Duration::from_secs(4);

/// rustls signs in the middle of a call that can't wait, so the whole call moves.
pub(crate) async fn run_step<T: Send + 'static>(
    signing: Signing,
    time_limit: Duration,
    step: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let (turns, shortage): (&'static Semaphore, _) = match signing {
        Signing::Quick => return Ok(step()),
        Signing::Slow => {
            (&TURNS, "too many handshakes are waiting for SLH-DSA; add cores, or use links")
        }
        Signing::OnToken => (
            &TOKEN_TURNS,
            "too many handshakes are waiting for the PKCS#11 token; check it, or use links",
        ),
    };
    // Boxed, so that other handshakes don't pay for its size.
    Box::pin(async {
        let turn = tokio::time::timeout(time_limit, turns.acquire())
            .await
            .map_err(|_| Error::new(Failure::Busy, shortage))?;
        let context = HandshakeContext::with(std::mem::take).unwrap_or_default();
        let finished = tokio::task::spawn_blocking(move || {
            // Held here, since the work goes on even if its connection is given up.
            let _turn = turn;
            context.lend_to(step)
        });
        let (result, context) = finished
            .await
            .map_err(|_| Error::new(Failure::Closed, "the signing thread stopped"))?;
        HandshakeContext::with(|own| *own = context);
        Ok(result)
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_step_that_gets_no_turn_in_time_is_refused_and_never_run() {
        let cores = std::thread::available_parallelism().unwrap().get();
        let turns = TURNS.acquire_many(cores as u32).await.unwrap();
        let refused = run_step(Signing::Slow, Duration::from_millis(1), || unreachable!()).await;
        assert!(refused.is_err_and(|error| error.failure == Failure::Busy));
        drop(turns);
        assert_eq!(run_step(Signing::Slow, Duration::MAX, || 1).await.ok(), Some(1));
    }
}
