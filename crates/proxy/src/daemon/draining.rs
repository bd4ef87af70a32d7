//! An old process: it keeps its connections until they end, and applies what the newest process does.
//!
//! If it can't, it fails closed: its connections get `shutdown_timeout` at most.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, MissedTickBehavior, interval};
use tracing::{info, warn};

use super::newest_process::{Event, NewestProcess};
use super::reloading::due;
use super::signals::Signals;
use super::{Daemon, LOG_FLUSH_TIMEOUT};
use crate::io::timeouts::until;
use crate::load::reload::Schedule;
use crate::node::{FleetConfig, ReadSnapshot, Snapshot, wait_for_dials};
use crate::upgrade::messages::{Order, Reply, Request};

/// How often a node's old process passes on its count of handshakes.
const USAGE_INTERVAL: Duration = Duration::from_secs(1);
/// A file may have been replaced again since the newest process read it.
const RELOAD_ATTEMPTS: usize = 3;

impl Daemon {
    pub(super) async fn drain(
        mut self,
        mut newest: NewestProcess,
        mut signals: Signals,
    ) -> Result<()> {
        let (mut deadline, mut usage_ticks) = (None::<Instant>, interval(USAGE_INTERVAL));
        usage_ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            self.send_usage(&mut newest).await;
            let emptied = async {
                self.gateway.emptied().await;
                self.shared.admin_requests.emptied().await;
            };
            let event = tokio::select! {
                () = emptied => break,
                () = until(deadline.map(|deadline| deadline + LOG_FLUSH_TIMEOUT)) => break,
                event = newest.next_event(&mut signals) => event?,
                _ = usage_ticks.tick(), if self.last_good.fleet.is_some() => continue,
                due = due(&mut self.schedule) => {
                    due?;
                    self.follow_revocations().await;
                    continue;
                }
            };
            if let Event::Signal(request) = event {
                newest.pass_on(request).await;
            }
            let is_order = matches!(event, Event::Order(_));
            deadline =
                deadline.into_iter().chain(self.act_on(event, newest.read_snapshot).await).min();
            if is_order {
                newest.reply(Reply::Done).await;
            }
        }

        self.send_usage(&mut newest).await;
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

    async fn send_usage(&mut self, newest: &mut NewestProcess) {
        if let Some(counts) = self.usage().and_then(|usage| usage.export()) {
            newest.reply(Reply::Usage(counts)).await;
        }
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
            Event::Order(Order::Reload { files }) => {
                let error = self.follow_reload(&files).await.err()?;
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

    async fn follow_reload(&mut self, accepted: &str) -> Result<()> {
        for _ in 0..RELOAD_ATTEMPTS {
            let (prepared, files) = self.read_files().await?;
            let digest = files.digest();
            // It has missed nothing, and the newest process may yet refuse the later edit.
            if self.applied_files == accepted && digest != accepted {
                info!(
                    "the old process {} leaves a later edit to the newest process",
                    std::process::id()
                );
                return Ok(());
            }
            if let Some(prepared) = prepared {
                self.adopt(prepared, None).await?;
                self.applied_files = digest;
                self.schedule = Schedule::after_success(files, self.last_good.renew_at);
                return Ok(());
            }
        }
        bail!("the files keep changing")
    }

    async fn follow_fleet(&mut self, node: Snapshot, read: Option<ReadSnapshot>) -> Result<()> {
        let (read, usage) = read.zip(self.usage()).context("it is no node")?;
        let fleet_config = FleetConfig { usage, ..spawn_blocking(move || read(&node)).await?? };
        wait_for_dials(self.enforce(fleet_config, None).await?).await;
        Ok(())
    }

    /// A new CRL needs no order, since the newest process takes it even when it refuses a reload.
    pub(super) async fn follow_revocations(&mut self) {
        let files = self.schedule.last_seen().clone();
        self.schedule = match self.renew_if_due().await {
            Ok(()) => Schedule::after_success(files, self.last_good.renew_at),
            Err(error) => {
                warn!(
                    "the draining process {} can't renew its settings: {error:#}",
                    std::process::id()
                );
                Schedule::after_refusal(files, SystemTime::now())
            }
        };
    }
}
