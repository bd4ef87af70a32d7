//! Deciding, at either end, when a link should re-key, take no more streams, or close.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use qshield_tls::Session;
use tokio::sync::watch;
use tokio::time::Instant;

use super::link_config::{LinkConfig, SessionParams, qkd_for};
use super::rekey::RekeyFailure;
use crate::state::listener::ListenerState;
use crate::state::recheck::Violation;
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::tracker::Tracked;
use crate::upstream::qkd::Qkd;

/// The share of a session's greatest age after which it asks for the next.
const REKEY_AT_AGE: f64 = 0.8;

pub(super) struct SessionMonitor {
    pub(super) settings: ListenerState,
    pub(super) session: Arc<Session>,
    params: SessionParams,
    rekey_at: Option<Instant>,
    too_old_at: Option<Instant>,
    peer_expires_at: Option<Instant>,
    rekey_cause: Option<Cause>,
    /// What is wrong with the session, and when that closes the link.
    violation: Option<(Instant, CloseReason)>,
    /// A violation that holds whatever the settings.
    fatal: Option<(Instant, CloseReason)>,
    /// Why it takes no more streams. This is never called off.
    pub(super) leaving: Option<CloseReason>,
    can_rekey: bool,
    /// Keeps a fleet's step from being confirmed before the link has followed it.
    pending_step: Option<Tracked>,
}

/// Why a link re-keys.
#[derive(Clone, Copy, Debug, Eq, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Cause {
    Policy,
    Certificate,
    Age,
    Qkd,
    Peer,
}

impl SessionMonitor {
    pub(super) fn new(settings: ListenerState, session: Arc<Session>) -> Result<Self, CloseReason> {
        let params = SessionParams::of(&settings, &session).map_err(|gone| gone.ending)?;
        let (rekey_at, too_old_at, peer_expires_at, rekey_cause, violation, fatal, leaving) =
            Default::default();
        let pending_step = settings.service.track_dial();
        let mut monitor = Self {
            settings,
            session,
            params,
            rekey_at,
            too_old_at,
            peer_expires_at,
            rekey_cause,
            violation,
            fatal,
            leaving,
            can_rekey: true,
            pending_step,
        };
        monitor.check();
        Ok(monitor)
    }

    pub(super) fn session(&self) -> &Session {
        &self.session
    }

    pub(super) fn qkd(&self) -> Option<&Arc<Qkd>> {
        qkd_for(&self.settings.service, &self.session)
    }

    /// For a re-key that begins now, if one may.
    pub(super) fn next_params(&self) -> Option<SessionParams> {
        SessionParams::of(&self.settings, &self.session).ok().filter(|_| self.can_rekey())
    }

    pub(super) fn adopt(&mut self, settings: ListenerState) {
        self.settings = settings;
        self.check();
    }

    pub(super) fn succeed(&mut self, session: Arc<Session>, params: SessionParams) {
        (self.session, self.params) = (session, params);
        self.too_old_at = None;
        self.check();
    }

    /// An error closes the link.
    pub(super) fn on_rekey_error(&mut self, failure: RekeyFailure) -> Result<(), CloseReason> {
        self.release_step();
        match failure {
            RekeyFailure::Failed(_) => {}
            RekeyFailure::Relayed(ending) => return Err(ending),
            RekeyFailure::OtherIdentity(CloseReason { reason, .. }) => {
                let ending = CloseReason { outcome: Outcome::Drained, reason };
                self.leave(ending.clone());
                self.fatal.get_or_insert((Instant::now() + self.settings.service.drain(), ending));
            }
        }
        Ok(())
    }

    pub(super) fn leave(&mut self, why: CloseReason) {
        self.leaving.get_or_insert(why);
    }

    /// Lets a fleet's step go on, since what could be done for it has been.
    fn release_step(&mut self) {
        self.pending_step = self.settings.service.track_dial();
    }

    /// Whether the session was made under the present settings.
    pub(super) fn is_up_to_date(&self) -> bool {
        self.params.since == self.settings.since
    }

    fn can_rekey(&self) -> bool {
        self.can_rekey && self.fatal.is_none()
    }

    pub(super) fn rekey_cause(&self) -> Option<Cause> {
        let is_due = self.rekey_at.is_none().then_some(Cause::Age);
        self.rekey_cause.or(is_due).filter(|_| self.can_rekey())
    }

    pub(super) fn violation(&self) -> Option<&CloseReason> {
        self.fatal.as_ref().or(self.violation.as_ref()).map(|(_, ending)| ending)
    }

