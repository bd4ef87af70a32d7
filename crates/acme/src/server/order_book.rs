//! The orders of the last hour. They are only in memory, since a client can always order again.

use std::collections::HashMap;
use std::time::{Duration, Instant, SystemTime};

use qshield_base::token_bucket::TokenBucket;
use qshield_pki::{Serial, SubjectName};

use super::problem::{Problem, Result};
use crate::protocol::ChallengeKind;

pub(super) const LIFETIME: Duration = Duration::from_hours(1);
/// Over all the orders in the book.
const MAX_NAMES: usize = 100_000;
const MAX_NAMES_PER_KEY: usize = 10_000;
/// Each binding key may order this many at once, and then one in each interval.
const BURST: u32 = 1000;
const INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct OrderBook {
    orders: HashMap<String, Order>,
    rates: HashMap<String, TokenBucket>,
}

#[derive(Clone)]
pub(super) struct Order {
    pub(super) account: String,
    pub(super) key_digest: String,
    pub(super) expires: SystemTime,
    pub(super) authorizations: Vec<Authorization>,
    pub(super) replaces: Option<String>,
    pub(super) certificate: Issuing,
}

#[derive(Clone)]
pub(super) struct Authorization {
    pub(super) name: SubjectName,
    pub(super) token: String,
    pub(super) validation: Validation,
}

#[derive(Clone, PartialEq)]
pub(super) enum Validation {
    Pending,
    Running(ChallengeKind),
    Valid(ChallengeKind, SystemTime),
    Invalid(ChallengeKind, Box<Problem>),
    Deactivated,
}

#[derive(Clone, PartialEq)]
pub(super) enum Issuing {
    NotAsked,
    Running,
    Done(Serial),
}

impl OrderBook {
    pub(super) fn add(
        &mut self,
        id: String,
        order: Order,
        now: SystemTime,
        instant: Instant,
    ) -> Result<()> {
        self.rates.retain(|_, rate| !rate.is_full(instant));
        let rate = self.rates.entry(order.key_digest.clone());
        if let Err(at) = rate.or_insert_with(|| TokenBucket::new(BURST, INTERVAL)).admit(instant) {
            let detail =
                format!("a binding key may make {BURST} orders at once, and then one a second");
            return Err(Problem::rate_limited(detail, at - instant));
        }
        self.orders.retain(|_, held| held.is_open(now));
        let names_where = |counts: &dyn Fn(&Order) -> bool| {
            let counted = self.orders.values().chain([&order]).filter(|one| counts(one));
            counted.map(|one| one.authorizations.len()).sum::<usize>()
        };
        if names_where(&|one| one.key_digest == order.key_digest) > MAX_NAMES_PER_KEY
            || names_where(&|_| true) > MAX_NAMES
        {
            let detail = format!(
                "an hour's orders may have {MAX_NAMES_PER_KEY} names for one binding key, and {MAX_NAMES} in all"
            );
            return Err(Problem::rate_limited(detail, LIFETIME / 6));
        }
        self.orders.insert(id, order);
        Ok(())
    }

    /// The only way to an order, so no account reaches another's.
    pub(super) fn get(&mut self, id: &str, account: &str, now: SystemTime) -> Result<&mut Order> {
        match self.orders.get_mut(id).filter(|order| order.is_open(now)) {
            Some(order) if order.account == account => Ok(order),
            Some(_) => Err(Problem::unauthorized("that order belongs to another account")),
            None => {
                Err(Problem::not_found("order; one lasts an hour, and doesn't outlast a restart"))
            }
        }
    }

    /// Whether the account has proved this name in any of its orders.
    pub(super) fn is_authorized(&self, account: &str, name: &SubjectName, now: SystemTime) -> bool {
        let own = self.orders.values().filter(|one| one.account == account && one.is_open(now));
        own.flat_map(|order| &order.authorizations)
            .any(|one| one.name == *name && matches!(one.validation, Validation::Valid(..)))
    }

    pub(super) fn ids_of(&self, account: &str, now: SystemTime) -> Vec<String> {
        let own = self.orders.iter().filter(|(_, one)| one.account == account && one.is_open(now));
        own.filter(|(_, order)| order.status() != "invalid").map(|(id, _)| id.clone()).collect()
    }
}

impl Order {
    pub(super) fn status(&self) -> &'static str {
        let mut all = self.authorizations.iter().map(|one| one.validation.status());
        match self.certificate {
            Issuing::Done(_) => "valid",
            Issuing::Running => "processing",
            _ if all.clone().all(|status| status == "valid") => "ready",
            _ if all.all(|status| ["valid", "pending"].contains(&status)) => "pending",
            _ => "invalid",
        }
    }

    /// One from before the clock was set back ends too.
    fn is_open(&self, now: SystemTime) -> bool {
        self.expires.duration_since(now).is_ok_and(|left| left <= LIFETIME * 2)
    }
}

impl Validation {
    /// Of its authorization.
    pub(super) fn status(&self) -> &'static str {
        match self {
            Self::Pending | Self::Running(_) => "pending",
            Self::Valid(..) => "valid",
            Self::Invalid(..) => "invalid",
            Self::Deactivated => "deactivated",
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_limit_refuses_the_next_order_and_passes_with_time() {
        let (mut book, now, instant) = (OrderBook::default(), SystemTime::now(), Instant::now());
        let mut ids = 0..;
        let mut add = |key: &str, names: usize, later: Duration| {
            let (name, token) = (SubjectName::Ip([10, 0, 0, 1].into()), String::new());
            let order = Order {
                account: key.to_owned(),
                key_digest: key.to_owned(),
                expires: now + later + LIFETIME,
                authorizations: vec![
                    Authorization { name, token, validation: Validation::Pending };
                    names
                ],
                replaces: None,
                certificate: Issuing::NotAsked,
            };
            let id = ids.next().unwrap().to_string();
            book.add(id, order, now + later, instant + later).map_err(|problem| problem.detail)
        };
        (0..BURST).for_each(|_| add("a", 10, Duration::ZERO).unwrap());
        assert!(add("a", 1, Duration::ZERO).unwrap_err().contains("one a second"));
        assert!(add("a", 1, INTERVAL).unwrap_err().contains("10000 names"));
        (1..10).for_each(|key| add(&key.to_string(), MAX_NAMES_PER_KEY, INTERVAL).unwrap());
        assert!(add("b", 1, INTERVAL).is_err());
        add("a", 1, LIFETIME + INTERVAL * 2).unwrap();
        assert_eq!((book.orders.len(), book.rates.len()), (1, 1));
    }
}
