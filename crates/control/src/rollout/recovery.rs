//! Recovering revisions that a restored database has lost, from the replicas and nodes that hold them.
//!
//! Only what is signed, or was seen by this replica, counts. So no edit of the database undoes a decision.

use std::sync::Arc;

use anyhow::{Result, ensure};
use qshield_fleet::node::messages::Directive;
use qshield_fleet::revision::{Step, Verified};
use qshield_fleet::rollout::planning::{ChangeInfo, RolloutState};
use qshield_fleet::{clock, sha256};
use serde_json::json;
use tracing::warn;

use super::issue;
use crate::error::refusal;
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::{Connection, audit, join_tokens, nodes, participants};

/// No fleet gets this far. A stolen revision key could go on to the end, and leave no room for a rotation.
const MAX_RECOVERED_NUMBER: u32 = 1_000_000_000;
const MAX_RECOVERED_TIME: clock::Millis = 1 << 62;

/// Who holds a revision.
#[derive(Clone, Copy)]
pub(crate) enum RevisionSource<'a> {
    /// It is also believed about the step.
    Replica,
    /// It isn't believed about the step, or it could rush a rollout.
    Node(&'a str),
}

impl Head {
    fn is_behind(
        &self,
        held: &Verified,
        step: Step,
        source: RevisionSource<'_>,
        plane: &ControlPlane,
    ) -> bool {
        let is_step_behind = matches!(source, RevisionSource::Replica)
            && self.revision().decided_at == held.revision.decided_at
            && self.current.step < step;
        let is_same = self.current.verified.digest == held.digest;
        is_step_behind || !(is_same || self.state().covers(&held.revision, plane.clock.at_least()))
    }
}

/// Tells this replica's sessions of whatever the database has that is new.
pub(crate) async fn refresh(plane: &ControlPlane) -> Result<()> {
    let _turn = plane.refreshing.lock().await;
    let old = plane.head();
    let mut new = plane.read_head(&mut *plane.store.read().await?).await?;
    if Arc::ptr_eq(&old, &new) {
        return Ok(());
    } else if new.is_behind(&old.current.verified, old.current.step, RevisionSource::Replica, plane)
    {
        let mut tx = plane.store.write().await?;
        new = head_to_build_on(plane, &mut tx).await?;
        tx.commit().await?;
    }
    if new.revision().keys != old.revision().keys {
        plane.publish_keys(new.revision().keys).await;
    }
    plane.head.send_replace(new);
    Ok(())
}

pub(crate) async fn hear_of(
    plane: &ControlPlane,
    held: Option<Directive>,
    source: RevisionSource<'_>,
) -> Result<()> {
    let Some(Directive { position, signed: Some(signed) }) = held else { return Ok(()) };
    let head = plane.head();
    let held =
        if sha256(&signed.body) == head.current.verified.digest {
            head.current.verified.clone()
        } else {
            let verified = signed.verify(&plane.keys().revision_keys());
            Arc::new(verified.map_err(|why| {
                refusal(format!("refused the revision that {source} holds: {why:#}"))
            })?)
        };
    // This replica may have new keys, and not yet the first revision under them.
    let is_replaced = held.revision.keys.generation < plane.keys().generation();
    let leaves_room = matches!(source, RevisionSource::Replica)
        || (held.revision.number <= MAX_RECOVERED_NUMBER
            && held.revision.decided_at <= MAX_RECOVERED_TIME);
    if !is_replaced && leaves_room && head.is_behind(&held, position.step, source, plane) {
        let mut tx = plane.store.write().await?;
        let head = head_to_build_on(plane, &mut tx).await?;
        recover(plane, &mut tx, head, &held, position.step, source).await?;
        tx.commit().await?;
        refresh(plane).await?;
    }
    Ok(())
}

/// The database's head, repaired first if it is behind this replica's. `db` must be a writer's.
pub(crate) async fn head_to_build_on(
    plane: &ControlPlane,
    db: &mut Connection,
) -> Result<Arc<Head>> {
    let (known, stored) = (plane.head(), plane.read_head(db).await?);
    recover(plane, db, stored, &known.current.verified, known.current.step, RevisionSource::Replica)
        .await
}

async fn recover(
    plane: &ControlPlane,
    db: &mut Connection,
    head: Arc<Head>,
    lost: &Verified,
    step: Step,
    source: RevisionSource<'_>,
) -> Result<Arc<Head>> {
    if !head.is_behind(lost, step, source, plane) {
        return Ok(head);
    }
    let was = &lost.revision;
    let summary =
        format!("took up revision {} ({}: {}) from {source}", was.number, was.actor, was.summary);
    let change = ChangeInfo {
        actor: audit::SELF,
        action: "recover",
        summary: qshield_base::text::sanitize(&summary, 500),
        now: clock::now(),
    };
    let held = RolloutState { revision: was, step: step.max(was.first_step), is_finished: false };
    let next = head.state().merged(held, change);
    let number = next.number;

    // A revision can list 48,000 removals, and each would search the tables while writers wait.
    let revocable = nodes::revocable_ids(db).await?;
    let missed = was.removed.keys().filter(|id| !head.revision().removed.contains_key(*id));
    for id in missed.filter(|id| revocable.contains(*id)) {
        nodes::delete_revoked(db, id).await?;
        join_tokens::close(db, id).await?;
    }
    if matches!(source, RevisionSource::Node(_)) {
        // This replica didn't have the revision either, so its list of revoked tokens is as old.
        plane.revocations.revoke_all(db, &plane.keys()).await?;
    }
    // With no later step to hold back, it waits for no node that is away.
    let forced = head.is_forced || next.first_step == Step::Require;
    let detail = json!({ "lost_revision": was.number, "lost_rules": was.rules.describe() });
    participants::set(db, None).await?;
    issue(plane, db, next, forced, detail).await?;
    // A planted row or a trigger could keep the old head on top.
    let repaired = plane.read_head(db).await?;
    ensure!(
        !repaired.is_behind(lost, step, source, plane),
        "the database was changed so that it hides revision {}; restore a backup",
        was.number
    );
    warn!("the database is behind, as after a restore; revision {number} {summary}");
    Ok(repaired)
}

impl std::fmt::Display for RevisionSource<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Replica => "this replica",
            Self::Node(name) => name,
        })
    }
}
