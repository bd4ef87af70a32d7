//! What the evidence for a period says.

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::evidence::{self, Entry};
use qshield_fleet::names::describe;
use serde_json::{Value, json};

use super::history::Record;
use super::targets::{Standing, Targets};
use super::timeline::Rollout;
use super::{
    ControlPlane, alerts, audit, check_period_holds, head, refuse, sightings, telemetry, traffic,
};

const MAX_CLASSICAL: i64 = 1000;
const MAX_ROLLOUTS: usize = 5000;

impl ControlPlane {
    pub(super) async fn evidence(&self, actor: &str, from: Millis, to: Millis) -> Result<Value> {
        self.raise_alerts().await?;
        self.collect().await?;
        let latest = self.head().revision().number;
        let log = audit::excerpt(&self.store, &self.keys, from, to).await?;
        if let Some(missing) = log.timeline.first_missing(latest) {
            return refuse(format!(
                "revision {missing} was cut from the audit log, so nothing is signed; restore a backup"
            ));
        }
        let rollouts = self.records_of(&log.timeline.rollouts).await?;
        let nodes = self.nodes().await?;
        let mut db = self.store.read().await?;
        let services = traffic::rows(&mut db, from, to).await?;
        let tenants = Targets::read(&mut db).await?.standings(&services);
        let (classical, classical_count) =
            sightings::classical(&mut db, from, to, MAX_CLASSICAL).await?;
        let overflowed = sightings::overflowed(&mut db, from).await?;
        let (gaps, gap_count) = telemetry::gaps(&mut db, from, to).await?;
        let now = clock::now();
        let (counted_from, counted_to) = traffic::covering(from.max(now - traffic::KEPT), to, now);
        // An alert is as late as the report that raised it, which may be the one just asked for.
        let alerts = alerts::between(&mut db, from, counted_to).await?;
        drop(db);

        let mut exceptions: Vec<Value> = rollouts.iter().flat_map(about_rollout).collect();
        exceptions.extend(tenants.iter().flat_map(about_tenant));
        exceptions.extend(log.entries.iter().filter_map(about_finish));
        exceptions.extend(log.timeline.restores.iter().map(about_restore));
        exceptions.extend(alerts.iter().map(|alert| exception("alert", alert.message.clone())));
        exceptions.extend(nodes.iter().filter(|node| !node.current).map(|node| {
            let why =
                node.refusal.as_ref().map(|why| format!(", and refused {why}")).unwrap_or_default();
            exception(
                "node_behind",
                format!("{} wasn't on the latest revision when this was signed{why}", node.name),
            )
        }));

        let ends =
            (1..).map(|next| rollouts.iter().skip(next).find_map(|later| later.finished.clone()));
        let policies = rollouts.iter().zip(ends).map(|(rollout, replaced)| {
            let mut record = serde_json::to_value(rollout)?;
            record["replaced"] = replaced.into();
            record["enforces_quantum_safe_key_exchange"] =
                rollout.rules.policies().all(|one| one.enforces_quantum_safe_key_exchange()).into();
            record["enforces_quantum_safe_authentication"] = rollout
                .rules
                .policies()
                .all(|one| one.enforces_quantum_safe_authentication())
                .into();
            Ok(record)
        });
        let report = json!({
            "from": clock::date(from),
            "to": clock::date(to),
            "signed": clock::date(now),
            "requested_by": actor,
            "nodes": nodes.len(),
            "policies": policies.collect::<Result<Vec<_>>>()?,
            "traffic": {
                "from": clock::date(counted_from),
                "to": clock::date(counted_to.min(now)),
                "tenants": tenants,
                "services": services,
            },
            "exceptions": exceptions,
            "classical_peers": {
                "from": clock::date(from.max(now - sightings::CLASSICAL_KEPT)),
                "count": classical_count,
                "busiest": classical,
                "incomplete_nodes": overflowed,
            },
            "gaps": { "count": gap_count, "longest": gaps },
            "audit": { "entries": log.entries, "last_sequence": log.last_sequence, "last_hash": log.last_hash },
        });
        tokio::task::block_in_place(|| evidence::sign(report, &self.keys.revision))
    }

