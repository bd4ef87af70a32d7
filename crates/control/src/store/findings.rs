//! The inventory: what scans have found, on the fleet's nodes or not.

use std::collections::BTreeMap;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_findings::{Finding, Risk, Status};
use qshield_fleet::api::TenantFindings;
use qshield_fleet::clock::{self, DAY, Millis};
use qshield_fleet::sha256;

use super::traffic::NO_TENANT;
use super::{Connection, Page};
use crate::error::refuse;

/// After it was last sent.
const KEPT: Millis = 90 * DAY;

/// For proposing flows.
const MAX_CONSIDERED: usize = 2000;
const CONSIDERED_AT_ONCE: i64 = 64;
const MAX_FINDINGS: i64 = 200_000;
const MAX_FINDING_BYTES: usize = 32 << 10;
const MAX_TENANT_ROWS: i64 = 20_000;

/// A tenant, a risk and a status, by which findings are counted.
type Category = (String, i64, String);

/// A later finding replaces an earlier one of the same thing.
/// `replaces` names a scan of files, whose earlier findings are deleted.
pub(crate) async fn insert(
    db: &mut Connection,
    findings: &[Finding],
    replaces: Option<&str>,
) -> Result<()> {
    let now = clock::now().max(super::clock::trusted(db).await?);
    let mut changes = BTreeMap::<Category, i64>::new();
    if let Some(name) = replaces {
        let deleted: Vec<Category> = fetch_all!(
            db,
            "DELETE FROM findings WHERE tree = $1 RETURNING tenant, risk, status",
            sha256(name)
        );
        deleted.into_iter().for_each(|category| *changes.entry(category).or_default() -= 1);
    }
    for finding in findings {
        let body = serde_json::to_string(finding)?;
        let tree = finding.file().and(finding.name());
        if finding.network().is_none_or(|one| one.server.is_empty()) && tree.is_none()
            || body.len() > MAX_FINDING_BYTES
        {
            return refuse(
                "each finding needs a `server`, or a `name` if it is in a file, and may have up to 32 KiB",
            );
        }
        // A probe says how its target is now, so what an earlier one found is over.
        let id = match finding.network().filter(|one| one.is_probe()) {
            Some(probe) => probe.target(),
            None => finding.key(),
        };
        // Tenants may use the same addresses. One with none was sent before its site was known.
        let own_id = sha256(format!("{id}\n{}", finding.tenant.as_deref().unwrap_or_default()));
        let unplaced_id = finding.tenant.as_ref().map(|_| sha256(format!("{id}\n")));
        let seen_at = finding.last_seen.map_or(now, |time| time.as_millisecond().min(now));
        let deleted: Vec<Category> = fetch_all!(
            db,
            "DELETE FROM findings WHERE (id = $1 AND seen_at <= $2) OR id = $3 RETURNING tenant, risk, status",
            &own_id,
            seen_at,
            unplaced_id.unwrap_or_default()
        );
        deleted.into_iter().for_each(|category| *changes.entry(category).or_default() -= 1);
        let added: Option<Category> = fetch_optional!(
            db,
            "INSERT INTO findings VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (id) DO NOTHING \
             RETURNING tenant, risk, status",
            own_id,
            sanitize(finding.tenant.as_deref().unwrap_or(NO_TENANT), 64),
            rank(finding.risk),
            finding.status().name(),
            seen_at,
            now,
            body,
            tree.map(sha256).unwrap_or_default()
        );
        added.into_iter().for_each(|category| *changes.entry(category).or_default() += 1);
    }
    for ((tenant, risk, status), change) in changes {
        execute!(
            db,
            "INSERT INTO finding_counts VALUES ($1, $2, $3, $4) ON CONFLICT (tenant, risk, status) \
             DO UPDATE SET findings = finding_counts.findings + $4",
            tenant,
            risk,
            status,
            change
        );
    }
    execute!(db, "DELETE FROM finding_counts WHERE findings <= 0");
    let (count,): (i64,) =
        fetch_one!(db, "SELECT CAST(COALESCE(SUM(findings), 0) AS BIGINT) FROM finding_counts");
    if count > MAX_FINDINGS {
        return refuse(format!(
            "the inventory is full at {MAX_FINDINGS} findings; those not sent for 90 days leave it"
        ));
    }

    Ok(())
}

pub(super) async fn prune(db: &mut Connection, now: Millis) -> Result<()> {
    execute!(db, "DELETE FROM findings WHERE sent_at < $1", now - KEPT);

    execute!(db, "DELETE FROM finding_counts");
    execute!(
        db,
        "INSERT INTO finding_counts SELECT tenant, risk, status, COUNT(*) FROM findings GROUP BY 1, 2, 3"
    );
    Ok(())
}

/// As it is stored, so these numbers stay.
fn rank(risk: Risk) -> i64 {
    match risk {
        Risk::None => 0,
        Risk::Low => 10,
        Risk::Unknown => 20,
        Risk::Moderate => 30,
        Risk::Critical => 40,
    }
}

