//! Protecting proposed flows with nobody's approval, within the bounds that the operator gave.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use qshield_fleet::flow::Flow;
use qshield_fleet::rules::Rules;
use tokio::time::{sleep, timeout};

use super::proposals::FlowTable;
use super::{Change, MAX_FLOWS, order, table_to_build_on};
use crate::rollout::recovery::refresh;
use crate::state::failure_log::FailureLog;
use crate::state::{ControlPlane, Unattended};
use crate::store::audit;

/// For a flow that had to wait for a node or a rollout, or that another replica heard of.
const POLL_INTERVAL: Duration = Duration::from_secs(15);
/// So that a scanner can't keep the control plane signing.
const PAUSE: Duration = Duration::from_secs(2);

impl Unattended {
    fn has(&self, ip: &IpAddr) -> bool {
        self.networks.iter().any(|network| network.contains(ip))
    }

    fn covers(&self, flow: &Flow, source: IpAddr) -> bool {
        self.ports.contains(&flow.address.port())
            && self.has(&flow.address.ip())
            && self.has(&source)
    }

    /// The present rules, and each flow that may be added to them.
    fn extend(&self, table: &FlowTable) -> Option<Rules> {
        let old = &table.head.revision().rules;
        let mut rules = old.clone();
        for (flow, flagged) in &table.flagged {
            let is_wanted =
                self.covers(flow, flagged.source) && !table.head.revision().has_undone(flow);
            if is_wanted && !rules.protects(flow) && rules.flows.len() < MAX_FLOWS {
                let Ok(mut protection) = table.protection(flow, &rules) else { continue };
                protection.from.retain(|ip| self.has(ip));
                rules.flows.push(protection);
            }
        }
        // It never takes over a rollout that someone may be watching.
        (table.head.is_finished && rules != *old).then_some(rules)
    }
}

pub(crate) async fn run(plane: Arc<ControlPlane>) {
    let mut failures = FailureLog::new("protect flows unattended");
    while !plane.settings.unattended.ports.is_empty() {
        let _ = timeout(POLL_INTERVAL, plane.new_findings.notified()).await;
        failures.note(protect(&plane).await);
        sleep(PAUSE).await;
    }
}

async fn protect(plane: &ControlPlane) -> Result<()> {
    let mut tx = plane.store.write().await?;
    let table = table_to_build_on(plane, &mut tx).await?;
    if let Some(rules) = plane.settings.unattended.extend(&table) {
        order(plane, &mut tx, &table, Change::protecting(&table, rules), audit::SELF).await?;
    }
    tx.commit().await?;
    refresh(plane).await
}
