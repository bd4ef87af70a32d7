//! The peers that nodes have seen, and what each offered. Their table is `sightings`.

use std::collections::HashSet;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::api::ClassicalPeer;
use qshield_fleet::clock::{self, DAY, Millis};
use qshield_fleet::member::Member;
use qshield_fleet::node::messages::Report;
use qshield_fleet::node::usage::{CLEARTEXT, Negotiated, ObservedPeer};
use qshield_fleet::rollout::preview::PeerRecord;
use qshield_fleet::sha256;

use crate::store::traffic::owners;
use crate::store::{Connection, Param, search};

pub(crate) const KEPT: Millis = 7 * DAY;
/// As long as the counts, so that evidence can name who is behind them.
pub(crate) const CLASSICAL_KEPT: Millis = crate::store::traffic::KEPT;
/// For each node, and for classical and other peers apart, so that neither kind displaces the other.
/// The longest unseen make room.
const MAX_ADMITTED: i64 = 4096;
const MAX_REFUSED: i64 = 256;
/// Twice the largest that a node makes.
const MAX_BYTES: usize = 4096;

/// What a peer negotiated, from best to worst. As it is stored, so these numbers stay.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(crate) enum Security {
    QuantumSafe = 0,
    Refused = 1,
    ClassicalCertificate = 2,
    ClassicalKeyExchange = 3,
    Cleartext = 4,
}

impl Security {
    pub(crate) fn of(negotiated: Option<&Negotiated>) -> Self {
        match negotiated {
            None => Self::Refused,
            Some(one) if one.group == CLEARTEXT => Self::Cleartext,
            Some(one) if !one.safe_key_exchange => Self::ClassicalKeyExchange,
            Some(one) if !one.safe_authentication => Self::ClassicalCertificate,
            Some(_) => Self::QuantumSafe,
        }
    }

    pub(in crate::store) fn stored(number: i64) -> Self {
        let better = [
            Self::QuantumSafe,
            Self::Refused,
            Self::ClassicalCertificate,
            Self::ClassicalKeyExchange,
        ];
        better.into_iter().find(|one| *one as i64 == number).unwrap_or(Self::Cleartext)
    }
}

pub(crate) async fn add(
    db: &mut Connection,
    member: &Member,
    time: Millis,
    report: &Report,
) -> Result<()> {
    let node_id = &holder(db, member, report).await?;
    let mut has_overflowed = report.unlisted > 0;
    for (observed, count) in &report.sightings {
        // The label follows from the listener, so it doesn't make another peer.
        let detail = serde_json::to_string(&ObservedPeer { label: None, ..observed.clone() })?;
        let negotiated = observed.negotiated.as_ref();
        if detail.len() > MAX_BYTES {
            has_overflowed = true;
            continue;
        }
        let is_classical =
            negotiated.is_some_and(|one| !(one.safe_key_exchange && one.safe_authentication));
        let texts = [node_id.as_str(), &sha256(&detail)[..32], &detail].map(Param::from);
        let numbers = [negotiated.is_some().into(), is_classical.into(), time, i64::from(*count)]
            .map(Param::from);
        // Replicas share a row, and one of them may deliver its reports late.
        db.execute(
            "INSERT INTO sightings VALUES ($6, $7, $9, $10, $8, $11, $11, $12, $1, $2, $3, $4, $5) ON CONFLICT (holder, digest) \
             DO UPDATE SET first_seen = CASE WHEN sightings.first_seen > $11 THEN $11 ELSE sightings.first_seen END, \
             last_seen = CASE WHEN sightings.last_seen < $11 THEN $11 ELSE sightings.last_seen END, \
             count = sightings.count + $12, service = $3, search = $5",
            searched(member, observed).into_iter().chain(texts).chain(numbers).collect(),
        )
        .await?;
    }
    for (admitted, classical, limit) in
        [(1_i64, 0_i64, MAX_ADMITTED), (1, 1, MAX_ADMITTED), (0, 0, MAX_REFUSED)]
            .into_iter()
            .filter(|_| !report.sightings.is_empty())
    {
        let (held,): (i64,) = fetch_one!(
            db,
            "SELECT COUNT(*) FROM sightings WHERE holder = $1 AND admitted = $2 AND classical = $3",
            node_id,
            admitted,
            classical
        );
        if held > limit {
            has_overflowed |= admitted == 1;
            execute!(
                db,
                "DELETE FROM sightings WHERE holder = $1 AND digest IN \
                 (SELECT digest FROM sightings WHERE holder = $1 AND admitted = $2 AND classical = $3 ORDER BY last_seen LIMIT $4)",
                node_id,
                admitted,
                classical,
                held - limit
            );
        }
    }
    if has_overflowed {
        execute!(db, "UPDATE nodes SET overflowed_at = $1 WHERE holder = $2", time, node_id);
        execute!(
            db,
            "UPDATE removed_nodes SET overflowed_at = $1 WHERE holder = $2",
            time,
            node_id
        );
    }
    Ok(())
}

