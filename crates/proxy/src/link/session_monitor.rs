//! Judging a link, at either end: when it should re-key, take no more streams, or close.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use qshield_tls::{Established, Session, Transcript};
use tokio::sync::watch;
use tokio::time::Instant;

use super::link_config::{Basis, Terms, qkd_for};
use super::rekey::Setback;
use crate::server::gateway::Current;
use crate::state::service::Violation;
use crate::telemetry::outcome::{Ending, Outcome};
use crate::upstream::qkd::Qkd;

/// The share of a session's greatest age after which it asks for the next.
const RIPE: f64 = 0.8;

pub(super) struct Warden {
    pub(super) settings: Current,
    pub(super) transcript: Arc<Transcript>,
    basis: Basis,
    ripe_at: Option<Instant>,
    too_old_at: Option<Instant>,
    peer_expires_at: Option<Instant>,
    wish: Option<Cause>,
    /// What is wrong with the session, and when that closes the link.
    breach: Option<(Instant, Ending)>,
    /// A breach that stands whatever the settings.
    doom: Option<(Instant, Ending)>,
    /// Why it takes no more streams. This is never called off.
    pub(super) leaving: Option<Ending>,
    can_rekey: bool,
    /// Keeps a fleet's step from being confirmed before the link has followed it.
    unsettled: Option<watch::Receiver<()>>,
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

impl Warden {
    pub(super) fn new(settings: Current, transcript: Arc<Transcript>) -> Result<Self, Ending> {
        let basis = Basis::of(&settings, &transcript).map_err(|gone| gone.ending)?;
        let (ripe_at, too_old_at, peer_expires_at, wish, breach, doom, leaving) =
            Default::default();
        let unsettled = settings.service.fleet.as_ref().map(|fleet| fleet.dials.subscribe());
        let mut warden = Self {
            settings,
            transcript,
            basis,
            ripe_at,
            too_old_at,
            peer_expires_at,
            wish,
            breach,
            doom,
            leaving,
            can_rekey: true,
            unsettled,
        };
        warden.judge();
        Ok(warden)
    }

    pub(super) fn session(&self) -> &Session {
        self.transcript.session()
    }

    pub(super) fn qkd(&self) -> Option<&Arc<Qkd>> {
        qkd_for(&self.settings.service, &self.transcript)
    }

    /// For a re-key that begins now, if one may.
    pub(super) fn next_basis(&self) -> Option<Basis> {
        Basis::of(&self.settings, &self.transcript).ok().filter(|_| self.can_rekey())
    }

    pub(super) fn adopt(&mut self, settings: Current) {
        self.settings = settings;
        self.judge();
    }

    pub(super) fn succeed(&mut self, transcript: Arc<Transcript>, basis: Basis) {
        (self.transcript, self.basis) = (transcript, basis);
        self.too_old_at = None;
        self.judge();
    }

    /// An error closes the link.
    pub(super) fn suffer(&mut self, setback: Setback) -> Result<(), Ending> {
        self.settle();
        match setback {
            Setback::Failed(_) => {}
            Setback::Relayed(ending) => return Err(ending),
            Setback::OtherIdentity(Ending { reason, .. }) => {
                let ending = Ending { outcome: Outcome::Drained, reason };
                self.leave(ending.clone());
                self.doom.get_or_insert((Instant::now() + self.settings.service.drain(), ending));
            }
        }
        Ok(())
    }

    pub(super) fn leave(&mut self, why: Ending) {
        self.leaving.get_or_insert(why);
    }

    /// Lets a fleet's step go on, since what could be done for it has been.
    fn settle(&mut self) {
        let fleet = self.settings.service.fleet.as_ref();
        self.unsettled = fleet.map(|fleet| fleet.dials.subscribe());
    }

    /// Whether the session was made under the present settings.
    pub(super) fn is_up_to_date(&self) -> bool {
        self.basis.since == self.settings.since
    }

    fn can_rekey(&self) -> bool {
        self.can_rekey && self.doom.is_none()
    }

    pub(super) fn wish(&self) -> Option<Cause> {
        let is_ripe = self.ripe_at.is_none().then_some(Cause::Age);
        self.wish.or(is_ripe).filter(|_| self.can_rekey())
    }

