//! Keeping a summary of every object of one kind.

use std::collections::HashMap;
use std::fmt::Debug;
use std::pin::pin;
use std::time::Duration;

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource, ResourceExt};
use parking_lot::{Mutex, MutexGuard};
use qshield_base::backoff::Backoff;
use qshield_base::text::sanitize;
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::sleep;
use tracing::{info, warn};

use super::PAGE_SIZE;

const FIRST_PAUSE: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(5);

/// By UID.
pub(super) type Objects<T> = HashMap<String, T>;

/// Absent until the first list is complete. While the API server is away, it stays as it was.
pub(super) struct Watched<T>(Mutex<Option<Objects<T>>>);

impl<T> Default for Watched<T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<T: PartialEq> Watched<T> {
    pub(super) fn lock(&self) -> MutexGuard<'_, Option<Objects<T>>> {
        self.0.lock()
    }

    pub(super) async fn follow<K>(
        &self,
        api: Api<K>,
        kind: &str,
        summarize: fn(K) -> T,
        changed: &Notify,
    ) where
        K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
    {
        let mut events =
            pin!(watcher::watcher(api, watcher::Config::default().page_size(PAGE_SIZE)));
        let (mut listed, mut is_failing) = (Objects::new(), false);
        let mut backoff = Backoff::new(FIRST_PAUSE, LONGEST_PAUSE);
        let summary = |object: K| (object.uid().unwrap_or_default(), summarize(object));
        while let Some(event) = events.next().await {
            let is_news = match event {
                Err(error) => {
                    if !std::mem::replace(&mut is_failing, true) {
                        let error = sanitize(&error.to_string(), 400);
                        warn!("can't watch {kind}, so the last that were seen stay: {error}");
                    }
                    sleep(backoff.next_delay()).await;
                    continue;
                }
                Ok(Event::Init) => {
                    listed.clear();
                    continue;
                }
                Ok(Event::InitApply(object)) => {
                    listed.extend([summary(object)]);
                    continue;
                }
                Ok(Event::InitDone) => {
                    *self.lock() = Some(std::mem::take(&mut listed));
                    true
                }
                Ok(Event::Apply(object)) => self.put(summary(object)),
                Ok(Event::Delete(object)) => {
                    let uid = object.uid().unwrap_or_default();
                    self.lock().as_mut().and_then(|all| all.remove(&uid)).is_some()
                }
            };
            backoff.reset();
            if std::mem::take(&mut is_failing) {
                info!("can watch {kind} again");
            }
            if is_news {
                changed.notify_one();
            }
        }
    }

    fn put(&self, (uid, summary): (String, T)) -> bool {
        let mut all = self.lock();
        let all = all.as_mut().filter(|all| all.get(&uid) != Some(&summary));
        all.map(|all| all.insert(uid, summary)).is_some()
    }
}
