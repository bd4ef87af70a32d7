//! Whether one address should get traffic. It does no I/O, and takes the time as an argument.
//!
//! Three kinds of evidence are kept apart, because each is undone differently. A failed dial is
//! undone by a dial that works, and failed health checks by checks that pass. Bad answers are undone
//! by a good one. Only those can be a client's own doing, so they count first against the callers
//! that got them.

use std::hash::{BuildHasher, Hash, RandomState};
use std::net::SocketAddr;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use qshield_net::address::source_of;

const FAILURES_TO_EJECT: u32 = 3;
/// Once this many callers have had failures, an ejection holds for everyone.
const CALLERS_TO_EJECT_FOR_ALL: usize = 3;
/// An address that answered someone this recently works, however fast another's requests fail.
const RECENT_ANSWER: Duration = Duration::from_secs(1);
const FIRST_EJECTION: Duration = Duration::from_secs(5);
const LONGEST_EJECTION: Duration = Duration::from_secs(60);

#[derive(Default)]
pub(crate) struct Health {
    reached_at: Option<Instant>,
    unreachable: Option<String>,
    check: Check,
    answered_at: Option<Instant>,
    /// Since the last good answer, and who had them.
    failures: u32,
    failed_callers: Vec<CallerId>,
    ejection: Option<Ejection>,
}

#[derive(Default)]
enum Check {
    #[default]
    NotYet,
    Passing {
        failures: u32,
    },
    Failing {
        passes: u32,
        reason: String,
    },
}

struct Ejection {
    since: Instant,
    length: Duration,
    trial_at: Instant,
    fault: Fault,
    reason: String,
}

/// A tenant, a certificate's name, or else a source address.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq)]
pub(crate) struct CallerId(u64);

/// What went wrong after an address was reached.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Fault {
    /// Such as a 503, or a reset before the first byte.
    Error,
    Silence,
}

/// An address as one caller sees it.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum Standing {
    Healthy,
    /// It is ejected, and may take one connection or request.
    TrialDue,
    Ejected,
    /// It can't be reached, or fails its health check.
    Down,
}

impl CallerId {
    pub(crate) fn new(name: Option<&str>, peer: Option<SocketAddr>) -> Self {
        fn hash(value: impl Hash) -> u64 {
            static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
            HASHER.hash_one(value)
        }
        Self(name.map_or_else(|| hash(peer.map(|peer| source_of(peer.ip()))), hash))
    }
}

impl Health {
    pub(crate) fn standing(&self, caller: CallerId, now: Instant) -> Standing {
        let holds_for_caller = self.failed_callers.len() >= CALLERS_TO_EJECT_FOR_ALL
            || self.failed_callers.contains(&caller);
        match self.ejection.as_ref().filter(|_| holds_for_caller) {
            _ if self.why_down().is_some() => Standing::Down,
            None => Standing::Healthy,
            Some(ejection) if ejection.trial_at <= now => Standing::TrialDue,
            Some(_) => Standing::Ejected,
        }
    }

    /// No client can bring this about.
    pub(crate) fn why_down(&self) -> Option<&str> {
        match &self.check {
            Check::Failing { reason, .. } => Some(reason),
            _ => self.unreachable.as_deref(),
        }
    }

    pub(crate) fn why_unhealthy(&self) -> Option<&str> {
        self.why_down().or(self.ejection.as_ref().map(|ejection| ejection.reason.as_str()))
    }

    pub(crate) fn is_unreachable(&self) -> bool {
        self.unreachable.is_some()
    }

    pub(crate) fn was_checked(&self) -> bool {
        !matches!(self.check, Check::NotYet)
    }

    pub(crate) fn reached(&mut self, now: Instant) {
        (self.reached_at, self.unreachable) = (Some(now), None);
    }

    /// A dial that was overtaken by one that worked proves nothing.
    pub(crate) fn not_reached(&mut self, began: Instant, reason: &str) {
        if self.reached_at.is_none_or(|time| time <= began) {
            self.unreachable = Some(reason.to_owned());
        }
    }

    /// The first check decides alone.
    pub(crate) fn checked(&mut self, result: Result<(), String>, rise: u32, fall: u32) {
        self.check = match (std::mem::take(&mut self.check), result) {
            (Check::Failing { passes, reason }, Ok(())) if passes + 1 < rise => {
                Check::Failing { passes: passes + 1, reason }
            }
            (Check::Passing { failures }, Err(_)) if failures + 1 < fall => {
                Check::Passing { failures: failures + 1 }
            }
            (_, Ok(())) => Check::Passing { failures: 0 },
            (_, Err(reason)) => Check::Failing { passes: 0, reason },
        };
    }

    pub(crate) fn forget_checks(&mut self) {
        self.check = Check::NotYet;
    }

    pub(crate) fn answered(&mut self, began: Instant, now: Instant) {
        // Work from before the errors began may still end well. Any answer ends a silence.
        let is_older =
            |ejection: &Ejection| ejection.fault == Fault::Error && began < ejection.since;
        if !self.ejection.as_ref().is_some_and(is_older) {
            (self.answered_at, self.failures, self.ejection) = (Some(now), 0, None);
            self.failed_callers.clear();
        }
    }

    pub(crate) fn failed(
        &mut self,
        caller: CallerId,
        (fault, reason): (Fault, &str),
        began: Instant,
        now: Instant,
    ) {
        // It answered others meanwhile, so only this request was slow.
        if fault == Fault::Silence && self.answered_at.is_some_and(|time| time > began) {
            return;
        }
        self.failures = self.failures.saturating_add(1);
        if self.failed_callers.len() < CALLERS_TO_EJECT_FOR_ALL
            && !self.failed_callers.contains(&caller)
        {
            self.failed_callers.push(caller);
        }
        let works = self.answered_at.is_some_and(|time| now < time + RECENT_ANSWER);
        if self.failures >= FAILURES_TO_EJECT && !works {
            self.ejection.get_or_insert_with(|| Ejection {
                since: now,
                length: FIRST_EJECTION,
                trial_at: now + FIRST_EJECTION,
                fault,
                reason: reason.to_owned(),
            });
        }
    }

