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

use super::dialling::{Greeted, Http2, Notices};
use super::link_log::Journal;
use super::notice::Notice;
use super::pings::Pulse;
use super::pool_supply::Home;
use super::rekey::{self, Setback};
use super::rekey_scheduler::{Initiative, Means};
use super::session_monitor::{Warden, next_settings};
use super::transport::Wire;
use crate::io::link_state::{Gate, Link};
use crate::io::relay::until;
use crate::telemetry::outcome::{Ending, Outcome};
use crate::upstream::link_pool::Berth;

/// How long a link stays open with no stream, if it isn't its upstream's only one.
const SURPLUS_IDLE: Duration = Duration::from_secs(60);
/// Well short of the 2^30 that HTTP/2 has numbers for.
const STREAMS_IN_A_LIFE: u64 = 1 << 29;

struct Client {
    home: Home,
    link: Arc<Link>,
    wire: Wire,
    name: ServerName<'static>,
    /// Dropped to close the link.
    berth: Option<Berth>,
    notices: Notices,
    notice: Notice,
    warden: Warden,
    journal: Journal,
    initiative: Initiative,
    /// Until the link first takes streams.
    opening: Option<oneshot::Sender<Ending>>,
    held_until: Option<Instant>,
    /// How many streams it had opened when last seen in use, and when that was.
    last_used: (u64, Instant),
}

/// Runs a link until it closes. `opening` is dropped once the link is in its lane, or told why not.
pub(super) async fn run(greeted: Greeted, home: Home, opening: oneshot::Sender<Ending>) {
    let Greeted { wire, name, mut http2, berth, notices, notice, warden } = greeted;
    let link = berth.link.clone();
    let mut client = Client {
        journal: Journal::of_client(link.clone(), home.lane.upstream.clone(), home.shared.clone()),
        home,
        link,
        wire,
        name,
        berth: Some(berth),
        notices,
        notice,
        warden,
        initiative: Initiative::new(),
        opening: Some(opening),
        held_until: None,
        last_used: (0, Instant::now()),
    };
    client.journal.opened(&client.warden.settings);
    client.tell_if_unkeyed();
    let ended = client.run(&mut http2).await;
    client.link.end(ended.as_ref().err());
    client.home.lane.remove(&client.link);
    drop(http2);
    client.journal.closed(&client.warden.settings, ended.as_ref().err());
    if let Some(opening) = client.opening.take() {
        let why = ended.clone().err().or(client.warden.leaving.take());
        let _ = opening.send(why.unwrap_or_else(|| client.wire.blame("it closed at once")));
    }
    if ended.is_ok() {
        client.wire.clone().linger().await;
    }
}

impl Client {
    async fn run(&mut self, http2: &mut Http2) -> Result<(), Ending> {
        let mut pulse = Pulse::new(http2.ping_pong());
        loop {
            pulse.beat(&self.wire, self.warden.settings.service.limits.keepalive())?;
            if pulse.is_doubtful() {
                self.leave("the link fell silent");
                self.link.silence.notify_waiters();
            }
            self.review()?;
            let times = [self.warden.next_time(), self.initiative.next_time(), self.held_until];
            let next_time = times.into_iter().flatten().chain([pulse.next]).min();
            let is_leaving = self.warden.leaving.is_some();
            let is_stopping = !is_leaving && self.warden.settings.closing.is_some();
            let may_close = is_leaving && self.berth.is_some() && self.initiative.plan.is_none();
            let epoch = self.link.present().1;
            let traffic = poll_fn(|cx| match Pin::new(&mut *http2).poll(cx) {
                Poll::Ready(ended) => Poll::Ready(self.wire.verdict(ended).map(|()| true)),
                Poll::Pending => self.wire.poll_past(epoch, cx).map_ok(|()| false),
            });
            // Traffic goes last, or under load it would use up every turn.
            tokio::select! {
                biased;
                settings = next_settings(&mut self.home.current) => {
                    self.warden.adopt(settings);
                    self.journal.show(&self.warden.settings);
                    self.initiative.retry_now();
                }
                () = until(next_time) => {}
                notice = self.notices.next() => match notice {
                    Ok(notice) => self.hear(notice),
                    Err(ending) => self.warden.leave(ending),
                },
                outcome = rekey::outcome_of(&mut self.initiative.underway) => self.conclude(outcome)?,
                () = self.home.listener.closed(), if is_stopping => self.leave("its listener closed"),
                () = self.link.seats.closed(), if may_close => {
                    (self.berth, self.notices) = Default::default();
                }
                has_closed = traffic => match (has_closed?, &self.berth) {
                    (true, None) => return Ok(()),
                    (true, Some(_)) => return Err(self.wire.blame("the server closed it")),
                    (false, _) => {}
                },
            }
        }
    }

