//! The fleet's nodes. The `holder` column is a node's ID.

use std::collections::HashSet;
use std::net::IpAddr;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::api::NodeSummary;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::member::Member;
use qshield_fleet::names::service_of;
use qshield_fleet::node::NodeRecord;
use qshield_fleet::node::messages::{Description, Endpoint, MAX_HOST_ADDRESSES};
use qshield_fleet::revision::Position;
use qshield_fleet::rollout::{MAX_CERTIFICATE_LIFETIME, StoredRevision};
use qshield_pki::NodeId;
use serde_json::json;

use crate::home::keys::Keys;
use crate::store::replicas::alive_since;
use crate::store::{Connection, dropped_replicas, earlier_sessions, gaps, invites, join_tokens};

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
    let (name, node_id) = (member.listed_name(), member.node_id().to_string());
    dropped_replicas::delete(db, &node_id).await?;
    execute!(
        db,
        "INSERT INTO nodes (holder, name, labels, nonce, enrolled_at, reported_until, expires_at, seal, replica_of) \
         VALUES ($1, $2, $3, $4, $5, $5, $6, $7, NULLIF($8, ''))",
        &node_id,
        &name,
        serde_json::to_string(&member.labels)?,
        // A replica brings its own.
        if member.is_replica() { "" } else { &member.nonce },
        clock::now(),
        expires_at,
        keys.seal(&json!(["node", name, node_id])),
        if member.is_replica() { &member.name } else { "" }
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

/// The name, ID and seal of each replica of a service.
pub(crate) async fn replicas_of(
    db: &mut Connection,
    service: &str,
) -> Result<Vec<(String, String, String)>> {
    Ok(fetch_all!(db, "SELECT name, holder, seal FROM nodes WHERE replica_of = $1", service))
}

pub(crate) async fn count(db: &mut Connection) -> Result<i64> {
    let (count,) = fetch_one!(db, "SELECT COUNT(*) FROM nodes");
    Ok(count)
}

pub(crate) async fn count_replicas(db: &mut Connection, service: &str) -> Result<i64> {
    let (count,) = fetch_one!(db, "SELECT COUNT(*) FROM nodes WHERE replica_of = $1", service);
    Ok(count)
}

/// Leaves fewer than `most` replicas with the join token of `new`, by dropping those that have been offline
/// longest. Says whether it could.
pub(crate) async fn make_room(
    db: &mut Connection,
    service: &str,
    new: NodeId,
    most: usize,
) -> Result<bool> {
    let rows: Vec<(String, Millis)> = fetch_all!(
        db,
        concat!(
            "SELECT holder, ",
            last_heard!(),
            " FROM nodes WHERE replica_of = $1 AND SUBSTR(holder, 1, 12) = $2 ORDER BY 2 DESC"
        ),
        service,
        new.join_token().to_string()
    );
    for (node_id, last_heard) in rows.iter().skip(most.saturating_sub(1)) {
        // For one that is attached, that time is still to come.
        if *last_heard > clock::now() {
            return Ok(false);
        }
        dropped_replicas::insert(db, node_id).await?;
        delete(db, node_id).await?;
    }
    Ok(true)
}

/// When a service's replica counts as absent.
#[derive(Clone, Copy, Default)]
pub(crate) struct Absence<'a> {
    /// It hasn't been heard since.
    pub(crate) since: Millis,
    /// Those attached to the asking replica are present, even if its heartbeat is late.
    pub(crate) own_replica: &'a str,
}

/// The ID and name of each.
pub(crate) async fn absent_replicas(
    db: &mut Connection,
    absence: Absence<'_>,
) -> Result<Vec<(String, String)>> {
    Ok(fetch_all!(
        db,
        concat!(
            "SELECT holder, name FROM nodes WHERE replica_of IS NOT NULL AND COALESCE(replica, '') != $2 AND ",
            last_heard!(),
            " < $1"
        ),
        absence.since,
        absence.own_replica
    ))
}

