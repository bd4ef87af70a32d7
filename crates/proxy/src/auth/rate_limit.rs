//! Each tenant's share of a route, and each anonymous address's.

use std::collections::HashMap;
use std::fmt;
use std::net::IpAddr;
use std::num::NonZeroU32;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use qshield_base::token_bucket::TokenBucket;

use crate::config::http::quota::{Quota, Rate};

/// Only a CA can add an account, by issuing for a new tenant or name.
const MAX_ACCOUNTS: usize = 65_536;
/// Of those with no request open. Past it, the half that called longest ago is forgotten.
const MAX_ADDRESSES: usize = 65_536;

/// What a route's callers have used. It outlasts a reload.
#[derive(Default)]
pub(crate) struct RateLimiter(Mutex<Accounts>);

#[derive(Default)]
struct Accounts {
    accounts: HashMap<Arc<str>, Account>,
    /// Apart, so that anonymous clients can't crowd a tenant out.
    addresses: HashMap<Option<IpAddr>, Account>,
    open: usize,
}

struct Account {
    bucket: TokenBucket,
    open: u32,
    last_used: Instant,
}

#[derive(Clone)]
pub(crate) enum AccountId {
    Named(Arc<str>),
    /// Absent on a Unix socket.
    Address(Option<IpAddr>),
}

/// Counts one request as open until dropped.
pub(crate) struct Permit(Arc<RateLimiter>, Option<AccountId>);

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
        quota: Option<(&Quota, AccountId)>,
        route_limit: usize,
        now: Instant,
    ) -> Result<Permit, LimitExceeded> {
        let mut usage = self.0.lock();
        if usage.open >= route_limit {
            return Err(LimitExceeded::Route);
        }
        if let Some((quota, id)) = &quota {
            let account = match id {
                AccountId::Named(name) => usage.account(name, now)?,
                AccountId::Address(address) => usage.address(*address, now),
            };
            account.charge(quota, now)?;
        }
        usage.open += 1;
        Ok(Permit(self.clone(), quota.map(|(_, id)| id)))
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
        Ok(self.accounts.entry(name.clone()).or_insert(Account::new(now)))
    }

    /// Refusing new addresses would let a flood lock everyone out. Forgetting old ones gives a
    /// client with this many no more than it has already.
    fn address(&mut self, address: Option<IpAddr>, now: Instant) -> &mut Account {
        let addresses = &mut self.addresses;
        if addresses.len() >= MAX_ADDRESSES + self.open && !addresses.contains_key(&address) {
            let idle = addresses.values().filter(|account| account.open == 0);
            let mut times = Vec::from_iter(idle.map(|account| account.last_used));
            let median = *times.select_nth_unstable(MAX_ADDRESSES / 2).1;
            addresses.retain(|_, account| account.open > 0 || account.last_used > median);
        }
        addresses.entry(address).or_insert(Account::new(now))
    }
}

impl Account {
    fn new(now: Instant) -> Self {
        Self { bucket: TokenBucket::new(0, Duration::ZERO), open: 0, last_used: now }
    }

    fn charge(&mut self, quota: &Quota, now: Instant) -> Result<(), LimitExceeded> {
        self.last_used = now;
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
        let account = match &self.1 {
            Some(AccountId::Named(name)) => usage.accounts.get_mut(name),
            Some(AccountId::Address(address)) => usage.addresses.get_mut(address),
            None => None,
        };
        if let Some(account) = account {
            account.open -= 1;
        }
    }
}

impl fmt::Display for AccountId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Named(name) => f.write_str(name),
            Self::Address(Some(IpAddr::V4(address))) => write!(f, "{address}"),
            Self::Address(Some(IpAddr::V6(network))) => write!(f, "{network}/64"),
            Self::Address(None) => f.write_str("anonymous clients"),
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

    fn named(name: &str) -> AccountId {
        AccountId::Named(name.into())
    }

    #[test]
    fn past_65_536_addresses_the_oldest_are_forgotten_and_nobody_is_locked_out() {
        let (rate_limiter, start, quota) =
            (Arc::<RateLimiter>::default(), Instant::now(), quota("1/h", 1, 1));
        let take = |host: u32, tick: u32| {
            let id = AccountId::Address(Some(IpAddr::V4(host.into())));
            rate_limiter.take(Some((&quota, id)), 9, start + Duration::from_micros(tick.into()))
        };
        let _open = take(0, 0).unwrap();
        take(1, 0).unwrap();
        for host in 2..200_000 {
            take(host, host).unwrap();
            assert!(rate_limiter.0.lock().addresses.len() <= 65_537);
            if host % 10_000 == 0 {
                assert!(matches!(take(1, host), Err(LimitExceeded::Rate(_))));
            }
        }
        assert!(matches!(take(0, 200_000), Err(LimitExceeded::Concurrent(_))));
        assert!(take(2, 200_000).is_ok() && take(199_999, 200_000).is_err());
        assert!(rate_limiter.take(Some((&quota, named("a"))), 9, start).is_ok());
    }

    #[test]
    fn each_account_has_its_own_share() {
        let (rate_limiter, now, quota) =
            (Arc::<RateLimiter>::default(), Instant::now(), quota("2/s", 3, 2));
        let take = |name: &str, at| rate_limiter.take(Some((&quota, named(name))), 3, at);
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
        let take = |name: u32, at| {
            rate_limiter.take(Some((&quota, named(&name.to_string()))), 9, at).err()
        };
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
                let passes = rate_limiter.take(Some((&quota, named("a"))), 9, now).is_ok();
                let fits = |(before, then): (usize, &Instant)| before as u128 + 2 <= 4 + (now - *then).as_millis() / 100;
                prop_assert_eq!(passes, admitted.iter().rev().enumerate().all(fits));
                admitted.extend(passes.then_some(now));
            }
        }
    }
}
