//! When to renew, and how long to wait after a failure.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use qshield_base::backoff::{Backoff, jitter};

use crate::protocol::part_way;

const SECOND: Duration = Duration::from_secs(1);

/// For one certificate.
pub(super) struct Schedule {
    lifetime: Range<SystemTime>,
    /// What the CA suggested, and the time in it that was drawn.
    suggested: Option<(Range<SystemTime>, SystemTime)>,
    /// When it was last asked, and when to ask again.
    asked: Option<Range<SystemTime>>,
}

pub(super) struct Retries {
    unreachable: Backoff,
    /// Public CAs allow only a few failed validations in an hour.
    refused: Backoff,
    /// Between renewals that each came due at once.
    hasty: Backoff,
}

impl Schedule {
    pub(super) fn new(lifetime: Range<SystemTime>) -> Self {
        Self { lifetime, suggested: None, asked: None }
    }

    /// A CA's suggestion can't leave less than a tenth of the lifetime for retries.
    pub(super) fn renew_at(&self) -> SystemTime {
        match &self.suggested {
            Some((_, drawn)) => part_way(&self.lifetime, 0.9).min(*drawn),
            None => part_way(&self.lifetime, 2.0 / 3.0),
        }
    }

    pub(super) fn is_suggested(&self) -> bool {
        self.suggested.is_some()
    }

    /// Whether a renewal now would come in the first quarter of the lifetime.
    pub(super) fn is_early(&self, now: SystemTime) -> bool {
        now < part_way(&self.lifetime, 0.25)
    }

    /// Also if the clock has gone back.
    pub(super) fn should_ask(&self, now: SystemTime) -> bool {
        self.asked.as_ref().is_none_or(|asked| !asked.contains(&now))
    }

    pub(super) fn ask_now(&mut self) {
        self.asked = None;
    }

    /// Takes what the CA said, if anything. An earlier suggestion outlasts its silence.
    pub(super) fn asked(
        &mut self,
        window: Option<Range<SystemTime>>,
        wait: Duration,
        now: SystemTime,
    ) {
        let length = self.lifetime.end.duration_since(self.lifetime.start).unwrap_or_default();
        let shortest = (length / 10).clamp(SECOND, SECOND * 60);
        self.asked = Some(now..now + wait.max(shortest));
        if let Some(window) = window
            && let Ok(width) = window.end.duration_since(window.start)
            && !width.is_zero()
            && self.suggested.as_ref().is_none_or(|(known, _)| *known != window)
        {
            let drawn = window.start + jitter(width);
            self.suggested = Some((window, drawn));
        }
    }

    pub(super) fn time_to_next_step(&self, now: SystemTime) -> Duration {
        let next = self.asked.as_ref().map_or(now, |asked| asked.end).min(self.renew_at());
        next.duration_since(now).unwrap_or_default()
    }
}

impl Retries {
    pub(super) fn new() -> Self {
        Self {
            unreachable: Backoff::new(SECOND, Duration::from_mins(5)),
            refused: Backoff::new(Duration::from_mins(2), Duration::from_hours(1)),
            hasty: Backoff::new(SECOND, Duration::from_hours(6)),
        }
    }

    pub(super) fn after_failure(&mut self, is_refusal: bool) -> Duration {
        if is_refusal { self.refused.next_delay() } else { self.unreachable.next_delay() }
    }

    pub(super) fn after_answer(&mut self) {
        self.unreachable.reset();
    }

    /// The least time until the next order, lest a CA that always says "now" is flooded.
    pub(super) fn after_order(&mut self, was_early: bool) -> Duration {
        self.unreachable.reset();
        self.refused.reset();
        if !was_early {
            self.hasty.reset();
        }
        self.hasty.next_delay()
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn day(number: u32) -> SystemTime {
        UNIX_EPOCH + Duration::from_hours(24) * number
    }

    #[test]
    fn a_ca_that_always_says_now_or_always_refuses_gets_few_orders() {
        let count_within = |span: Duration, mut delay: Box<dyn FnMut() -> Duration>| {
            let times = std::iter::successors(Some(Duration::ZERO), |time| Some(*time + delay()));
            times.take_while(|time| *time < span).count()
        };
        let (mut hasty, mut refused) = (Retries::new(), Retries::new());
        assert!(
            count_within(Duration::from_hours(24), Box::new(move || hasty.after_order(true))) <= 22
        );
        assert!(
            count_within(Duration::from_hours(1), Box::new(move || refused.after_failure(true)))
                <= 6
        );
    }

    #[test]
    fn an_empty_window_is_no_suggestion() {
        let mut schedule = Schedule::new(day(100)..day(190));
        schedule.asked(Some(day(101)..day(101)), SECOND, day(101));
        assert!(!schedule.is_suggested());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn renewal_is_in_the_last_good_window_and_well_before_expiry(
            answers in prop::collection::vec((prop::option::of((0..300u32, 0..300u32)), 0..200u64), 0..6),
        ) {
            let (mut schedule, now) = (Schedule::new(day(100)..day(190)), day(101));
            let mut expected = day(160) - SECOND..day(160) + SECOND;
            for (window, wait) in answers {
                let window = window.map(|(start, end)| day(start)..day(end));
                schedule.asked(window.clone(), Duration::from_secs(wait), now);
                let drawn = schedule.renew_at();
                schedule.asked(window.clone(), Duration::from_secs(wait), now);
                prop_assert_eq!(drawn, schedule.renew_at());
                prop_assert!(!schedule.should_ask(now + SECOND * 59) && schedule.should_ask(now - SECOND));
                expected = window.filter(|window| window.start < window.end).unwrap_or(expected);
            }
            let (at, latest) = (schedule.renew_at(), day(181));
            prop_assert!(expected.start.min(latest - SECOND) <= at && at <= expected.end.min(latest + SECOND));
        }
    }
}
