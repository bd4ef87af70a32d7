//! The revisions, as people read them.

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::revision::{Position, Revision};
use qshield_fleet::rules::Rules;
use serde::Serialize;

use super::store::fetch_all;
use super::{ControlPlane, head};

#[derive(Serialize)]
pub(super) struct Record {
    pub(super) revision: u32,
    pub(super) time: String,
    pub(super) actor: String,
    pub(super) action: String,
    pub(super) summary: String,
    /// `finished`, `superseded`, or the step that it is at.
    pub(super) state: &'static str,
    pub(super) now: bool,
    pub(super) forced: bool,
    pub(super) finished: Option<String>,
    pub(super) elapsed_ms: Option<Millis>,
    pub(super) rules: Rules,
}

impl Record {
    /// `unfinished` is its state if it has no end.
    pub(super) fn new(
        revision: Revision,
        forced: bool,
        finished_at: Option<Millis>,
        unfinished: &'static str,
    ) -> Self {
        Self {
            revision: revision.number,
            time: clock::date(revision.issued_at),
            state: finished_at.map_or(unfinished, |_| "finished"),
            actor: revision.actor,
            action: revision.action,
            summary: revision.summary,
            now: revision.at_once,
            forced,
            finished: finished_at.map(clock::date),
            elapsed_ms: finished_at.map(|end| end - revision.issued_at),
            // The summary names those that changed, and all of them would swell each record.
            rules: Rules { flows: Vec::new(), ..revision.rules },
        }
    }
}

/// Up to `limit` revisions below `before`, newest first. With `only_rollouts`, those that set rules.
pub(super) async fn list(
    plane: &ControlPlane,
    before: i64,
    limit: i64,
    only_rollouts: bool,
) -> Result<Vec<Record>> {
    // A removal carries on the rollout that it interrupts.
    let rows: Vec<(i64, i64, i64, Option<Millis>)> = fetch_all!(
        plane.store.read().await?,
        "SELECT position, (SELECT MAX(revision) FROM progress), forced, \
         (SELECT MIN(later.finished_at) FROM progress AS later JOIN revisions AS same ON same.number = later.revision \
          WHERE same.rollout = revisions.rollout AND same.number >= revisions.number) \
         FROM progress JOIN revisions ON number = revision \
         WHERE revision < $1 AND (number = rollout OR $2 = 0) ORDER BY revision DESC LIMIT $3",
        before,
        i64::from(only_rollouts),
        limit
    );
    let mut records = Vec::new();
    for (rank, latest, forced, finished_at) in rows {
        let Some(position) = Position::of_rank(rank) else { continue };
        // A connection for each, so that a rollout can get in between.
        let stored =
            head::stored(&mut *plane.store.read().await?, &plane.keys, position.revision).await?;
        let state =
            if i64::from(position.revision) < latest { "superseded" } else { position.step.name() };
        records.extend(
            stored.map(|stored| Record::new(stored.revision, forced != 0, finished_at, state)),
        );
    }
    Ok(records)
}
