//! Which rollouts a period had, read from the audit log, which unlike the tables can't be edited.

use qshield_fleet::clock::Millis;
use qshield_fleet::evidence::Entry;
use serde_json::Value;

use crate::state::revocations::RESTORE;

#[derive(Default)]
pub(crate) struct Timeline {
    /// Those in force at any time in the period, oldest first. One holds until a later one finishes.
    pub(crate) rollouts: Vec<LoggedRollout>,
    /// Those since the period began, since even a later one may have lost a part of it.
    pub(crate) restores: Vec<Entry>,
    last_revision: u64,
    /// The first revision that the log passes over, with no restore to account for it.
    skipped: Option<u64>,
    /// The rollout that the entries so far have come to.
    present: Value,
}

pub(crate) struct LoggedRollout {
    id: Value,
    pub(crate) revision: u64,
    pub(crate) digest: Value,
    pub(crate) forced: bool,
    pub(crate) finished_at: Option<Millis>,
}

impl Timeline {
    /// The first revision up to `latest` that was cut from the log. The chain alone can't show a
    /// cut, since new entries follow whatever is left.
    pub(crate) fn first_missing(&self, latest: u32) -> Option<u64> {
        self.skipped.or((self.last_revision < latest.into()).then_some(self.last_revision + 1))
    }

    /// Takes every entry of the log in turn, those outside the period too.
    pub(crate) fn follow(&mut self, entry: &Entry, at: Millis, from: Millis, to: Millis) {
        if entry.detail["digest"].is_string() {
            return self.follow_revision(entry, at, from, to);
        } else if entry.action == RESTORE {
            return self.restores.extend((at >= from).then(|| entry.clone()));
        }
        let Some(last) = self.rollouts.last_mut().filter(|last| last.id == self.present) else {
            return;
        };
        match entry.action.as_str() {
            "force" => last.forced = true,
            "finish" => {
                last.finished_at.get_or_insert(at);
                if at <= from {
                    self.rollouts.drain(..self.rollouts.len() - 1);
                }
            }
            _ => {}
        }
    }

    fn follow_revision(&mut self, entry: &Entry, at: Millis, from: Millis, to: Millis) {
        let Entry { action, detail, .. } = entry;
        let revision = detail["revision"].as_u64().unwrap_or_default();
        let expected = std::mem::replace(&mut self.last_revision, revision) + 1;
        if action == "recover" {
            self.restores.extend((at >= from).then(|| entry.clone()));
        } else if revision != expected {
            self.skipped.get_or_insert(expected);
        }
        if detail["rollout"] != self.present {
            self.present = detail["rollout"].clone();
            self.rollouts.extend((at <= to).then(|| LoggedRollout {
                id: self.present.clone(),
                revision,
                digest: detail["digest"].clone(),
                forced: detail["force"] == true,
                finished_at: (action == "create").then_some(at),
            }));
        }
    }
}