    pub(super) fn breach(&self) -> Option<&Ending> {
        self.doom.as_ref().or(self.breach.as_ref()).map(|(_, ending)| ending)
    }

    /// When [`Self::tick`] next has something to do.
    pub(super) fn next_time(&self) -> Option<Instant> {
        let deadlines = [&self.breach, &self.doom].map(|one| one.as_ref().map(|(time, _)| *time));
        let closing = self.settings.closing.map(|(deadline, _)| deadline);
        let times = [self.ripe_at, self.too_old_at, self.peer_expires_at, closing];
        times.into_iter().chain(deadlines).flatten().min()
    }

    /// An error closes the link.
    pub(super) fn tick(&mut self) -> Result<(), Ending> {
        let now = Instant::now();
        self.ripe_at.take_if(|time| *time <= now);
        if self.peer_expires_at.take_if(|time| *time <= now).is_some() {
            self.judge();
        }
        let mut deadlines = self.breach.iter().chain(&self.doom);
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

    fn judge(&mut self) {
        let (service, since) = (self.settings.service.clone(), self.settings.since);
        let terms = Terms::of(&service, &self.transcript);
        self.can_rekey = terms.is_ok();
        let (breach, wish) = match terms {
            Ok(terms) => self.weigh(&terms),
            Err(violation) => (Some((since + violation.drain, violation.ending)), None),
        };
        // Later settings may call a deadline off, but never put it off.
        let earlier = self.breach.take().map(|(deadline, _)| deadline);
        self.breach = breach.map(|(time, ending)| (earlier.map_or(time, |e| e.min(time)), ending));
        self.wish = wish;
        if let Some(ending) = self.breach().filter(|_| self.wish.is_none()).cloned() {
            self.leave(ending);
        }
        if self.wish.is_none() {
            self.settle();
        }
    }

    fn weigh(&mut self, terms: &Terms<'_>) -> (Option<(Instant, Ending)>, Option<Cause>) {
        let (since, drain, now) = (self.settings.since, terms.policy.drain(), Instant::now());
        let age = terms.policy.max_session_age();
        // A limit that was lowered under a session leaves it the drain to re-key in.
        let grace = self.too_old_at.unwrap_or(self.basis.began).min(since + drain);
        self.too_old_at = Some((self.basis.began + age).max(grace));
        self.ripe_at = Some(self.basis.began + age.mul_f64(RIPE));

        let transcript = self.transcript.clone();
        let session = transcript.session();
        let validity = session.peer.as_ref().map(|peer| {
            peer.lineage.not_after.duration_since(SystemTime::now()).unwrap_or(Duration::ZERO)
        });
        self.peer_expires_at = validity.filter(|left| !left.is_zero()).map(|left| now + left);

        if let Err(Violation { ending, drain }) = &terms.verdict {
            let may_help = !self.is_up_to_date();
            return (Some((since + *drain, ending.clone())), may_help.then_some(Cause::Policy));
        }
        if validity.is_some_and(|left| left.is_zero()) {
            let ending = Outcome::Drained.because("the certificate of the link's peer has expired");
            return (Some((now + drain, ending)), Some(Cause::Certificate));
        }
        if !session.has_qkd_key && terms.qkd.is_some_and(|qkd| qkd.is_required) {
            // A link's first session never has a key, and gets as long as a handshake to get one.
            let is_first = self.is_up_to_date();
            let time =
                if is_first { self.settings.service.limits.handshake_timeout() } else { drain };
            let ending = Outcome::NoQkdKey.because("the link got no QKD key, and one is required");
            return (Some((since.max(self.basis.began) + time, ending)), Some(Cause::Qkd));
        }
        let latest = terms.basis(&self.settings);
        let prefers_another = latest.first_group != self.basis.first_group
            && latest.first_group != Some(session.group);
        let is_renewed = latest.certificates != self.basis.certificates;
        (
            None,
            prefers_another.then_some(Cause::Policy).or(is_renewed.then_some(Cause::Certificate)),
        )
    }
}

/// New streams wait for their link's judgement, so it doesn't queue behind the connections'.
pub(super) async fn next_settings(current: &mut watch::Receiver<Current>) -> Current {
    if current.changed().await.is_err() {
        return std::future::pending().await;
    }
    current.borrow_and_update().clone()
}