    /// When [`Self::tick`] next has something to do.
    pub(super) fn next_time(&self) -> Option<Instant> {
        let deadlines =
            [&self.violation, &self.fatal].map(|one| one.as_ref().map(|(time, _)| *time));
        let closing = self.settings.closing.map(|(deadline, _)| deadline);
        let times = [self.rekey_at, self.too_old_at, self.peer_expires_at, closing];
        times.into_iter().chain(deadlines).flatten().min()
    }

    /// An error closes the link.
    pub(super) fn tick(&mut self) -> Result<(), CloseReason> {
        let now = Instant::now();
        self.rekey_at.take_if(|time| *time <= now);
        if self.peer_expires_at.take_if(|time| *time <= now).is_some() {
            self.check();
        }
        let mut deadlines = self.violation.iter().chain(&self.fatal);
        if let Some((_, ending)) = deadlines.find(|(time, _)| *time <= now) {
            return Err(ending.clone());
        }
        if let Some((_, why)) = self.settings.closing.filter(|(time, _)| *time <= now) {
            return Err(Outcome::Drained.because(why));
        }
        if self.too_old_at.is_some_and(|time| time <= now) {
            let reason = "the link reached the policy's max_session_age without a re-key";
            return Err(Outcome::Drained.because(reason));
        }
        Ok(())
    }

    fn check(&mut self) {
        let (service, since) = (self.settings.service.clone(), self.settings.since);
        let config = LinkConfig::of(&service, &self.session);
        self.can_rekey = config.is_ok();
        let (violation, rekey_cause) = match config {
            Ok(config) => self.evaluate(&config),
            Err(violation) => (Some((since + violation.drain, violation.ending)), None),
        };
        // Later settings may call a deadline off, but never put it off.
        let earlier = self.violation.take().map(|(deadline, _)| deadline);
        self.violation =
            violation.map(|(time, ending)| (earlier.map_or(time, |e| e.min(time)), ending));
        self.rekey_cause = rekey_cause;
        if let Some(ending) = self.violation().filter(|_| self.rekey_cause.is_none()).cloned() {
            self.leave(ending);
        }
        if self.rekey_cause.is_none() {
            self.release_step();
        }
    }

    fn evaluate(
        &mut self,
        config: &LinkConfig<'_>,
    ) -> (Option<(Instant, CloseReason)>, Option<Cause>) {
        let (since, drain, now) = (self.settings.since, config.policy.drain(), Instant::now());
        let age = config.policy.max_session_age();
        // A limit that was lowered under a session leaves it the drain to re-key in.
        let grace = self.too_old_at.unwrap_or(self.params.began).min(since + drain);
        self.too_old_at = Some((self.params.began + age).max(grace));
        self.rekey_at = Some(self.params.began + age.mul_f64(REKEY_AT_AGE));

        let session = self.session.clone();
        let validity = session.peer.as_ref().map(|peer| {
            peer.chain_summary.not_after.duration_since(SystemTime::now()).unwrap_or(Duration::ZERO)
        });
        self.peer_expires_at = validity.filter(|left| !left.is_zero()).map(|left| now + left);

        if let Err(Violation { ending, drain }) = &config.verdict {
            let may_help = !self.is_up_to_date();
            return (Some((since + *drain, ending.clone())), may_help.then_some(Cause::Policy));
        }
        if validity.is_some_and(|left| left.is_zero()) {
            let ending = Outcome::Drained.because("the certificate of the link's peer has expired");
            return (Some((now + drain, ending)), Some(Cause::Certificate));
        }
        if !session.has_qkd_key && config.qkd.is_some_and(|qkd| qkd.is_required) {
            // A link's first session never has a key, and gets as long as a handshake to get one.
            let is_first = self.is_up_to_date();
            let time =
                if is_first { self.settings.service.limits.handshake_timeout() } else { drain };
            let ending = Outcome::NoQkdKey.because("the link got no QKD key, and one is required");
            return (Some((since.max(self.params.began) + time, ending)), Some(Cause::Qkd));
        }
        let latest = config.params(&self.settings);
        let prefers_another = latest.first_group != self.params.first_group
            && latest.first_group != Some(session.group);
        let is_renewed = latest.certificates != self.params.certificates;
        (
            None,
            prefers_another.then_some(Cause::Policy).or(is_renewed.then_some(Cause::Certificate)),
        )
    }
}

/// New streams wait for their link's check, so it doesn't queue behind the connections' checks.
pub(super) async fn next_settings(current: &mut watch::Receiver<ListenerState>) -> ListenerState {
    if current.changed().await.is_err() {
        return std::future::pending().await;
    }
    current.borrow_and_update().clone()
}
