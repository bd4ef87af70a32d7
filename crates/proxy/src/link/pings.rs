//! Noticing a link whose peer has gone without a word.

use std::task::{Context, Waker};
use std::time::Duration;

use h2::{Ping, PingPong};
use tokio::time::Instant;

use super::transport::LinkTransport;
use crate::telemetry::outcome::{CloseReason, Outcome};

const MAX_PING_INTERVAL: Duration = Duration::from_secs(5);
/// A link that was silent for this many intervals takes no new streams.
const SILENT_INTERVALS: u32 = 2;

/// It counts intervals and not time, so that a process that was itself paused blames nobody.
pub(super) struct Keepalive {
    pings: Option<PingPong>,
    pub(super) next: Instant,
    heard: u64,
    silent_intervals: u32,
}

/// Tells whether a link's peer is at work, from one poll of the link to the next.
#[derive(Default)]
pub(super) struct Progress {
    heard: u64,
    /// How much had been written when the socket was last full.
    blocked_at: Option<usize>,
}

impl Progress {
    /// A request may be queued behind an upload on a slow path. So room in a full socket counts too.
    pub(super) fn has_moved(&mut self, transport: &LinkTransport, cx: &mut Context<'_>) -> bool {
        let is_blocked = transport.is_blocked(cx);
        let mut stream = transport.stream();
        let (heard, written) = (stream.bytes_heard(), stream.get_mut().written());
        let before =
            std::mem::replace(self, Self { heard, blocked_at: is_blocked.then_some(written) });
        before.heard != heard || before.blocked_at.is_some_and(|earlier| earlier != written)
    }
}

impl Keepalive {
    pub(super) fn new(pings: Option<PingPong>) -> Self {
        Self { pings, next: Instant::now(), heard: 0, silent_intervals: 0 }
    }

    /// Does nothing before `next`.
    pub(super) fn tick(
        &mut self,
        transport: &LinkTransport,
        keepalive: Option<Duration>,
    ) -> Result<(), CloseReason> {
        let now = Instant::now();
        if now < self.next {
            return Ok(());
        }
        let interval = keepalive.map_or(MAX_PING_INTERVAL, |time| time.min(MAX_PING_INTERVAL));
        self.next = now + interval;
        transport.stream().rest();
        let before = std::mem::replace(&mut self.heard, transport.stream().bytes_heard());
        let Some(keepalive) = keepalive else { return Ok(()) };
        self.silent_intervals = if self.heard == before { self.silent_intervals + 1 } else { 0 };
        let silence = interval * self.silent_intervals;
        if silence >= 2 * keepalive {
            let time = humantime::format_duration(silence);
            return Err(Outcome::LinkLost.because(format_args!("the link was silent for {time}")));
        }
        self.ping();
        Ok(())
    }

    /// Does nothing while the last ping is unanswered.
    pub(super) fn ping(&mut self) {
        let Some(pings) = &mut self.pings else { return };
        // Any byte counts as an answer. This only makes room for the next ping.
        let _ = pings.poll_pong(&mut Context::from_waker(Waker::noop()));
        let _ = pings.send_ping(Ping::opaque());
    }

    pub(super) fn is_unresponsive(&self) -> bool {
        self.silent_intervals >= SILENT_INTERVALS
    }
}
