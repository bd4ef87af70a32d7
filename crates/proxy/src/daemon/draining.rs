//! An old process: it keeps its connections until they end, and applies what the newest process does.
//!
//! If it can't, it fails closed: its connections get `shutdown_timeout` at most.

use std::io;
use std::time::SystemTime;

use anyhow::{Context, Result, bail};
use rustix::process::{WaitOptions, wait};
use tokio::io::AsyncWriteExt;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, Interval, MissedTickBehavior, interval, timeout};
use tracing::{info, warn};

use super::reloading::due;
use super::signals::Signals;
use super::{Daemon, LOG_FLUSH_TIMEOUT};
use crate::io::timeouts::until;
use crate::load::reload::Schedule;
use crate::node::{ReadSnapshot, Snapshot, wait_for_dials};
use crate::upgrade::channel::Channel;
use crate::upgrade::messages::{Order, PING_INTERVAL, Reply, Request};

/// Counted, and not timed, so that pausing every process at once isn't taken for silence.
const MAX_MISSED_PINGS: u32 = 12;
/// A file may have been replaced again since the newest process read it.
const RELOAD_ATTEMPTS: usize = 3;

/// The channel to whichever process is the newest.
pub(super) struct NewestProcess {
    /// Absent once that process is gone.
    channel: Option<Channel>,
    /// Present on a node of a fleet.
    read_snapshot: Option<ReadSnapshot>,
    /// This process stands for the service, and so passes every signal on.
    stays: bool,
    children: Signal,
    ticks: Interval,
    missed_pings: u32,
    is_stopping: bool,
}

enum Event {
    Order(Order),
    Signal(Request),
    Lost(&'static str),
}

impl Daemon {
    pub(super) async fn drain(
        mut self,
        mut newest: NewestProcess,
        mut signals: Signals,
    ) -> Result<()> {
        let mut deadline = None::<Instant>;
        loop {
            let emptied = async {
                self.gateway.emptied().await;
                self.shared.admin_requests.emptied().await;
            };
            let event = tokio::select! {
                () = emptied => break,
                () = until(deadline.map(|deadline| deadline + LOG_FLUSH_TIMEOUT)) => break,
                event = newest.next_event(&mut signals) => event?,
                due = due(&mut self.schedule) => {
                    due?;
                    self.follow_revocations().await;
                    continue;
                }
            };
            let is_order = matches!(event, Event::Order(_));
            deadline =
                deadline.into_iter().chain(self.act_on(event, newest.read_snapshot).await).min();
            if is_order {
                newest.reply(Reply::Done).await;
            }
        }

        // This writes out the access log, and frees the keys.
        drop(self);
        let pid = std::process::id();
        if !newest.stays {
            info!("process {pid} has no connections left, and exits");
            return Ok(());
        }
        info!("process {pid} has no connections left, and stays to pass signals on");
        newest.reply(Reply::Drained).await;
        newest.outlast(signals).await
    }

    /// Gives a time by which this process must be done, if the event sets one.
    async fn act_on(
        &mut self,
        event: Event,
        read_snapshot: Option<ReadSnapshot>,
    ) -> Option<Instant> {
        let trouble = match event {
            Event::Order(Order::Stop { at_once }) | Event::Signal(Request::Stop { at_once }) => {
                let time =
                    if at_once { Default::default() } else { self.process.shutdown_timeout() };
                let deadline = Instant::now() + time;
                self.gateway.stop(deadline).await;
                return Some(deadline);
            }
            Event::Order(Order::ReopenLog) | Event::Signal(Request::ReopenLog) => {
                self.shared.access_log.reopen();
                return None;
            }
            Event::Order(Order::Reload) => {
                let error = self.follow_reload().await.err()?;
                format!("it can't apply the new settings: {error:#}")
            }
            Event::Order(Order::Enforce { node }) => {
                let error = self.follow_fleet(node, read_snapshot).await.err()?;
                format!("it can't apply the fleet's revision: {error:#}")
            }
            Event::Order(Order::Unknown) => "the newest process asks for something new".to_owned(),
            Event::Lost(why) => why.to_owned(),
            Event::Order(Order::Ping | Order::Abort { .. }) | Event::Signal(_) => return None,
        };
        let time_limit = self.process.shutdown_timeout();
        warn!(
            "the old process {} closes its connections within {}, because {trouble}",
            std::process::id(),
            humantime::format_duration(time_limit)
        );
        let deadline = Instant::now() + time_limit;
        self.gateway.drain_by(deadline, "its old process could no longer follow the settings");
        Some(deadline)
    }

    async fn follow_reload(&mut self) -> Result<()> {
        for _ in 0..RELOAD_ATTEMPTS {
            let (prepared, files) = self.read_files().await?;
            if let Some(prepared) = prepared {
                self.adopt(prepared, None).await?;
                self.schedule = Schedule::after_success(files, self.last_good.renew_at);
                return Ok(());
            }
        }
        bail!("the files keep changing")
    }

    async fn follow_fleet(&mut self, node: Snapshot, read: Option<ReadSnapshot>) -> Result<()> {
        let read = read.context("it is no node")?;
        let fleet_config = spawn_blocking(move || read(&node)).await??;
        wait_for_dials(self.enforce(fleet_config, None).await?).await;
        Ok(())
    }

    /// A new CRL needs no order, since the newest process takes it even when it refuses a reload.
    async fn follow_revocations(&mut self) {
        let files = self.schedule.last_seen().clone();
        self.schedule = match self.renew_if_due().await {
            Ok(()) => Schedule::after_success(files, self.last_good.renew_at),
            Err(error) => {
                warn!("the old process {} can't renew its settings: {error:#}", std::process::id());
                Schedule::after_refusal(files, SystemTime::now())
            }
        };
    }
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
    async fn next_event(&mut self, signals: &mut Signals) -> Result<Event> {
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
                request = signals.next() => {
                    self.pass_on(request);
                    return Ok(Event::Signal(request));
                }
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

    fn pass_on(&mut self, request: Request) {
        match request {
            Request::Upgrade if !self.stays => {
                warn!("process {} is an old one; send SIGUSR2 to the newest", std::process::id());
            }
            // It stops this process alone.
            Request::Stop { .. } if !self.stays => {}
            _ => {
                let Some(channel) = &self.channel else { return };
                let byte = [Reply::Signal(request).to_byte()];
                // The queue is full only if the newest process is stuck.
                let _ = socket2::SockRef::from(&channel.stream).send(&byte);
            }
        }
    }

    /// A failure shows at the next read.
    async fn reply(&mut self, reply: Reply) {
        if let Some(channel) = &mut self.channel {
            let _ = timeout(PING_INTERVAL, channel.stream.write_u8(reply.to_byte())).await;
        }
    }

    /// Passes signals on until the newest process is gone, and fails if that didn't stop in order.
    async fn outlast(mut self, mut signals: Signals) -> Result<()> {
        while self.channel.is_some() {
            self.next_event(&mut signals).await?;
        }
        if !self.is_stopping {
            bail!("the gateway's newest process died; start the gateway again");
        }
        Ok(())
    }
}
