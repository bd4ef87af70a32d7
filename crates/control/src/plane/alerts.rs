//! Noticing that a rollout has made things worse for a service, or that QKD keys are short.

use std::collections::BTreeMap;

use anyhow::Result;
use qshield_fleet::clock::{self, HOUR, MINUTE, Millis};
use qshield_fleet::node::usage::UsageKey;
use serde::Serialize;
use serde_json::json;
use tracing::warn;

use super::store::{Connection, execute, fetch_all, fetch_one};
use super::traffic::{NO_QKD_KEY, Totals, WRONG_QKD_KEY};
use super::{ControlPlane, audit};

/// The hour after a rollout began is compared with the hour before.
const WINDOW: Millis = HOUR;
const LEAST_COUNT: i64 = 5;
/// For one rollout. More would say no more.
const MAX_ALERTS: i64 = 1000;

#[derive(Serialize)]
pub(super) struct Alert {
    pub(super) time: String,
    pub(super) revision: i64,
    pub(super) service: String,
    pub(super) kind: String,
    pub(super) message: String,
}

/// Each is how many there were, and out of how many attempts.
fn has_jumped(before: (i64, i64), after: (i64, i64)) -> bool {
    let share = |(count, attempts): (i64, i64)| count as f64 / attempts.max(1) as f64;
    let (was, is) = (share(before), share(after));
    after.0 >= LEAST_COUNT && (is >= 2.0 * was + 0.01 || is >= was + 0.25)
}

pub(super) async fn between(db: &mut Connection, from: Millis, to: Millis) -> Result<Vec<Alert>> {
    let rows: Vec<(Millis, i64, String, String, String)> = fetch_all!(
        db,
        "SELECT at, rollout, service, kind, message FROM alerts WHERE at >= $1 AND at <= $2 ORDER BY at DESC, service LIMIT 10000",
        from,
        to
    );
    let alert = |(at, revision, service, kind, message)| Alert {
        time: clock::date(at),
        revision,
        service,
        kind,
        message,
    };
    Ok(rows.into_iter().map(alert).collect())
}

/// At most one for each node and hour under each revision, however many links it has.
pub(super) async fn about_qkd(
    db: &mut Connection,
    node: &str,
    revision: u32,
    time: Millis,
    uses: &[(UsageKey, u32)],
) -> Result<()> {
    for (kind, trouble) in [
        (NO_QKD_KEY, "could get no QKD key"),
        (WRONG_QKD_KEY, "got a QKD key that its other end didn't"),
    ] {
        if !uses.iter().any(|(used, _)| used.outcome == kind) {
            continue;
        }
        let message = format!("a link at {node} {trouble}; `qshield qkd status` there says more");
        let added = execute!(
            db,
            "INSERT INTO alerts VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT DO NOTHING",
            i64::from(revision),
            node,
            kind,
            time,
            &message,
            time / HOUR
        );
        if added > 0 {
            warn!("alert: {message}");
        }
    }
    Ok(())
}

impl ControlPlane {
    /// Each is raised once, by whichever replica sees it first.
    pub(super) async fn raise_alerts(&self) -> Result<()> {
        let (head, now) = (self.head(), clock::now());
        let (rollout, began) = (i64::from(head.revision().rollout), head.revision().decided_at);
        if now - began > WINDOW {
            return Ok(());
        }
        let mut db = self.store.read().await?;
        let rows: Vec<(String, i64, String, i64, i64)> = fetch_all!(
            db,
            "SELECT service, revision, outcome, downgrade, CAST(SUM(count) AS BIGINT) FROM traffic WHERE at >= $1 GROUP BY 1, 2, 3, 4",
            began - WINDOW - MINUTE
        );
        let raised: Vec<(String, String)> = fetch_all!(
            db,
            "SELECT service, kind FROM alerts WHERE rollout = $1 AND period = 0",
            rollout
        );
        drop(db);
        let mut services = BTreeMap::<String, [Totals; 2]>::new();
        for (service, revision, outcome, downgrade, count) in rows {
            services.entry(service).or_default()[usize::from(revision >= rollout)]
                .add(&(outcome, 0, 0, downgrade, count));
        }

        type Count = fn(&Totals) -> i64;
        let kinds: [(&str, Count); 3] = [
            ("failures", |all| all.failures),
            ("timeouts", |all| all.timeouts),
            ("downgrades", |all| all.downgrades),
        ];
        for ((service, totals), (kind, count)) in
            services.iter().flat_map(|service| kinds.map(|kind| (service, kind)))
        {
            let [before, after] =
                totals.map(|all| (count(&all), all.connections + all.failures + all.timeouts));
            if !has_jumped(before, after)
                || raised.iter().any(|old| (&old.0, old.1.as_str()) == (service, kind))
            {
                continue;
            }
            let message = format!(
                "{kind} at {service} jumped after revision {rollout}: {} of {} handshakes, from {} of {} before",
                after.0, after.1, before.0, before.1
            );
            let mut tx = self.store.write().await?;
            let (so_far,): (i64,) = fetch_one!(
                tx,
                "SELECT COUNT(*) FROM alerts WHERE rollout = $1 AND period = 0",
                rollout
            );
            if so_far >= MAX_ALERTS {
                break;
            }
            if execute!(
                tx,
                "INSERT INTO alerts VALUES ($1, $2, $3, $4, $5, 0) ON CONFLICT DO NOTHING",
                rollout,
                service,
                kind,
                now,
                &message
            ) > 0
            {
                audit::append(
                    &mut tx,
                    &self.keys,
                    audit::SELF,
                    "alert",
                    json!({ "message": message }),
                )
                .await?;
                tx.commit().await?;
                warn!("alert: {message}; `qshield control rollback` undoes it");
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jump_is_more_than_a_few_and_well_above_what_was_usual() {
        for (before, after, expected) in [
            ((0, 0), (5, 5), true),
            ((0, 1000), (4, 4), false),
            ((0, 1000), (5, 1000), false),
            ((0, 1000), (10, 1000), true),
            ((100, 1000), (150, 1000), false),
            ((100, 1000), (220, 1000), true),
            ((600, 1000), (900, 1000), true),
            ((1000, 1000), (50, 50), false),
        ] {
            assert_eq!(has_jumped(before, after), expected, "{before:?} to {after:?}");
        }
    }
}
