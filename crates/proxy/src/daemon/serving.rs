//! The newest process: it follows signals, files and its fleet until it stops or hands over.

use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::time::Duration;

use anyhow::{Context, Error, Result};
use futures_util::future::OptionFuture;
use qshield_net::systemd;
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until, timeout};
use tracing::{error, info, warn};

use super::newest_process::NewestProcess;
use super::reloading::due;
use super::signals::Signals;
use super::{Daemon, LOG_FLUSH_TIMEOUT};
use crate::io::inherited;
use crate::io::listen::ListenSocket;
use crate::upgrade::messages::{Descriptor, Order, PING_INTERVAL, Request};
use crate::upgrade::successor::Successor;

/// For a node's last report, and a replica's leaving.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(2);

type Starting = Pin<Box<dyn Future<Output = Result<Successor>> + Send>>;

impl Daemon {
    /// Returns when the gateway has stopped, or else with the process that has taken over.
    pub(super) async fn serve(&mut self, signals: &mut Signals) -> Result<Option<NewestProcess>> {
        let ended = self.follow_events(signals).await;
        if let Err(error) = &ended {
            self.old_processes.tell(&Order::Abort { error: format!("{error:#}") }).await;
        }
        ended
    }

    async fn follow_events(&mut self, signals: &mut Signals) -> Result<Option<NewestProcess>> {
        let (mut starting, mut failed_upgrades) = (None::<Starting>, 0);
        let mut pings = interval(PING_INTERVAL);
        pings.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let draining = self.old_processes.draining().count();
            self.shared.metrics.set_old_processes(draining);
            let has_requests = self.old_processes.has_requests();
            let request = tokio::select! {
                request = signals.next() => Some(request),
                request = self.old_processes.next_request() => request,
                _ = pings.tick(), if draining > 0 => {
                    self.old_processes.tell(&Order::Ping).await;
                    None
                }
                due = due(&mut self.schedule) => {
                    due?;
                    self.reload().await?;
                    None
                }
                update = self.updates.next_update() => {
                    self.apply_update(update?).await;
                    None
                }
                // A signal that was passed on would be lost in the handover.
                Some(ready) = OptionFuture::from(starting.as_mut()), if !has_requests => {
                    starting = None;
                    match self.hand_over(ready).await {
                        Ok(newest) => return Ok(Some(newest)),
                        Err(error) => report_failure(&error, &mut failed_upgrades),
                    }
                    None
                }
            };
            match request {
                None => {}
                Some(Request::ReopenLog) => self.reopen_log().await,
                Some(Request::Reload) => {
                    self.reopen_log().await;
                    self.refusal = None;
                    self.renewals.wake();
                    self.reload().await?;
                }
                Some(Request::Upgrade) if starting.is_some() => {
                    warn!("an upgrade is under way, so SIGUSR2 was ignored");
                }
                Some(Request::Upgrade) => match self.start_successor() {
                    Ok(successor) => starting = Some(successor),
                    Err(error) => report_failure(&error, &mut failed_upgrades),
                },
                Some(Request::Stop { at_once }) => {
                    drop(starting);
                    self.stop(at_once, signals).await;
                    std::mem::take(&mut self.old_processes).close_at_exit();
                    return Ok(None);
                }
            }
        }
    }

    async fn reopen_log(&mut self) {
        self.shared.access_log.reopen();
        self.old_processes.tell(&Order::ReopenLog).await;
    }

    fn start_successor(&self) -> Result<Starting> {
        let program = self.program.clone().context("the path of this program isn't known")?;
        self.old_processes.check_room()?;
        let descriptors = self.descriptors().context("can't copy the listening sockets")?;
        info!("upgrading to {}", program.display());
        systemd::status("upgrading");
        Ok(Box::pin(Successor::start(
            program,
            self.generation + 1,
            descriptors,
            self.updates.pauser(),
        )))
    }

    fn descriptors(&self) -> std::io::Result<Vec<(Descriptor, OwnedFd)>> {
        let describe = |socket: &ListenSocket, is_admin| {
            let (is_ephemeral, owns_file) = (socket.is_ephemeral, socket.owns_file());
            (Descriptor::Listener { is_admin, is_ephemeral, owns_file }, socket.copy_descriptor())
        };
        let admin = self.admin.iter().map(|admin| describe(&admin.socket, true));
        let listeners = self.gateway.sockets().map(|socket| describe(socket, false));
        let activated = inherited::copy_all().into_iter().map(|one| (Descriptor::Activated, one));
        let hook = self.window_hook.iter().map(|hook| hook.as_fd().try_clone_to_owned());
        let all = admin.chain(listeners).chain(activated);
        let all = all.chain(hook.map(|link| (Descriptor::WindowHook, link)));
        all.map(|(kind, descriptor)| Ok((kind, descriptor?))).collect()
    }

    /// An error means that this process is still the newest.
    async fn hand_over(&mut self, successor: Result<Successor>) -> Result<NewestProcess> {
        let successor = successor?;
        let (pid, release) = (successor.hello.pid, successor.hello.release.clone());
        let is_main = systemd::follows_main_pid() && !self.old_processes.has_one_that_stays();
        let stays = !is_main && self.generation == 0;
        let children = NewestProcess::watch_children()?;
        let (channel, read_snapshot) = successor.commit(&self.old_processes, stays).await?;
        if is_main {
            systemd::set_main_pid(pid);
        }

        (self.old_processes, self.renewals) = Default::default();
        self.admin.take().inspect(|admin| admin.socket.set_owns_file(false));
        self.gateway.hand_over().await;
        inherited::close_all();
        self.firewall.release().await;
        info!(
            "upgraded: process {pid} (qshield {release}) serves new connections, and process {} keeps its open ones ({}) until they end",
            std::process::id(),
            self.gateway.connections()
        );
        Ok(NewestProcess::new(channel, read_snapshot, stays, children))
    }

    async fn stop(&mut self, mut at_once: bool, signals: &mut Signals) {
        let time_limit = self.process.shutdown_timeout();
        info!(
            "stopping; open connections have {}, or signal again",
            humantime::format_duration(time_limit)
        );
        systemd::stopping();
        let deadline = Instant::now() + time_limit;
        self.firewall.release().await;
        self.gateway.stop(deadline).await;
        self.old_processes.tell(&Order::Stop { at_once: false }).await;
        while !at_once {
            let is_last = self.old_processes.draining().next().is_none();
            let request = tokio::select! {
                () = self.gateway.emptied(), if is_last => break,
                () = sleep_until(deadline) => break,
                request = signals.next() => Some(request),
                request = self.old_processes.next_request() => request,
                // Revocations apply for as long as a connection is open.
                Ok(()) = due(&mut self.schedule) => {
                    self.follow_revocations().await;
                    None
                }
                update = self.updates.next_update() => match update {
                    Ok(update) => {
                        self.apply_update(update).await;
                        None
                    }
                    Err(error) => {
                        warn!("{error:#}");
                        break;
                    }
                },
            };
            match request {
                Some(Request::ReopenLog) => self.reopen_log().await,
                Some(Request::Stop { at_once: true }) => at_once = true,
                _ => {}
            }
        }

        self.gateway.stop(Instant::now()).await;
        self.old_processes.tell(&Order::Stop { at_once: true }).await;
        let old_ones_finish = async {
            while self.old_processes.draining().next().is_some() {
                self.old_processes.next_request().await;
            }
        };
        let flushed = async { tokio::join!(self.gateway.emptied(), old_ones_finish) };
        let _ = tokio::join!(
            timeout(LOG_FLUSH_TIMEOUT, flushed),
            timeout(LAST_REPORT_TIMEOUT, self.updates.finish())
        );
    }
}

/// The count makes each failure's status differ from the last, for whoever waits for a change.
fn report_failure(error: &Error, count: &mut u32) {
    *count += 1;
    error!("upgrade failed, so this process carries on: {error:#}");
    systemd::status(&format!("serving; upgrade {count} failed: {error:#}"));
}
