//! The end of a link that dialled.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::task::Poll;
use std::time::Duration;

use qshield_qkd::Manager;
use qshield_tls::{ServerName, Successor};
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::dialling::{EstablishedLink, Http2, Notices};
use super::link_log::LinkLog;
use super::notice::Notice;
use super::pings::{Keepalive, Progress};
use super::pool_supply::PoolOwner;
use super::rekey::{self, RekeyFailure};
use super::rekey_scheduler::{RekeyContext, RekeyScheduler};
use super::session_monitor::{SessionMonitor, next_settings};
use super::transport::LinkTransport;
use crate::io::link_state::{AdmissionState, Link};
use crate::io::timeouts::until;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::link_pool::PooledLink;

/// How long a link stays open with no stream, if it isn't its address's only one.
const SURPLUS_IDLE: Duration = Duration::from_secs(60);
/// Well short of the 2^30 that HTTP/2 has numbers for.
const MAX_STREAMS_EVER: u64 = 1 << 29;

struct Client {
    owner: PoolOwner,
    link: Arc<Link>,
    transport: LinkTransport,
    name: ServerName<'static>,
    /// Dropped to close the link.
    pooled: Option<PooledLink>,
    notices: Notices,
    notice: Notice,
    monitor: SessionMonitor,
    log: LinkLog,
    scheduler: RekeyScheduler,
    /// Until the link first takes streams.
    opening: Option<oneshot::Sender<CloseReason>>,
    paused_until: Option<Instant>,
    /// How many streams it had opened when last seen in use, and when that was.
    last_used: (u64, Instant),
}

/// Runs a link until it closes. `opening` is dropped once the link is in its pool, or told why not.
pub(super) async fn run(
    established: EstablishedLink,
    owner: PoolOwner,
    opening: oneshot::Sender<CloseReason>,
) {
    let EstablishedLink { transport, name, mut http2, pooled, notices, notice, monitor } =
        established;
    let link = pooled.link.clone();
    let mut client = Client {
        log: LinkLog::of_client(link.clone(), owner.backend.clone(), owner.shared.clone()),
        owner,
        link,
        transport,
        name,
        pooled: Some(pooled),
        notices,
        notice,
        monitor,
        scheduler: RekeyScheduler::new(),
        opening: Some(opening),
        paused_until: None,
        last_used: (0, Instant::now()),
    };
    client.log.opened(&client.monitor.settings);
    client.log_if_unkeyed();
    let ended = client.run(&mut http2).await;
    client.link.end(ended.as_ref().err());
    client.owner.pool.remove(&client.link);
    drop(http2);
    client.log.closed(&client.monitor.settings, ended.as_ref().err());
    if let Some(opening) = client.opening.take() {
        let why = ended.clone().err().or(client.monitor.leaving.take());
        let _ =
            opening.send(why.unwrap_or_else(|| client.transport.close_reason("it closed at once")));
    }
    if ended.is_ok() {
        client.transport.clone().linger().await;
    }
}

impl Client {
    async fn run(&mut self, http2: &mut Http2) -> Result<(), CloseReason> {
        let (mut keepalive, mut progress) =
            (Keepalive::new(http2.ping_pong()), Progress::default());
        loop {
            keepalive.tick(&self.transport, self.monitor.settings.service.limits.keepalive())?;
            if keepalive.is_unresponsive() {
                self.leave("the link fell silent");
                self.link.silence.notify_waiters();
            }
            self.update()?;
            let times = [self.monitor.next_time(), self.scheduler.next_time(), self.paused_until];
            let next_time = times.into_iter().flatten().chain([keepalive.next]).min();
            let is_leaving = self.monitor.leaving.is_some();
            let is_stopping = !is_leaving && self.monitor.settings.is_closed();
            let may_close = is_leaving && self.pooled.is_some() && self.scheduler.plan.is_none();
            let epoch = self.link.present().1;
            let traffic = poll_fn(|cx| match Pin::new(&mut *http2).poll(cx) {
                Poll::Ready(ended) => Poll::Ready(self.transport.verdict(ended).map(|()| true)),
                Poll::Pending => {
                    if progress.has_moved(&self.transport, cx) && self.link.heard() {
                        // Connections may be waiting for another link.
                        self.owner.pool.state.send_modify(|state| state.is_wanted = false);
                    }
                    self.transport.poll_past(epoch, cx).map_ok(|()| false)
                }
            });
            // Traffic goes last, or under load it would use up every turn.
            tokio::select! {
                biased;
                settings = next_settings(&mut self.owner.current) => {
                    self.monitor.adopt(settings);
                    self.log.show(&self.monitor.settings);
                    self.scheduler.retry_now();
                }
                () = until(next_time) => {}
                () = self.owner.backend.retired.cancelled(), if !is_leaving => {}
                () = self.link.ping_wanted.notified() => keepalive.ping(),
                notice = self.notices.next() => match notice {
                    Ok(notice) => self.on_notice(notice),
                    Err(ending) => self.monitor.leave(ending),
                },
                outcome = rekey::outcome_of(&mut self.scheduler.pending) => self.on_rekey_done(outcome)?,
                () = self.owner.listener.connections.emptied(), if is_stopping => self.leave("its listener closed"),
                () = self.link.open_streams.emptied(), if may_close => {
                    (self.pooled, self.notices) = Default::default();
                }
                has_closed = traffic => match (has_closed?, &self.pooled) {
                    (true, None) => return Ok(()),
                    (true, Some(_)) => return Err(self.transport.close_reason("the server closed it")),
                    (false, _) => {}
                },
            }
        }
    }

