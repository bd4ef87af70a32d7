//! The inventory: what scans have found, on the fleet's nodes or not.

use std::collections::BTreeMap;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_findings::{Finding, Risk, Status};
use qshield_fleet::api::TenantFindings;
use qshield_fleet::clock::{self, DAY, Millis};
use qshield_fleet::sha256;

use super::Connection;
use super::traffic::NO_TENANT;
use crate::error::refuse;

/// After it was last sent.
pub(crate) const KEPT: Millis = 90 * DAY;
pub(crate) const MAX_LISTED: i64 = 10_000;
/// For proposing flows.
const MAX_CONSIDERED: i64 = 2000;
const MAX_FINDINGS: i64 = 200_000;
const MAX_FINDING_BYTES: usize = 32 << 10;
const MAX_TENANT_ROWS: i64 = 20_000;

/// A later finding replaces an earlier one of the same thing.
/// `replaces` names a scan of files, whose earlier findings are deleted.
pub(crate) async fn insert(
    db: &mut Connection,
    findings: &[Finding],
    replaces: Option<&str>,
) -> Result<()> {
    let now = clock::now();
    if let Some(name) = replaces {
        execute!(db, "DELETE FROM findings WHERE tree = $1", sha256(name));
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
            Some(probe) => format!("{}\n{:?}", probe.server, probe.name),
            None => finding.key(),
        };
        // Tenants may use the same addresses. One with none was sent before its site was known.
        let own_id = sha256(format!("{id}\n{}", finding.tenant.as_deref().unwrap_or_default()));
        if finding.tenant.is_some() {
            execute!(db, "DELETE FROM findings WHERE id = $1", sha256(format!("{id}\n")));
        }
        execute!(
            db,
            "INSERT INTO findings VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT (id) DO UPDATE \
             SET tenant = $2, risk = $3, status = $4, seen_at = $5, sent_at = $6, body = $7 WHERE findings.seen_at <= $5",
            own_id,
            sanitize(finding.tenant.as_deref().unwrap_or(NO_TENANT), 64),
            rank(finding.risk),
            finding.status().name(),
            finding.last_seen.map_or(now, |time| time.as_millisecond().min(now)),
            now,
            body,
            tree.map(sha256).unwrap_or_default()
        );
    }
    let (count,): (i64,) = fetch_one!(db, "SELECT COUNT(*) FROM findings");
    if count > MAX_FINDINGS {
        return refuse(format!(
            "the inventory is full at {MAX_FINDINGS} findings; those not sent for 90 days leave it"
        ));
    }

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

/// The worst first.
pub(crate) async fn worst(
    db: &mut Connection,
    tenant: Option<&str>,
    limit: i64,
) -> Result<Vec<Finding>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT body FROM findings WHERE $1 = '' OR tenant = $1 ORDER BY risk DESC, seen_at DESC, id LIMIT $2",
        sanitize(tenant.unwrap_or_default(), 64),
        limit
    );
    rows.iter().map(|(body,)| Ok(serde_json::from_str(body)?)).collect()
}

/// Those on the network, the latest first.
pub(crate) async fn critical_since(
    db: &mut Connection,
    since: Millis,
) -> Result<impl Iterator<Item = Finding>> {
    let rows: Vec<(String,)> = fetch_all!(
        db,
        "SELECT body FROM findings WHERE risk = $1 AND seen_at >= $2 AND tree = '' ORDER BY seen_at DESC, id LIMIT $3",
        rank(Risk::Critical),
        since,
        MAX_CONSIDERED
    );
    Ok(rows.into_iter().filter_map(|(body,)| serde_json::from_str(&body).ok()))
}

/// Those with the most to fix first.
pub(crate) async fn by_tenant(
    db: &mut Connection,
    tenant: Option<&str>,
) -> Result<Vec<TenantFindings>> {
    let rows: Vec<(String, i64, String, i64)> = fetch_all!(
        db,
        "SELECT tenant, risk, status, COUNT(*) FROM findings WHERE $1 = '' OR tenant = $1 GROUP BY 1, 2, 3 ORDER BY 2 DESC LIMIT $2",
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
    async fn of_10_001_findings_the_least_bad_isnt_listed() -> Result<()> {
        let (_folder, mut db) = Store::temporary().await?;
        execute!(
            db,
            "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT 10001) \
         INSERT INTO findings SELECT n, '', n, '', 0, 0, json_object('connections', n), '' FROM numbers"
        );
        let listed = worst(&mut db, None, MAX_LISTED).await?;
        assert!(listed.iter().map(|one| one.network().unwrap().connections).eq((2..=10_001).rev()));
        Ok(())
    }
}
