//! Protecting the flows that `scan live` has flagged, and undoing that.

mod proposals;
pub(crate) mod unattended;
mod workloads;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::api::{FlowSummary, FlowsChanged};
use qshield_fleet::flow::{Flow, Undone};
use qshield_fleet::rollout::planning::ChangeInfo;
use qshield_fleet::rules::Rules;
use serde_json::json;

use self::proposals::FlowTable;
use crate::error::{refusal, refuse};
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::rollout::{RolloutOptions, force_if_asked, next_rollout, roll_out};
use crate::state::ControlPlane;
use crate::store::Connection;

/// Each is in every revision, which every node gets.
pub(crate) const MAX_FLOWS: usize = 500;
const UNPROTECT: &str = "unprotect";

struct Change {
    action: &'static str,
    flows: Vec<Flow>,
    rules: Rules,
    options: RolloutOptions,
}

impl Change {
    fn protecting(table: &FlowTable, rules: Rules) -> Self {
        let all = rules.flows.iter().map(|one| one.flow.clone());
        let flows = all.filter(|flow| !table.head.revision().rules.protects(flow)).collect();
        Self { action: "protect", flows, rules, options: RolloutOptions::default() }
    }
}

pub(crate) async fn list(plane: &ControlPlane) -> Result<Vec<FlowSummary>> {
    let mut db = plane.store.read().await?;
    let head = plane.read_head(&mut db).await?;
    let table = FlowTable::read(&mut db, head, plane.addresses()).await?;
    drop(db);
    let mut all = table.list();
    all.extend(workloads::proposals(plane).await?);
    all.sort_by_key(|one| one.state);
    Ok(all)
}

/// All of them or none. One that is protected already stays as it is.
pub(crate) async fn protect(
    plane: &ControlPlane,
    actor: &str,
    ids: &[String],
) -> Result<FlowsChanged> {
    refuse_workloads(plane, ids).await?;
    let mut tx = plane.store.write().await?;
    let table = table_to_build_on(plane, &mut tx).await?;
    let mut rules = table.head.revision().rules.clone();
    for flow in table.pick(ids)? {
        if !rules.protects(&flow) {
            let protection = table.protection(&flow, &rules);
            rules.flows.push(protection.map_err(|why| refusal(format!("{flow}: {why}")))?);
        }
    }
    if rules.flows.len() > MAX_FLOWS {
        return refuse(format!(
            "a fleet can order {MAX_FLOWS} flows; give the rest as rules in the sidecars' files"
        ));
    }
    let begun = order(plane, &mut tx, &table, Change::protecting(&table, rules), actor).await?;
    tx.commit().await?;
    refresh(plane).await?;
    Ok(begun)
}

pub(crate) async fn unprotect(
    plane: &ControlPlane,
    actor: &str,
    ids: &[String],
    force: bool,
) -> Result<FlowsChanged> {
    refuse_workloads(plane, ids).await?;
    let mut tx = plane.store.write().await?;
    let table = table_to_build_on(plane, &mut tx).await?;
    let (old, mut flows) = (table.head.revision(), qshield_base::distinct(table.pick(ids)?));
    // Turning a proposal down mustn't force someone's change of policy.
    let is_in_force = |flow| old.from.iter().chain([&old.rules]).any(|rules| rules.protects(flow));
    let options = RolloutOptions {
        force: force && flows.iter().any(is_in_force),
        ..RolloutOptions::default()
    };
    flows.retain(|flow| old.rules.protects(flow) || !old.has_undone(flow));
    let mut rules = old.rules.clone();
    rules.flows.retain(|one| !flows.contains(&one.flow));
    let begun =
        order(plane, &mut tx, &table, Change { action: UNPROTECT, flows, rules, options }, actor)
            .await?;
    tx.commit().await?;
    refresh(plane).await?;
    Ok(begun)
}

async fn refuse_workloads(plane: &ControlPlane, ids: &[String]) -> Result<()> {
    let is_picked =
        |one: &FlowSummary| ids.iter().any(|id| id.trim().eq_ignore_ascii_case(&one.id));
    match workloads::proposals(plane).await?.into_iter().find(is_picked) {
        Some(FlowSummary { id, command: Some(command), .. }) => refuse(format!(
            "{id} is between workloads, which the control plane can't change; with your own kubeconfig, run `{command}`"
        )),
        Some(FlowSummary { problem, .. }) => refuse(problem.unwrap_or_default()),
        None => Ok(()),
    }
}

async fn table_to_build_on(plane: &ControlPlane, db: &mut Connection) -> Result<FlowTable> {
    let head = head_to_build_on(plane, db).await?;
    FlowTable::read(db, head, plane.addresses()).await
}

async fn order(
    plane: &ControlPlane,
    db: &mut Connection,
    table: &FlowTable,
    change: Change,
    actor: &str,
) -> Result<FlowsChanged> {
    let Change { action, flows, rules, options } = change;
    if flows.is_empty() {
        force_if_asked(plane, db, &table.head, actor, options).await?;
    } else {
        let (summary, now) =
            (Vec::from_iter(flows.iter().map(Flow::to_string)).join(", "), table.now());
        let change = ChangeInfo { actor, action, summary: sanitize(&summary, 500), now };
        let mut next = next_rollout(plane, &table.head, rules, change, options)?;
        if action == UNPROTECT {
            next.note_undone(flows.iter().map(|flow| Undone { flow: flow.clone(), at: now }));
        }
        roll_out(plane, db, next, &table.nodes, options, json!({ "flows": flows })).await?;
    }
    let head = plane.read_head(db).await?;
    let ids = Vec::from_iter(flows.iter().map(Flow::id));
    Ok(FlowsChanged {
        changed: ids,
        revision: head.revision().number,
        rollout: head.revision().rollout,
    })
}