    /// Catches up with a switch of keys and with the time, and acts on them.
    fn update(&mut self) -> Result<(), CloseReason> {
        let has_switched = self.link.follow(&self.transport.stream());
        if has_switched && let Some(plan) = self.scheduler.succeeded() {
            self.monitor.succeed(self.link.present().0, plan.params);
            self.log.rekeyed(&self.monitor.settings, plan.cause);
            self.log_if_unkeyed();
        }
        self.monitor.tick()?;
        self.scheduler.tick();
        self.leave_if_due();
        let is_news = self.notice.epoch == self.link.present().1;
        let notice = Notice {
            wants_rekey: is_news && self.notice.wants_rekey,
            is_paused: is_news && self.notice.is_paused,
            ..self.notice
        };
        let is_needed = self.monitor.leaving.is_none() || self.link.streams() > 0;
        if let Some(plan) =
            is_needed.then(|| self.scheduler.decide(&self.monitor, notice)).flatten()
            && let Some(pooled) = &self.pooled
        {
            let (opener, binding) = (pooled.opener.clone(), self.transport.stream().binding()?);
            let context = RekeyContext {
                opener,
                binding,
                name: self.name.clone(),
                pool: self.owner.pool.clone(),
            };
            self.scheduler.begin(plan, context, &self.monitor);
        }
        let awaits_first_key = self.opening.is_some()
            && self.scheduler.plan.as_ref().is_some_and(|plan| plan.takes_key());
        self.set_admission(
            self.monitor.violation().is_some() || notice.is_paused || awaits_first_key,
        )
    }

    fn set_admission(&mut self, is_paused: bool) -> Result<(), CloseReason> {
        let admission = match &self.monitor.leaving {
            Some(why) if self.opening.is_some() => return Err(why.clone()),
            Some(why) => AdmissionState::Closed(why.clone()),
            None if is_paused => AdmissionState::Paused,
            None => AdmissionState::Open,
        };
        let for_key = self.monitor.qkd().map_or(Duration::ZERO, |_| 2 * Manager::TIME_LIMIT);
        let time_limit = self.monitor.settings.service.limits.handshake_timeout() + for_key;
        self.paused_until = (admission == AdmissionState::Paused)
            .then(|| self.paused_until.unwrap_or_else(|| Instant::now() + time_limit));
        if self.link.set_admission(admission.clone(), self.monitor.settings.since) {
            match (admission, &self.pooled) {
                (AdmissionState::Open, Some(pooled)) => {
                    self.owner.pool.offer(pooled);
                    self.opening = None;
                }
                (AdmissionState::Paused, _) => {}
                _ => self.owner.pool.remove(&self.link),
            }
        }
        Ok(())
    }

    fn leave_if_due(&mut self) {
        let (opened, now) = (self.link.opened.load(Ordering::Relaxed), Instant::now());
        if self.link.streams() > 0 || opened != self.last_used.0 {
            self.last_used = (opened, now);
        }
        let is_surplus =
            now > self.last_used.1 + SURPLUS_IDLE && !self.owner.pool.leads(&self.link);
        if self.notice.is_leaving {
            self.leave("the server is closing the link");
        } else if self.owner.backend.retired.is_cancelled() {
            self.leave("its upstream is no longer listed");
        } else if is_surplus || opened > MAX_STREAMS_EVER {
            self.leave("the link was idle, or has carried its most streams");
        } else if self.paused_until.is_some_and(|time| time <= now) {
            self.monitor
                .leave(Outcome::HandshakeTimeout.because("a re-key wasn't finished in time"));
        }
    }

    fn leave(&mut self, reason: &str) {
        self.monitor.leave(Outcome::LinkLost.because(reason));
    }

    fn on_notice(&mut self, notice: Notice) {
        if std::mem::replace(&mut self.notice, notice) != notice {
            self.scheduler.retry_now();
        }
    }

    fn on_rekey_done(
        &mut self,
        outcome: Result<Successor, RekeyFailure>,
    ) -> Result<(), CloseReason> {
        let failure = match outcome {
            Ok(next) => return Ok(self.transport.stream().switch_to(next)?),
            Err(failure) => failure,
        };
        let (cause, falls_back) = self.scheduler.failed(failure.ending());
        self.log.rekey_failed(&self.monitor.settings, cause, failure.ending());
        // New streams are better off with a fresh dial, and with its reason if that fails too.
        if self.paused_until.is_some() && !falls_back {
            self.monitor.leave(failure.ending().clone());
        }
        self.monitor.on_rekey_error(failure)
    }

    /// The other ways of going without a preferred key show as a failed re-key.
    fn log_if_unkeyed(&self) {
        if self.monitor.qkd().is_some_and(|qkd| !qkd.is_required) && !self.notice.has_qkd {
            self.log.unkeyed(&self.monitor.settings, "the server has no key manager");
        }
    }
}
