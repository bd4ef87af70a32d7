//! The peers that nodes have seen lately, and what each offered.

use std::collections::HashSet;

use anyhow::Result;
use qshield_fleet::clock::{self, DAY, Millis};
use qshield_fleet::node::messages::Report;
use qshield_fleet::node::usage::ObservedPeer;
use qshield_fleet::sha256;
use serde::Serialize;

use super::store::{Connection, execute, fetch_all, fetch_one};

pub(super) const KEPT: Millis = 7 * DAY;
/// As long as the counts, so that evidence can name who is behind them.
pub(super) const CLASSICAL_KEPT: Millis = super::traffic::KEPT;
/// For each node. The longest unseen make room.
const MAX_ADMITTED: i64 = 4096;
const MAX_REFUSED: i64 = 256;
/// Twice the largest that a node makes.
const MAX_BYTES: usize = 4096;

pub(super) struct Seen {
    pub(super) sighting: ObservedPeer,
    pub(super) last_seen: Millis,
    pub(super) count: i64,
}

/// A peer that was admitted with a classical key exchange or chain.
#[derive(Serialize)]
pub(super) struct Classical {
    pub(super) node: String,
    pub(super) listener: String,
    pub(super) peer: String,
    /// `client`, or `server` if the node dialled it.
    pub(super) side: &'static str,
    pub(super) sni: Option<String>,
    pub(super) key_exchange: String,
    pub(super) quantum_safe_key_exchange: bool,
    pub(super) quantum_safe_authentication: bool,
    /// Since it was first seen.
    pub(super) connections: i64,
    pub(super) first_seen: String,
    pub(super) last_seen: String,
}

pub(super) async fn add(
    db: &mut Connection,
    node_id: &str,
    time: Millis,
    report: &Report,
) -> Result<()> {
    let mut has_overflowed = report.unlisted > 0;
    for (sighting, count) in &report.sightings {
        let (detail, negotiated) = (serde_json::to_string(sighting)?, sighting.negotiated.as_ref());
        if detail.len() > MAX_BYTES {
            has_overflowed = true;
            continue;
        }
        let is_classical =
            negotiated.is_some_and(|one| !(one.safe_key_exchange && one.safe_authentication));
        execute!(
            db,
            "INSERT INTO sightings VALUES ($1, $2, $3, $4, $5, $6, $6, $7) ON CONFLICT (holder, digest) \
             DO UPDATE SET last_seen = $6, count = sightings.count + $7",
            node_id,
            &sha256(&detail)[..32],
            i64::from(negotiated.is_some()),
            i64::from(is_classical),
            &detail,
            time,
            i64::from(*count)
        );
    }
    for (admitted, limit) in [(1_i64, MAX_ADMITTED), (0, MAX_REFUSED)]
        .into_iter()
        .filter(|_| !report.sightings.is_empty())
    {
        let (held,): (i64,) = fetch_one!(
            db,
            "SELECT COUNT(*) FROM sightings WHERE holder = $1 AND admitted = $2",
            node_id,
            admitted
        );
        if held > limit {
            has_overflowed |= admitted == 1;
            execute!(
                db,
                "DELETE FROM sightings WHERE holder = $1 AND digest IN \
                 (SELECT digest FROM sightings WHERE holder = $1 AND admitted = $2 ORDER BY last_seen LIMIT $3)",
                node_id,
                admitted,
                held - limit
            );
        }
    }
    if has_overflowed {
        execute!(db, "UPDATE nodes SET overflowed_at = $1 WHERE holder = $2", time, node_id);
    }
    Ok(())
}

/// The latest first. A node that was enrolled again has the clients of the one that it replaced.
pub(super) async fn at_node(db: &mut Connection, name: &str, since: Millis) -> Result<Vec<Seen>> {
    let rows: Vec<(String, Millis, i64)> = fetch_all!(
        db,
        "SELECT detail, last_seen, count FROM sightings WHERE last_seen >= $2 AND holder IN \
         (SELECT holder FROM nodes WHERE name = $1 UNION SELECT holder FROM removed_nodes WHERE name = $1) \
         ORDER BY last_seen DESC",
        name,
        since
    );
    rows.into_iter()
        .map(|(detail, last_seen, count)| {
            Ok(Seen { sighting: serde_json::from_str(&detail)?, last_seen, count })
        })
        .collect()
}

/// The names of the nodes that have any, for [`at_node`].
pub(super) async fn nodes(db: &mut Connection) -> Result<HashSet<String>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT name FROM nodes WHERE EXISTS (SELECT 1 FROM sightings WHERE holder = nodes.holder) \
         UNION SELECT name FROM removed_nodes"
    );
    Ok(rows.into_iter().map(|(name,)| name).collect())
}

/// The nodes that have seen more peers than are kept, since this time.
pub(super) async fn overflowed(db: &mut Connection, since: Millis) -> Result<Vec<String>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT name FROM nodes WHERE overflowed_at >= $1 \
         UNION SELECT name FROM removed_nodes WHERE overflowed_at >= $1 ORDER BY name",
        since.max(1)
    );
    Ok(rows.into_iter().map(|(name,)| name).collect())
}

/// The busiest `limit` of those seen in a period, at removed nodes too, and how many there are.
pub(super) async fn classical(
    db: &mut Connection,
    from: Millis,
    to: Millis,
    limit: i64,
) -> Result<(Vec<Classical>, i64)> {
    let rows: Vec<(String, String, Millis, Millis, i64, i64)> = fetch_all!(
        db,
        "SELECT name, detail, first_seen, last_seen, count, COUNT(*) OVER () FROM sightings \
         JOIN (SELECT holder, name FROM nodes UNION SELECT holder, name FROM removed_nodes) AS named USING (holder) \
         WHERE classical = 1 AND last_seen >= $1 AND first_seen <= $2 ORDER BY sightings.count DESC, name, digest LIMIT $3",
        from,
        to,
        limit
    );
    let (total, mut listed) = (rows.first().map_or(0, |row| row.5), Vec::new());
    for (node, detail, first_seen, last_seen, connections, _) in rows {
        let ObservedPeer { listener, peer, offer, negotiated, .. } = serde_json::from_str(&detail)?;
        listed.extend(negotiated.map(|negotiated| Classical {
            listener: listener.to_string(),
            side: if offer.is_some() { "client" } else { "server" },
            sni: offer.and_then(|offer| offer.server_name().map(str::to_owned)),
            key_exchange: negotiated.group.into_owned(),
            quantum_safe_key_exchange: negotiated.safe_key_exchange,
            quantum_safe_authentication: negotiated.safe_authentication,
            first_seen: clock::date(first_seen),
            last_seen: clock::date(last_seen),
            node,
            peer,
            connections,
        }));
    }
    Ok((listed, total))
}
