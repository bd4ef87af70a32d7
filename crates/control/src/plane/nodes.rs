//! The register of nodes.

use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::intercept::Enforcement;
use qshield_fleet::names::{Labels, Member, node_name};
use qshield_fleet::node::messages::{Description, Endpoint, MAX_HOST_ADDRESSES};
use qshield_fleet::revision::{Position, Step};
use serde::Serialize;
use serde_json::{Value, json};

use super::issuing::NodePeer;
use super::planning::ChangeInfo;
use super::rollout::Wait;
use super::store::{Connection, execute, fetch_all, fetch_optional};
use super::{ControlPlane, Keys, audit, invites, refusal, refuse, telemetry, upkeep};

/// The longest that a removal waits for the last reports of the nodes that it removes.
const LAST_REPORT_TIMEOUT: Duration = Duration::from_secs(1);

/// What a policy or a flow is judged against.
pub(super) struct Facts {
    pub(super) node_id: String,
    pub(super) name: String,
    pub(super) labels: Labels,
    pub(super) endpoints: Vec<Endpoint>,
    pub(super) addresses: Vec<IpAddr>,
    pub(super) enforcement: Enforcement,
    pub(super) is_online: bool,
}

#[derive(Serialize)]
pub(super) struct Listed {
    pub(super) name: String,
    pub(super) labels: Labels,
    pub(super) online: bool,
    /// What it has confirmed.
    pub(super) revision: Option<u32>,
    pub(super) step: Option<Step>,
    pub(super) current: bool,
    /// What the latest revision gives it.
    pub(super) policy: String,
    pub(super) refusal: Option<String>,
    pub(super) certificate_expires: String,
    pub(super) last_seen: Option<String>,
    pub(super) version: String,
    /// Both since it joined.
    pub(super) retransmissions: i64,
    pub(super) handshake_stalls: i64,
}

/// A replica that wasn't heard of after this has stopped, and its nodes with it.
pub(super) fn alive_since() -> Millis {
    clock::now() - 3 * clock::span(upkeep::INTERVAL)
}

pub(super) async fn insert(
    db: &mut Connection,
    keys: &Keys,
    member: &Member,
    expires_at: Millis,
) -> Result<()> {
    execute!(
        db,
        "INSERT INTO nodes (holder, name, labels, nonce, enrolled_at, reported_until, expires_at, seal) VALUES ($1, $2, $3, $4, $5, $5, $6, $7)",
        member.node_id().to_string(),
        &member.name,
        serde_json::to_string(&member.labels)?,
        &member.nonce,
        clock::now(),
        expires_at,
        keys.seal(&json!(["node", member.name, member.node_id().to_string()]))
    );
    Ok(())
}

pub(super) async fn forget(db: &mut Connection, node_id: &str) -> Result<()> {
    let row: Option<(String, Millis)> =
        fetch_optional!(db, "SELECT name, reported_until FROM nodes WHERE holder = $1", node_id);
    let Some((name, reported_until)) = row else { return Ok(()) };
    telemetry::note_gap(db, &name, reported_until, clock::now()).await?;
    // Its sightings stay, since they are part of the record of a period.
    execute!(
        db,
        "INSERT INTO removed_nodes SELECT holder, name, overflowed_at FROM nodes WHERE holder = $1 ON CONFLICT DO NOTHING",
        node_id
    );
    execute!(db, "DELETE FROM nodes WHERE holder = $1", node_id);
    invites::delete(db, &name).await.map(drop)
}

