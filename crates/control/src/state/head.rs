//! The latest revision and its step, as a replica remembers them.

use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use qshield_fleet::node::messages::FromControlPlane;
use qshield_fleet::revision::Revision;
use qshield_fleet::rollout::StoredRevision;
use qshield_fleet::rollout::planning::RolloutState;
use qshield_net::framed;
use qshield_tls::Policy;
use tokio::time::Instant;

use crate::home::keys::Keys;
use crate::store::Connection;
use crate::store::revisions::{self, HeadRow};

pub(crate) struct Head {
    pub(crate) current: StoredRevision,
    pub(crate) is_finished: bool,
    pub(crate) is_forced: bool,
    /// The number of the last request for reports.
    pub(crate) collect: u32,
    /// When this replica learnt of the step.
    pub(crate) since: Instant,
    /// The directive with its revision, encoded once for all nodes.
    pub(crate) frame: Arc<[u8]>,
}

impl Head {
    /// Reuses what it can of `known`, so that a revision is read and verified only once.
    pub(crate) async fn read(
        db: &mut Connection,
        HeadRow { rollout, digest, collect, .. }: HeadRow,
        keys: &Keys,
        known: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let (position, is_forced, is_finished) =
            (rollout.position, rollout.is_forced, rollout.finished_at.is_some());
        let known = known.filter(|known| known.current.verified.digest == digest);
        if let Some(known) = known.filter(|known| known.current.step == position.step) {
            if (known.is_finished, known.is_forced, known.collect)
                == (is_finished, is_forced, collect)
            {
                return Ok(known.clone());
            }
            let (current, since, frame) = (known.current.clone(), known.since, known.frame.clone());
            return Ok(Arc::new(Self { current, is_finished, is_forced, collect, since, frame }));
        }
        let verified = match known {
            Some(known) => known.current.verified.clone(),
            None => Arc::new(
                revisions::get(db, keys, position.revision)
                    .await?
                    .context("a revision is missing")?,
            ),
        };
        ensure!(
            position.step >= verified.revision.first_step,
            "the database has revision {} at a step that it never had; restore a backup",
            position.revision
        );
        let current = StoredRevision::new(verified, position.step);
        let frame = framed::frame(&FromControlPlane::Directive(current.directive()))?.into();
        Ok(Arc::new(Self {
            current,
            is_finished,
            is_forced,
            collect,
            since: Instant::now(),
            frame,
        }))
    }

    pub(crate) fn revision(&self) -> &Revision {
        &self.current.verified.revision
    }

    pub(crate) fn state(&self) -> RolloutState<'_> {
        RolloutState {
            revision: self.revision(),
            step: self.current.step,
            is_finished: self.is_finished,
        }
    }

    pub(crate) fn channel(&self) -> Policy {
        self.revision().channel(self.current.step)
    }
}
