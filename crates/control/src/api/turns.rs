//! Limits on the callers that aren't administrators, so that none holds up another, or a rollout.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use qshield_base::token_bucket::TokenBucket;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::state::weak_map::WeakMap;

const REQUESTS_PER_GRANT: usize = 8;
pub(super) const INVITES_PER_HOUR: u32 = 1000;

static GRANTS: LazyLock<WeakMap<String, Semaphore>> = LazyLock::new(WeakMap::default);
static ENROLLERS: LazyLock<Mutex<HashMap<String, TokenBucket>>> = LazyLock::new(Mutex::default);
static WORKERS: Semaphore = Semaphore::const_new(2);

/// For all of a request, however slowly its client sends or reads.
pub(super) async fn for_grant(name: &str) -> Option<OwnedSemaphorePermit> {
    let own = GRANTS.get_or_insert(name.to_owned(), || Semaphore::new(REQUESTS_PER_GRANT));
    own.acquire_owned().await.ok()
}

/// For the control plane's own part of it, since reports can be heavy.
pub(super) async fn for_work() -> Option<SemaphorePermit<'static>> {
    WORKERS.acquire().await.ok()
}

/// Each invite adds an audit entry, and those are kept for good.
pub(super) fn enroller_may_invite(name: &str) -> bool {
    let (mut buckets, now) = (ENROLLERS.lock(), Instant::now());
    buckets.retain(|_, bucket| !bucket.is_full(now));
    let new = || TokenBucket::new(INVITES_PER_HOUR, Duration::from_hours(1) / INVITES_PER_HOUR);
    buckets.entry(name.to_owned()).or_insert_with(new).admit(now).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_enroller_has_its_own_1000_invites() {
        assert_eq!((0..1001).filter(|_| enroller_may_invite("one")).count(), 1000);
        assert!(enroller_may_invite("other"));
    }
}