/// The worst first, and then the latest. `after` is empty, or a cursor from an earlier page.
pub(crate) async fn worst(
    db: &mut Connection,
    tenant: Option<&str>,
    after: &str,
    count: i64,
) -> Result<Page<Finding>> {
    macro_rules! page_where {
        ($condition:literal) => {
            concat!(
                "SELECT risk, seen_at, id, body FROM findings WHERE ", $condition,
                " AND (risk, seen_at, id) < ($2, $3, $4) ORDER BY risk DESC, seen_at DESC, id DESC LIMIT $5"
            )
        };
    }
    let tenant = sanitize(tenant.unwrap_or_default(), 64);
    // Each has its own index, which one statement for both wouldn't use.
    let statement =
        if tenant.is_empty() { page_where!("$1 = ''") } else { page_where!("tenant = $1") };
    let (risk, seen_at, id) = parse_cursor(after).unwrap_or((i64::MAX, 0, ""));
    let rows: Vec<(i64, Millis, String, String)> =
        fetch_all!(db, statement, tenant, risk, seen_at, id, count);
    let item = |(risk, seen_at, id, body): (_, _, _, String)| {
        Ok((format!("{risk}_{seen_at}_{id}"), serde_json::from_str(&body)?))
    };
    rows.into_iter().map(item).collect()
}

pub(crate) fn parse_cursor(text: &str) -> Option<(i64, Millis, &str)> {
    let (risk, rest) = text.split_once('_')?;
    let (seen_at, id) =
        rest.split_once('_').filter(|(_, id)| id.bytes().all(|byte| byte.is_ascii_hexdigit()))?;
    Some((risk.parse().ok()?, seen_at.parse().ok()?, id))
}

/// Shows `consider` those on the network, the latest first.
pub(crate) async fn critical_since(
    db: &mut Connection,
    since: Millis,
    mut consider: impl FnMut(&Finding),
) -> Result<()> {
    let (mut last, mut seen) = ((Millis::MAX, String::new()), 0);
    while seen < MAX_CONSIDERED {
        let rows: Vec<(Millis, String, String)> = fetch_all!(
            db,
            "SELECT seen_at, id, body FROM findings WHERE risk = $1 AND seen_at >= $2 AND tree = '' \
             AND (risk, seen_at, id) < ($1, $3, $4) ORDER BY risk DESC, seen_at DESC, id DESC LIMIT $5",
            rank(Risk::Critical),
            since,
            last.0,
            &last.1,
            CONSIDERED_AT_ONCE
        );
        if rows.is_empty() {
            break;
        }
        for (seen_at, id, body) in rows.into_iter().take(MAX_CONSIDERED - seen) {
            serde_json::from_str(&body).iter().for_each(&mut consider);
            (last, seen) = ((seen_at, id), seen + 1);
        }
    }
    Ok(())
}

/// Those with the most to fix first.
pub(crate) async fn by_tenant(
    db: &mut Connection,
    tenant: Option<&str>,
) -> Result<Vec<TenantFindings>> {
    let rows: Vec<(String, i64, String, i64)> = fetch_all!(
        db,
        "SELECT tenant, risk, status, findings FROM finding_counts WHERE $1 = '' OR tenant = $1 ORDER BY 2 DESC LIMIT $2",
        sanitize(tenant.unwrap_or_default(), 64),
        MAX_TENANT_ROWS
    );
    let mut tenants = BTreeMap::<String, TenantFindings>::new();
    for (tenant, risk, status, count) in rows {
        let one = tenants
            .entry(tenant.clone())
            .or_insert(TenantFindings { tenant, ..TenantFindings::default() });
        one.findings += count;
        one.critical += if risk == rank(Risk::Critical) { count } else { 0 };
        *match Status::ALL.into_iter().find(|known| known.name() == status) {
            Some(Status::QuantumSafe) => &mut one.quantum_safe,
            Some(Status::Classical) => &mut one.classical,
            Some(Status::Cleartext) => &mut one.cleartext,
            Some(Status::Unknown) | None => &mut one.unknown,
        } += count;
    }
    let mut tenants: Vec<TenantFindings> = tenants.into_values().collect();
    tenants.sort_by_key(|one| std::cmp::Reverse((one.critical, one.cleartext + one.classical)));
    Ok(tenants)
}

#[cfg(test)]
mod tests {

    use super::super::Store;
    use super::*;

    #[tokio::test]
    async fn pages_give_each_finding_once_the_worst_first() -> Result<()> {
        let (_folder, mut db) = Store::temporary().await?;
        execute!(
            db,
            "WITH RECURSIVE numbers(n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM numbers LIMIT 200) \
             INSERT INTO findings SELECT n, 't' || (n % 2), n / 50, '', n / 10, 0, json_object('connections', n), '' FROM numbers"
        );
        for (tenant, step) in [(None, 1), (Some("t1"), 2)] {
            let mut listed: Page<Finding> = Vec::new();
            loop {
                let page =
                    worst(&mut db, tenant, listed.last().map_or("", |last| &last.0), 7).await?;
                if page.is_empty() {
                    break;
                }
                listed.extend(page);
            }
            assert!(
                listed
                    .iter()
                    .map(|(_, one)| one.network().unwrap().connections)
                    .eq((100..300).rev().step_by(step))
            );
        }
        Ok(())
    }
}
