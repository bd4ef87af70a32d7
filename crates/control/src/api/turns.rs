//! Limits on the callers that aren't administrators, so that none holds up another, or a rollout.

use std::collections::HashMap;
use std::sync::{Arc, LazyLock, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

const REQUESTS_PER_GRANT: usize = 8;

static GRANTS: LazyLock<Mutex<HashMap<String, Weak<Semaphore>>>> = LazyLock::new(Mutex::default);
static WORKERS: Semaphore = Semaphore::const_new(2);

/// For all of a request, however slowly its client sends or reads.
pub(super) async fn for_grant(name: &str) -> Option<OwnedSemaphorePermit> {
    let own = {
        let mut grants = GRANTS.lock();
        grants.retain(|_, turns| turns.strong_count() > 0);
        let own = grants.get(name).and_then(Weak::upgrade);
        let own = own.unwrap_or_else(|| Arc::new(Semaphore::new(REQUESTS_PER_GRANT)));
        grants.insert(name.to_owned(), Arc::downgrade(&own));
        own
    };
    own.acquire_owned().await.ok()
}

/// For the control plane's own part of it, since reports can be heavy.
pub(super) async fn for_work() -> Option<SemaphorePermit<'static>> {
    WORKERS.acquire().await.ok()
}