    /// Catches up with a switch of keys and with the time, and acts on them.
    fn review(&mut self) -> Result<(), Ending> {
        if self.link.follow(&self.wire)
            && let Some(plan) = self.initiative.succeeded()
        {
            self.warden.succeed(self.link.present().0, plan.basis);
            self.journal.rekeyed(&self.warden.settings, plan.cause);
            self.tell_if_unkeyed();
        }
        self.warden.tick()?;
        self.initiative.tick();
        self.leave_if_due();
        let is_news = self.notice.epoch == self.link.present().1;
        let notice = Notice {
            wants_rekey: is_news && self.notice.wants_rekey,
            is_paused: is_news && self.notice.is_paused,
            ..self.notice
        };
        let is_needed = self.warden.leaving.is_none() || self.link.streams() > 0;
        if let Some(plan) =
            is_needed.then(|| self.initiative.decide(&self.warden, notice)).flatten()
            && let Some(berth) = &self.berth
        {
            let (opener, binding) = (berth.opener.clone(), self.wire.stream().binding()?);
            let means =
                Means { opener, binding, name: self.name.clone(), lane: self.home.lane.clone() };
            self.initiative.begin(plan, means, &self.warden);
        }
        let awaits_first_key = self.opening.is_some()
            && self.initiative.plan.as_ref().is_some_and(|plan| plan.takes_key());
        self.set_gate(self.warden.breach().is_some() || notice.is_paused || awaits_first_key)
    }

    fn set_gate(&mut self, is_held: bool) -> Result<(), Ending> {
        let gate = match &self.warden.leaving {
            Some(why) if self.opening.is_some() => return Err(why.clone()),
            Some(why) => Gate::Shut(why.clone()),
            None if is_held => Gate::Held,
            None => Gate::Open,
        };
        let for_key = self.warden.qkd().map_or(Duration::ZERO, |_| 2 * Manager::TIME_LIMIT);
        let patience = self.warden.settings.service.limits.handshake_timeout() + for_key;
        self.held_until = (gate == Gate::Held)
            .then(|| self.held_until.unwrap_or_else(|| Instant::now() + patience));
        if self.link.set_gate(gate.clone(), self.warden.settings.since) {
            match (gate, &self.berth) {
                (Gate::Open, Some(berth)) => {
                    self.home.lane.offer(berth);
                    self.opening = None;
                }
                (Gate::Held, _) => {}
                _ => self.home.lane.remove(&self.link),
            }
        }
        Ok(())
    }

    fn leave_if_due(&mut self) {
        let (opened, now) = (self.link.opened.load(Ordering::Relaxed), Instant::now());
        if self.link.streams() > 0 || opened != self.last_used.0 {
            self.last_used = (opened, now);
        }
        let is_surplus = now > self.last_used.1 + SURPLUS_IDLE && !self.home.lane.leads(&self.link);
        if self.notice.is_leaving {
            self.leave("the server is closing the link");
        } else if !self.warden.settings.lanes.has(&self.home.lane) {
            self.leave("its upstream is no longer listed");
        } else if is_surplus || opened > STREAMS_IN_A_LIFE {
            self.leave("the link has served its time");
        } else if self.held_until.is_some_and(|time| time <= now) {
            self.warden
                .leave(Outcome::HandshakeTimeout.because("a re-key wasn't finished in time"));
        }
    }

    fn leave(&mut self, reason: &str) {
        self.warden.leave(Outcome::LinkLost.because(reason));
    }

    fn hear(&mut self, notice: Notice) {
        if std::mem::replace(&mut self.notice, notice) != notice {
            self.initiative.retry_now();
        }
    }

    fn conclude(&mut self, outcome: Result<Successor, Setback>) -> Result<(), Ending> {
        let setback = match outcome {
            Ok(next) => return Ok(self.wire.stream().switch_to(next)?),
            Err(setback) => setback,
        };
        let (cause, falls_back) = self.initiative.failed(setback.ending());
        self.journal.rekey_failed(&self.warden.settings, cause, setback.ending());
        // New streams are better off with a fresh dial, and with its reason if that fails too.
        if self.held_until.is_some() && !falls_back {
            self.warden.leave(setback.ending().clone());
        }
        self.warden.suffer(setback)
    }

    /// The other ways of going without a preferred key show as a failed re-key.
    fn tell_if_unkeyed(&self) {
        if self.warden.qkd().is_some_and(|qkd| !qkd.is_required) && !self.notice.has_qkd {
            self.journal.unkeyed(&self.warden.settings, "the server has no key manager");
        }
    }
}
