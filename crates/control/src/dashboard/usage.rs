//! A period's traffic, summed over time, by tenant, by service and by algorithms.

use std::collections::BTreeMap;

use anyhow::Result;
use qshield_fleet::api::{ServiceTraffic, Totals};

use super::view::{Timeline, View};
use crate::store::{Store, traffic};

/// Of tenants, and of services. Further ones count only toward the whole.
pub(super) const MAX_NAMES: usize = 20_000;

/// Key exchange and authentication in one step, as [`Totals::shares`] gives them.
pub(super) type Shares = Option<[u16; 2]>;

#[derive(Default)]
pub(super) struct Usage {
    pub(super) whole: Totals,
    pub(super) steps: Vec<Totals>,
    pub(super) tenants: Breakdown,
    pub(super) services: Breakdown,
    /// Connections by key exchange and signature. Only known algorithms are stored.
    pub(super) algorithms: BTreeMap<(String, String), i64>,
}

#[derive(Default)]
pub(super) struct Breakdown {
    pub(super) by_name: BTreeMap<String, Trend>,
    pub(super) has_overflowed: bool,
}

#[derive(Default)]
pub(super) struct Trend {
    pub(super) totals: Totals,
    pub(super) shares: Vec<Shares>,
}

impl Usage {
    /// Lets go of the database after each step, so that a rollout needn't wait for the whole.
    pub(super) async fn read(store: &Store, view: &View, timeline: Timeline) -> Result<Self> {
        let mut usage = Self::default();
        for index in 0..timeline.steps {
            let (from, to) = (timeline.start_of(index), timeline.start_of(index + 1));
            let mut rows = traffic::rows(&mut *store.read().await?, from, to).await?;
            rows.retain(|row| view.has_tenant(&row.tenant) && view.has_service(&row.service));
            usage.add_step(&rows, timeline.steps);
        }
        Ok(usage)
    }

    fn add_step(&mut self, rows: &[ServiceTraffic], steps: usize) {
        let (index, mut step) = (self.steps.len(), Totals::default());
        for row in rows {
            step.merge(&row.totals);
            for one in &row.negotiated {
                let pair = (one.key_exchange.clone(), one.signature.clone());
                *self.algorithms.entry(pair).or_default() += one.connections;
            }
        }
        self.tenants.add_step(rows.iter().map(|row| (&row.tenant, &row.totals)), index, steps);
        self.services.add_step(rows.iter().map(|row| (&row.service, &row.totals)), index, steps);
        self.whole.merge(&step);
        self.steps.push(step);
    }
}

impl Breakdown {
    fn add_step<'a>(
        &mut self,
        rows: impl Iterator<Item = (&'a String, &'a Totals)>,
        index: usize,
        steps: usize,
    ) {
        let mut sums = BTreeMap::<&String, Totals>::new();
        rows.for_each(|(name, totals)| sums.entry(name).or_default().merge(totals));
        for (name, totals) in sums {
            if self.by_name.len() >= MAX_NAMES && !self.by_name.contains_key(name) {
                self.has_overflowed = true;
                continue;
            }
            let trend = self.by_name.entry(name.clone()).or_default();
            trend.totals.merge(&totals);
            trend.shares.resize(steps, None);
            trend.shares[index] = shares(&totals);
        }
    }
}

pub(super) fn shares(totals: &Totals) -> Shares {
    totals.shares().map(|both| both.map(|share| share.try_into().unwrap_or_default()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn row(service: &str, connections: i64, safe: i64) -> ServiceTraffic {
        let totals = Totals { connections, quantum_safe_key_exchange: safe, ..Totals::default() };
        ServiceTraffic {
            service: service.to_owned(),
            tenant: "acme".to_owned(),
            totals,
            negotiated: vec![],
        }
    }

    #[test]
    fn a_step_without_traffic_is_unknown_and_one_classical_connection_shows() {
        let mut usage = Usage::default();
        for rows in
            [vec![row("db", 999_999, 999_999), row("web", 1, 0)], vec![], vec![row("db", 3, 2)]]
        {
            usage.add_step(&rows, 3);
        }
        assert_eq!(usage.tenants.by_name["acme"].shares, [Some([9999, 0]), None, Some([6666, 0])]);
        assert_eq!(usage.services.by_name["web"].shares, [Some([0, 0]), None, None]);
    }

    #[test]
    fn names_past_the_limit_still_count_toward_the_whole() {
        let rows: Vec<ServiceTraffic> =
            (0..=MAX_NAMES).map(|number| row(&number.to_string(), 1, 0)).collect();
        let mut usage = Usage::default();
        usage.add_step(&rows, 1);
        assert_eq!(
            (usage.services.by_name.len(), usage.services.has_overflowed),
            (MAX_NAMES, true)
        );
        assert_eq!(usage.whole.connections, rows.len() as i64);
    }
}
