//! Issuing revisions, and moving them from step to step.

use anyhow::Result;
use qshield_fleet::clock::{self, Millis, SECOND};
use qshield_fleet::revision::{Position, Revision, Signed, Step};
use qshield_fleet::rules::{Rules, first_policy};
use qshield_net::framed;
use serde_json::{Value, json};
use tracing::info;

use super::head::Head;
use super::nodes::Facts;
use super::planning::{self, ChangeInfo, RolloutState};
use super::progress::stragglers;
use super::store::{Connection, execute, fetch_one, for_holders};
use super::{ControlPlane, Keys, audit, refuse};

/// A forced rollout goes on once no node has confirmed, or none of the rest was seen, for this long.
const FORCED_TIMEOUT: Millis = 3 * SECOND;
const MAX_OPEN_ROLLOUTS: usize = 8;

/// Which nodes a new revision waits for.
pub(super) enum Wait {
    All,
    These(Vec<String>),
    AsBefore,
}

#[derive(Clone, Copy, Default)]
pub(super) struct RolloutOptions {
    pub(super) now: bool,
    pub(super) force: bool,
    /// Goes on even if known peers would be refused.
    pub(super) cut_off: bool,
}

impl Head {
    pub(super) fn state(&self) -> RolloutState<'_> {
        RolloutState { revision: self.revision(), step: self.step, is_finished: self.is_finished }
    }
}

pub(super) async fn found_fleet(db: &mut Connection, keys: &Keys) -> Result<()> {
    execute!(db, "INSERT INTO fleet VALUES ($1, 0)", keys.fingerprint());
    let (rules, now) = (Rules::of(first_policy()?), clock::now());
    let (roots, summary) = (keys.root_digests(&rules.algorithms()), rules.describe());
    let first = planning::first(
        rules,
        roots,
        ChangeInfo { actor: audit::SELF, action: "create", summary, now },
    );
    store(db, keys, first, false, json!({})).await?;
    execute!(db, "UPDATE progress SET finished_at = $1", now);
    Ok(())
}

impl ControlPlane {
    pub(super) fn next_rollout(
        &self,
        head: &Head,
        rules: Rules,
        change: ChangeInfo<'_>,
        options: RolloutOptions,
    ) -> Result<Revision> {
        let roots = self.keys.root_digests(&rules.algorithms());
        let next = head.state().changed(rules, roots, options.now, change);
        if next.from.len() > MAX_OPEN_ROLLOUTS && !options.now {
            return refuse(format!(
                "{MAX_OPEN_ROLLOUTS} rollouts are unfinished; let the last finish, or use --force on it, or --now"
            ));
        }
        Ok(next)
    }

    pub(super) async fn roll_out(
        &self,
        db: &mut Connection,
        next: Revision,
        known: &[Facts],
        options: RolloutOptions,
        mut detail: Value,
    ) -> Result<()> {
        // At once, even a node whose policy stays must end the drains that it has begun.
        let affected =
            known.iter().filter(|node| options.now || next.affects(&node.name, &node.labels));
        let wait = Wait::These(affected.map(|node| node.node_id.clone()).collect());
        (detail["now"], detail["force"]) = (options.now.into(), options.force.into());
        self.issue(db, next, wait, options.force, detail).await
    }

    pub(super) async fn force_if_asked(
        &self,
        db: &mut Connection,
        head: &Head,
        actor: &str,
        options: RolloutOptions,
    ) -> Result<()> {
        if options.force && !head.is_finished && !head.is_forced {
            let number = head.revision().number;
            execute!(db, "UPDATE progress SET forced = 1 WHERE revision = $1", i64::from(number));
            audit::append(db, &self.keys, actor, "force", json!({ "revision": number })).await?;
        }
        Ok(())
    }

    pub(super) async fn issue(
        &self,
        db: &mut Connection,
        next: Revision,
        wait: Wait,
        forced: bool,
        detail: Value,
    ) -> Result<()> {
        match wait {
            Wait::All => drop(execute!(db, "UPDATE nodes SET awaited = 1")),
            Wait::These(node_ids) => {
                execute!(db, "UPDATE nodes SET awaited = 0");
                for_holders(
                    db,
                    "UPDATE nodes SET awaited = 1 WHERE holder IN",
                    (&[], &[]),
                    &node_ids,
                )
                .await?;
            }
            Wait::AsBefore => {}
        }
        info!("revision {} by {}: {}", next.number, next.actor, next.summary);
        store(db, &self.keys, next, forced, detail).await?;
        self.advance(db).await
    }

