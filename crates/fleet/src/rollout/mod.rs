//! A rollout's state machine. The control plane stores its state, and passes in the time.
//!
//! [`planning`] makes the next revision, [`validation`] and [`preview`] check it, [`Rollout::advance`]
//! moves it through its steps, and [`StoredRevision::followed_by`] is a node's side.

mod node;
pub mod planning;
pub mod preview;
#[cfg(test)]
mod simulation;
pub mod validation;

use std::time::Duration;

pub use self::node::StoredRevision;
use crate::clock::{Millis, SECOND};
use crate::revision::{Position, Step};

pub const MAX_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(7 * 24);
pub const MAX_EXPIRED_GRACE: Duration = Duration::from_hours(30 * 24);
pub const MAX_REPLICA_CERTIFICATE_LIFETIME: Duration = Duration::from_hours(24);
pub const MAX_REPLICA_EXPIRED_GRACE: Duration = Duration::from_hours(24);
/// Any rollout goes on without a replica that hasn't been heard for this long. One that runs reconnects sooner.
pub const REPLICA_ABSENCE: Millis = 5 * SECOND;
/// A forced rollout goes on once no node has confirmed, or none of the rest was seen, for this long.
const FORCE_TIMEOUT: Millis = 3 * SECOND;

/// How far the latest revision has come.
#[derive(Clone, Debug)]
pub struct Rollout {
    pub position: Position,
    pub is_forced: bool,
    /// When the step began, or a node last confirmed it.
    pub moved_at: Millis,
    /// The steps that are over, and when each ended.
    pub steps: Vec<(Step, Millis)>,
    pub finished_at: Option<Millis>,
}

/// A node's part in the latest revision. The database stores these numbers.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Participation {
    Unaffected = 0,
    Awaited = 1,
    /// A forced rollout went on without it.
    Skipped = 2,
}

/// Nodes that are in the same state, so that a large fleet is a few rows.
#[derive(Clone, Debug)]
pub struct NodeGroup {
    pub count: i64,
    /// Absent for nodes that have never run. No rollout waits for those.
    pub confirmed: Option<Position>,
    pub participation: Participation,
    pub is_attached: bool,
    /// The latest among them.
    pub last_seen: Option<Millis>,
}

/// A step that has just ended.
pub struct StepEnd {
    pub position: Position,
    /// Whether the awaited nodes that hadn't confirmed it are now [`Participation::Skipped`].
    pub skipped_nodes: bool,
    pub unconfirmed: i64,
}

impl Rollout {
    pub fn new(position: Position, is_forced: bool, now: Millis) -> Self {
        Self { position, is_forced, moved_at: now, steps: Vec::new(), finished_at: None }
    }

    /// Ends the present step if it can. `started_at` is when the calling replica started.
    pub fn advance(
        &mut self,
        nodes: &mut [NodeGroup],
        started_at: Millis,
        now: Millis,
    ) -> Option<StepEnd> {
        if self.finished_at.is_some() {
            return None;
        }
        let position = self.position;
        let (affected, confirmed) = self.count(nodes);
        let awaited = Vec::from_iter(nodes.iter_mut().filter(|group| {
            group.participation == Participation::Awaited
                && group.confirmed.is_some_and(|confirmed| confirmed < position)
        }));
        let skipped_nodes = !awaited.is_empty();
        if skipped_nodes {
            let may_confirm = awaited
                .iter()
                .any(|group| group.is_attached || group.last_seen > Some(now - FORCE_TIMEOUT));

            let has_stalled = !may_confirm || now - self.moved_at >= FORCE_TIMEOUT;
            if !(self.is_forced && has_settled(started_at, now) && has_stalled) {
                return None;
            }
            awaited.into_iter().for_each(|group| group.participation = Participation::Skipped);
        }
        self.moved_at = now;
        self.steps.push((position.step, now));
        match position.step.next() {
            Some(step) => self.position.step = step,
            None => self.finished_at = Some(now),
        }
        Some(StepEnd { position, skipped_nodes, unconfirmed: affected - confirmed })
    }

    /// How many running nodes the revision affects, and how many of those have confirmed the step.
    pub fn count(&self, nodes: &[NodeGroup]) -> (i64, i64) {
        let affected = nodes.iter().filter(|group| {
            group.participation != Participation::Unaffected && group.confirmed.is_some()
        });
        let confirmed = affected.clone().filter(|group| group.confirmed >= Some(self.position));
        (affected.map(|group| group.count).sum(), confirmed.map(|group| group.count).sum())
    }
}

/// Whether nodes have had the time to find a control plane that started at `started_at`.
pub fn has_settled(started_at: Millis, now: Millis) -> bool {
    now - started_at >= 2 * FORCE_TIMEOUT
}
