//! Noticing a link whose peer has gone without a word.

use std::task::{Context, Waker};
use std::time::Duration;

use h2::{Ping, PingPong};
use tokio::time::Instant;

use super::transport::Wire;
use crate::telemetry::outcome::{Ending, Outcome};

const SLOWEST_BEAT: Duration = Duration::from_secs(5);
/// A link that was silent for this many beats takes no new streams.
const BEATS_OF_DOUBT: u32 = 2;

/// It counts beats and not time, so that a process that was itself paused blames nobody.
pub(super) struct Pulse {
    pings: Option<PingPong>,
    pub(super) next: Instant,
    heard: u64,
    silent_beats: u32,
}

impl Pulse {
    pub(super) fn new(pings: Option<PingPong>) -> Self {
        Self { pings, next: Instant::now(), heard: 0, silent_beats: 0 }
    }

    /// Does nothing before `next`.
    pub(super) fn beat(&mut self, wire: &Wire, keepalive: Option<Duration>) -> Result<(), Ending> {
        let now = Instant::now();
        if now < self.next {
            return Ok(());
        }
        let interval = keepalive.map_or(SLOWEST_BEAT, |time| time.min(SLOWEST_BEAT));
        self.next = now + interval;
        wire.stream().rest();
        let before = std::mem::replace(&mut self.heard, wire.stream().bytes_heard());
        let Some((keepalive, pings)) = keepalive.zip(self.pings.as_mut()) else { return Ok(()) };
        self.silent_beats = if self.heard == before { self.silent_beats + 1 } else { 0 };
        let silence = interval * self.silent_beats;
        if silence >= 2 * keepalive {
            let time = humantime::format_duration(silence);
            return Err(Outcome::LinkLost.because(format_args!("the link was silent for {time}")));
        }
        // Any byte counts as an answer. This only makes room for the next ping.
        let _ = pings.poll_pong(&mut Context::from_waker(Waker::noop()));
        let _ = pings.send_ping(Ping::opaque());
        Ok(())
    }

    pub(super) fn is_doubtful(&self) -> bool {
        self.silent_beats >= BEATS_OF_DOUBT
    }
}