    /// A trial counts as failed from its start, so one that hangs needs no timer.
    pub(crate) fn begin_trial(&mut self, now: Instant) {
        if let Some(ejection) = &mut self.ejection {
            ejection.length = LONGEST_EJECTION.min(ejection.length * 2);
            ejection.trial_at = now + ejection.length;
        }
    }

    /// For a trial that showed nothing, such as a connection that sent no byte.
    pub(crate) fn cancel_trial(&mut self, began: Instant) {
        if let Some(ejection) = &mut self.ejection
            && ejection.trial_at == began + ejection.length
        {
            (ejection.length, ejection.trial_at) = (ejection.length / 2, began);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);
    const ERROR: (Fault, &str) = (Fault::Error, "503");
    const SILENCE: (Fault, &str) = (Fault::Silence, "no answer");
    const ONE: CallerId = CallerId(1);

    fn ejected(fault: (Fault, &str), now: Instant) -> Health {
        let mut health = Health::default();
        for _ in 0..3 {
            assert_eq!(health.standing(ONE, now), Standing::Healthy);
            health.failed(ONE, fault, now, now);
        }
        assert_eq!(health.standing(ONE, now), Standing::Ejected);
        health
    }

    #[test]
    fn trials_come_one_at_a_time_and_ever_later_until_one_is_answered() {
        let mut now = Instant::now();
        let mut health = ejected(ERROR, now);
        for wait in [5, 10, 20, 40, 60, 60] {
            now += SECOND * wait;
            assert_eq!(health.standing(ONE, now - SECOND), Standing::Ejected);
            assert_eq!(health.standing(ONE, now), Standing::TrialDue);
            health.begin_trial(now);
            assert_eq!(health.standing(ONE, now), Standing::Ejected);
        }
        health.cancel_trial(now);
        assert_eq!(health.standing(ONE, now), Standing::TrialDue);
        health.answered(now, now);
        assert_eq!(health.why_unhealthy(), None);
    }

    #[test]
    fn an_ejection_holds_for_everyone_once_three_callers_have_failed() {
        let now = Instant::now();
        let mut health = ejected(ERROR, now);
        for caller in [2, 3] {
            assert_eq!(health.standing(CallerId(9), now), Standing::Healthy);
            health.failed(CallerId(caller), ERROR, now, now);
        }
        assert_eq!(health.standing(CallerId(9), now), Standing::Ejected);
        assert_eq!(health.why_down(), None);
    }

    #[test]
    fn a_late_answer_ends_a_silence_but_not_errors() {
        let (began, now) = (Instant::now(), Instant::now() + SECOND);
        for (fault, standing) in [(SILENCE, Standing::Healthy), (ERROR, Standing::Ejected)] {
            let mut health = ejected(fault, now);
            health.answered(began, now);
            assert_eq!(health.standing(ONE, now), standing);
        }
    }

    #[test]
    fn slow_requests_and_dials_that_others_overtook_count_for_nothing() {
        let (began, mut health) = (Instant::now(), Health::default());
        health.answered(began, began + SECOND);
        health.reached(began + SECOND);
        (0..9).for_each(|_| health.failed(ONE, SILENCE, began, began + SECOND * 60));
        health.not_reached(began, "timeout");
        assert_eq!(health.why_unhealthy(), None);
        health.not_reached(began + SECOND * 2, "refused");
        assert_eq!(health.why_down(), Some("refused"));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn checks_change_the_verdict_only_in_runs(results: Vec<bool>, rise in 1..4u32, fall in 1..4u32) {
            let (mut health, mut is_up) = (Health::default(), results.first() == Some(&true));
            for (index, passes) in results.iter().enumerate() {
                health.checked(if *passes { Ok(()) } else { Err(String::new()) }, rise, fall);
                let run = results[..=index].iter().rev().take_while(|one| *one == passes).count();
                if run as u32 >= if *passes { rise } else { fall } {
                    is_up = *passes;
                }
                prop_assert_eq!(health.why_down().is_none(), is_up);
            }
        }

        #[test]
        fn two_callers_never_eject_an_address_for_a_third(
            events in prop::collection::vec((0..2u64, 0..5u8, 0..3000u64), 0..200),
        ) {
            let (mut health, mut now) = (Health::default(), Instant::now());
            for (caller, event, wait) in events {
                let began = now;
                now += Duration::from_millis(wait);
                match event {
                    0 => health.answered(began, now),
                    1 => health.begin_trial(now),
                    2 => health.cancel_trial(began),
                    3 => health.failed(CallerId(caller), SILENCE, began, now),
                    _ => health.failed(CallerId(caller), ERROR, began, now),
                }
                prop_assert_eq!(health.standing(CallerId(2), now), Standing::Healthy);
            }
        }

        #[test]
        fn an_address_that_answers_each_second_is_never_ejected(
            seconds in prop::collection::vec(prop::collection::vec(0..9u64, 0..20), 0..20),
        ) {
            let (mut health, mut now) = (Health::default(), Instant::now());
            for callers in seconds {
                health.answered(now, now);
                for caller in callers {
                    now += SECOND / 20;
                    health.failed(CallerId(caller), ERROR, now, now);
                    prop_assert_eq!(health.why_unhealthy(), None);
                }
            }
        }
    }
}