/// The node with this ID, or else the replicas of the join token that has it.
pub(crate) async fn with_prefix(db: &mut Connection, id: &str) -> Result<Vec<String>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT holder FROM nodes WHERE holder = $1 OR (replica_of IS NOT NULL AND SUBSTR(holder, 1, 12) = $1)",
        id
    );
    Ok(rows.into_iter().map(|row| row.0).collect())
}

/// Every ID of a node or a join token whose revocation could change a row.
pub(crate) async fn revocable_ids(db: &mut Connection) -> Result<HashSet<String>> {
    let rows: Vec<(String, String)> = fetch_all!(
        db,
        "SELECT holder, SUBSTR(holder, 1, 12) FROM nodes \
         UNION ALL SELECT holder, SUBSTR(holder, 1, 12) FROM dropped_replicas \
         UNION ALL SELECT id, id FROM join_tokens"
    );
    Ok(rows.into_iter().flat_map(<[String; 2]>::from).collect())
}

/// `id` is as for [`with_prefix`].
pub(crate) async fn delete_revoked(db: &mut Connection, id: &str) -> Result<()> {
    for node_id in with_prefix(db, id).await? {
        delete(db, &node_id).await?;
    }
    dropped_replicas::delete_revoked(db, id).await
}

pub(crate) async fn delete(db: &mut Connection, node_id: &str) -> Result<()> {
    let row: Option<(String, Option<String>, Millis, Millis, String)> = fetch_optional!(
        db,
        "DELETE FROM nodes WHERE holder = $1 RETURNING name, replica_of, reported_until, overflowed_at, endpoints",
        node_id
    );
    let Some((name, replica_of, reported_until, overflowed_at, endpoints)) = row else {
        return Ok(());
    };
    gaps::insert(db, replica_of.as_ref().unwrap_or(&name), reported_until, clock::now()).await?;
    earlier_sessions::delete_all(db, node_id).await?;
    if replica_of.is_some() {
        return join_tokens::note_departure(db, node_id, &endpoints, clock::now()).await;
    }
    // Its peers stay, since they are part of the record of a period.
    execute!(
        db,
        "INSERT INTO removed_nodes VALUES ($1, $2, $3) ON CONFLICT DO NOTHING",
        node_id,
        &name,
        overflowed_at
    );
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
            is_replica: service_of(&name) != name,
            name: service_of(&name).to_owned(),
            labels: serde_json::from_str(&labels)?,
            endpoints: serde_json::from_str(&endpoints)?,
            addresses: serde_json::from_str(&addresses)?,
            enforcement: serde_json::from_str(&enforcement)?,
            is_online: replica_seen > alive_since(),
        })
    };
    rows.into_iter().map(parse).collect()
}

/// For checking a policy: one record for all replicas with the same name and labels. A service that is
/// scaled to zero has one too, while it has an open join token.
pub(crate) async fn services(db: &mut Connection) -> Result<Vec<NodeRecord>> {
    let rows: Vec<(String, String, i64, String)> = fetch_all!(
        db,
        "SELECT name, labels, CAST(0 AS BIGINT), endpoints FROM nodes WHERE replica_of IS NULL \
         UNION SELECT replica_of, labels, 1, endpoints FROM nodes WHERE replica_of IS NOT NULL \
         UNION SELECT name, labels, 1, endpoints FROM join_tokens WHERE closed = 0 AND expires_at > $1 \
         AND NOT EXISTS (SELECT 1 FROM nodes WHERE replica_of = join_tokens.name AND nodes.labels = join_tokens.labels) \
         ORDER BY 1, 2, 3, 4",
        clock::now()
    );
    let mut services: Vec<NodeRecord> = Vec::new();
    for (name, labels, is_replica, endpoints) in rows {
        let (labels, is_replica) = (serde_json::from_str(&labels)?, is_replica != 0);
        let mut endpoints: Vec<Endpoint> = serde_json::from_str(&endpoints)?;
        match services.last_mut() {
            Some(last)
                if (&last.name, &last.labels, last.is_replica) == (&name, &labels, is_replica) =>
            {
                // Replicas may differ in nothing but their own address.
                endpoints.retain(|new| {
                    !last.endpoints.iter().any(|old| {
                        *old == Endpoint { listener: old.listener.clone(), ..new.clone() }
                    })
                });
                last.endpoints.extend(endpoints);
            }
            _ => services.push(NodeRecord {
                name,
                labels,
                is_replica,
                endpoints,
                ..NodeRecord::default()
            }),
        }
    }
    Ok(services)
}

