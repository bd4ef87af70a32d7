//! Issuing revisions, and moving them from step to step. The decisions are in `qshield_fleet::rollout`.

pub(crate) mod progress;
pub(crate) mod recovery;

use anyhow::{Result, ensure};
use qshield_base::distinct;
use qshield_fleet::clock;
use qshield_fleet::keys::{KeyState, Phase};
use qshield_fleet::node::NodeRecord;
use qshield_fleet::revision::{Revision, Signed};
use qshield_fleet::rollout::planning::{self, ChangeInfo};
use qshield_fleet::rollout::preview::some_of;
use qshield_fleet::rollout::{REPLICA_ABSENCE, Rollout, has_settled};
use qshield_fleet::rules::{Rules, first_policy};
use qshield_net::framed;
use qshield_pki::Certificate;
use serde_json::{Value, json};
use tracing::info;

use crate::error::refuse;
use crate::home::keys::{Keys, algorithm_of, digest};
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::nodes::Absence;
use crate::store::{
    Connection, audit, dropped_replicas, key_sets, participants, replicas, revisions,
};

const MAX_OPEN_ROLLOUTS: usize = 8;
/// A node sends its revision back when it attaches, in one message with its name and labels.
pub(crate) const MAX_REVISION_BYTES: usize = framed::MAX_BYTES / 2;
/// A change of keys may take this much more, so that a full revision can't prevent one.
const RESERVE_BYTES: usize = framed::MAX_BYTES / 4;
pub(crate) const ADD_ROOT: &str = "add-root";
pub(crate) const ROTATE: &str = "rotate-keys";

#[derive(Clone, Copy, Default)]
pub(crate) struct RolloutOptions {
    pub(crate) now: bool,
    pub(crate) force: bool,
    /// Goes on even if known peers would be refused.
    pub(crate) cut_off: bool,
}

pub(crate) async fn create_fleet(db: &mut Connection, keys: &Keys) -> Result<()> {
    replicas::create_fleet(db, &keys.fingerprint()).await?;
    let (rules, now) = (Rules::of(first_policy()?), clock::now());
    let (roots, summary) = (keys.newest.root_digests(&rules.algorithms()), rules.describe());
    let mut first = planning::first(
        rules,
        roots,
        ChangeInfo { actor: audit::SELF, action: "create", summary, now },
    );
    // The database was lost, and the nodes will bring back how far a rotation had come.
    first.keys = KeyState { generation: keys.generation(), phase: Phase::Trust };
    let rollout = Rollout { finished_at: Some(now), ..Rollout::new(first.start(), false, now) };
    sign_and_store(db, keys, first, rollout, json!({})).await
}

pub(crate) fn next_rollout(
    plane: &ControlPlane,
    head: &Head,
    rules: Rules,
    change: ChangeInfo<'_>,
    options: RolloutOptions,
) -> Result<Revision> {
    let roots = plane.keys().newest.root_digests(&rules.algorithms());
    let next = head.state().changed(rules, roots, options.now, change);
    if next.from.len() > MAX_OPEN_ROLLOUTS && !options.now {
        return refuse(format!(
            "{MAX_OPEN_ROLLOUTS} rollouts are unfinished; let the last finish, or use --force on it, or --now"
        ));
    }
    Ok(next)
}

pub(crate) async fn roll_out(
    plane: &ControlPlane,
    db: &mut Connection,
    next: Revision,
    known: &[NodeRecord],
    options: RolloutOptions,
    mut detail: Value,
) -> Result<()> {
    // With `now`, even a node whose policy stays must end the drains that it has begun.
    let affected =
        known.iter().filter(|node| options.now || next.affects(&node.name, &node.labels));
    let awaited = Vec::from_iter(affected.map(|node| node.node_id.clone()));
    participants::set(db, Some(&awaited)).await?;
    (detail["now"], detail["force"]) = (options.now.into(), options.force.into());
    issue(plane, db, next, options.force, detail).await
}

pub(crate) async fn force_if_asked(
    plane: &ControlPlane,
    db: &mut Connection,
    head: &Head,
    actor: &str,
    options: RolloutOptions,
) -> Result<()> {
    if options.force && !head.is_finished && !head.is_forced {
        let number = head.revision().number;
        revisions::force(db, number).await?;
        audit::append(db, &plane.keys(), actor, "force", json!({ "revision": number })).await?;
    }
    Ok(())
}

/// It waits for the nodes that [`participants::set`] last named.
pub(crate) async fn issue(
    plane: &ControlPlane,
    db: &mut Connection,
    next: Revision,
    is_forced: bool,
    detail: Value,
) -> Result<()> {
    issue_under(plane, &plane.keys(), db, next, is_forced, detail).await
}

/// The same with keys that this replica takes up only once `db` is committed.
pub(crate) async fn issue_under(
    plane: &ControlPlane,
    keys: &Keys,
    db: &mut Connection,
    mut next: Revision,
    is_forced: bool,
    detail: Value,
) -> Result<()> {
    next.forget_old_removals(plane.clock.at_least());
    info!("revision {} by {}: {} {}", next.number, next.actor, next.action, next.summary);
    let rollout = Rollout::new(next.start(), is_forced, clock::now());
    sign_and_store(db, keys, next, rollout, detail).await?;
    advance_under(plane, keys, db).await
}

