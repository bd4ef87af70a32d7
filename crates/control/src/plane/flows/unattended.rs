//! Protecting proposed flows with nobody's approval, within the bounds that the operator gave.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use qshield_fleet::flow::Flow;
use qshield_fleet::rules::Rules;
use tokio::time::{sleep, timeout};

use super::proposals::Survey;
use super::{Change, MAX_FLOWS};
use crate::plane::upkeep::FailureLog;
use crate::plane::{ControlPlane, audit};

/// For a flow that had to wait for a node or a rollout, or that another replica heard of.
const LOOK_INTERVAL: Duration = Duration::from_secs(15);
/// So that a scanner can't keep the control plane signing.
const PAUSE: Duration = Duration::from_secs(2);

/// Both ends must be in the networks.
#[derive(Default)]
pub struct Unattended {
    pub networks: Vec<IpNet>,
    pub ports: Vec<u16>,
}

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
    fn extend(&self, survey: &Survey) -> Option<Rules> {
        let old = &survey.head.revision().rules;
        let mut rules = old.clone();
        for (flow, flagged) in &survey.flagged {
            let is_wanted =
                self.covers(flow, flagged.source) && !survey.head.revision().has_undone(flow);
            if is_wanted && !rules.protects(flow) && rules.flows.len() < MAX_FLOWS {
                let Ok(mut protection) = survey.protection(flow, &rules) else { continue };
                protection.from.retain(|ip| self.has(ip));
                rules.flows.push(protection);
            }
        }
        // It never takes over a rollout that someone may be watching.
        (survey.head.is_finished && rules != *old).then_some(rules)
    }
}

pub(in crate::plane) async fn keep_protecting(plane: Arc<ControlPlane>) {
    let mut trouble = FailureLog::new("protect flows unattended");
    while !plane.settings.unattended.ports.is_empty() {
        let _ = timeout(LOOK_INTERVAL, plane.new_findings.notified()).await;
        trouble.note(protect(&plane).await);
        sleep(PAUSE).await;
    }
}

async fn protect(plane: &ControlPlane) -> Result<()> {
    let mut tx = plane.store.write().await?;
    let survey = plane.survey_to_build_on(&mut tx).await?;
    if let Some(rules) = plane.settings.unattended.extend(&survey) {
        plane.order(&mut tx, &survey, Change::protecting(&survey, rules), audit::SELF).await?;
    }
    tx.commit().await?;
    plane.refresh().await
}
