//! Which revision a rollback goes back to.

use anyhow::Result;
use qshield_fleet::revision::Revision;

use crate::error::refusal;
use crate::rollout::recovery::refresh;
use crate::state::ControlPlane;
use crate::store::revisions;

pub(super) const ROLLBACK: &str = "rollback";
const ADVICE: &str = "give --to with a revision from `qshield control history`";

/// Revision `to`, or else the one before the latest change that hasn't been rolled back.
pub(crate) async fn rollback_target(plane: &ControlPlane, to: Option<u32>) -> Result<Revision> {
    // The database's own head could be an old one, with another `earlier`.
    refresh(plane).await?;
    if let Some(number) = to {
        return stored_revision(plane, number).await;
    }
    let head = plane.head();
    // Repeating a rollback that is waiting for a node, as with --force, goes no further back.
    let mut waiting = Some(head.revision().rollout)
        .filter(|_| !head.is_finished && !head.revision().from.is_empty());
    let mut present = head.revision().clone();
    loop {
        let mut earlier = revision_before(plane, &present).await?;
        let change = stored_revision(plane, earlier.number + 1).await?;
        if change.action != ROLLBACK {
            return Ok(earlier);
        }
        // Go on from the revision that the rollback went back to.
        while !earlier.rules.has_policies_of(&present.rules) {
            earlier = revision_before(plane, &earlier).await?;
        }
        if waiting.take() == Some(change.number) {
            return Ok(earlier);
        }
        present = earlier;
    }
}

/// The last with other policies. Its number is lower, so every walk ends.
async fn revision_before(plane: &ControlPlane, revision: &Revision) -> Result<Revision> {
    let number = revision.earlier.filter(|number| *number < revision.number);
    let number = number.ok_or_else(|| refusal(format!("no earlier policy is known; {ADVICE}")))?;
    stored_revision(plane, number).await
}

async fn stored_revision(plane: &ControlPlane, number: u32) -> Result<Revision> {
    let found = revisions::get(&mut *plane.store.read().await?, &plane.keys(), number).await?;
    let found = found.map(|found| found.revision);
    found.ok_or_else(|| refusal(format!("there is no revision {number}; {ADVICE}")))
}