/// Takes every step that the confirmations allow.
pub(crate) async fn advance(plane: &ControlPlane, db: &mut Connection) -> Result<()> {
    advance_under(plane, &plane.keys(), db).await
}

async fn advance_under(plane: &ControlPlane, keys: &Keys, db: &mut Connection) -> Result<()> {
    let mut rollout = revisions::head(db).await?.rollout;
    if rollout.finished_at.is_some() {
        return Ok(());
    }
    loop {
        let now = clock::now();
        if has_settled(plane.ready_at(), now) {
            let absence = Absence { since: now - REPLICA_ABSENCE, own_replica: &plane.replica };
            participants::skip_unconfirmed(db, rollout.position, Some(absence)).await?;
        }
        let mut nodes = participants::groups(db).await?;
        let Some(end) = rollout.advance(&mut nodes, plane.ready_at(), now) else { return Ok(()) };
        if end.skipped_nodes {
            participants::skip_unconfirmed(db, end.position, None).await?;
        }
        revisions::update(db, &rollout).await?;
        if rollout.finished_at.is_some() {
            let names = Vec::from_iter(
                participants::pending(db, end.position).await?.into_iter().map(|node| node.name),
            );
            let mut detail = json!({ "revision": end.position.revision, "unconfirmed": end.unconfirmed, "unconfirmed_nodes": names });
            let dropped = dropped_replicas::still_valid(db, now).await?;
            if !dropped.is_empty() {
                detail["dropped_replicas"] = dropped.into();
            }
            return audit::append(db, keys, audit::SELF, "finish", detail).await;
        }
    }
}

async fn sign_and_store(
    db: &mut Connection,
    keys: &Keys,
    mut revision: Revision,
    rollout: Rollout,
    mut detail: Value,
) -> Result<()> {
    ensure!(
        revision.keys.generation == keys.generation(),
        "the database is from before the last key rotation; restore a later backup"
    );
    if keys.previous.is_none() {
        revision.keys.phase = Phase::Done;
    }
    if keys.generation() > 1 {
        keep_to_trusted_cas(keys, &mut revision);
    }
    key_sets::store(db, keys).await?;
    let verified = tokio::task::block_in_place(|| revision.sign(&keys.newest.revision))?;
    check_size(&verified.signed, &verified.revision.action)?;
    // Nodes get their time to confirm from when it is signed.
    revisions::insert(db, &verified, &Rollout { moved_at: clock::now(), ..rollout }).await?;
    let revision = &verified.revision;
    detail["revision"] = revision.number.into();
    detail["rollout"] = revision.rollout.into();
    detail["summary"] = revision.summary.as_str().into();
    detail["digest"] = verified.digest.as_str().into();
    audit::append(db, keys, &revision.actor, &revision.action, detail).await
}

/// Each algorithm that it has, from each generation that its phase trusts.
fn keep_to_trusted_cas(keys: &Keys, revision: &mut Revision) {
    let held = [&keys.newest].into_iter().chain(&keys.previous).flat_map(|one| &one.node_cas);
    let listed = held.filter(|ca| revision.roots.contains(&digest(ca))).map(algorithm_of);
    let algorithms = distinct(
        listed.chain(revision.from.iter().chain([&revision.rules]).flat_map(Rules::algorithms)),
    );
    let trusted = keys.trusted(revision.keys);
    revision.roots = trusted.clone().flat_map(|one| one.root_digests(&algorithms)).collect();
    let cas = Vec::from_iter(
        trusted.flat_map(|one| &one.node_cas).map(|ca| ca.certificate().issuer_id()),
    );
    revision.chains.retain(|pem| {
        Certificate::parse_all(pem.as_bytes())
            .is_ok_and(|chain| cas.contains(&chain[0].issuer_id()))
    });
}

fn check_size(signed: &Signed, action: &str) -> Result<()> {
    let reserve = if [ADD_ROOT, ROTATE].contains(&action) { RESERVE_BYTES } else { 0 };
    if serde_json::to_string(signed)?.len() > MAX_REVISION_BYTES + reserve {
        return refuse(
            "the revision would be over the limit of 2 MiB; a removed node stays in it for 38 days. If a thief filled it, `qshield control rotate-keys --stolen` makes room",
        );
    }
    Ok(())
}

/// For whoever issues a revision.
pub(crate) async fn dropped_note(db: &mut Connection) -> Result<Option<String>> {
    let dropped = dropped_replicas::still_valid(db, clock::now()).await?;
    let names = Vec::from_iter(dropped.iter().map(String::as_str));
    Ok((!names.is_empty()).then(|| {
        format!("these replicas have vanished, and any that is only cut off keeps its old revision until its certificate expires: {}", some_of(&names))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_revision_has_2_mib() {
        let of_size = |bytes: usize| {
            let body = "a".repeat(bytes - r#"{"body":"","signature":""}"#.len());
            check_size(&Signed { body, signature: String::new() }, "apply")
        };
        of_size(2 << 20).unwrap();
        assert!(of_size((2 << 20) + 1).unwrap_err().to_string().contains("the limit of 2 MiB"));
    }
}
