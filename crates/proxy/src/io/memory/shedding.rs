//! Dropping the connections with the largest backlogs, when backpressure hasn't freed enough memory.

use std::cmp::Reverse;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::Waker;
use std::time::{Duration, Instant};

use qshield_sys::MemoryLimit;
use tokio::time::{sleep, timeout};

use super::{Account, BUDGET, backlog_allowance, limit, soft_limit, used};

/// Nothing signals a rise in the kernel's socket buffers.
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);
/// The time that paused connections get to pass their backlogs on.
const GRACE: Duration = Duration::from_millis(25);
/// After this long, a dropped connection isn't expected to free any more.
const TIME_TO_FREE: Duration = Duration::from_millis(500);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

pub(super) async fn run(system: MemoryLimit) {
    let sample = || BUDGET.socket_bytes.store(system.socket_bytes() as usize, Relaxed);
    let (mut closing, mut warned) = (Vec::<(Arc<Account>, Instant)>::new(), None::<Instant>);
    loop {
        sample();
        if used() <= soft_limit() {
            BUDGET.is_settled.store(false, Relaxed);
            BUDGET.is_full.store(false, Relaxed);
            closing.clear();
            resume();
            let _ = timeout(SAMPLE_INTERVAL, BUDGET.pressure.notified()).await;
            continue;
        }
        Account::all_with_backlog().iter().for_each(|account| account.forget_moves());
        sleep(GRACE).await;
        sample();
        if used() <= soft_limit() {
            continue;
        }

        closing.retain(|(account, since)| account.held() > 0 && since.elapsed() < TIME_TO_FREE);
        let freeing: usize = closing.iter().map(|(account, _)| account.held()).sum();
        let accounts = Account::all_with_backlog();
        let backlogs = accounts.iter().map(|account| account.held()).sum();
        for account in worst(accounts, excess(used().saturating_sub(freeing), backlogs)) {
            account.drop_connection();
            closing.push((account, Instant::now()));
        }
        BUDGET.is_settled.store(closing.is_empty(), Relaxed);
        BUDGET.is_full.store(closing.is_empty() && used() > limit(), Relaxed);
        // Those that must still wait will pause again.
        resume();
        if warned.is_none_or(|time| time.elapsed() > WARNING_INTERVAL) {
            warned = Some(Instant::now());
            tracing::warn!(
                "{} MiB of max_memory's {} are in use, so connections may be paused, dropped or refused",
                used() >> 20,
                limit() >> 20
            );
        }
    }
}

/// How much of `backlogs` to free. It is a little more than is needed, so that the next pause doesn't
/// follow at once.
fn excess(used: usize, backlogs: usize) -> usize {
    let wanted = used.saturating_sub(soft_limit() / 8 * 7);
    let needed = used.saturating_sub(limit() / 16 * 15);
    wanted.min(backlogs.saturating_sub(backlog_allowance())).max(needed)
}

fn resume() {
    let paused = std::mem::take(&mut *BUDGET.paused.lock());
    paused.into_iter().for_each(Waker::wake);
}

/// The accounts to drop in order to free `excess`. One whose peer isn't reading counts for more, and
/// among equals the newest goes first.
fn worst(mut accounts: Vec<Arc<Account>>, mut excess: usize) -> Vec<Arc<Account>> {
    accounts.reverse();
    accounts.sort_by_cached_key(|one| Reverse(one.held() * if one.has_moved() { 1 } else { 4 }));
    accounts.retain(|one| {
        let is_needed = excess > 0;
        excess = excess.saturating_sub(one.held());
        is_needed
    });
    accounts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_backlogs_are_left_alone_until_the_limit_is_near() {
        // This binary's allocator counts nothing, so no other test is affected.
        BUDGET.limit.store(3200, Relaxed);
        let cases = [(2500, 2000), (2500, 500), (2900, 400), (3100, 400)];
        assert_eq!(cases.map(|(used, backlogs)| excess(used, backlogs)), [400, 100, 0, 100]);
    }

    #[test]
    fn the_largest_stalled_backlogs_go_first_and_no_more_than_needed() {
        let accounts = [(); 4].map(|()| Arc::<Account>::default());
        let _charges =
            Vec::from_iter(accounts.iter().zip([100, 500, 300, 200]).map(|(a, n)| a.charge(n)));
        accounts[1].moved();
        let dropped = worst(accounts.to_vec(), 400);
        assert_eq!(Vec::from_iter(dropped.iter().map(|one| one.held())), [300, 200]);
    }
}