/// The columns `peer`, `tenant`, `service`, `security` and `search`.
fn searched(node: &Member, observed: &ObservedPeer) -> [Param; 5] {
    let (service, tenant) = owners(node, observed.label.as_deref(), observed.tenant.as_deref());
    let (chosen, offer) = (observed.negotiated.as_ref(), observed.offer.as_ref());
    let details =
        chosen.map(|one| &*one.group).into_iter().chain(offer.and_then(|one| one.server_name()));
    let search =
        search::text([&*observed.peer, &tenant, &service, &node.name].into_iter().chain(details));
    [
        sanitize(&observed.peer, 256).into(),
        tenant.into(),
        service.into(),
        (Security::of(chosen) as i64).into(),
        search.into(),
    ]
}

const WITHOUT_SEARCH: &str = "SELECT sightings.holder, digest, detail, COALESCE(nodes.name, removed_nodes.name, ''), COALESCE(labels, '{}') \
     FROM sightings LEFT JOIN nodes USING (holder) LEFT JOIN removed_nodes USING (holder) \
     WHERE search = '' AND (sightings.holder, digest) > ($1, $2) ORDER BY 1, 2 LIMIT 1000";

/// Fills in the columns that the dashboard searches, as after an upgrade.
pub(crate) async fn index(db: &mut Connection) -> Result<()> {
    let mut last = (String::new(), String::new());
    loop {
        let rows: Vec<(String, String, String, String, String)> =
            fetch_all!(db, WITHOUT_SEARCH, &last.0, &last.1);
        if rows.is_empty() {
            return Ok(());
        }
        for (holder, digest, detail, name, labels) in rows {
            last = (holder, digest);
            let Ok(observed) = serde_json::from_str(&detail) else { continue };
            let labels = serde_json::from_str(&labels).unwrap_or_default();
            let node = Member { name, labels, nonce: String::new(), replica: None };
            db.execute(
                "UPDATE sightings SET peer = $1, tenant = $2, service = $3, security = $4, search = $5 WHERE holder = $6 AND digest = $7",
                searched(&node, &observed).into_iter().chain([&last.0, &last.1].map(Param::from)).collect(),
            )
            .await?;
        }
    }
}

/// Replicas come and go, so their service has one list. It is filed as a removed node's, which needs no
/// row in `nodes`.
async fn holder(db: &mut Connection, member: &Member, report: &Report) -> Result<String> {
    if !member.is_replica() {
        return Ok(member.node_id().to_string());
    }
    let holder = format!("{}/*", member.name);
    if !report.sightings.is_empty() || report.unlisted > 0 {
        execute!(
            db,
            "INSERT INTO removed_nodes VALUES ($1, $2, 0) ON CONFLICT DO NOTHING",
            &holder,
            &member.name
        );
    }
    Ok(holder)
}

/// The latest first. A node that was enrolled again has the clients of the one that it replaced.
pub(crate) async fn at_node(
    db: &mut Connection,
    name: &str,
    since: Millis,
    classical_since: Millis,
) -> Result<Vec<PeerRecord>> {
    let rows: Vec<(String, Millis, i64)> = fetch_all!(
        db,
        "SELECT detail, last_seen, count FROM sightings WHERE last_seen >= CASE classical WHEN 1 THEN $3 ELSE $2 END AND holder IN \
         (SELECT holder FROM nodes WHERE name = $1 UNION SELECT holder FROM removed_nodes WHERE name = $1) \
         ORDER BY last_seen DESC",
        name,
        since,
        classical_since
    );
    rows.into_iter()
        .map(|(detail, last_seen, count)| {
            Ok(PeerRecord { observed: serde_json::from_str(&detail)?, last_seen, count })
        })
        .collect()
}

