//! How far the latest rollout has come, and which nodes it waits for.

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::revision::{Position, Step};
use serde::Serialize;

use super::store::{Connection, fetch_all, fetch_one};
use super::{ControlPlane, nodes};

const MAX_NAMED: i64 = 1000;

#[derive(Serialize)]
pub(super) struct Progress {
    pub(super) revision: u32,
    pub(super) rollout: u32,
    pub(super) policy: String,
    pub(super) step: Step,
    pub(super) finished: bool,
    pub(super) forced: bool,
    pub(super) nodes: i64,
    pub(super) confirmed: i64,
    pub(super) waiting: Vec<Straggler>,
    pub(super) elapsed_ms: Millis,
    pub(super) steps: Vec<StepTime>,
}

#[derive(Serialize)]
pub(super) struct Straggler {
    pub(super) name: String,
    pub(super) online: bool,
    pub(super) refusal: Option<String>,
}

#[derive(Serialize)]
pub(super) struct StepTime {
    pub(super) step: Step,
    pub(super) elapsed_ms: Millis,
}

impl ControlPlane {
    pub(super) async fn progress(&self) -> Result<Progress> {
        // So that the step and the counts are of one moment.
        let mut tx = self.store.write().await?;
        let head = self.read_head(&mut tx).await?;
        let (revision, position) = (head.revision(), head.position());
        let (steps, finished_at): (String, Option<Millis>) = fetch_one!(
            tx,
            "SELECT steps, finished_at FROM progress WHERE revision = $1",
            i64::from(revision.number)
        );
        let (nodes, confirmed): (i64, i64) = fetch_one!(
            tx,
            "SELECT COUNT(*), COUNT(CASE WHEN position >= $1 THEN 1 END) FROM nodes WHERE awaited > 0 AND position > 0",
            position.rank()
        );
        let mut began = revision.issued_at;
        let steps = serde_json::from_str::<Vec<(Step, Millis)>>(&steps)?.into_iter();
        let steps = steps
            .map(|(step, end)| StepTime {
                step,
                elapsed_ms: end - std::mem::replace(&mut began, end),
            })
            .collect();
        Ok(Progress {
            revision: revision.number,
            rollout: revision.rollout,
            policy: revision.rules.describe(),
            step: head.step,
            finished: head.is_finished,
            forced: head.is_forced,
            waiting: stragglers(&mut tx, position).await?,
            elapsed_ms: finished_at.unwrap_or_else(clock::now) - revision.issued_at,
            nodes,
            confirmed,
            steps,
        })
    }
}

/// Those that refused come first.
pub(super) async fn stragglers(db: &mut Connection, position: Position) -> Result<Vec<Straggler>> {
    let rows: Vec<(String, i64, i64, String)> = fetch_all!(
        db,
        "SELECT name, COALESCE(replicas.seen_at, 0), refused_revision, refusal FROM nodes LEFT JOIN replicas ON id = replica \
         WHERE awaited > 0 AND position > 0 AND position < $1 ORDER BY refused_revision DESC, name LIMIT $2",
        position.rank(),
        MAX_NAMED
    );
    let straggler = |(name, replica_seen, refused, why): (String, Millis, i64, String)| Straggler {
        name,
        online: replica_seen > nodes::alive_since(),
        refusal: (refused == i64::from(position.revision)).then_some(why),
    };
    Ok(rows.into_iter().map(straggler).collect())
}
