//! The signals that operate a gateway.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

use crate::upgrade::messages::Request;

/// Once these are installed no signal kills the process, and each waits until it is asked for.
pub(super) struct Signals {
    hangup: Signal,
    user1: Signal,
    user2: Signal,
    stop: StopSignals,
}

struct StopSignals {
    terminate: Signal,
    interrupt: Signal,
    has_come: bool,
}

impl Signals {
    pub(super) fn install() -> io::Result<Self> {
        Ok(Self {
            hangup: signal(SignalKind::hangup())?,
            user1: signal(SignalKind::user_defined1())?,
            user2: signal(SignalKind::user_defined2())?,
            stop: StopSignals {
                terminate: signal(SignalKind::terminate())?,
                interrupt: signal(SignalKind::interrupt())?,
                has_come: false,
            },
        })
    }

    pub(super) async fn next(&mut self) -> Request {
        tokio::select! {
            biased;
            stop = self.stop.next() => stop,
            _ = self.user1.recv() => Request::ReopenLog,
            _ = self.hangup.recv() => Request::Reload,
            _ = self.user2.recv() => Request::Upgrade,
        }
    }

    /// Leaves the other signals waiting.
    pub(super) async fn stopped(&mut self) {
        self.stop.next().await;
    }
}

impl StopSignals {
    /// Only a second signal to this very process means "at once", since systemd and a terminal send
    /// the first to the old processes too.
    async fn next(&mut self) -> Request {
        tokio::select! {
            _ = self.terminate.recv() => {}
            _ = self.interrupt.recv() => {}
        }
        Request::Stop { at_once: std::mem::replace(&mut self.has_come, true) }
    }
}
