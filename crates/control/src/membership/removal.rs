//! Removing nodes, services and join tokens.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::api::{Removal, RemoveRequest};
use qshield_fleet::names::{node_name, service_of};
use qshield_fleet::rollout::planning::ChangeInfo;
use qshield_fleet::{Token, clock, mesh};
use qshield_pki::{JoinTokenId, NodeId};
use serde_json::json;

use super::join_tokens::{id_of, sealed_name};
use crate::error::{refusal, refuse};
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::rollout::{dropped_note, issue};
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::{
    Connection, audit, dropped_replicas, invites, join_tokens, nodes, participants,
};
use crate::telemetry::collect::collect_from;

/// The longest that a removal waits for the last reports of the nodes that it removes.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// One request's transaction, and what it has done so far.
struct Remover<'a> {
    plane: &'a ControlPlane,
    db: &'a mut Connection,
    head: &'a Head,
    /// The IDs that the next revision revokes.
    revoked: BTreeSet<String>,
}

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
enum Effect {
    None,
    /// Only a token ended, so no revision is needed.
    Withdrawn,
    Removed,
}

/// Removes nodes, in one revision, and withdraws tokens. All of them or none.
pub(crate) async fn remove(
    plane: &ControlPlane,
    actor: &str,
    request: &RemoveRequest,
) -> Result<Removal> {
    let names = request.names.iter().map(|name| listed_name(name).map_err(refusal));
    let names = qshield_base::distinct(names.collect::<Result<Vec<_>>>()?);
    let is_named = |name: &str| names.iter().any(|one| one == name || one == service_of(name));
    collect_from(plane, is_named, LAST_REPORT_TIMEOUT).await?;

    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let mut remover = Remover { plane, db: &mut tx, head: &head, revoked: BTreeSet::new() };
    let mut effects = Vec::new();
    // Instances first, since their service or token would take their rows away.
    let (instances, services): (Vec<_>, Vec<_>) =
        names.into_iter().partition(|name| name.contains('/'));
    for name in instances {
        effects.push((remover.instance(&name).await?, name));
    }
    for name in services {
        effects.push((remover.service(&name).await?, name));
    }
    let ids = request.join_tokens.iter().map(|text| join_token_id(plane, text));
    for id in qshield_base::distinct(ids.collect::<Result<Vec<_>>>()?) {
        let name = format!("the join token {id}");
        match remover.join_token(&id, request.keep_replicas).await? {
            Effect::None => {
                return refuse(format!(
                    "{name} is unknown, or was revoked already; `qshield control nodes` lists the IDs"
                ));
            }
            effect => effects.push((effect, name)),
        }
    }
    let revoked = remover.revoked;

    let (mut removed, mut withdrawn) = (Vec::new(), Vec::new());
    for (effect, name) in effects {
        match effect {
            Effect::Removed => removed.push(name),
            Effect::Withdrawn => {
                audit::append(&mut tx, &plane.keys(), actor, "withdraw", json!({ "name": name }))
                    .await?;
                withdrawn.push(name);
            }

            Effect::None => {
                return refuse(format!(
                    "no node or invite is named {name}; `qshield control nodes` lists them. Give a replica as NAME/INSTANCE, and a join token with --join-token"
                ));
            }
        }
    }
    if !removed.is_empty() {
        let (summary, now) = (sanitize(&removed.join(", "), 500), clock::now());
        let mut next = head.state().continued(ChangeInfo { actor, action: "remove", summary, now });
        // A clock that ran ahead may have issued certificates that aren't valid yet.
        let time = plane.clock.present().max(crate::store::clock::latest_issue(&mut tx).await?);
        next.removed.extend(revoked.into_iter().map(|id| (id, time)));
        // On its own it has no later step to hold back, so it waits for no node that is away.
        if head.is_finished {
            participants::set(&mut tx, None).await?;
        }
        let is_forced = head.is_finished || head.is_forced;
        issue(plane, &mut tx, next, is_forced, json!({ "nodes": removed })).await?;
    }
    let unseen = Vec::from_iter(dropped_note(&mut tx).await?.filter(|_| !removed.is_empty()));
    let revision = plane.read_head(&mut tx).await?.revision().number;
    tx.commit().await?;
    plane.save_revocations().await;
    refresh(plane).await?;
    Ok(Removal { removed, withdrawn, unseen, revision })
}

