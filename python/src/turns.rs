//! Short calls take turns, a few at a time.
//!
//! Each thread that waits for the GIL wakes every 5 ms to ask again, so thousands of them leave no
//! CPU for work. Here they sleep until it is their turn, and a turn lasts until its thread has the
//! GIL back. So only a few ever wait for that.

use std::collections::VecDeque;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use pyo3::prelude::*;
use qshield_crypto::Error;

/// After this a call goes ahead anyway, in case those before it aren't short after all.
const PATIENCE: Duration = Duration::from_secs(30);
/// Waking another thread costs about as much as a call, so a busy one is interrupted only this often.
const SLICE: Duration = Duration::from_millis(2);

const MAX_SHORT_BYTES: usize = 64 << 10;

/// Locked only with the GIL held, so a fork never finds it locked.
static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { process: 0, free: 0, waiting: VecDeque::new(), handed_on_at: None });

struct Queue {
    process: u32,
    free: usize,
    /// One for each thread at most.
    waiting: VecDeque<SyncSender<()>>,
    handed_on_at: Option<Instant>,
}

/// Holds the call that it waits for, until that has come.
struct Turn(Option<Receiver<()>>);

/// As `detached`, for work on `bytes` that takes well under a millisecond unless they are many.
pub(crate) fn in_turn<T: Send>(
    py: Python<'_>,
    bytes: usize,
    work: impl Send + FnOnce() -> Result<T, Error>,
) -> PyResult<T> {
    if bytes > MAX_SHORT_BYTES {
        return crate::detached(py, work);
    }
    // Dropped here, with the GIL, even if the work panics.
    let turn = &mut Turn::ask();
    crate::detached(py, move || {
        turn.0.take_if(|call| call.recv_timeout(PATIENCE).is_ok());
        work()
    })
}

impl Turn {
    fn ask() -> Self {
        let mut queue = lock();
        // At the first call, and after a fork, whose child has none of the threads that held turns.
        if queue.free == 0 && queue.process != std::process::id() {
            // Twice the cores, so that none idles while the next thread wakes.
            let free = 2 * std::thread::available_parallelism().map_or(1, usize::from);
            let fresh = Queue {
                process: std::process::id(),
                free,
                waiting: VecDeque::new(),
                handed_on_at: None,
            };
            // The fork may have caught one of its channels locked.
            std::mem::forget(std::mem::replace(&mut *queue, fresh));
        }
        if let Some(left) = queue.free.checked_sub(1) {
            queue.free = left;
            return Self(None);
        }
        let (caller, call) = sync_channel(1);
        queue.waiting.push_back(caller);
        Self(Some(call))
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let mut queue = lock();
        // One that went ahead may have been given a turn since.
        if self.0.take().is_some_and(|call| call.try_recv().is_err()) {
            return;
        }
        queue.free += 1;
        // This thread may be back at once. If it isn't, the next turn to end hands on both.
        let is_recent = queue.handed_on_at.is_some_and(|time| time.elapsed() < SLICE);
        if queue.free == 1 && is_recent {
            return;
        }
        while queue.free > 0
            && let Some(next) = queue.waiting.pop_front()
        {
            queue.free -= usize::from(next.try_send(()).is_ok());
            queue.handed_on_at = Some(Instant::now());
        }
    }
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
