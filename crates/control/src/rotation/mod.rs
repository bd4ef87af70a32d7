//! Rotating the fleet's keys. Each phase is a revision, and the command asks for the next once nodes have confirmed it.

pub(crate) mod chains;

use anyhow::{Context, Result};
use qshield_fleet::api::{KeyStatus, KeysChanged, RotateRequest};
use qshield_fleet::clock;
use qshield_fleet::keys::{KeyState, Phase};
use qshield_fleet::node::usage::ObservedPeer;
use qshield_fleet::revision::Revision;
use qshield_fleet::rollout::planning::ChangeInfo;
use qshield_fleet::rollout::preview::some_of;
use serde_json::{Value, json};
use tokio::task::block_in_place;

use crate::error::{refusal, refuse};
use crate::home::keys::Keys;
use crate::home::shared_keys;
use crate::rollout::recovery::{head_to_build_on, refresh};
use crate::rollout::{
    ADD_ROOT, MAX_REVISION_BYTES, ROTATE, RolloutOptions, force_if_asked, issue_under,
};
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::state::key_changes::encrypt_for;
use crate::store::{
    self, Connection, current_tokens, key_sets, nodes, participants, peers, revocations,
    standby_keys,
};
use crate::telemetry::collect::collect;

/// What a revision keeps after a theft. A rollout has its rules twice, and must still fit.
const KEPT_AFTER_THEFT_BYTES: usize = MAX_REVISION_BYTES * 2 / 5;

pub(crate) async fn status(plane: &ControlPlane) -> Result<KeyStatus> {
    refresh(plane).await?;
    let (head, keys) = (plane.head(), plane.keys());
    Ok(KeyStatus {
        generation: head.revision().keys.generation,
        phase: head.revision().keys.phase,
        root_key: keys.set.as_ref().map(|set| set.root.id()),
        unready_nodes: standby_keys::unknown(&mut *plane.store.read().await?).await?,
        chains: chains::records(head.revision()),
    })
}

/// The key set is taken from this replica's folder, and never from the caller, who may have stolen the keys.
pub(crate) async fn add_root(plane: &ControlPlane, actor: &str) -> Result<KeysChanged> {
    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    if plane.keys().set.is_some() {
        return refuse(
            "the fleet has a root key already; `qshield control rotate-keys --new-root-key` replaces it",
        );
    }
    let keys = prepared(plane, 1)?;
    let root = keys.set.as_ref().context("no key set")?.root.id();
    let next = head.state().continued(change(actor, ADD_ROOT, format!("the root key {root}")));
    // On its own it has no later step to hold back, so it waits for no node that is away.
    let changed = send_to_all(
        plane,
        &keys,
        &mut tx,
        next,
        head.is_finished || head.is_forced,
        json!({ "root_key": root }),
    )
    .await?;
    plane.switch_keys(keys, tx.commit()).await?;
    refresh(plane).await.map(|()| changed)
}

pub(crate) async fn rotate(
    plane: &ControlPlane,
    actor: &str,
    request: &RotateRequest,
) -> Result<KeysChanged> {
    let wanted = KeyState { generation: request.generation, phase: request.phase };
    // Before the writers' lock is taken, since keys may be slow to unlock.
    let new_keys = (wanted.generation > plane.keys().generation())
        .then(|| prepared(plane, wanted.generation))
        .transpose()?;
    let public_nodes =
        if new_keys.is_some() { nodes_with_outside_clients(plane).await? } else { Vec::new() };
    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let (present, old_keys) = (head.revision().keys, plane.keys());
    if wanted <= present {
        force_if_asked(
            plane,
            &mut tx,
            &head,
            actor,
            RolloutOptions { force: request.force, ..Default::default() },
        )
        .await?;
        tx.commit().await?;
        return Ok(KeysChanged { revision: head.revision().number, ..Default::default() });
    }
    check_is_next(&head, wanted)?;
    let mut notes = Vec::new();
    if let Some(new_keys) = &new_keys {
        notes = hand_over(plane, &mut tx, &old_keys, new_keys).await?;
    } else if wanted.phase == Phase::Reissue && !request.cut_off {
        chains::check_carried_over(head.revision(), &old_keys)?;
    }
    if !public_nodes.is_empty() {
        let names = some_of(&Vec::from_iter(public_nodes.iter().map(String::as_str)));
        notes.push(format!(
            "clients outside the fleet have used these nodes, and need the new node-ca.crt: {names}"
        ));
    }
    let summary = format!("generation {}: {}", wanted.generation, wanted.phase.describe());
    let mut next =
        Revision { keys: wanted, ..head.state().continued(change(actor, ROTATE, summary)) };
    if new_keys.as_ref().is_some_and(Keys::follows_theft) {
        let dropped = next.trim_to(KEPT_AFTER_THEFT_BYTES)?;
        notes.extend(
            dropped
                .iter()
                .map(|part| format!("the revision was nearly full, so this dropped {part}")),
        );
    }
    // A removal is dated ahead to outlast certificates from a clock that was ahead. Those end with their CAs.
    match wanted.phase {
        Phase::Trust => store::clock::forget_issues(&mut tx).await?,
        Phase::Reissue => {}
        Phase::Done => {
            let latest = plane.clock.present().max(store::clock::latest_issue(&mut tx).await?);
            next.removed.values_mut().for_each(|time| *time = latest.min(*time));
        }
    }
    let detail = json!({ "generation": wanted.generation, "phase": wanted.phase, "notes": notes });
    let changed = send_to_all(
        plane,
        new_keys.as_ref().unwrap_or(&old_keys),
        &mut tx,
        next,
        request.force,
        detail,
    )
    .await?;
    match new_keys {
        Some(keys) => plane.switch_keys(keys, tx.commit()).await?,
        None => tx.commit().await?,
    }
    refresh(plane).await?;
    plane.save_revocations().await;
    if let Err(cause) = share(plane).await {
        notes.push(format!("the Secret still has the last phase's files: {cause:#}"));
    }
    Ok(KeysChanged { notes, has_outside_clients: !public_nodes.is_empty(), ..changed })
}