    async fn records_of(&self, rollouts: &[Rollout]) -> Result<Vec<Record>> {
        check_count(rollouts.len())?;
        let mut records = Vec::new();
        for (index, logged) in rollouts.iter().enumerate() {
            let stored = head::stored(
                &mut *self.store.read().await?,
                &self.keys,
                logged.revision.try_into()?,
            )
            .await?;
            let Some(stored) = stored.filter(|stored| logged.digest == stored.digest) else {
                return refuse(format!(
                    "revision {} is gone from the database, so nothing is signed; restore a backup",
                    logged.revision
                ));
            };
            let state = if index + 1 < rollouts.len() { "superseded" } else { "unfinished" };
            records.push(Record::new(stored.revision, logged.forced, logged.finished_at, state));
        }
        Ok(records)
    }
}

fn check_count(rollouts: usize) -> Result<()> {
    check_period_holds(rollouts, MAX_ROLLOUTS, "rollouts")
}

fn exception(kind: &str, detail: String) -> Value {
    json!({ "kind": kind, "detail": detail })
}

fn about_rollout(record: &Record) -> Vec<Value> {
    let labelled = record.rules.labelled.iter().map(|rule| (&rule.policy, describe(&rule.labels)));
    let mut found = Vec::new();
    for (policy, whom) in
        [(&record.rules.fleet, "the fleet".to_owned())].into_iter().chain(labelled)
    {
        let classical = [
            ("key exchange", policy.enforces_quantum_safe_key_exchange()),
            ("authentication", policy.enforces_quantum_safe_authentication()),
        ];
        let classical: Vec<&str> = classical
            .into_iter()
            .filter(|(_, is_enforced)| !is_enforced)
            .map(|(what, _)| what)
            .collect();
        if !classical.is_empty() {
            let (number, name, what) = (record.revision, policy.name(), classical.join(" and "));
            found.push(exception(
                "classical_permitted",
                format!(
                    "revision {number} gave {whom} policy {name}, which permits classical {what}"
                ),
            ));
        }
    }
    found
}

fn about_tenant(standing: &Standing) -> Vec<Value> {
    let measures =
        [("key exchange", &standing.key_exchange), ("authentication", &standing.authentication)];
    let missed = measures.into_iter().filter(|(_, measure)| measure.met == Some(false)).map(|(what, measure)| {
        let (tenant, share) = (&standing.tenant, measure.share.unwrap_or_default());
        exception("target_missed", format!("tenant {tenant} had quantum-safe {what} in {share}% of its traffic, against a target of {}%", measure.target))
    });
    missed.collect()
}

fn about_finish(Entry { time, action, detail, .. }: &Entry) -> Option<Value> {
    if action != "finish" || detail["unconfirmed"] == 0 {
        return None;
    }
    let names: Vec<&str> =
        detail["unconfirmed_nodes"].as_array()?.iter().filter_map(Value::as_str).collect();
    let (revision, names) = (&detail["revision"], names.join(", "));
    Some(exception("unconfirmed", format!("revision {revision} ended at {time} without {names}")))
}

fn about_restore(Entry { time, detail, .. }: &Entry) -> Value {
    let sign = match &detail["lost_revision"] {
        Value::Null => "be a restored copy, and tokens were revoked".to_owned(),
        revision => format!("lack revision {revision}"),
    };
    exception(
        "restored",
        format!(
            "at {time} the database was found to {sign}; it has also lost the audit entries and traffic since its backup"
        ),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_period_has_5000_rollouts() {
        check_count(5000).unwrap();
        let refusal = check_count(5001).unwrap_err().to_string();
        assert!(refusal.contains("over 5000 rollouts; choose a shorter one"));
    }
}
