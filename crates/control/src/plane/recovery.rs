//! Taking up what a database has forgotten, from the revisions that others still hold.
//!
//! What counts is signed or was seen by this replica, so no edit of the database takes a decision back.

use std::sync::Arc;

use anyhow::{Result, ensure};
use qshield_fleet::node::messages::Directive;
use qshield_fleet::revision::{Step, Verified};
use qshield_fleet::{clock, sha256};
use serde_json::json;
use tracing::warn;

use super::head::Head;
use super::planning::{ChangeInfo, RolloutState};
use super::rollout::Wait;
use super::store::Connection;
use super::{ControlPlane, audit, nodes, refusal};

/// Who holds a revision.
#[derive(Clone, Copy)]
pub(super) enum RevisionSource<'a> {
    /// Its word for the step counts too.
    Replica,
    /// It mustn't be able to hurry a rollout.
    Node(&'a str),
}

impl Head {
    pub(super) fn takes_back(
        &self,
        held: &Verified,
        step: Step,
        source: RevisionSource<'_>,
    ) -> bool {
        let is_step_behind = matches!(source, RevisionSource::Replica)
            && self.revision().decided_at == held.revision.decided_at
            && self.step < step;
        let is_same = self.verified.digest == held.digest;
        is_step_behind || !(is_same || self.state().covers(&held.revision, clock::now()))
    }
}

impl ControlPlane {
    pub(super) async fn hear_of(
        &self,
        held: Option<Directive>,
        source: RevisionSource<'_>,
    ) -> Result<()> {
        let Some(Directive { position, signed: Some(signed) }) = held else { return Ok(()) };
        let head = self.head();
        let held = if sha256(&signed.body) == head.verified.digest {
            head.verified.clone()
        } else {
            let verified = signed.verify(self.keys.revision.public_key().as_bytes());
            Arc::new(verified.map_err(|why| {
                refusal(format!("refused the revision that {source} holds: {why:#}"))
            })?)
        };
        if head.takes_back(&held, position.step, source) {
            let mut tx = self.store.write().await?;
            let head = self.head_to_build_on(&mut tx).await?;
            self.take_up(&mut tx, head, &held, position.step, source).await?;
            tx.commit().await?;
            self.refresh().await?;
        }
        Ok(())
    }

    /// The database's head, mended first if it is behind this replica's. `db` must be a writer's.
    pub(super) async fn head_to_build_on(&self, db: &mut Connection) -> Result<Arc<Head>> {
        let (known, stored) = (self.head(), self.read_head(db).await?);
        self.take_up(db, stored, &known.verified, known.step, RevisionSource::Replica).await
    }

    async fn take_up(
        &self,
        db: &mut Connection,
        head: Arc<Head>,
        lost: &Verified,
        step: Step,
        source: RevisionSource<'_>,
    ) -> Result<Arc<Head>> {
        if !head.takes_back(lost, step, source) {
            return Ok(head);
        }
        let was = &lost.revision;
        let summary = format!(
            "took up revision {} ({}: {}) from {source}",
            was.number, was.actor, was.summary
        );
        let change = ChangeInfo {
            actor: audit::SELF,
            action: "recover",
            summary: qshield_base::text::sanitize(&summary, 500),
            now: clock::now(),
        };
        let held =
            RolloutState { revision: was, step: step.max(was.first_step), is_finished: false };
        let next = head.state().merged(held, change);
        let number = next.number;

        for node_id in
            was.removed.keys().filter(|node_id| !head.revision().removed.contains_key(*node_id))
        {
            nodes::forget(db, node_id).await?;
        }
        if matches!(source, RevisionSource::Node(_)) {
            // This replica didn't have the revision either, so its list of revoked tokens is as old.
            self.revocations.revoke_all(db, &self.keys).await?;
        }
        // With no later step to hold back, it waits for no node that is away.
        let forced = head.is_forced || next.first_step == Step::Require;
        let detail = json!({ "lost_revision": was.number, "lost_rules": was.rules.describe() });
        self.issue(db, next, Wait::All, forced, detail).await?;
        // A planted row or a trigger could keep the old head on top.
        let mended = self.read_head(db).await?;
        ensure!(
            !mended.takes_back(lost, step, source),
            "the database was changed so that it hides revision {}; restore a backup",
            was.number
        );
        warn!("the database is behind, as after a restore; revision {number} {summary}");
        Ok(mended)
    }
}

impl std::fmt::Display for RevisionSource<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::Replica => "this replica",
            Self::Node(name) => name,
        })
    }
}
