//! Response data that a client has yet to take, and each connection's budget for it.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::task::{Context, Poll};

use bytes::{Buf, Bytes};
use futures_util::task::AtomicWaker;

use crate::io::memory::Charge;
use crate::upstream::upstream_io::Downstream;

/// One response's part of its connection's backlog.
pub(crate) struct Backlog {
    client: Arc<Downstream>,
    chunks: AtomicUsize,
    body: AtomicWaker,
}

/// Counts toward the backlog for as long as hyper keeps it.
pub(crate) struct Chunk {
    bytes: Bytes,
    length: usize,
    backlog: Arc<Backlog>,
    _charge: Charge,
}

/// What HTTP/2 keeps for a chunk, however small.
const CHUNK_OVERHEAD: usize = 256;

impl Backlog {
    pub(crate) fn new(client: Arc<Downstream>) -> Arc<Self> {
        Arc::new(Self { client, chunks: AtomicUsize::new(0), body: AtomicWaker::new() })
    }

    /// Past the connection's budget a response gets one chunk at a time, so that those that the
    /// client isn't reading hold up no other.
    pub(crate) fn poll_room(&self, cx: &mut Context<'_>) -> Poll<()> {
        if !self.client.is_behind() {
            return Poll::Ready(());
        }
        self.body.register(cx.waker());
        if self.chunks.load(SeqCst) == 0 { Poll::Ready(()) } else { Poll::Pending }
    }

    pub(crate) fn add(self: &Arc<Self>, bytes: Bytes) -> Chunk {
        let length = bytes.len() + CHUNK_OVERHEAD;
        self.chunks.fetch_add(1, SeqCst);
        self.client.unsent.fetch_add(length, Relaxed);
        // As much again waits behind it, on the upstream's side of hyper.
        let _charge = self.client.account.charge(2 * length);
        Chunk { bytes, length, backlog: self.clone(), _charge }
    }
}

impl Buf for Chunk {
    fn remaining(&self) -> usize {
        self.bytes.len()
    }

    fn chunk(&self) -> &[u8] {
        &self.bytes
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
        self.backlog.client.sent.fetch_add(count, Relaxed);
        self.backlog.client.account.moved();
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        self.backlog.client.unsent.fetch_sub(self.length, Relaxed);
        if self.backlog.chunks.fetch_sub(1, SeqCst) == 1 {
            self.backlog.body.wake();
        }
    }
}
