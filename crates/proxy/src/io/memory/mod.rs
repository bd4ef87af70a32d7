//! The process's memory budget. The allocator counts what is in use, and each connection's
//! [`Account`] estimates its share, to decide who waits and who is dropped.

mod account;
mod shedding;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use qshield_sys::{MemoryLimit, heap_bytes};
use tokio::sync::Notify;

pub(crate) use self::account::{Account, Charge, REQUEST_BYTES};
use crate::telemetry::metrics::MemorySample;
use crate::telemetry::outcome::{CloseReason, Outcome};

/// It belongs to the whole process, as the heap does.
static BUDGET: Budget = Budget {
    limit: AtomicUsize::new(usize::MAX),
    socket_bytes: AtomicUsize::new(0),
    is_settled: AtomicBool::new(false),
    is_full: AtomicBool::new(false),
    paused: Mutex::new(Vec::new()),
    pauses: AtomicUsize::new(0),
    pressure: Notify::const_new(),
};

struct Budget {
    limit: AtomicUsize,
    socket_bytes: AtomicUsize,
    /// Quiet connections and the settings use the memory, so backpressure would free none.
    is_settled: AtomicBool,
    /// They use all of it.
    is_full: AtomicBool,
    paused: Mutex<Vec<Waker>>,
    pauses: AtomicUsize,
    pressure: Notify,
}

/// Starts to enforce `max_memory`.
pub(crate) fn enforce(max_memory: Option<usize>) {
    let system = MemoryLimit::of_this_process();
    // The rest is for the program's code, the allocator's free pages and the kernel.
    let default = usize::try_from(system.bytes / 2).unwrap_or(usize::MAX);
    BUDGET.limit.store(max_memory.unwrap_or(default), Relaxed);
    tokio::spawn(shedding::run(system));
}

pub(crate) fn limit() -> usize {
    BUDGET.limit.load(Relaxed)
}

fn used() -> usize {
    heap_bytes() + BUDGET.socket_bytes.load(Relaxed)
}

/// Where backpressure starts.
fn soft_limit() -> usize {
    limit() / 4 * 3
}

/// What backlogs may hold between them, whatever else uses memory.
fn backlog_allowance() -> usize {
    limit() / 8
}

pub(crate) fn is_short() -> bool {
    let used = used();
    used > soft_limit() && (used > limit() || !BUDGET.is_settled.load(Relaxed))
}

/// Comes before taking in more data. While memory is short, connections with a backlog wait, and at
/// the limit all do. `account` is absent for a connection that many clients share.
pub(crate) fn poll_room(account: Option<&Account>, cx: &mut Context<'_>) -> Poll<()> {
    if !is_short() {
        return Poll::Ready(());
    }
    BUDGET.pressure.notify_one();
    let all_wait = used() > limit() && !BUDGET.is_full.load(Relaxed);
    if !all_wait && !account.is_some_and(Account::has_backlog) {
        return Poll::Ready(());
    }
    BUDGET.pauses.fetch_add(1, Relaxed);
    BUDGET.paused.lock().push(cx.waker().clone());
    Poll::Pending
}

/// For one more connection. Quiet ones mustn't take the room that backlogs need.
pub(crate) fn check_room() -> Result<(), CloseReason> {
    if BUDGET.is_settled.load(Relaxed) && used() > limit() - backlog_allowance() {
        return Err(over_limit("open connections and the settings take it"));
    }
    Ok(())
}

fn over_limit(detail: &str) -> CloseReason {
    let limit = limit() >> 20;
    Outcome::MemoryLimit
        .because(format_args!("memory is short (max_memory is {limit} MiB), and {detail}"))
}

pub(crate) fn sample() -> MemorySample {
    MemorySample { used: used(), limit: limit(), pauses: BUDGET.pauses.load(Relaxed) }
}
