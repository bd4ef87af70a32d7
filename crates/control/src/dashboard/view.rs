//! What the query asks to see, and links to other views.

use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use qshield_fleet::clock::{DAY, HOUR, MINUTE, Millis};
use serde::{Deserialize, Deserializer, de};

/// The longest that a service's name is stored.
const MAX_NAME_CHARS: usize = 253;

#[derive(Clone, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct View {
    #[serde(default)]
    pub(super) period: Period,
    pub(super) tenant: Option<String>,
    pub(super) service: Option<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Period {
    pub(super) key: &'static str,
    pub(super) name: &'static str,
    length: Millis,
    /// Whole hours wherever the period reaches counts that are kept by the hour.
    step: Millis,
    /// Between the dates under a chart.
    pub(super) tick: Millis,
}

/// A period cut into equal steps. The last one holds the present.
#[derive(Clone, Copy)]
pub(super) struct Timeline {
    pub(super) from: Millis,
    pub(super) step: Millis,
    pub(super) steps: usize,
}

pub(super) const PERIODS: [Period; 5] = [
    Period { key: "1h", name: "1 hour", length: HOUR, step: MINUTE, tick: 10 * MINUTE },
    Period { key: "24h", name: "24 hours", length: DAY, step: 20 * MINUTE, tick: 3 * HOUR },
    Period { key: "7d", name: "7 days", length: 7 * DAY, step: 2 * HOUR, tick: DAY },
    Period { key: "30d", name: "30 days", length: 30 * DAY, step: 12 * HOUR, tick: 4 * DAY },
    Period { key: "1y", name: "1 year", length: 365 * DAY, step: 5 * DAY, tick: 45 * DAY },
];

impl View {
    pub(crate) fn checked(self) -> Result<Self, String> {
        for (key, name) in self.filters() {
            if !(1..=MAX_NAME_CHARS).contains(&name.chars().count())
                || name.contains(char::is_control)
            {
                return Err(format!("`{key}` is 1 to {MAX_NAME_CHARS} characters on one line"));
            }
        }
        Ok(self)
    }

    pub(super) fn filters(&self) -> impl Iterator<Item = (&'static str, &str)> {
        let both = [("tenant", &self.tenant), ("service", &self.service)];
        both.into_iter().filter_map(|(key, name)| Some((key, name.as_deref()?)))
    }

    pub(super) fn has_tenant(&self, tenant: &str) -> bool {
        self.tenant.as_deref().is_none_or(|only| only == tenant)
    }

    pub(super) fn has_service(&self, service: &str) -> bool {
        self.service.as_deref().is_none_or(|only| only == service)
    }

    /// A link to this view with a change.
    pub(super) fn link(&self, change: impl FnOnce(&mut Self)) -> String {
        let mut view = self.clone();
        change(&mut view);
        let filters = view
            .filters()
            .map(|(key, name)| format!("&{key}={}", utf8_percent_encode(name, NON_ALPHANUMERIC)));
        format!("?period={}{}", view.period.key, filters.collect::<String>())
    }
}

impl Period {
    pub(super) fn until(self, now: Millis) -> Timeline {
        let end = now - now % self.step + self.step;
        Timeline {
            from: end - self.length,
            step: self.step,
            steps: (self.length / self.step) as usize,
        }
    }
}

impl Default for Period {
    fn default() -> Self {
        PERIODS[1]
    }
}

impl<'de> Deserialize<'de> for Period {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let key = String::deserialize(deserializer)?;
        let choices = || format!("choose from {}", PERIODS.map(|period| period.key).join(", "));
        PERIODS
            .into_iter()
            .find(|period| period.key == key)
            .ok_or_else(|| de::Error::custom(choices()))
    }
}

impl Timeline {
    pub(super) fn start_of(self, index: usize) -> Millis {
        self.from + self.step * index as Millis
    }

    pub(super) fn end(self) -> Millis {
        self.start_of(self.steps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::traffic::covering;

    /// Otherwise a count would be read for two steps.
    #[test]
    fn steps_hold_the_present_and_never_split_a_stored_count() {
        for now in [20_000 * DAY, 20_000 * DAY - 1, 20_000 * DAY + 97 * MINUTE + 1] {
            for line in PERIODS.map(|period| period.until(now)) {
                assert!((line.start_of(line.steps - 1)..line.end()).contains(&now));
                for (from, to) in
                    (0..line.steps).map(|at| (line.start_of(at), line.start_of(at + 1)))
                {
                    assert_eq!(covering(from, to, now), (from, to));
                }
            }
        }
    }
}
