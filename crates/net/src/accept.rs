//! An accept loop with a limit on open connections.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;

/// After an error, which most likely means that no descriptor is left.
const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Limit {
    /// Further clients wait in the kernel's queue.
    Queue(usize),
    /// Further clients are closed.
    Close(usize),
    /// The handler has its own.
    None,
}

/// Runs each connection's handler in a task of its own. It never returns.
pub async fn serve<C, A, H>(accept: impl Fn() -> A, limit: Limit, mut handle: impl FnMut(C) -> H)
where
    A: Future<Output = io::Result<C>>,
    H: Future<Output: Send> + Send + 'static,
{
    let permits = Arc::new(Semaphore::new(match limit {
        Limit::Queue(most) | Limit::Close(most) => most,
        Limit::None => Semaphore::MAX_PERMITS,
    }));
    loop {
        if matches!(limit, Limit::Queue(_)) {
            drop(permits.acquire().await);
        }
        let Ok(connection) = accept().await else {
            tokio::time::sleep(RETRY_DELAY).await;
            continue;
        };
        let Ok(permit) = permits.clone().try_acquire_owned() else { continue };
        let handler = handle(connection);
        tokio::spawn(async move {
            handler.await;
            drop(permit);
        });
    }
}