/// The names of the nodes that have any, for [`at_node`].
pub(crate) async fn nodes(db: &mut Connection) -> Result<HashSet<String>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT name FROM nodes WHERE EXISTS (SELECT 1 FROM sightings WHERE holder = nodes.holder) \
         UNION SELECT name FROM removed_nodes"
    );
    Ok(rows.into_iter().map(|(name,)| name).collect())
}

/// The nodes that have seen more peers than are kept, since this time.
pub(crate) async fn overflowed(db: &mut Connection, since: Millis) -> Result<Vec<String>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT name FROM nodes WHERE overflowed_at >= $1 \
         UNION SELECT name FROM removed_nodes WHERE overflowed_at >= $1 ORDER BY name",
        since.max(1)
    );
    Ok(rows.into_iter().map(|(name,)| name).collect())
}

/// The first `limit` of those seen in a period, at removed nodes too, and how many there are. Those with a classical
/// key exchange come first, so that many with a classical certificate can't hide one.
pub(crate) async fn classical(
    db: &mut Connection,
    from: Millis,
    to: Millis,
    limit: i64,
) -> Result<(Vec<ClassicalPeer>, i64)> {
    let rows: Vec<(String, String, String, Millis, Millis, i64, i64)> = fetch_all!(
        db,
        "SELECT name, tenant, detail, first_seen, last_seen, count, COUNT(*) OVER () FROM sightings \
         JOIN (SELECT holder, name FROM nodes UNION SELECT holder, name FROM removed_nodes) AS named USING (holder) \
         WHERE classical = 1 AND last_seen >= $1 AND first_seen <= $2 \
         ORDER BY security DESC, sightings.count DESC, name, digest LIMIT $3",
        from,
        to,
        limit
    );
    let (total, mut listed) = (rows.first().map_or(0, |row| row.6), Vec::new());
    for (node, tenant, detail, first_seen, last_seen, connections, _) in rows {
        let observed: ObservedPeer = serde_json::from_str(&detail)?;
        let side = if observed.is_client() { "client" } else { "server" }.to_owned();
        let must_change = observed.must_change().map(|(end, _)| end);
        let ObservedPeer { listener, peer, offer, negotiated, .. } = observed;
        listed.extend(negotiated.map(|negotiated| ClassicalPeer {
            listener: listener.to_string(),
            sni: offer.and_then(|offer| offer.server_name().map(str::to_owned)),
            key_exchange: negotiated.group.into_owned(),
            quantum_safe_key_exchange: negotiated.safe_key_exchange,
            quantum_safe_authentication: negotiated.safe_authentication,
            first_seen: clock::date(first_seen),
            last_seen: clock::date(last_seen),
            node,
            peer,
            side,
            connections,
            tenant,
            must_change,
        }));
    }
    Ok((listed, total))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::store::Store;

    #[tokio::test]
    async fn a_start_reads_only_the_rows_that_need_filling_in() -> Result<()> {
        let (_folder, mut db) = Store::temporary().await?;
        let explained = format!("EXPLAIN QUERY PLAN {WITHOUT_SEARCH}").leak();
        let plan: Vec<(i64, i64, i64, String)> = fetch_all!(db, explained, "", "");
        assert!(plan[0].3.contains("sightings_to_index"), "{plan:?}");
        Ok(())
    }

    #[tokio::test]
    async fn a_late_report_doesnt_make_a_peer_look_gone() -> Result<()> {
        let (_folder, mut db) = Store::temporary().await?;
        let node = Member {
            name: "db".into(),
            labels: Default::default(),
            nonce: String::new(),
            replica: None,
        };
        let observed = serde_json::from_value(json!({ "listener": "", "peer": "a", "chain": [] }))?;
        let report = Report { sightings: vec![(observed, 1)], ..Report::default() };
        for time in [20, 30, 10] {
            add(&mut db, &node, time, &report).await?;
        }
        let seen: (Millis, Millis) = fetch_one!(db, "SELECT first_seen, last_seen FROM sightings");
        assert_eq!(seen, (10, 30));
        Ok(())
    }
}
