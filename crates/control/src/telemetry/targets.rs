//! How much of each tenant's traffic should be quantum-safe, and how much was.

use std::collections::BTreeMap;

use anyhow::Result;
use qshield_fleet::api::{Measure, ServiceTraffic, Target, TenantTraffic, Totals};
use qshield_fleet::names::word;

use crate::error::{refusal, refuse};
use crate::state::ControlPlane;
use crate::store::{Connection, audit, targets};

/// Stands for every tenant that has no target of its own.
const EVERY_TENANT: &str = "*";
/// Key exchange, and authentication, in hundredths of a percent.
const DEFAULT: [i64; 2] = [10_000, 0];

pub(crate) struct Targets(BTreeMap<String, [i64; 2]>);

pub(crate) fn percent(hundredths: i64) -> f64 {
    hundredths as f64 / 100.0
}

impl Targets {
    pub(crate) async fn read(db: &mut Connection) -> Result<Self> {
        let set = targets::list(db).await?;
        Ok(Self([(EVERY_TENANT.to_owned(), DEFAULT)].into_iter().chain(set).collect()))
    }

    pub(crate) fn list(&self) -> Vec<Target> {
        self.0.iter().map(|(tenant, target)| describe(tenant, *target)).collect()
    }

    /// For each tenant that has traffic or a target.
    pub(crate) fn compare(&self, traffic: &[ServiceTraffic]) -> Vec<TenantTraffic> {
        let named = self.0.keys().filter(|tenant| *tenant != EVERY_TENANT);
        let mut tenants: BTreeMap<&String, Totals> =
            named.map(|tenant| (tenant, Totals::default())).collect();
        for row in traffic {
            tenants.entry(&row.tenant).or_default().merge(&row.totals);
        }
        let compare = |(tenant, totals): (&String, Totals)| {
            let [key_exchange, authentication] = [0, 1].map(|index| {
                let (share, target) =
                    (totals.shares().map(|shares| shares[index]), self.of(tenant)[index]);
                Measure {
                    share: share.map(percent),
                    target: percent(target),
                    met: share.map(|share| share >= target),
                }
            });
            TenantTraffic { tenant: tenant.clone(), totals, key_exchange, authentication }
        };
        tenants.into_iter().map(compare).collect()
    }

    fn of(&self, tenant: &str) -> [i64; 2] {
        self.0.get(tenant).or(self.0.get(EVERY_TENANT)).copied().unwrap_or(DEFAULT)
    }
}

/// What isn't given stays as it was.
pub(crate) async fn set_target(
    plane: &ControlPlane,
    actor: &str,
    tenant: &str,
    given: [Option<f64>; 2],
) -> Result<()> {
    let tenant =
        if tenant == EVERY_TENANT { tenant.to_owned() } else { word(tenant).map_err(refusal)? };
    if given.iter().flatten().any(|share| !(0.0..=100.0).contains(share)) {
        return refuse("a target is a percentage from 0 to 100");
    }
    let mut tx = plane.store.write().await?;
    let old = Targets::read(&mut tx).await?.of(&tenant);
    let new =
        [0, 1].map(|index| given[index].map_or(old[index], |share| (share * 100.0).round() as i64));
    targets::set(&mut tx, &tenant, new).await?;
    audit::append(&mut tx, &plane.keys(), actor, "target", describe(&tenant, new)).await?;
    tx.commit().await
}

fn describe(tenant: &str, [key_exchange, authentication]: [i64; 2]) -> Target {
    Target {
        tenant: tenant.to_owned(),
        key_exchange: percent(key_exchange),
        authentication: percent(authentication),
    }
}