    /// Takes every step that the confirmations allow. A node that has never run holds up nothing.
    pub(super) async fn advance(&self, db: &mut Connection) -> Result<()> {
        loop {
            let (rank, forced, moved_at, steps, finished_at): (
                i64,
                i64,
                Millis,
                String,
                Option<Millis>,
            ) = fetch_one!(
                db,
                "SELECT position, forced, moved_at, steps, finished_at FROM progress ORDER BY revision DESC LIMIT 1"
            );
            let Some(position) = Position::of_rank(rank).filter(|_| finished_at.is_none()) else {
                return Ok(());
            };
            let now = clock::now();
            let (behind, awaited, lately_seen): (i64, i64, i64) = fetch_one!(
                db,
                "SELECT COUNT(*), COUNT(CASE WHEN awaited = 1 THEN 1 END), \
                 COUNT(CASE WHEN awaited = 1 AND (replica IS NOT NULL OR seen_at > $1) THEN 1 END) \
                 FROM nodes WHERE awaited > 0 AND position > 0 AND position < $2",
                now - FORCED_TIMEOUT,
                rank
            );
            if awaited > 0 {
                // Nodes need time to find a replica that has just started.
                let is_settled = now - self.started_at >= 2 * FORCED_TIMEOUT;
                if !(forced != 0
                    && is_settled
                    && (lately_seen == 0 || now - moved_at >= FORCED_TIMEOUT))
                {
                    return Ok(());
                }
                execute!(
                    db,
                    "UPDATE nodes SET awaited = 2 WHERE awaited = 1 AND position > 0 AND position < $1",
                    rank
                );
            }

            let mut steps: Vec<(Step, Millis)> = serde_json::from_str(&steps)?;
            steps.push((position.step, now));
            let next = position.step.next().map(|step| Position { step, ..position });
            execute!(
                db,
                "UPDATE progress SET position = $1, moved_at = $2, steps = $3, finished_at = $4 WHERE revision = $5",
                next.unwrap_or(position).rank(),
                now,
                serde_json::to_string(&steps)?,
                next.is_none().then_some(now),
                i64::from(position.revision)
            );
            if next.is_none() {
                let skipped: Vec<String> =
                    stragglers(db, position).await?.into_iter().map(|node| node.name).collect();
                let detail = json!({ "revision": position.revision, "unconfirmed": behind, "unconfirmed_nodes": skipped });
                audit::append(db, &self.keys, audit::SELF, "finish", detail).await?;
            }
        }
    }
}

/// A node sends it back when it attaches, beside its name and labels.
fn check_size(signed: &Signed) -> Result<()> {
    if serde_json::to_string(signed)?.len() > framed::MAX_BYTES / 2 {
        return refuse(
            "the revision would be over the limit of 2 MiB; a removed node stays in it for 38 days",
        );
    }
    Ok(())
}

async fn store(
    db: &mut Connection,
    keys: &Keys,
    revision: Revision,
    forced: bool,
    mut detail: Value,
) -> Result<()> {
    let verified = tokio::task::block_in_place(|| revision.sign(&keys.revision))?;
    let (revision, signed) = (&verified.revision, &verified.signed);
    check_size(signed)?;
    let number = i64::from(revision.number);
    execute!(
        db,
        "INSERT INTO revisions VALUES ($1, $2, $3, $4, $5, $6)",
        number,
        i64::from(revision.rollout),
        revision.issued_at,
        &verified.digest,
        &signed.body,
        &signed.signature
    );
    let position = Position { revision: revision.number, step: revision.first_step };
    execute!(
        db,
        "INSERT INTO progress VALUES ($1, $2, $3, $4, '[]', NULL)",
        number,
        position.rank(),
        i64::from(forced),
        clock::now()
    );
    detail["revision"] = revision.number.into();
    detail["rollout"] = revision.rollout.into();
    detail["summary"] = revision.summary.as_str().into();
    detail["digest"] = verified.digest.as_str().into();
    audit::append(db, keys, &revision.actor, &revision.action, detail).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_has_2_mib() {
        let of_size = |bytes: usize| {
            let body = "a".repeat(bytes - r#"{"body":"","signature":""}"#.len());
            check_size(&Signed { body, signature: String::new() })
        };
        of_size(2 << 20).unwrap();
        assert!(of_size((2 << 20) + 1).unwrap_err().to_string().contains("the limit of 2 MiB"));
    }
}
