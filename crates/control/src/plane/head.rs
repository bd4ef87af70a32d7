//! The latest revision and its step, as the database has them and as a replica remembers them.

use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_fleet::node::messages::{Directive, FromControlPlane};
use qshield_fleet::revision::{Position, Revision, Signed, Step, Verified};
use qshield_net::framed;
use qshield_tls::Policy;
use tokio::time::Instant;

use super::recovery::RevisionSource;
use super::store::{Connection, fetch_one, fetch_optional};
use super::{ControlPlane, Keys};

pub(super) struct Head {
    pub(super) verified: Arc<Verified>,
    pub(super) step: Step,
    pub(super) is_finished: bool,
    pub(super) is_forced: bool,
    pub(super) collect: u32,
    /// When this replica learnt of the step.
    pub(super) since: Instant,
    /// The directive with its revision, encoded once for all nodes.
    pub(super) frame: Arc<[u8]>,
}

impl Head {
    /// `known` spares reading and verifying a revision twice.
    pub(super) async fn read(
        db: &mut Connection,
        keys: &Keys,
        known: Option<&Arc<Self>>,
    ) -> Result<Arc<Self>> {
        let (rank, digest, forced, finished_at, collect): (i64, String, i64, Option<i64>, i64) = fetch_one!(
            db,
            "SELECT position, digest, forced, finished_at, collect FROM progress \
             JOIN revisions ON number = revision CROSS JOIN fleet ORDER BY revision DESC LIMIT 1"
        );
        let position = Position::of_rank(rank).context("the database has a damaged revision")?;
        let (is_finished, is_forced, collect) =
            (finished_at.is_some(), forced != 0, u32::try_from(collect)?);
        let known = known.filter(|known| known.verified.digest == digest);
        let (verified, since, frame) = match known {
            Some(known) if known.step == position.step => {
                if (known.is_finished, known.is_forced, known.collect)
                    == (is_finished, is_forced, collect)
                {
                    return Ok(known.clone());
                }
                (known.verified.clone(), known.since, known.frame.clone())
            }
            _ => {
                let verified = match known {
                    Some(known) => known.verified.clone(),
                    None => Arc::new(
                        stored(db, keys, position.revision)
                            .await?
                            .context("a revision is missing")?,
                    ),
                };
                anyhow::ensure!(
                    position.step >= verified.revision.first_step,
                    "the database has revision {} at a step that it never had; restore a backup",
                    position.revision
                );
                let directive = Directive { position, signed: Some(verified.signed.clone()) };
                (
                    verified,
                    Instant::now(),
                    framed::frame(&FromControlPlane::Directive(directive))?.into(),
                )
            }
        };
        Ok(Arc::new(Self {
            verified,
            step: position.step,
            is_finished,
            is_forced,
            collect,
            since,
            frame,
        }))
    }

    pub(super) fn revision(&self) -> &Revision {
        &self.verified.revision
    }

    pub(super) fn position(&self) -> Position {
        Position { revision: self.revision().number, step: self.step }
    }

    pub(super) fn channel(&self) -> Policy {
        self.revision().channel(self.step)
    }

    pub(super) fn directive(&self) -> Directive {
        Directive { position: self.position(), signed: Some(self.verified.signed.clone()) }
    }
}

/// Whoever can write to the database still can't make a revision.
pub(super) async fn stored(
    db: &mut Connection,
    keys: &Keys,
    number: u32,
) -> Result<Option<Verified>> {
    let row: Option<(String, String)> = fetch_optional!(
        db,
        "SELECT body, signature FROM revisions WHERE number = $1",
        i64::from(number)
    );
    let verify = |(body, signature)| {
        let verified = Signed { body, signature }.verify(keys.revision.public_key().as_bytes())?;
        anyhow::ensure!(verified.revision.number == number, "it is signed under another number");
        Ok(verified)
    };
    row.map(verify)
        .transpose()
        .with_context(|| format!("revision {number} in the database is unsound; restore a backup"))
}

impl ControlPlane {
    pub(super) async fn read_head(&self, db: &mut Connection) -> Result<Arc<Head>> {
        Head::read(db, &self.keys, Some(&self.head())).await
    }

    /// Tells this replica's sessions of whatever the database has that is new.
    pub(super) async fn refresh(&self) -> Result<()> {
        let _turn = self.refreshing.lock().await;
        let old = self.head();
        let mut new = self.read_head(&mut *self.store.read().await?).await?;
        if Arc::ptr_eq(&old, &new) {
            return Ok(());
        } else if new.takes_back(&old.verified, old.step, RevisionSource::Replica) {
            let mut tx = self.store.write().await?;
            new = self.head_to_build_on(&mut tx).await?;
            tx.commit().await?;
        }
        self.head.send_replace(new);
        Ok(())
    }
}
