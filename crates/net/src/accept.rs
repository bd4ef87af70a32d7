//! An accept loop with a limit on open connections.

use std::collections::HashMap;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio::task::JoinHandle;

/// After an error, which most likely means that no descriptor is left.
const RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy)]
pub enum Limit {
    /// Further clients wait in the kernel's queue.
    Queue(usize),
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
        Limit::Queue(most) => most,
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

/// As [`serve`], for a port that anyone can reach. Past `most` connections, the address that has the most
/// loses its oldest, so that idle ones lock nobody out.
pub async fn serve_evicting<C, P, A, H>(
    accept: impl Fn() -> A,
    most: usize,
    mut handle: impl FnMut(C, P) -> H,
) where
    P: Copy + Into<Option<SocketAddr>>,
    A: Future<Output = io::Result<(C, P)>>,
    H: Future<Output: Send + 'static> + Send + 'static,
{
    let mut open = Vec::<(Option<IpAddr>, JoinHandle<H::Output>)>::new();
    loop {
        let Ok((connection, peer)) = accept().await else {
            tokio::time::sleep(RETRY_DELAY).await;
            continue;
        };
        open.retain(|(_, task)| !task.is_finished());
        open.push((peer.into().map(|peer| peer.ip()), tokio::spawn(handle(connection, peer))));
        if open.len() > most {
            let (_, task) = open.remove(oldest_of_busiest(&open));
            task.abort();
            let _ = task.await;
        }
    }
}

fn oldest_of_busiest<T>(open: &[(Option<IpAddr>, T)]) -> usize {
    let mut counts = HashMap::<_, usize>::new();
    open.iter().for_each(|(source, _)| *counts.entry(source).or_default() += 1);
    let most = counts.values().max();
    open.iter().position(|(source, _)| counts.get(source) == most).unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_evicts_only_its_own_connections() {
        let from = |host| (Some(IpAddr::from([192, 0, 2, host])), ());
        assert_eq!(oldest_of_busiest(&[1, 2, 3, 2].map(from)), 1);
        assert_eq!(oldest_of_busiest(&[1, 2, 3, 4].map(from)), 0);
    }
}