impl Remover<'_> {
    /// `NAME/INSTANCE`: a replica, or the single node that shares its name with replicas.
    async fn instance(&mut self, name: &str) -> Result<Effect> {
        for listed in [name, service_of(name)] {
            let Some(row) = nodes::get(self.db, listed).await? else { continue };
            let node_id = self.checked_id(listed, &row.node_id, &row.seal)?;
            if name.ends_with(&format!("/{}", node_id.instance())) {
                return self.revoke(row.node_id).await;
            }
        }
        let Some((node_id, seal)) = dropped_replicas::get(self.db, name).await? else {
            return Ok(Effect::None);
        };
        self.checked_id(name, &node_id, &seal)?;
        self.revoke(node_id).await
    }

    /// Everything that has this name.
    async fn service(&mut self, name: &str) -> Result<Effect> {
        let mut effect = Effect::None;
        if let Some(row) = nodes::get(self.db, name).await? {
            self.checked_id(name, &row.node_id, &row.seal)?;
            effect = self.revoke(row.node_id).await?;
        } else if invites::delete(self.db, name).await? {
            effect = Effect::Withdrawn;
        }
        let mut in_use = BTreeSet::new();
        for (listed, node_id, seal) in nodes::replicas_of(self.db, name).await? {
            in_use.insert(self.checked_id(&listed, &node_id, &seal)?.join_token().to_string());
        }
        for id in join_tokens::in_use(self.db, name, self.plane.clock.at_least()).await? {
            if !in_use.contains(&id) {
                effect = effect.max(self.join_token(&id, false).await?);
            }
        }
        for id in in_use {
            join_tokens::close(self.db, &id).await?;
            effect = self.revoke(id).await?;
        }
        Ok(effect)
    }

    async fn join_token(&mut self, id: &str, keeps_replicas: bool) -> Result<Effect> {
        if id.parse::<JoinTokenId>().is_err() || self.head.revision().removed.contains_key(id) {
            return Ok(Effect::None);
        }
        let row = join_tokens::get(self.db, id).await?;
        if row.as_ref().is_some_and(|row| {
            !self.plane.keys().is_sealed(&sealed_name(id, &row.terms.name), &row.name_seal)
        }) {
            return refuse(format!(
                "the row of the join token {id} was changed in the database, so nothing was removed; delete the row"
            ));
        }
        join_tokens::close(self.db, id).await?;
        // After a restore, a token may have replicas that its row doesn't count, or have no row.
        let is_known = row.is_some() || !nodes::with_prefix(self.db, id).await?.is_empty();
        match (is_known, keeps_replicas) {
            (false, _) => Ok(Effect::None),
            (true, true) => Ok(Effect::Withdrawn),
            (true, false) => self.revoke(id.to_owned()).await,
        }
    }

    async fn revoke(&mut self, id: String) -> Result<Effect> {
        nodes::delete_revoked(self.db, &id).await?;
        self.revoked.insert(id);
        Ok(Effect::Removed)
    }

    fn checked_id(&self, name: &str, node_id: &str, seal: &str) -> Result<NodeId> {
        let is_sealed = self.plane.keys().is_sealed(&json!(["node", name, node_id]), seal);
        let node_id =
            node_id.parse().ok().filter(|id| is_sealed && !self.head.revision().has_removed(*id));
        node_id.ok_or_else(|| {
            refusal(format!(
                "the row of {name} was changed in the database, so nothing was removed; delete the row, and the node's next connection puts it right"
            ))
        })
    }
}

/// Whoever finds a leaked token has that, and not its ID.
fn join_token_id(plane: &ControlPlane, text: &str) -> Result<String> {
    let id = match text.parse::<Token>() {
        Ok(token) => Some(id_of(&plane.keys(), &token.secret)),
        Err(_) => text.trim().parse::<JoinTokenId>().ok(),
    };
    id.map(|id| id.to_string()).ok_or_else(|| {
        refusal("give a whole join token, or its 12-character ID from `qshield control nodes`")
    })
}

fn listed_name(text: &str) -> Result<String, String> {
    let node_name = |name: &str| match mesh::service_account(name.trim()) {
        Some((namespace, account)) => mesh::node_name(namespace, account),
        None => node_name(name),
    };
    let Some((name, instance)) = text.trim().split_once('/') else { return node_name(text) };
    if instance.len() != 12 || !instance.bytes().all(|byte| byte.is_ascii_hexdigit()) {
        return Err(format!(
            "{text:?} names no instance; give NAME/INSTANCE as `qshield control nodes` lists it"
        ));
    }
    Ok(format!("{}/{}", node_name(name)?, instance.to_ascii_lowercase()))
}
