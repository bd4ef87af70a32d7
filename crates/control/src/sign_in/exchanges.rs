//! Turns at exchanging a code with the provider. Anyone can ask for one, so a source waits behind its own
//! requests. It can then neither flood the provider nor keep others from signing in.

use std::net::IpAddr;
use std::sync::LazyLock;

use qshield_net::address::source_of;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, SemaphorePermit};

use crate::state::weak_map::WeakMap;

const MAX_PER_SOURCE: usize = 4;

static ALL: Semaphore = Semaphore::const_new(16);
static SOURCES: LazyLock<WeakMap<IpAddr, Semaphore>> = LazyLock::new(WeakMap::default);

pub(super) async fn turn(peer: IpAddr) -> Option<(OwnedSemaphorePermit, SemaphorePermit<'static>)> {
    let own = SOURCES.get_or_insert(source_of(peer), || Semaphore::new(MAX_PER_SOURCE));
    Some((own.acquire_owned().await.ok()?, ALL.acquire().await.ok()?))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn sources_that_take_every_turn_hold_another_up_for_only_one() {
        let from = |host| Box::pin(turn([192, 0, 2, host].into()));
        let mut flood = Vec::from_iter((1..=4).flat_map(|host| [host; 100]).map(from));
        let mut held = Vec::new();
        flood.retain_mut(|asked| asked.now_or_never().map(|turn| held.push(turn)).is_none());
        let mut other = from(5);
        assert!(held.len() == 16 && other.as_mut().now_or_never().is_none());
        held.pop();
        assert!(flood.iter_mut().all(|asked| asked.now_or_never().is_none()));
        assert!(other.now_or_never().is_some());
    }
}
