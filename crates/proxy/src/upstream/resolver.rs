//! Looking host names up in the background, once for all the routes that use each.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join;
use parking_lot::Mutex;
use tokio::net::lookup_host;
use tokio::sync::{Notify, Semaphore, watch};
use tokio::time::sleep;

/// The system's resolver gives no time to live.
const REFRESH_INTERVAL: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
/// Between lookups, however often they are asked for.
pub(super) const SHORTEST_INTERVAL: Duration = Duration::from_millis(250);
/// Each lookup takes a thread, and reloads need some too.
const MAX_LOOKUPS_AT_ONCE: usize = 128;
const MAX_ADDRESSES: usize = 1024;

pub(crate) struct Resolver {
    names: Mutex<HashMap<String, Name>>,
    threads: Semaphore,
}

#[derive(Clone, Default)]
struct Name {
    answers: watch::Sender<Answer>,
    hurry: Arc<Notify>,
}

pub(crate) struct WatchedName {
    pub(crate) answers: watch::Receiver<Answer>,
    /// Brings the next lookup forward.
    pub(crate) hurry: Arc<Notify>,
}

#[derive(Clone, Default)]
pub(crate) struct Answer {
    /// From the last lookup that found any. They have no port.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Of the latest lookup.
    pub(crate) error: Option<String>,
}

impl Resolver {
    pub(crate) fn new() -> Arc<Self> {
        Arc::new(Self { names: Mutex::default(), threads: Semaphore::new(MAX_LOOKUPS_AT_ONCE) })
    }

    /// The name is kept fresh for as long as anyone watches it.
    pub(crate) fn watch(self: &Arc<Self>, host: &str) -> WatchedName {
        let mut names = self.names.lock();
        let Name { answers, hurry } = names.entry(host.to_owned()).or_insert_with(|| {
            let name = Name::default();
            tokio::spawn(self.clone().refresh(host.to_owned(), name.clone()));
            name
        });
        WatchedName { answers: answers.subscribe(), hurry: hurry.clone() }
    }

    async fn refresh(self: Arc<Self>, host: String, Name { answers, hurry }: Name) {
        loop {
            let found = self.look_up(&host).await;
            let pause = if found.is_ok() { REFRESH_INTERVAL } else { RETRY_INTERVAL };
            let before = answers.borrow().clone();
            match (&found, &before.error, before.addresses.is_empty()) {
                (Ok(_), Some(_), _) => tracing::info!("{host} resolves again"),
                (Err(error), None, true) => tracing::warn!("can't resolve {host}: {error}"),
                (Err(error), None, false) => {
                    tracing::warn!("can't resolve {host}, so its last addresses stay: {error}");
                }
                _ => {}
            }
            answers.send_replace(match found {
                Ok(addresses) => Answer { addresses, error: None },
                Err(error) => Answer { error: Some(error), ..before },
            });
            tokio::select! {
                () = sleep(pause) => {}
                () = answers.closed() => {}
                _ = join(sleep(SHORTEST_INTERVAL), hurry.notified()) => {}
            }
            let mut names = self.names.lock();
            if answers.is_closed() {
                names.remove(&host);
                return;
            }
        }
    }

    async fn look_up(&self, host: &str) -> Result<Vec<SocketAddr>, String> {
        let _thread = self.threads.acquire().await;
        let found = lookup_host((host, 0)).await.map_err(|error| error.to_string())?;
        Some(Vec::from_iter(found.take(MAX_ADDRESSES)))
            .filter(|addresses| !addresses.is_empty())
            .ok_or_else(|| "the name has no address".to_owned())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_name_is_shared_while_it_is_watched_and_then_forgotten() {
        let resolver = Resolver::new();
        let mut first = resolver.watch("localhost").answers;
        first.changed().await.unwrap();
        let second = resolver.watch("localhost").answers;
        assert!(second.borrow().addresses[0].ip().is_loopback());
        drop((first, second));
        let forgotten = async {
            while !resolver.names.lock().is_empty() {
                tokio::task::yield_now().await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), forgotten).await.unwrap();
    }
}
