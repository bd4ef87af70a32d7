//! Admitting a node that connects, and removing nodes.

use std::time::Duration;

use anyhow::Result;
use qshield_fleet::api::Removal;
use qshield_fleet::clock;
use qshield_fleet::names::{Member, node_name};
use qshield_fleet::revision::{Position, Step};
use qshield_fleet::rollout::planning::ChangeInfo;
use serde_json::json;

use super::certificates::NodePeer;
use crate::error::{refusal, refuse};
use crate::rollout::issue;
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::state::ControlPlane;
use crate::store::nodes::{self, NodeRow};
use crate::store::{audit, invites, participants};
use crate::telemetry::collect::collect_from;

/// The longest that a removal waits for the last reports of the nodes that it removes.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// Says whether it is still a node. One that enrolled after the last backup is taken back in.
pub(crate) async fn admit(
    plane: &ControlPlane,
    node: &NodePeer,
    member: &Member,
    held: Option<Position>,
) -> Result<bool> {
    if member.name != node.name || member.node_id() != node.node_id {
        return refuse(format!(
            "{}'s certificate isn't for the name and labels that it claims",
            node.name
        ));
    }
    let (node_id, mut tx) = (node.node_id.to_string(), plane.store.write().await?);
    if head_to_build_on(plane, &mut tx).await?.revision().removed.contains_key(&node_id) {
        return Ok(false);
    }
    match nodes::get(&mut tx, &node.name).await? {
        Some(known) if known.node_id == node_id => {}
        Some(_) => {
            return refuse(format!(
                "another node has the name {}; remove that one to let this one in",
                node.name
            ));
        }
        None => {
            nodes::insert(&mut tx, &plane.keys, member, clock::of(node.expires)).await?;
            invites::delete(&mut tx, &node.name).await?;
            let detail = json!({ "name": member.name, "labels": member.labels });
            audit::append(&mut tx, &plane.keys, audit::SELF, "readmit", detail).await?;
        }
    }
    let holds = held.unwrap_or(Position { revision: 1, step: Step::Certify });
    nodes::attach(&mut tx, &node_id, &plane.replica, holds).await?;
    tx.commit().await?;
    Ok(true)
}

/// Removes nodes, in one revision, and withdraws invites. All of them or none.
pub(crate) async fn remove(plane: &ControlPlane, actor: &str, names: &[String]) -> Result<Removal> {
    let names = names.iter().map(|name| node_name(name).map_err(refusal));
    let names = qshield_base::distinct(names.collect::<Result<Vec<_>>>()?);
    collect_from(plane, |name| names.iter().any(|one| one == name), LAST_REPORT_TIMEOUT).await?;
    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let (mut removed, mut node_ids, mut withdrawn) = (Vec::new(), Vec::new(), Vec::new());
    for name in names {
        if let Some(NodeRow { node_id, seal, .. }) = nodes::get(&mut tx, &name).await? {
            if !plane.keys.is_sealed(&json!(["node", name, node_id]), &seal)
                || head.revision().removed.contains_key(&node_id)
            {
                return refuse(format!(
                    "the row of {name} was changed in the database, so nothing was removed; delete the row, and the node's next connection puts it right"
                ));
            }
            nodes::delete(&mut tx, &node_id).await?;
            node_ids.push(node_id);
            removed.push(name);
        } else if invites::delete(&mut tx, &name).await? {
            audit::append(&mut tx, &plane.keys, actor, "withdraw", json!({ "name": name })).await?;
            withdrawn.push(name);
        } else {
            return refuse(format!(
                "no node or invite is named {name}; `qshield control nodes` lists them"
            ));
        }
    }
    if !removed.is_empty() {
        let (summary, now) = (qshield_base::text::sanitize(&removed.join(", "), 500), clock::now());
        let mut next = head.state().continued(ChangeInfo { actor, action: "remove", summary, now });
        next.removed.extend(node_ids.into_iter().map(|node_id| (node_id, now)));
        // On its own it has no later step to hold back, so it waits for no node that is away.
        if head.is_finished {
            participants::set(&mut tx, None).await?;
        }
        let is_forced = head.is_finished || head.is_forced;
        issue(plane, &mut tx, next, is_forced, json!({ "nodes": removed })).await?;
    }
    let revision = plane.read_head(&mut tx).await?.revision().number;
    tx.commit().await?;
    plane.save_revocations().await;
    refresh(plane).await?;
    Ok(Removal { removed, withdrawn, revision })
}