pub(super) async fn facts(db: &mut Connection) -> Result<Vec<Facts>> {
    type Row = (String, String, String, String, String, String, Millis);
    let rows: Vec<Row> = fetch_all!(
        db,
        "SELECT holder, name, labels, endpoints, nodes.addresses, enforcement, COALESCE(replicas.seen_at, 0) \
         FROM nodes LEFT JOIN replicas ON id = replica ORDER BY name"
    );
    let parse = |(node_id, name, labels, endpoints, addresses, enforcement, replica_seen): Row| {
        Ok(Facts {
            node_id,
            name,
            labels: serde_json::from_str(&labels)?,
            endpoints: serde_json::from_str(&endpoints)?,
            addresses: serde_json::from_str(&addresses)?,
            enforcement: serde_json::from_str(&enforcement)?,
            is_online: replica_seen > alive_since(),
        })
    };
    rows.into_iter().map(parse).collect()
}

impl ControlPlane {
    pub(super) async fn nodes(&self) -> Result<Vec<Listed>> {
        type Row =
            (String, String, Millis, i64, i64, String, Millis, Option<Millis>, String, i64, i64);
        let mut db = self.store.read().await?;
        let head = self.read_head(&mut db).await?;
        let rows: Vec<Row> = fetch_all!(
            db,
            "SELECT name, labels, COALESCE(replicas.seen_at, 0), position, refused_revision, refusal, expires_at, nodes.seen_at, version, \
             retransmissions, handshake_stalls FROM nodes LEFT JOIN replicas ON id = replica ORDER BY name"
        );
        let listed = |(
            name,
            labels,
            replica_seen,
            rank,
            refused,
            why,
            expires_at,
            seen_at,
            version,
            retransmissions,
            handshake_stalls,
        ): Row| {
            let (labels, position, online) = (
                serde_json::from_str(&labels)?,
                Position::of_rank(rank),
                replica_seen > alive_since(),
            );
            Ok(Listed {
                revision: position.map(|position| position.revision),
                step: position.map(|position| position.step),
                current: position >= Some(head.position()),
                policy: head.revision().rules.policy_for(&labels).name().to_owned(),
                refusal: (refused > 0).then(|| format!("revision {refused}: {why}")),
                certificate_expires: clock::date(expires_at),
                last_seen: if online { Some(clock::now()) } else { seen_at }.map(clock::date),
                name,
                labels,
                online,
                version,
                retransmissions,
                handshake_stalls,
            })
        };
        rows.into_iter().map(listed).collect()
    }

    pub(super) async fn open_invites(&self) -> Result<Vec<Value>> {
        let mut db = self.store.read().await?;
        let rows: Vec<(String, String, Millis)> = fetch_all!(
            db,
            "SELECT name, labels, expires_at FROM invites WHERE used_by IS NULL AND expires_at > $1 ORDER BY name",
            clock::now()
        );
        let open = |(name, labels, end): (String, String, Millis)| {
            Ok(
                json!({ "name": name, "labels": serde_json::from_str::<Labels>(&labels)?, "expires": clock::date(end) }),
            )
        };
        rows.into_iter().map(open).collect()
    }

    /// Says whether it is still a node. One that enrolled after the last backup is taken back in.
    pub(super) async fn admit(
        &self,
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
        let (node_id, mut tx) = (node.node_id.to_string(), self.store.write().await?);
        if self.head_to_build_on(&mut tx).await?.revision().removed.contains_key(&node_id) {
            return Ok(false);
        }
        let known: Option<(String,)> =
            fetch_optional!(tx, "SELECT holder FROM nodes WHERE name = $1", &node.name);
        match known {
            Some((known,)) if known == node_id => {}
            Some(_) => {
                return refuse(format!(
                    "another node has the name {}; remove that one to let this one in",
                    node.name
                ));
            }
            None => {
                insert(&mut tx, &self.keys, member, clock::of(node.expires)).await?;
                invites::delete(&mut tx, &node.name).await?;
                let detail = json!({ "name": member.name, "labels": member.labels });
                audit::append(&mut tx, &self.keys, audit::SELF, "readmit", detail).await?;
            }
        }
        // A node whose home was restored no longer has what it confirmed.
        let rank = held.unwrap_or(Position { revision: 1, step: Step::Certify }).rank().max(1);
        execute!(
            tx,
            "UPDATE nodes SET replica = $1, seen_at = $2, position = CASE WHEN position > $3 THEN $3 ELSE position END WHERE holder = $4",
            &self.replica,
            clock::now(),
            rank,
            node_id
        );
        tx.commit().await?;
        Ok(true)
    }