/// Those that have lately shown the fleet's certificates to a client that isn't a node.
async fn nodes_with_outside_clients(plane: &ControlPlane) -> Result<Vec<String>> {
    collect(plane).await?;
    let (mut db, since) = (plane.store.read().await?, clock::now() - peers::KEPT);
    let (with_peers, mut names) = (peers::nodes(&mut db).await?, Vec::new());
    for node in nodes::services(&mut db).await? {
        let shows_fleets =
            node.endpoints.iter().any(|endpoint| endpoint.serves && endpoint.chains.is_empty());
        let is_outside_client = |peer: &ObservedPeer| {
            peer.negotiated.is_some()
                && peer.offer.as_ref().is_some_and(|offer| !offer.follows_fleet())
        };
        if shows_fleets
            && with_peers.contains(&node.name)
            && peers::at_node(&mut db, &node.name, since, since)
                .await?
                .iter()
                .any(|seen| is_outside_client(&seen.observed))
        {
            names.push(node.name);
        }
    }
    Ok(qshield_base::distinct(names))
}

fn check_is_next(head: &Head, wanted: KeyState) -> Result<()> {
    let present = head.revision().keys;
    let next = match present.phase {
        Phase::Trust => KeyState { phase: Phase::Reissue, ..present },
        Phase::Reissue => KeyState { phase: Phase::Done, ..present },
        Phase::Done => KeyState { generation: present.generation + 1, phase: Phase::Trust },
    };
    if wanted != next {
        return refuse(format!(
            "generation {} comes next, {}",
            next.generation,
            next.phase.describe()
        ));
    } else if !head.is_finished && wanted.phase != Phase::Trust {
        // The first phase doesn't wait, or whoever has the old keys could keep a rollout going.
        return refuse(format!(
            "not every node has confirmed revision {}; wait, or use --force",
            head.revision().number
        ));
    }
    Ok(())
}

/// The keys that a command has put in this replica's folder.
fn prepared(plane: &ControlPlane, generation: u32) -> Result<Keys> {
    let (folder, have) = (plane.folder.keys(), plane.keys());
    let signed = folder
        .pending_set(generation)?
        .filter(|signed| signed.verify(have.set.as_ref(), have.newest.revision_key()).is_some());
    let signed = signed.ok_or_else(|| refusal("this replica's key folder has no new keys that the root key signed; run the command in its home"))?;
    let loaded = block_in_place(|| {
        folder.load_with([&have.signed_sets[..], &[signed]].concat(), Some(&have))
    });
    loaded.map_err(|why| {
        refusal(format!("{why:#}; correct that for `control serve`, and run this again"))
    })
}

/// Carries what the old keys vouched for over to the new, and sends those to the other replicas. Gives notes for the operator.
async fn hand_over(
    plane: &ControlPlane,
    db: &mut Connection,
    old: &Keys,
    new: &Keys,
) -> Result<Vec<String>> {
    let follows_theft = new.follows_theft();
    let (tokens, mut notes) = (revocations::valid_tokens(db).await?, Vec::new());
    standby_keys::carry_over(db, old, new).await?;
    if follows_theft {
        revocations::insert(db, &tokens).await?;
        revocations::delete_revoked(db).await?;
        notes.push(format!(
            "revoked every grant, invite and join token, {} in all; make new ones",
            tokens.len()
        ));
    } else {
        current_tokens::carry_over(db, old, new).await?;
        notes.extend((!tokens.is_empty()).then(|| {
            format!("grants, invites and join tokens stay valid, {} in all", tokens.len())
        }));
    }
    if share(plane).await? {
        return Ok(notes);
    }
    let files = plane.folder.keys().files_of(new.generation())?;
    for replica in key_sets::recipients(db, &plane.replica).await? {
        let address = qshield_base::text::sanitize(replica.addresses.trim_matches(['[', ']']), 200);
        // After a theft, the row may be the thief's.
        if !follows_theft && let Ok(sealed) = encrypt_for(&replica.key, &files) {
            key_sets::deliver(db, &replica.id, &sealed).await?;
            notes.push(format!("sent the new keys to the replica at {address}"));
        } else {
            notes.push(format!(
                "the replica at {address} serves nothing until you copy control/keys to it"
            ));
        }
    }
    Ok(notes)
}

/// Says whether there is a Secret to put the folder in.
async fn share(plane: &ControlPlane) -> Result<bool> {
    let sources = plane.key_sources();
    let Some(secret) = sources.secret().await? else { return Ok(false) };
    shared_keys::share(secret, &sources.folder).await.map(|()| true)
}

fn change<'a>(actor: &'a str, action: &'static str, summary: String) -> ChangeInfo<'a> {
    ChangeInfo { actor, action, summary, now: clock::now() }
}

async fn send_to_all(
    plane: &ControlPlane,
    keys: &Keys,
    db: &mut Connection,
    next: Revision,
    is_forced: bool,
    detail: Value,
) -> Result<KeysChanged> {
    let changed = KeysChanged { revision: next.number, ..Default::default() };
    participants::set(db, None).await?;
    issue_under(plane, keys, db, next, is_forced, detail).await.map(|()| changed)
}
