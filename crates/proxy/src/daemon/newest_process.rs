//! An old process's channel to whichever process is the newest.

use std::io;

use anyhow::{Result, bail};
use rustix::process::{WaitOptions, wait};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{Interval, MissedTickBehavior, interval};
use tracing::warn;

use super::signals::Signals;
use crate::node::ReadSnapshot;
use crate::upgrade::channel::Channel;
use crate::upgrade::messages::{Order, PING_INTERVAL, Reply, Request};

/// Counted, and not timed, so that pausing every process at once isn't taken for silence.
const MAX_MISSED_PINGS: u32 = 12;

pub(super) struct NewestProcess {
    /// Absent once that process is gone.
    channel: Option<Channel>,
    /// Present on a node of a fleet.
    pub(super) read_snapshot: Option<ReadSnapshot>,
    /// This process stands for the service, and so passes every signal on.
    pub(super) stays: bool,
    children: Signal,
    ticks: Interval,
    missed_pings: u32,
    is_stopping: bool,
}

pub(super) enum Event {
    Order(Order),
    Signal(Request),
    Lost(&'static str),
}

impl NewestProcess {
    pub(super) fn watch_children() -> io::Result<Signal> {
        signal(SignalKind::child())
    }

    pub(super) fn new(
        channel: Channel,
        read_snapshot: Option<ReadSnapshot>,
        stays: bool,
        children: Signal,
    ) -> Self {
        let mut ticks = interval(PING_INTERVAL);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            channel: Some(channel),
            read_snapshot,
            stays,
            children,
            ticks,
            missed_pings: 0,
            is_stopping: false,
        }
    }

    /// It may be cancelled and called again. An error ends this process at once.
    pub(super) async fn next_event(&mut self, signals: &mut Signals) -> Result<Event> {
        loop {
            let Some(channel) = &mut self.channel else {
                // If systemd's main process was our child, it stays a zombie until we exit. Only
                // then does systemd learn how it died, and restart the service.
                return Ok(Event::Signal(signals.next().await));
            };
            tokio::select! {
                biased;
                order = channel.receive() => match order {
                    Ok(Order::Abort { error }) => bail!("the newest process failed: {error}"),
                    Ok(order) => {
                        self.missed_pings = 0;
                        self.is_stopping |= matches!(order, Order::Stop { .. });
                        return Ok(Event::Order(order));
                    }
                    Err(_) => {
                        self.channel = None;
                        if !self.is_stopping || self.stays {
                            return Ok(Event::Lost("the newest process is gone"));
                        }
                    }
                },
                request = signals.next() => return Ok(Event::Signal(request)),
                _ = self.children.recv() => while let Ok(Some(_)) = wait(WaitOptions::NOHANG) {},
                _ = self.ticks.tick(), if !self.is_stopping => {
                    self.missed_pings = self.missed_pings.saturating_add(1);
                    if self.missed_pings == MAX_MISSED_PINGS {
                        return Ok(Event::Lost("the newest process has been silent for a minute"));
                    }
                }
            }
        }
    }

    pub(super) async fn pass_on(&mut self, request: Request) {
        match request {
            Request::Upgrade if !self.stays => {
                warn!("process {} is an old one; send SIGUSR2 to the newest", std::process::id());
            }
            // It stops this process alone.
            Request::Stop { .. } if !self.stays => {}
            _ => self.reply(Reply::Signal(request)).await,
        }
    }

    /// A failure closes this direction, so that no reply follows one that was cut short.
    pub(super) async fn reply(&mut self, reply: Reply) {
        if let Some(channel) = &mut self.channel
            && channel.send(&reply).await.is_err()
        {
            let _ = channel.stream.shutdown().await;
        }
    }

    /// Passes signals on until the newest process is gone, and fails if that didn't stop in order.
    pub(super) async fn outlast(mut self, mut signals: Signals) -> Result<()> {
        while self.channel.is_some() {
            if let Event::Signal(request) = self.next_event(&mut signals).await? {
                self.pass_on(request).await;
            }
        }
        if !self.is_stopping {
            bail!("the gateway's newest process died; start the gateway again");
        }
        Ok(())
    }
}
