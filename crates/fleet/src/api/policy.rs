//! Previews, rollouts and their history.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::clock::{self, Millis};
use crate::names::Labels;
use crate::revision::{Revision, Step};
use crate::rules::{EndedRule, Rules};

/// For a preview or an apply.
#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ChangeRequest {
    /// A built-in policy's name, or a whole policy.
    pub policy: Value,
    #[serde(default)]
    pub labels: Labels,
    #[serde(default)]
    pub keep_label_rules: bool,
    #[serde(default)]
    pub now: bool,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub cut_off: bool,
    pub since: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RollbackRequest {
    pub to: Option<u32>,
    #[serde(default)]
    pub now: bool,
    #[serde(default)]
    pub force: bool,
    #[serde(default)]
    pub cut_off: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Applied {
    /// False if the fleet had these policies already.
    pub changed: bool,
    pub revision: u32,
    pub rollout: u32,
    pub policy: String,
    pub previous_policy: String,
    pub ended_label_rules: Vec<EndedRule>,
    /// What the preview may have missed at particular nodes.
    pub unseen: Vec<String>,
    /// The revision that a rollback went back to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<u32>,
}

#[derive(Debug, Default, Deserialize, Serialize)]
pub struct Preview {
    pub policy: String,
    pub since: String,
    pub affected_nodes: usize,
    pub ended_label_rules: Vec<EndedRule>,
    /// Any of these makes `apply` refuse.
    pub nodes: Vec<Problem>,
    pub clients: Vec<AffectedPeer>,
    pub already_refused: Vec<AffectedPeer>,
    /// Outside servers that nodes dial. Only their choice was seen, and they may have another.
    pub servers: Vec<AffectedPeer>,
    pub admitted_clients: usize,
    pub unseen: Vec<String>,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct AffectedPeer {
    pub peer: String,
    pub node: String,
    pub listener: String,
    pub sni: Option<String>,
    pub groups: Vec<String>,
    pub connections: i64,
    pub last_seen: String,
    pub reason: String,
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Problem {
    /// Absent if it is the fleet's as a whole.
    pub node: Option<String>,
    pub reason: String,
}

#[derive(Deserialize, Serialize)]
pub struct Progress {
    pub revision: u32,
    pub rollout: u32,
    pub policy: String,
    pub step: Step,
    pub finished: bool,
    pub forced: bool,
    pub nodes: i64,
    pub confirmed: i64,
    pub waiting: Vec<PendingNode>,
    pub elapsed_ms: Millis,
    pub steps: Vec<StepTime>,
}

#[derive(Deserialize, Serialize)]
pub struct PendingNode {
    pub name: String,
    pub online: bool,
    pub refusal: Option<String>,
    /// Says so if several processes use its identity.
    pub conflict: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct StepTime {
    pub step: Step,
    pub elapsed_ms: Millis,
}

#[derive(Deserialize, Serialize)]
pub struct History {
    pub revisions: Vec<RevisionRecord>,
}

#[derive(Deserialize, Serialize)]
pub struct RevisionRecord {
    pub revision: u32,
    pub time: String,
    pub actor: String,
    pub action: String,
    pub summary: String,
    /// `finished`, `superseded`, or the step that it is at.
    pub state: String,
    pub now: bool,
    pub forced: bool,
    pub finished: Option<String>,
    pub elapsed_ms: Option<Millis>,
    pub rules: Rules,
}

impl RevisionRecord {
    /// `unfinished` is its state if it has no end.
    pub fn new(
        revision: Revision,
        forced: bool,
        finished_at: Option<Millis>,
        unfinished: &'static str,
    ) -> Self {
        Self {
            revision: revision.number,
            time: clock::date(revision.issued_at),
            state: finished_at.map_or(unfinished, |_| "finished").to_owned(),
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
