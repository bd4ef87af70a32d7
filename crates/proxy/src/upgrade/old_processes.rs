//! The newest process's channels to the old ones that still have connections.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::os::fd::{AsFd, BorrowedFd};
use std::pin::pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::join_all;
use tokio::time::error::Elapsed;
use tokio::time::timeout;
use tracing::{info, warn};

use super::channel::Channel;
use super::messages::{Order, ProcessInfo, Reply, Request};
use crate::node::UsageCounters;

/// Each keeps its memory, and checks its connections at every change.
const MAX_DRAINING: usize = 16;
/// A rollout's step waits this long for the old processes.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(crate) struct OldProcesses {
    /// Oldest first.
    all: Vec<(ProcessInfo, Channel)>,
    /// With no two alike, as with pending signals.
    requests: VecDeque<Request>,
    /// Where their traffic is counted, on a node of a fleet.
    usage: Option<Arc<UsageCounters>>,
}

impl OldProcesses {
    pub(super) fn new(all: Vec<(ProcessInfo, Channel)>, usage: Option<Arc<UsageCounters>>) -> Self {
        Self { all, requests: VecDeque::new(), usage }
    }

    pub(super) fn to_hand_over(
        &self,
    ) -> impl Iterator<Item = ((ProcessInfo, Vec<u8>), BorrowedFd<'_>)> {
        self.all.iter().map(|(process, channel)| {
            ((*process, channel.unread().to_vec()), channel.stream.as_fd())
        })
    }

    pub(crate) fn has_requests(&self) -> bool {
        !self.requests.is_empty()
    }

    pub(crate) fn draining(&self) -> impl Iterator<Item = &ProcessInfo> {
        self.all.iter().map(|(process, _)| process).filter(|process| !process.is_drained)
    }

    /// Whether a first process stands for the service, in place of the newest.
    pub(crate) fn has_one_that_stays(&self) -> bool {
        self.all.iter().any(|(process, _)| process.stays)
    }

    pub(crate) fn check_room(&self) -> Result<()> {
        match self.draining().find(|process| !process.stays) {
            Some(oldest) if self.draining().count() >= MAX_DRAINING => bail!(
                "{MAX_DRAINING} old processes still have connections, which is the limit; wait, or \
                 stop one with `kill {}`",
                oldest.pid
            ),
            _ => Ok(()),
        }
    }

    /// A process that takes no more orders loses its channel, which makes it close its connections.
    pub(crate) async fn tell(&mut self, order: &Order) {
        let send = async |(process, channel): &mut (ProcessInfo, Channel)| {
            let is_needed = match order {
                Order::Stop { .. } | Order::Abort { .. } => true,
                Order::Ping => !process.is_drained && process.unanswered == 0,
                _ => !process.is_drained,
            };
            process.unanswered += u32::from(is_needed);
            // After any other error it has exited, and its last replies are still to be read.
            is_needed && channel.send(order).await.is_err_and(|error| error.is::<Elapsed>())
        };
        let is_stuck = join_all(self.all.iter_mut().map(send)).await;
        for index in (0..is_stuck.len()).rev().filter(|index| is_stuck[*index]) {
            self.remove(index, "has stopped reading its orders");
        }
    }

    /// Waits, for a limited time, until each has followed every order.
    pub(crate) async fn settle(&mut self) {
        let is_behind = |process: &ProcessInfo| process.unanswered > 0;
        let settled = self.wait_until(|this| !this.draining().any(is_behind));
        let _ = timeout(SETTLE_TIMEOUT, settled).await;
        for process in self.draining().filter(|process| is_behind(process)) {
            warn!(
                "the old process {} doesn't answer, and hasn't applied the change yet",
                process.pid
            );
        }
    }

    /// Waits for a signal that an old process passes on. Gives nothing when one has finished. It may
    /// be cancelled and called again.
    pub(crate) async fn next_request(&mut self) -> Option<Request> {
        let before = self.draining().count();
        self.wait_until(|this| !this.requests.is_empty() || this.draining().count() != before)
            .await;
        self.requests.pop_front()
    }

    /// The first process exits when its channel closes, and a container ends with it. That must not
    /// be before this process has written its logs.
    pub(crate) fn close_at_exit(self) {
        std::mem::forget(self.all);
    }

    async fn wait_until(&mut self, holds: impl Fn(&Self) -> bool) {
        poll_fn(|cx| {
            for index in (0..self.all.len()).rev() {
                self.read_replies(index, cx);
            }
            if holds(self) { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }

    fn read_replies(&mut self, index: usize, cx: &mut Context<'_>) {
        loop {
            let (process, channel) = &mut self.all[index];
            let Poll::Ready(reply) = pin!(channel.receive()).poll(cx) else { return };
            match reply {
                Ok(Reply::Done) => process.unanswered = process.unanswered.saturating_sub(1),
                Ok(Reply::Drained) => process.is_drained = true,
                Ok(Reply::Signal(request)) => self.queue(request),
                Ok(Reply::Usage(counts)) => _ = self.usage.as_ref().map(|all| all.import(counts)),
                Err(_) => return self.remove(index, "has exited"),
            }
        }
    }

    fn remove(&mut self, index: usize, why: &str) {
        let (process, _) = self.all.remove(index);
        if process.stays {
            // Its supervisor takes the service for dead, and needs the ports to start another.
            warn!("the first process, {}, {why}, so the gateway stops", process.pid);
            self.queue(Request::Stop { at_once: false });
        } else {
            info!("the old process {} {why}", process.pid);
        }
    }

    fn queue(&mut self, request: Request) {
        if !self.requests.contains(&request) {
            self.requests.push_back(request);
        }
    }
}
