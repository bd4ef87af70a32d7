//! A node's side of a rollout: it moves forward, and never back.

use std::sync::Arc;

use anyhow::{Result, ensure};

use crate::node::messages::Directive;
use crate::revision::{Position, Step, Verified};

/// A revision at one of its steps.
#[derive(Clone)]
pub struct StoredRevision {
    pub verified: Arc<Verified>,
    pub step: Step,
}

impl StoredRevision {
    pub fn new(verified: Arc<Verified>, step: Step) -> Self {
        Self { step: step.max(verified.revision.first_step), verified }
    }

    pub fn position(&self) -> Position {
        Position { revision: self.verified.revision.number, step: self.step }
    }

    pub fn directive(&self) -> Directive {
        Directive { position: self.position(), signed: Some(self.verified.signed.clone()) }
    }

    /// What a node that has this revision takes, when it is sent `offered`.
    pub fn followed_by(&self, offered: Self) -> Result<Self> {
        let (ours, theirs) = (&self.verified.revision, &offered.verified.revision);
        // Whoever stole the old keys may have sent it ahead of any number.
        if theirs.keys.generation > ours.keys.generation {
            return Ok(offered);
        }
        let is_later = theirs.number > ours.number
            && theirs.decided_at >= ours.decided_at
            && theirs.keys >= ours.keys;
        ensure!(
            is_later || self.verified.digest == offered.verified.digest,
            "this node has revision {}, and never goes back",
            ours.number
        );
        // A replica may be a step behind, and so may a restored database.
        let is_same_rollout = theirs.decided_at == ours.decided_at;
        let step = if is_same_rollout { offered.step.max(self.step) } else { offered.step };
        Ok(Self { step, ..offered })
    }
}
