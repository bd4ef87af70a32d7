//! Running the steps of a handshake that may sign with SLH-DSA away from the I/O threads.

use std::num::NonZeroUsize;
use std::sync::LazyLock;

use tokio::sync::Semaphore;

use crate::verifier::Notes;
use crate::{Error, Failure};

/// One for each core. Those who wait are connections in their handshake, which has a time limit.
static TURNS: LazyLock<Semaphore> = LazyLock::new(|| {
    Semaphore::new(std::thread::available_parallelism().map_or(1, NonZeroUsize::get))
});

/// rustls signs in the middle of a call that can't wait, so the whole call moves.
pub(crate) async fn run_step<T: Send + 'static>(
    is_slow: bool,
    step: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    if !is_slow {
        return Ok(step());
    }
    // Boxed, so that other handshakes don't pay for its size.
    Box::pin(async {
        let turn = TURNS.acquire().await;
        let notes = Notes::with(std::mem::take).unwrap_or_default();
        let finished = tokio::task::spawn_blocking(move || {
            // Held here, since the work goes on even if its connection is given up.
            let _turn = turn;
            notes.lend_to(step)
        });
        let (result, notes) = finished
            .await
            .map_err(|_| Error::new(Failure::Closed, "the signing thread stopped"))?;
        Notes::with(|own| *own = notes);
        Ok(result)
    })
    .await
}
