//! How much of each tenant's traffic should be quantum-safe, and how much was.

use std::collections::BTreeMap;

use anyhow::Result;
use qshield_fleet::names::word;
use serde::Serialize;
use serde_json::{Value, json};

use super::store::{Connection, execute, fetch_all};
use super::traffic::{Row, Totals};
use super::{ControlPlane, audit, refusal, refuse};

/// Stands for every tenant that has no target of its own.
const EVERY_TENANT: &str = "*";
/// Key exchange, and authentication, in hundredths of a percent.
const USUAL: [i64; 2] = [10_000, 0];

pub(super) struct Targets(BTreeMap<String, [i64; 2]>);

#[derive(Serialize)]
pub(super) struct Standing {
    pub(super) tenant: String,
    #[serde(flatten)]
    pub(super) totals: Totals,
    pub(super) key_exchange: Measure,
    pub(super) authentication: Measure,
}

/// In percent. With no traffic, nothing is known.
#[derive(Serialize)]
pub(super) struct Measure {
    pub(super) share: Option<f64>,
    pub(super) target: f64,
    pub(super) met: Option<bool>,
}

pub(super) fn percent(hundredths: i64) -> f64 {
    hundredths as f64 / 100.0
}

impl Targets {
    pub(super) async fn read(db: &mut Connection) -> Result<Self> {
        let rows: Vec<(String, i64, i64)> =
            fetch_all!(db, "SELECT tenant, key_exchange, authentication FROM targets");
        let set = rows
            .into_iter()
            .map(|(tenant, key_exchange, authentication)| (tenant, [key_exchange, authentication]));
        Ok(Self([(EVERY_TENANT.to_owned(), USUAL)].into_iter().chain(set).collect()))
    }

    pub(super) fn list(&self) -> Vec<Value> {
        self.0.iter().map(|(tenant, target)| describe(tenant, *target)).collect()
    }

    /// For each tenant that has traffic or a target.
    pub(super) fn standings(&self, traffic: &[Row]) -> Vec<Standing> {
        let named = self.0.keys().filter(|tenant| *tenant != EVERY_TENANT);
        let mut tenants: BTreeMap<&String, Totals> =
            named.map(|tenant| (tenant, Totals::default())).collect();
        for row in traffic {
            tenants.entry(&row.tenant).or_default().merge(&row.totals);
        }
        let standing = |(tenant, totals): (&String, Totals)| {
            let [key_exchange, authentication] = [0, 1].map(|index| {
                let (share, target) =
                    (totals.shares().map(|shares| shares[index]), self.of(tenant)[index]);
                Measure {
                    share: share.map(percent),
                    target: percent(target),
                    met: share.map(|share| share >= target),
                }
            });
            Standing { tenant: tenant.clone(), totals, key_exchange, authentication }
        };
        tenants.into_iter().map(standing).collect()
    }

    fn of(&self, tenant: &str) -> [i64; 2] {
        self.0.get(tenant).or(self.0.get(EVERY_TENANT)).copied().unwrap_or(USUAL)
    }
}

impl ControlPlane {
    /// What isn't given stays as it was.
    pub(super) async fn set_target(
        &self,
        actor: &str,
        tenant: &str,
        given: [Option<f64>; 2],
    ) -> Result<()> {
        let tenant = if tenant == EVERY_TENANT {
            tenant.to_owned()
        } else {
            word(tenant).map_err(refusal)?
        };
        if given.iter().flatten().any(|share| !(0.0..=100.0).contains(share)) {
            return refuse("a target is a percentage from 0 to 100");
        }
        let mut tx = self.store.write().await?;
        let old = Targets::read(&mut tx).await?.of(&tenant);
        let new = [0, 1]
            .map(|index| given[index].map_or(old[index], |share| (share * 100.0).round() as i64));
        execute!(
            tx,
            "INSERT INTO targets VALUES ($1, $2, $3) ON CONFLICT (tenant) DO UPDATE SET key_exchange = $2, authentication = $3",
            &tenant,
            new[0],
            new[1]
        );
        audit::append(&mut tx, &self.keys, actor, "target", describe(&tenant, new)).await?;
        Ok(tx.commit().await?)
    }
}

fn describe(tenant: &str, [key_exchange, authentication]: [i64; 2]) -> Value {
    json!({ "tenant": tenant, "key_exchange": percent(key_exchange), "authentication": percent(authentication) })
}