/// Up to `count` whose names come after this one.
pub(crate) async fn list(
    db: &mut Connection,
    head: &StoredRevision,
    after: &str,
    count: i64,
) -> Result<Vec<NodeSummary>> {
    type Row = (
        String,
        String,
        String,
        Millis,
        i64,
        i64,
        String,
        Millis,
        Option<Millis>,
        String,
        i64,
        i64,
    );
    let conflicts = earlier_sessions::conflicts(db).await?;

    let rows: Vec<Row> = fetch_all!(
        db,
        concat!(
            "SELECT holder, name, labels, COALESCE(replicas.seen_at, 0), ",
            confirmed_position!(),
            ", refused_revision, refusal, expires_at, nodes.seen_at, version, \
         retransmissions, handshake_stalls FROM nodes LEFT JOIN replicas ON id = replica WHERE name > $1 ORDER BY name LIMIT $2"
        ),
        after,
        count
    );
    let listed = |(
        node_id,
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
        let (node_id, conflict) = (node_id.parse::<NodeId>().ok(), conflicts.get(&name));
        let position = position.filter(|_| conflict.is_none());
        Ok(NodeSummary {
            instance: node_id.map(NodeId::instance).unwrap_or_default(),
            join_token: node_id
                .filter(|_| service_of(&name) != name)
                .map(|id| id.join_token().to_string()),
            conflict: conflict.cloned(),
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

/// Leaves out replicas, since their service has the peers that earlier ones saw.
pub(crate) async fn enrolled_since(db: &mut Connection, since: Millis) -> Result<Vec<String>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT name FROM nodes WHERE enrolled_at > $1 AND replica_of IS NULL",
        since
    );
    Ok(rows.into_iter().map(|row| row.0).collect())
}

/// Its listeners and its addresses.
pub(crate) async fn description(
    db: &mut Connection,
    name: &str,
) -> Result<(Vec<Endpoint>, Vec<IpAddr>)> {
    let row: Option<(String, String)> =
        fetch_optional!(db, "SELECT endpoints, addresses FROM nodes WHERE name = $1", name);
    let Some((endpoints, addresses)) = row else { return Ok(Default::default()) };
    Ok((serde_json::from_str(&endpoints)?, serde_json::from_str(&addresses)?))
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

#[cfg(test)]
mod tests {
    use qshield_pki::JoinTokenId;

    use super::*;
    use crate::store::Store;

    #[tokio::test]
    async fn only_a_pods_own_offline_replicas_make_room_for_another() -> Result<()> {
        let (_folder, mut db) = Store::temporary().await?;
        let id = |pod, instance| JoinTokenId::new([pod; 6]).replica([instance; 6]);
        let attached = clock::now() + clock::DAY;
        for (pod, instance, seen_at) in [(1, 1, 20), (1, 2, 10), (1, 3, attached), (2, 4, 0)] {
            execute!(
                db,
                "INSERT INTO nodes (holder, name, labels, nonce, enrolled_at, reported_until, expires_at, seal, replica_of, seen_at) \
                 VALUES ($1, $2, '{}', '', 0, 0, 0, '', 'web', $3)",
                id(pod, instance).to_string(),
                format!("web/{instance}"),
                seen_at
            );
        }
        assert!(make_room(&mut db, "web", id(1, 9), 3).await?);
        assert!(get(&mut db, "web/2").await?.is_none());
        assert!(!make_room(&mut db, "web", id(1, 9), 1).await?);
        assert_eq!(count_replicas(&mut db, "web").await?, 3);
        Ok(())
    }
}
