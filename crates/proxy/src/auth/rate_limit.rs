//! Each tenant's share of a route.

use std::collections::HashMap;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use qshield_base::token_bucket::TokenBucket;

use crate::config::http_quota::{Quota, Rate};

/// Only a CA can add an account, by issuing for a new tenant or name.
const MAX_ACCOUNTS: usize = 65_536;

/// What a route's callers have used. It outlasts a reload.
#[derive(Default)]
pub(crate) struct RateLimiter(Mutex<Accounts>);

#[derive(Default)]
struct Accounts {
    accounts: HashMap<Arc<str>, Account>,
    open: usize,
}

struct Account {
    bucket: TokenBucket,
    open: u32,
}

/// Counts one request as open until dropped.
pub(crate) struct Permit(Arc<RateLimiter>, Option<Arc<str>>);

#[derive(Debug, PartialEq)]
pub(crate) enum LimitExceeded {
    /// The next request may come after this long.
    Rate(Duration),
    Concurrent(NonZeroU32),
    /// The route as a whole is full.
    Route,
}

impl RateLimiter {
    /// A refused request costs its caller nothing.
    pub(crate) fn take(
        self: &Arc<Self>,
        name: &Arc<str>,
        quota: Option<&Quota>,
        route_limit: usize,
        now: Instant,
    ) -> Result<Permit, LimitExceeded> {
        let mut usage = self.0.lock();
        if usage.open >= route_limit {
            return Err(LimitExceeded::Route);
        }
        if let Some(quota) = quota {
            usage.account(name, now)?.charge(quota, now)?;
        }
        usage.open += 1;
        Ok(Permit(self.clone(), quota.map(|_| name.clone())))
    }
}

impl Accounts {
    fn account(&mut self, name: &Arc<str>, now: Instant) -> Result<&mut Account, LimitExceeded> {
        let is_full = |accounts: &HashMap<_, _>| {
            accounts.len() >= MAX_ACCOUNTS && !accounts.contains_key(name)
        };
        if is_full(&self.accounts) {
            self.accounts.retain(|_, account| account.open > 0 || !account.bucket.is_full(now));
        }
        if is_full(&self.accounts) {
            return Err(LimitExceeded::Route);
        }
        Ok(self
            .accounts
            .entry(name.clone())
            .or_insert(Account { bucket: TokenBucket::new(0, Duration::ZERO), open: 0 }))
    }
}

impl Account {
    fn charge(&mut self, quota: &Quota, now: Instant) -> Result<(), LimitExceeded> {
        if let Some(limit) = quota.concurrent.filter(|limit| self.open >= limit.get()) {
            return Err(LimitExceeded::Concurrent(limit));
        }
        if let Some(Rate { count, period }) = quota.rate {
            self.bucket.set_rate(quota.burst.unwrap_or(count).get(), period / count.get());
            self.bucket.admit(now).map_err(|retry_at| LimitExceeded::Rate(retry_at - now))?;
        }
        self.open += 1;
        Ok(())
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let mut usage = self.0.0.lock();
        usage.open -= 1;
        if let Some(account) = self.1.as_ref().and_then(|name| usage.accounts.get_mut(name)) {
            account.open -= 1;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn quota(rate: &str, burst: u32, concurrent: u32) -> Quota {
        let (burst, concurrent) = (NonZeroU32::new(burst), NonZeroU32::new(concurrent));
        Quota { tenants: Vec::new(), rate: rate.parse().ok(), burst, concurrent }
    }

    #[test]
    fn each_account_has_its_own_share() {
        let (rate_limiter, now, quota) =
            (Arc::<RateLimiter>::default(), Instant::now(), quota("2/s", 3, 2));
        let take = |name: &str, at| rate_limiter.take(&name.into(), Some(&quota), 3, at);
        let held = [take("a", now).unwrap(), take("a", now).unwrap()];
        assert!(matches!(take("a", now), Err(LimitExceeded::Concurrent(_))));
        let other = take("b", now).unwrap();
        assert_eq!(take("c", now).err(), Some(LimitExceeded::Route));
        drop((held, other));
        take("a", now).unwrap();
        assert_eq!(take("a", now).err(), Some(LimitExceeded::Rate(Duration::from_millis(500))));
        take("a", now + Duration::from_millis(500)).unwrap();
    }

    #[test]
    fn past_65_536_accounts_a_new_one_waits_for_another_to_be_paid_off() {
        let (rate_limiter, now, quota) =
            (Arc::<RateLimiter>::default(), Instant::now(), quota("1/s", 2, 0));
        let take =
            |name: u32, at| rate_limiter.take(&name.to_string().into(), Some(&quota), 9, at).err();
        assert!((1..=65_536).all(|name| take(name, now).is_none()));
        assert_eq!([take(65_537, now), take(1, now)], [Some(LimitExceeded::Route), None]);
        assert_eq!(take(65_537, now + Duration::from_secs(1)), None);
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_stretch_of_time_gets_more_than_the_burst_and_the_rate(gaps in prop::collection::vec(0..150u64, 1..200)) {
            let (rate_limiter, mut now, quota) = (Arc::<RateLimiter>::default(), Instant::now(), quota("10/s", 4, 0));
            let mut admitted: Vec<Instant> = Vec::new();
            for gap in gaps {
                now += Duration::from_millis(gap);
                let passes = rate_limiter.take(&"a".into(), Some(&quota), 9, now).is_ok();
                let fits = |(before, then): (usize, &Instant)| before as u128 + 2 <= 4 + (now - *then).as_millis() / 100;
                prop_assert_eq!(passes, admitted.iter().rev().enumerate().all(fits));
                admitted.extend(passes.then_some(now));
            }
        }
    }
}
