//! The loop that keeps one name's certificate fresh.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use humantime::{format_duration, format_rfc3339_seconds as date};
use qshield_base::text::sanitize;
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tracing::{info, warn};

use super::ManagedName;
use super::order::{Refused, Session};
use super::schedule::{Retries, Schedule};
use super::store::{Held, Store};
use super::transport::Transport;

/// Timers don't follow the wall clock, and another process may change the files.
const LONGEST_SLEEP: Duration = Duration::from_mins(1);
const LOCK_RETRY: Duration = Duration::from_secs(1);
/// For all the requests of one order.
const TIME_LIMIT: Duration = Duration::from_mins(5);
/// For a CA that has no renewal information.
const ASK_AGAIN: Duration = Duration::from_hours(6);
const MAX_ERROR_CHARS: usize = 1000;

/// How many names talk to their CAs at once.
static TURNS: Semaphore = Semaphore::const_new(4);

struct Renewer<Report> {
    managed: ManagedName,
    /// Is told whether each attempt worked.
    report: Report,
    held: Option<(Held, Schedule)>,
    retries: Retries,
    /// Only a first order is for a change of algorithm, or two gateways with one home could take turns.
    has_ordered: bool,
    asked_wait: Duration,
}

impl ManagedName {
    /// Never returns. A change in `wake` cuts short any wait that the CA didn't ask for.
    pub async fn keep_fresh(self, report: impl Fn(bool), mut wake: watch::Receiver<()>) {
        let (held, retries, asked_wait) = (None, Retries::new(), Duration::ZERO);
        let mut renewer =
            Renewer { managed: self, report, held, retries, has_ordered: false, asked_wait };
        loop {
            let delay = renewer
                .step()
                .await
                .unwrap_or_else(|error| renewer.failed("get a certificate", &error));
            let asked_wait = std::mem::take(&mut renewer.asked_wait);
            sleep(asked_wait).await;
            if timeout(delay.saturating_sub(asked_wait), wake.changed()).await.is_ok() {
                renewer.held.iter_mut().for_each(|(_, schedule)| schedule.ask_now());
            }
        }
    }
}

impl<Report: Fn(bool)> Renewer<Report> {
    /// Gives the time until the next.
    async fn step(&mut self) -> Result<Duration> {
        self.read_store().await?;
        let is_due = |schedule: &Schedule| schedule.renew_at() <= SystemTime::now();
        if self.held.as_ref().is_some_and(|(_, it)| !is_due(it) && it.should_ask(SystemTime::now()))
        {
            self.ask_when_to_renew().await;
        }
        if let Some((held, schedule)) = &self.held
            && !is_due(schedule)
            && (self.has_ordered
                || held.leaf.public_key().algorithm() == Ok(self.managed.settings.algorithm))
        {
            return Ok(schedule.time_to_next_step(SystemTime::now()).min(LONGEST_SLEEP));
        }

        let Some(_lock) = self.managed.store.blocking(Store::try_lock).await?? else {
            return Ok(LOCK_RETRY);
        };
        if self.read_store().await? {
            return Ok(Duration::ZERO);
        }
        let replaces = self.held.as_ref().map(|(held, _)| held.leaf.clone());
        let expires = self.with_ca(async |session| session.order(replaces.as_ref()).await).await?;
        (self.report)(true);
        let ManagedName { name, settings, .. } = &self.managed;
        info!(
            "ACME: got a certificate for {name} from {}, valid until {}",
            settings.directory,
            date(expires)
        );
        self.has_ordered = true;
        let was_early =
            self.held.as_ref().is_none_or(|(_, schedule)| schedule.is_early(SystemTime::now()));
        Ok(self.retries.after_order(was_early))
    }

    /// Says whether the certificate has changed.
    async fn read_store(&mut self) -> Result<bool> {
        let stored = self.managed.store.blocking(Store::held).await?;
        let has_changed = stored.as_ref() != self.held.as_ref().map(|(held, _)| held);
        if has_changed {
            self.held = stored.map(|held| (held.clone(), Schedule::new(held.lifetime)));
        }
        Ok(has_changed)
    }

    async fn ask_when_to_renew(&mut self) {
        let Some(leaf) = self.held.as_ref().map(|(held, _)| held.leaf.clone()) else { return };
        let (window, wait) =
            match self.with_ca(async |session| session.suggestion(&leaf).await).await {
                Ok(answer) => {
                    (self.report)(true);
                    self.retries.after_answer();
                    answer.map_or((None, ASK_AGAIN), |(window, wait)| (Some(window), wait))
                }
                Err(error) => (None, self.failed("ask when to renew the certificate", &error)),
            };
        // This wait is for asking again, and mustn't hold up a renewal.
        self.asked_wait = Duration::ZERO;
        let Some((_, schedule)) = &mut self.held else { return };
        let before = schedule.is_suggested().then(|| schedule.renew_at());
        schedule.asked(window, wait, SystemTime::now());
        if schedule.is_suggested() && before != Some(schedule.renew_at()) {
            let at = date(schedule.renew_at().max(SystemTime::now()));
            info!("ACME: renewing {} at {at}, as its CA suggests", self.managed.name);
        }
    }

    async fn with_ca<T>(&mut self, talk: impl AsyncFnOnce(Session<'_>) -> Result<T>) -> Result<T> {
        let _turn = TURNS.acquire().await?;
        let settings = self.managed.settings.clone();
        let transport = tokio::task::spawn_blocking(move || Transport::new(&settings)).await??;
        let managed = &self.managed;
        let whole = async { talk(Session::open(managed, transport.clone()).await?).await };
        let result =
            timeout(TIME_LIMIT, Box::pin(whole)).await.context("the CA took too long").flatten();
        self.asked_wait = if result.is_err() { transport.asked_wait() } else { Duration::ZERO };
        result
    }

    /// Gives the time until the next attempt.
    fn failed(&mut self, attempt: &str, error: &anyhow::Error) -> Duration {
        let delay = self.retries.after_failure(error.is::<Refused>()).max(self.asked_wait);
        let kept = self.held.as_ref().map(|(held, _)| {
            format!("the last one stays, valid until {}, and ", date(held.lifetime.end))
        });
        warn!(
            "ACME: can't {attempt} for {}; {}the next attempt is in {}: {}",
            self.managed.name,
            kept.unwrap_or_default(),
            format_duration(Duration::from_secs(delay.as_secs().max(1))),
            sanitize(&format!("{error:#}"), MAX_ERROR_CHARS)
        );
        (self.report)(false);
        delay
    }
}
