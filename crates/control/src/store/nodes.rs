//! The fleet's nodes. The `holder` column is a node's ID.

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::api::NodeSummary;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::names::Member;
use qshield_fleet::node::NodeRecord;
use qshield_fleet::node::messages::{Description, MAX_HOST_ADDRESSES};
use qshield_fleet::revision::Position;
use qshield_fleet::rollout::{MAX_CERTIFICATE_LIFETIME, StoredRevision};
use qshield_pki::NodeId;
use serde_json::json;

use super::replicas::alive_since;
use super::{Connection, for_nodes, gaps, invites};
use crate::home::keys::Keys;

pub(crate) struct NodeRow {
    pub(crate) node_id: String,
    /// As JSON, so that a node can be removed even if they are damaged.
    pub(crate) labels: String,
    pub(crate) nonce: String,
    pub(crate) seal: String,
    pub(crate) seen_at: Option<Millis>,
    /// When the certificates that it last reported expire.
    pub(crate) expires_at: Millis,
}

pub(crate) async fn insert(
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

pub(crate) async fn get(db: &mut Connection, name: &str) -> Result<Option<NodeRow>> {
    let row: Option<_> = fetch_optional!(
        db,
        "SELECT holder, labels, nonce, seal, seen_at, expires_at FROM nodes WHERE name = $1",
        name
    );
    Ok(row.map(|(node_id, labels, nonce, seal, seen_at, expires_at)| NodeRow {
        node_id,
        labels,
        nonce,
        seal,
        seen_at,
        expires_at,
    }))
}

pub(crate) async fn delete(db: &mut Connection, node_id: &str) -> Result<()> {
    let row: Option<(String, Millis)> =
        fetch_optional!(db, "SELECT name, reported_until FROM nodes WHERE holder = $1", node_id);
    let Some((name, reported_until)) = row else { return Ok(()) };
    gaps::insert(db, &name, reported_until, clock::now()).await?;
    // Its peers stay, since they are part of the record of a period.
    execute!(
        db,
        "INSERT INTO removed_nodes SELECT holder, name, overflowed_at FROM nodes WHERE holder = $1 ON CONFLICT DO NOTHING",
        node_id
    );
    execute!(db, "DELETE FROM nodes WHERE holder = $1", node_id);
    invites::delete(db, &name).await.map(drop)
}

pub(crate) async fn records(db: &mut Connection) -> Result<Vec<NodeRecord>> {
    type Row = (String, String, String, String, String, String, Millis);
    let rows: Vec<Row> = fetch_all!(
        db,
        "SELECT holder, name, labels, endpoints, nodes.addresses, enforcement, COALESCE(replicas.seen_at, 0) \
         FROM nodes LEFT JOIN replicas ON id = replica ORDER BY name"
    );
    let parse = |(node_id, name, labels, endpoints, addresses, enforcement, replica_seen): Row| {
        Ok(NodeRecord {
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

pub(crate) async fn list(db: &mut Connection, head: &StoredRevision) -> Result<Vec<NodeSummary>> {
    type Row = (String, String, Millis, i64, i64, String, Millis, Option<Millis>, String, i64, i64);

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
        let (labels, position, online) =
            (serde_json::from_str(&labels)?, Position::of_rank(rank), replica_seen > alive_since());
        Ok(NodeSummary {
            revision: position.map(|position| position.revision),
            step: position.map(|position| position.step),
            current: position >= Some(head.position()),
            policy: head.verified.revision.rules.policy_for(&labels).name().to_owned(),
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

pub(crate) async fn enrolled_since(db: &mut Connection, since: Millis) -> Result<Vec<String>> {
    let rows: Vec<(String,)> =
        fetch_all!(db, "SELECT name FROM nodes WHERE enrolled_at > $1", since);
    Ok(rows.into_iter().map(|row| row.0).collect())
}

pub(crate) async fn describe(
    db: &mut Connection,
    node_id: NodeId,
    description: &Description,
) -> Result<()> {
    let latest = clock::now() + clock::span(MAX_CERTIFICATE_LIFETIME);
    let addresses = Vec::from_iter(description.addresses.iter().take(MAX_HOST_ADDRESSES));
    execute!(
        db,
        "UPDATE nodes SET version = $1, endpoints = $2, expires_at = $3, addresses = $5, enforcement = $6 WHERE holder = $4 \
         AND (version != $1 OR endpoints != $2 OR expires_at != $3 OR addresses != $5 OR enforcement != $6)",
        sanitize(&description.version, 32),
        serde_json::to_string(&description.endpoints)?,
        description.certificate_expires.clamp(0, latest),
        node_id.to_string(),
        serde_json::to_string(&addresses)?,
        serde_json::to_string(&description.enforcement)?
    );
    Ok(())
}

/// Lowers what it has confirmed to what it holds, in case its home was restored.
pub(crate) async fn attach(
    db: &mut Connection,
    node_id: &str,
    replica: &str,
    holds: Position,
) -> Result<()> {
    execute!(
        db,
        "UPDATE nodes SET replica = $1, seen_at = $2, position = CASE WHEN position > $3 THEN $3 ELSE position END WHERE holder = $4",
        replica,
        clock::now(),
        holds.rank().max(1),
        node_id
    );
    Ok(())
}

pub(crate) async fn detach(db: &mut Connection, node_ids: &[String], replica: &str) -> Result<()> {
    let statement =
        "UPDATE nodes SET replica = NULL, seen_at = $1 WHERE replica = $2 AND holder IN";
    for_nodes(db, statement, (&[clock::now()], &[replica]), node_ids).await.map(drop)
}

pub(crate) async fn detach_all(db: &mut Connection, replica: &str) -> Result<()> {
    execute!(
        db,
        "UPDATE nodes SET replica = NULL, seen_at = $1 WHERE replica = $2",
        clock::now(),
        replica
    );
    Ok(())
}
