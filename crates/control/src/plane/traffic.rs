//! Counts of what was negotiated, by time, service and tenant.

use std::collections::{HashMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_crypto::algorithm;
use qshield_fleet::clock::{self, DAY, HOUR, MINUTE, Millis};
use qshield_fleet::names::Member;
use qshield_fleet::node::usage::UsageKey;
use serde::Serialize;

use super::store::{Connection, execute, fetch_all};

pub(super) const KEPT: Millis = 400 * DAY;
/// Older counts are kept by the hour.
const KEPT_BY_MINUTE: Millis = 2 * DAY;
/// Past this many rows in one period, a node's further counts are summed, with no names.
const MAX_ROWS_PER_NODE: usize = 8192;
const ALLOWANCE_PERIOD: Millis = 10 * MINUTE;
const UNKNOWN: &str = "unknown";
const OTHERS: &str = "(others)";
/// The tenant of traffic for which neither the client's certificate nor the node names one.
pub(super) const NO_TENANT: &str = "(none)";

pub(super) const NO_QKD_KEY: &str = "no_qkd_key";
pub(super) const WRONG_QKD_KEY: &str = "wrong_qkd_key";

/// What counts as a failure to negotiate. A port scan or a dead upstream doesn't.
const FAILURES: [&str; 6] = [
    "refused_policy",
    "refused_certificate",
    "refused_name",
    "revoked",
    "composite_half",
    "peer_refused",
];

#[derive(Clone, Copy, Default, Serialize)]
pub(super) struct Totals {
    /// Handshakes that succeeded, connections on links, and requests that came with a token.
    pub(super) connections: i64,
    pub(super) quantum_safe_key_exchange: i64,
    pub(super) quantum_safe_authentication: i64,
    pub(super) downgrades: i64,
    pub(super) failures: i64,
    pub(super) timeouts: i64,
    /// Sessions and connections that were refused for want of a good QKD key, or went without.
    pub(super) qkd_failures: i64,
}

#[derive(Serialize)]
pub(super) struct Row {
    pub(super) service: String,
    pub(super) tenant: String,
    #[serde(flatten)]
    pub(super) totals: Totals,
    pub(super) negotiated: Vec<Negotiated>,
}

#[derive(Serialize)]
pub(super) struct Negotiated {
    pub(super) key_exchange: String,
    pub(super) signature: String,
    pub(super) connections: i64,
}

/// An outcome, the three flags, and how often.
pub(super) type Counted = (String, i64, i64, i64, i64);

impl Totals {
    pub(super) fn add(
        &mut self,
        (outcome, safe_key_exchange, safe_authentication, downgrade, count): &Counted,
    ) {
        match outcome.as_str() {
            "ok" => {
                self.connections += count;
                self.quantum_safe_key_exchange += safe_key_exchange * count;
                self.quantum_safe_authentication += safe_authentication * count;
                self.downgrades += downgrade * count;
            }
            "handshake_timeout" => self.timeouts += count,
            NO_QKD_KEY | WRONG_QKD_KEY => self.qkd_failures += count,
            _ => self.failures += count,
        }
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.connections += other.connections;
        self.quantum_safe_key_exchange += other.quantum_safe_key_exchange;
        self.quantum_safe_authentication += other.quantum_safe_authentication;
        self.downgrades += other.downgrades;
        self.failures += other.failures;
        self.timeouts += other.timeouts;
        self.qkd_failures += other.qkd_failures;
    }

    /// Key exchange and authentication in hundredths of a percent, rounded down so that 100 means
    /// all. Absent if there was no traffic.
    pub(super) fn shares(&self) -> Option<[i64; 2]> {
        let share = |part: i64| {
            (i128::from(part) * 10_000).checked_div(self.connections.into())?.try_into().ok()
        };
        Some([share(self.quantum_safe_key_exchange)?, share(self.quantum_safe_authentication)?])
    }
}

/// How many rows each node has made lately, so that none can fill the database or crowd out another.
#[derive(Default)]
pub(super) struct Allowance {
    period: Millis,
    rows: HashMap<String, HashSet<u64>>,
    hasher: RandomState,
}

impl Allowance {
    fn permits(&mut self, node: &str, row: impl Hash, now: Millis) -> bool {
        if self.period != now / ALLOWANCE_PERIOD {
            self.period = now / ALLOWANCE_PERIOD;
            self.rows.clear();
        }
        let (hash, rows) =
            (self.hasher.hash_one(row), self.rows.entry(node.to_owned()).or_default());
        rows.contains(&hash) || (rows.len() < MAX_ROWS_PER_NODE && rows.insert(hash))
    }
}

pub(super) async fn add(
    db: &mut Connection,
    allowance: &mut Allowance,
    node: &Member,
    revision: u32,
    time: Millis,
    uses: &[(UsageKey, u32)],
) -> Result<()> {
    let counts = |(used, _): &&(UsageKey, u32)| {
        ["ok", "handshake_timeout", NO_QKD_KEY, WRONG_QKD_KEY]
            .iter()
            .chain(&FAILURES)
            .any(|name| *name == used.outcome)
    };
    for (used, count) in uses.iter().filter(counts) {
        let label = |key| node.labels.get(key).map(String::as_str);
        let service = used.label.as_deref().or(label("service")).unwrap_or(&node.name);
        let tenant = used.tenant.as_deref().or(label("tenant")).unwrap_or(NO_TENANT);
        let known = |name: &str| algorithm::by_name(name).map_or(UNKNOWN, |one| one.name());
        let (group, signature, flags) =
            used.negotiated.as_ref().map_or(("", "", [false; 3]), |one| {
                (
                    known(&one.group),
                    known(&one.signature),
                    [one.safe_key_exchange, one.safe_authentication, one.downgrade],
                )
            });
        let (flags, now) = (flags.map(i64::from), clock::now());
        let (at, revision, [service, tenant, group, signature]) = match time - time % MINUTE {
            at if allowance.permits(&node.name, (at, revision, used), now) => {
                (at, revision, [service, tenant, group, signature])
            }
            // All nodes share these rows, so their number is bounded by the time kept.
            _ => (covering(time, time, now).0, 0, [OTHERS, OTHERS, UNKNOWN, UNKNOWN]),
        };
        execute!(
            db,
            "INSERT INTO traffic VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11) ON CONFLICT \
             (at, revision, service, tenant, outcome, key_exchange, signature, safe_key_exchange, safe_authentication, downgrade) \
             DO UPDATE SET count = traffic.count + excluded.count",
            at,
            i64::from(revision),
            sanitize(service, 253),
            sanitize(tenant, 64),
            &*used.outcome,
            group,
            signature,
            flags[0],
            flags[1],
            flags[2],
            i64::from(*count)
        );
    }
    Ok(())
}

/// The least stretch of whole minutes or hours that holds a period.
pub(super) fn covering(from: Millis, to: Millis, now: Millis) -> (Millis, Millis) {
    let unit = |time: Millis| if time < now - KEPT_BY_MINUTE { HOUR } else { MINUTE };
    (from - from % unit(from), (to + unit(to) - 1) / unit(to) * unit(to))
}

/// By service, and then tenant.
pub(super) async fn rows(db: &mut Connection, from: Millis, to: Millis) -> Result<Vec<Row>> {
    type Found = (String, String, String, String, String, i64, i64, i64, i64);
    let (from, to) = covering(from, to, clock::now());
    let found: Vec<Found> = fetch_all!(
        db,
        "SELECT service, tenant, key_exchange, signature, outcome, safe_key_exchange, safe_authentication, downgrade, \
         CAST(SUM(count) AS BIGINT) FROM traffic WHERE at >= $1 AND at < $2 GROUP BY 1, 2, 3, 4, 5, 6, 7, 8 ORDER BY 1, 2, 3, 4",
        from,
        to
    );
    let mut rows: Vec<Row> = Vec::new();
    for (
        service,
        tenant,
        key_exchange,
        signature,
        outcome,
        safe_key,
        safe_proof,
        downgrade,
        count,
    ) in found
    {
        if rows.last().is_none_or(|row| (&row.service, &row.tenant) != (&service, &tenant)) {
            rows.push(Row { service, tenant, totals: Totals::default(), negotiated: Vec::new() });
        }
        let Some(row) = rows.last_mut() else { continue };
        match row.negotiated.last_mut() {
            _ if outcome != "ok" => {}
            Some(last) if (&last.key_exchange, &last.signature) == (&key_exchange, &signature) => {
                last.connections += count
            }
            _ => row.negotiated.push(Negotiated { key_exchange, signature, connections: count }),
        }
        row.totals.add(&(outcome, safe_key, safe_proof, downgrade, count));
    }
    Ok(rows)
}

/// Sums old minutes into their hours, and drops what is past keeping.
pub(super) async fn age(db: &mut Connection, now: Millis) -> Result<()> {
    let end_report = (now - KEPT_BY_MINUTE) / HOUR * HOUR;
    execute!(
        db,
        "INSERT INTO traffic SELECT at - at % 3600000, revision, service, tenant, outcome, key_exchange, signature, \
         safe_key_exchange, safe_authentication, downgrade, CAST(SUM(count) AS BIGINT) FROM traffic \
         WHERE at < $1 AND at % 3600000 != 0 GROUP BY 1, 2, 3, 4, 5, 6, 7, 8, 9, 10 ON CONFLICT \
         (at, revision, service, tenant, outcome, key_exchange, signature, safe_key_exchange, safe_authentication, downgrade) \
         DO UPDATE SET count = traffic.count + excluded.count",
        end_report
    );
    execute!(
        db,
        "DELETE FROM traffic WHERE (at < $1 AND at % 3600000 != 0) OR at < $2",
        end_report,
        now - KEPT
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::schema;
    use super::super::store::{Store, fetch_one};
    use super::*;

    async fn empty() -> Result<(tempfile::TempDir, sqlx::Transaction<'static, sqlx::Any>, Member)> {
        let folder = tempfile::tempdir()?;
        let mut db = Store::sqlite(&folder.path().join("db")).await?.write().await?;
        schema::migrate(&mut db, schema::MIGRATIONS).await?;
        let node =
            Member { name: "db".to_owned(), labels: Default::default(), nonce: String::new() };
        Ok((folder, db, node))
    }

    fn ten_of(tenant: Option<usize>) -> (UsageKey, u32) {
        let tenant = tenant.map(|number| number.to_string());
        (UsageKey { label: None, tenant, outcome: "ok".into(), negotiated: None }, 10)
    }

    #[test]
    fn a_node_that_has_used_its_rows_up_keeps_them_and_hinders_no_other() {
        let mut allowance = Allowance::default();
        assert_eq!(
            (0..10_000).filter(|row| allowance.permits("a", row, 0)).count(),
            MAX_ROWS_PER_NODE
        );
        assert!(allowance.permits("a", 0, 0) && allowance.permits("b", 9999, 0));
        assert!(allowance.permits("a", 9999, ALLOWANCE_PERIOD));
    }

    #[tokio::test]
    async fn counts_past_the_allowance_lose_their_names_and_keep_their_time() -> Result<()> {
        let (_folder, mut db, node) = empty().await?;
        let yesterday = clock::now() - DAY;
        // Over two allowances, in case a new period begins midway.
        let uses: Vec<_> = (0..3 * MAX_ROWS_PER_NODE).map(|tenant| ten_of(Some(tenant))).collect();
        add(&mut db, &mut Allowance::default(), &node, 1, yesterday, &uses).await?;
        let rows = rows(&mut db, yesterday, yesterday + 1).await?;
        let counted: i64 = rows.iter().map(|row| row.totals.connections).sum();
        assert_eq!(usize::try_from(counted)?, 10 * uses.len());
        assert!(rows[0].tenant == OTHERS && rows.len() <= 2 * MAX_ROWS_PER_NODE + 1);
        Ok(())
    }

    #[tokio::test]
    async fn ageing_keeps_every_count_until_it_is_past_keeping() -> Result<()> {
        let ((_folder, mut db, node), uses) = (empty().await?, [ten_of(None)]);
        let (now, old) = (clock::now(), clock::now() / HOUR * HOUR - 3 * DAY);
        for time in [now - KEPT - DAY, old, old + MINUTE, old + 59 * MINUTE, now - MINUTE, now] {
            add(&mut db, &mut Allowance::default(), &node, 1, time, &uses).await?;
        }
        age(&mut db, now).await?;
        let (kept,): (i64,) = fetch_one!(db, "SELECT COUNT(*) FROM traffic");
        assert_eq!((kept, rows(&mut db, 0, now + 1).await?[0].totals.connections), (3, 50));
        assert_eq!(
            rows(&mut db, old + 30 * MINUTE, old + 31 * MINUTE).await?[0].totals.connections,
            30
        );
        Ok(())
    }
}