    pub(super) async fn describe(&self, node: &NodePeer, description: &Description) -> Result<()> {
        let (version, endpoints) = (
            qshield_base::text::sanitize(&description.version, 32),
            serde_json::to_string(&description.endpoints)?,
        );
        let latest = clock::now() + clock::span(super::MAX_CERTIFICATE_LIFETIME);
        let mut tx = self.store.write().await?;
        execute!(
            tx,
            "UPDATE nodes SET version = $1, endpoints = $2, expires_at = $3, addresses = $5, enforcement = $6 WHERE holder = $4 \
             AND (version != $1 OR endpoints != $2 OR expires_at != $3 OR addresses != $5 OR enforcement != $6)",
            version,
            endpoints,
            description.certificate_expires.clamp(0, latest),
            node.node_id.to_string(),
            serde_json::to_string(&Vec::from_iter(
                description.addresses.iter().take(MAX_HOST_ADDRESSES)
            ))?,
            serde_json::to_string(&description.enforcement)?
        );
        Ok(tx.commit().await?)
    }

    /// Removes nodes, in one revision, and withdraws invites. All of them or none.
    pub(super) async fn remove(&self, actor: &str, names: &[String]) -> Result<Value> {
        let names = names.iter().map(|name| node_name(name).map_err(refusal));
        let names = qshield_base::distinct(names.collect::<Result<Vec<_>>>()?);
        self.collect_from(|name| names.iter().any(|one| one == name), LAST_REPORT_TIMEOUT).await?;
        let mut tx = self.store.write().await?;
        let head = self.head_to_build_on(&mut tx).await?;
        let (mut removed, mut node_ids, mut withdrawn) = (Vec::new(), Vec::new(), Vec::new());
        for name in names {
            let row: Option<(String, String)> =
                fetch_optional!(tx, "SELECT holder, seal FROM nodes WHERE name = $1", &name);
            if let Some((node_id, seal)) = row {
                if !self.keys.is_sealed(&json!(["node", name, node_id]), &seal)
                    || head.revision().removed.contains_key(&node_id)
                {
                    return refuse(format!(
                        "the row of {name} was changed in the database, so nothing was removed; delete the row, and the node's next connection puts it right"
                    ));
                }
                forget(&mut tx, &node_id).await?;
                node_ids.push(node_id);
                removed.push(name);
            } else if invites::delete(&mut tx, &name).await? {
                audit::append(&mut tx, &self.keys, actor, "withdraw", json!({ "name": name }))
                    .await?;
                withdrawn.push(name);
            } else {
                return refuse(format!(
                    "no node or invite is named {name}; `qshield control nodes` lists them"
                ));
            }
        }
        if !removed.is_empty() {
            let (summary, now) =
                (qshield_base::text::sanitize(&removed.join(", "), 500), clock::now());
            let mut next =
                head.state().continued(ChangeInfo { actor, action: "remove", summary, now });
            next.removed.extend(node_ids.into_iter().map(|node_id| (node_id, now)));
            // On its own it has no later step to hold back, so it waits for no node that is away.
            let (wait, forced) =
                if head.is_finished { (Wait::All, true) } else { (Wait::AsBefore, head.is_forced) };
            self.issue(&mut tx, next, wait, forced, json!({ "nodes": removed })).await?;
        }
        let revision = self.read_head(&mut tx).await?.revision().number;
        tx.commit().await?;
        self.save_revocations().await;
        self.refresh().await?;
        Ok(json!({ "removed": removed, "withdrawn": withdrawn, "revision": revision }))
    }
}
