//! Making connections, at a fixed rate or flat out, and always within a count and a time.

use std::collections::BTreeMap;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep_until, timeout};

use crate::stats::Samples;

pub const MAX_COUNT: u32 = 1_000_000;
pub const MAX_CONCURRENCY: u32 = 10_000;
const MAX_REASONS: usize = 8;
/// A timer is always about this late, which isn't the server's doing.
const TIMER_SLACK: Duration = Duration::from_millis(2);
/// So many failures before any success mean that there is nothing to measure.
const MAX_INITIAL_FAILURES: usize = 32;

#[derive(Clone, Copy)]
pub struct LoadSpec {
    /// It ends at this many connections, or when `duration` has passed.
    pub count: u32,
    pub duration: Duration,
    /// Arrivals a second. Without it, each connection starts when another ends.
    pub rate: Option<f64>,
    pub concurrency: u32,
    pub timeout: Duration,
}

pub(crate) struct Run<T> {
    /// Milliseconds to the moment that each connection marked, and what it gave.
    pub(crate) done: Vec<(f64, T)>,
    failures: BTreeMap<String, usize>,
    pub(crate) elapsed: Duration,
}

impl LoadSpec {
    /// `attempt` makes one connection, and gives the moment to time it by.
    pub(crate) async fn drive<T: Send + 'static, F>(self, attempt: impl Fn() -> F) -> Run<T>
    where
        F: Future<Output = Result<(Instant, T), String>> + Send + 'static,
    {
        let (start, mut open, mut run) = (Instant::now(), JoinSet::new(), Run::default());
        let mut next_due = self.rate.map(|_| start);
        for number in 0..self.count {
            let due = next_due;

            if let Some(due) = due {
                sleep_until(due).await;
            }
            while let Some(ended) = if open.len() < self.concurrency as usize {
                open.try_join_next()
            } else {
                open.join_next().await
            } {
                run.add(ended.unwrap_or_else(|error| Err(error.to_string())));
            }
            let only_fails = run.done.is_empty() && run.failed() >= MAX_INITIAL_FAILURES;
            if only_fails || (number > 0 && start.elapsed() >= self.duration) {
                break;
            }
            // One that had to wait its turn is timed from when it was due, or a slow server would hide.
            let began = due.filter(|due| due.elapsed() > TIMER_SLACK).unwrap_or_else(Instant::now);
            next_due =
                self.rate.map(|rate| start + Duration::from_secs_f64(f64::from(number + 1) / rate));
            let connection = timeout(self.timeout, attempt());
            open.spawn(async move {
                let late = || {
                    Err(format!("no answer within {}", humantime::format_duration(self.timeout)))
                };
                let (marked, result) = connection.await.unwrap_or_else(|_| late())?;
                Ok(((marked - began).as_secs_f64() * 1e3, result))
            });
        }
        while let Some(ended) = open.join_next().await {
            run.add(ended.unwrap_or_else(|error| Err(error.to_string())));
        }
        // Otherwise the next run would start early, and together they would pass the rate.
        sleep_until(next_due.unwrap_or(start)).await;
        Run { elapsed: start.elapsed(), ..run }
    }
}

impl<T> Run<T> {
    pub(crate) fn merge(&mut self, later: Self) {
        self.done.extend(later.done);
        later.failures.into_iter().for_each(|(reason, count)| self.fail(reason, count));
        self.elapsed += later.elapsed;
    }

    pub(crate) fn failed(&self) -> usize {
        self.failures.values().sum()
    }

    /// Adds the fields that every row of connections has.
    pub(crate) fn describe(&self, mut row: Value) -> Value {
        let times: Samples = self.done.iter().map(|(time, _)| *time).collect();
        row["completed"] = json!(self.done.len());
        row["failed"] = json!(self.failed());
        row["failures"] = json!(self.failures);
        row["per_second"] = json!(times.count() / self.elapsed.as_secs_f64());
        for percent in [50, 95, 99] {
            row[format!("p{percent}_ms")] = json!(times.percentile(percent));
        }
        row["deviation_ms"] = json!(times.deviation());
        row
    }

    pub(crate) fn failure_notes(&self, name: &str) -> impl Iterator<Item = String> {
        self.failures.iter().map(move |(reason, count)| format!("{name}: {count} failed: {reason}"))
    }

    fn add(&mut self, ended: Result<(f64, T), String>) {
        match ended {
            Ok(done) => self.done.push(done),
            Err(reason) => self.fail(reason, 1),
        }
    }

    fn fail(&mut self, reason: String, count: usize) {
        let has_room = self.failures.len() < MAX_REASONS || self.failures.contains_key(&reason);
        *self
            .failures
            .entry(if has_room { reason } else { "other reasons".to_owned() })
            .or_default() += count;
    }
}

impl<T> Default for Run<T> {
    fn default() -> Self {
        Self { done: Vec::new(), failures: BTreeMap::new(), elapsed: Duration::ZERO }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_case_that_only_fails_is_dropped_after_32_connections() {
        let hour = Duration::from_hours(1);
        let load =
            LoadSpec { count: 1000, duration: hour, rate: None, concurrency: 1, timeout: hour };
        let run: Run<()> = load.drive(|| async { Err("refused".to_owned()) }).await;
        assert_eq!(run.describe(json!({}))["failures"], json!({ "refused": 32 }));
    }
}
