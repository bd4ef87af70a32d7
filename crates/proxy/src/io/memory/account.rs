//! What one client's connection holds in memory.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Weak};
use std::task::Poll;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;

use crate::telemetry::outcome::CloseReason;

/// An open request, with its connection to the upstream. Anything more is a backlog.
pub(crate) const REQUEST_BYTES: usize = 32 << 10;

/// The accounts that have ever had a backlog.
static LISTED: Mutex<Vec<Weak<Account>>> = Mutex::new(Vec::new());

#[derive(Default)]
pub(crate) struct Account {
    held: AtomicUsize,
    /// A peer has taken data since this was last cleared.
    has_moved: AtomicBool,
    is_listed: AtomicBool,
    is_dropped: AtomicBool,
    owner: AtomicWaker,
}

/// Bytes that count toward an account until this is dropped.
pub(crate) struct Charge {
    account: Arc<Account>,
    bytes: usize,
}

impl Account {
    pub(crate) fn charge(self: &Arc<Self>, bytes: usize) -> Charge {
        let mut charge = Charge { account: self.clone(), bytes: 0 };
        charge.set(bytes);
        charge
    }

    pub(crate) fn moved(&self) {
        self.has_moved.store(true, Relaxed);
    }

    /// Ends when the connection must close to free memory.
    pub(crate) fn dropped(&self) -> impl Future<Output = CloseReason> {
        std::future::poll_fn(|cx| {
            self.owner.register(cx.waker());
            if !self.is_dropped.load(SeqCst) {
                return Poll::Pending;
            }
            Poll::Ready(super::over_limit("this connection had one of the largest backlogs"))
        })
    }

    pub(super) fn held(&self) -> usize {
        self.held.load(Relaxed)
    }

    pub(super) fn has_backlog(&self) -> bool {
        self.held() > REQUEST_BYTES
    }

    pub(super) fn has_moved(&self) -> bool {
        self.has_moved.load(Relaxed)
    }

    pub(super) fn forget_moves(&self) {
        self.has_moved.store(false, Relaxed);
    }

    pub(super) fn drop_connection(&self) {
        self.is_dropped.store(true, SeqCst);
        self.owner.wake();
    }

    /// Leaves out those that were dropped already.
    pub(super) fn all_with_backlog() -> Vec<Arc<Self>> {
        let listed = LISTED.lock();
        let open = listed.iter().filter_map(Weak::upgrade);
        open.filter(|one| one.has_backlog() && !one.is_dropped.load(Relaxed)).collect()
    }

    #[cold]
    fn list(self: &Arc<Self>) {
        if self.is_listed.swap(true, Relaxed) {
            return;
        }
        let mut listed = LISTED.lock();
        if listed.len() == listed.capacity() {
            listed.retain(|one| one.strong_count() > 0);
            let open = listed.len();
            listed.reserve(open);
        }
        listed.push(Arc::downgrade(self));
    }
}

impl Charge {
    pub(crate) fn account(&self) -> &Account {
        &self.account
    }

    pub(crate) fn set(&mut self, bytes: usize) {
        let (before, account) = (std::mem::replace(&mut self.bytes, bytes), &self.account);
        if bytes < before {
            account.held.fetch_sub(before - bytes, Relaxed);
        } else if bytes > before {
            account.held.fetch_add(bytes - before, Relaxed);
            if !account.is_listed.load(Relaxed) && account.has_backlog() {
                account.list();
            }
        }
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.set(0);
    }
}
