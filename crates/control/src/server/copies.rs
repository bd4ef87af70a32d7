//! Finding the nodes that several processes run as, such as on copies of one home or one virtual machine.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use qshield_fleet::clock::{self, Millis, SECOND};
use serde_json::json;
use tokio::time::sleep;
use tracing::warn;

use super::sessions::{SessionState, Sessions};
use crate::state::ControlPlane;
use crate::state::failure_log::FailureLog;
use crate::store::audit;
use crate::store::earlier_sessions::{self, EarlierSession};

const INTERVAL: Duration = Duration::from_millis(500);
/// How long a copy counts after its last answer. One that runs reconnects sooner.
const KEPT: Millis = 10 * SECOND;
/// A session whose replica says nothing of it for this long has died with that replica.
const UNCLAIMED: Millis = 2 * SECOND;

pub(crate) async fn run(plane: Arc<ControlPlane>, sessions: Arc<Sessions>) {
    let mut failures = FailureLog::new("look for copies of nodes");
    loop {
        sleep(INTERVAL).await;
        plane.ready().await;
        failures.note(check(&plane, &sessions).await);
    }
}

async fn check(plane: &ControlPlane, sessions: &Sessions) -> Result<()> {
    let (all, now) = (earlier_sessions::list(&mut *plane.store.read().await?).await?, clock::now());
    let mut open = Vec::new();
    for one in all.iter().filter(|one| one.replica == plane.replica) {
        let Some(session) = one.node_id.parse().ok().and_then(|id| sessions.find(id, one.session))
        else {
            continue;
        };
        let state = if one.latest_source.is_some() {
            SessionState::Superseded
        } else {
            SessionState::Orphaned
        };
        session.state.send_if_modified(|old| {
            *old != SessionState::Evicted && std::mem::replace(old, state) != state
        });
        let answers = state == SessionState::Superseded
            && session.has_answered.swap(false, Ordering::Relaxed);
        if answers || !one.has_answered {
            open.push((one, answers));
        }
    }
    // After an outage, the copies first get their time to come back.
    let has_expired = |one: &&EarlierSession| match one.has_answered {
        true => plane.ready_at() < now - KEPT && (now - one.seen_at).abs() > KEPT,
        false => (now - one.seen_at).abs() > UNCLAIMED,
    };
    if open.is_empty() && !all.iter().any(|one| has_expired(&one)) {
        return Ok(());
    }
    let mut known: HashSet<_> =
        all.iter().filter(|one| one.has_answered).map(|one| &one.name).collect();
    let mut tx = plane.store.write().await?;
    for (one, answers) in open {
        earlier_sessions::note_open(&mut tx, one, answers, now).await?;
        if answers && known.insert(&one.name) {
            let sources =
                BTreeSet::from_iter(one.latest_source.iter().chain([&one.source]).cloned());
            warn!("{}: {}", one.name, earlier_sessions::describe_conflict(&sources));
            let detail = json!({ "name": one.name, "addresses": sources });
            audit::append(&mut tx, &plane.keys(), audit::SELF, "conflict", detail).await?;
        }
    }
    for one in all.iter().filter(has_expired) {
        earlier_sessions::delete(&mut tx, one).await?;
    }
    tx.commit().await
}
