//! The replicas of services after enrolment: renewing them, and dropping those that have vanished.
//!
//! A replica carries its own record under the control plane's seal. So its row can be deleted as soon as
//! it goes quiet, and one that was only cut off gets the row back.

use std::sync::Arc;

use anyhow::{Context, Result};
use qshield_fleet::clock::{self, SECOND};
use qshield_fleet::member::{Member, Replica};
use qshield_fleet::node::messages::{FromControlPlane, Key};
use qshield_fleet::rollout::MAX_REPLICA_EXPIRED_GRACE;
use qshield_fleet::rules::STANDBY;
use qshield_fleet::sha256;
use qshield_pki::PublicKey;
use serde_json::{Value, json};
use tracing::info;

use super::certificates::{issue_certificates, usable_keys, welcome};
use crate::error::{refusal, refuse};
use crate::home::keys::Keys;
use crate::rollout::recovery::head_to_build_on;
use crate::state::ControlPlane;
use crate::state::head::Head;
use crate::store::nodes::{self, Absence};
use crate::store::{Connection, audit, dropped_replicas, key_sets, participants, standby_keys};

/// For one service, so that a leaked join token can't fill the database.
const MAX_REPLICAS: i64 = 10_000;
/// A pod has one sidecar, which enrols anew each time that it starts.
const MAX_REPLICAS_PER_POD: usize = 8;
/// In one transaction, so that a rollout never waits long for its turn.
const DROPPED_AT_ONCE: usize = 500;

pub(super) fn check_renewal_key(key: &Key) -> Result<()> {
    if usable_keys(std::slice::from_ref(key))?.iter().any(|key| key.algorithm() != Ok(STANDBY)) {
        return refuse(format!("a replica enrols with a key of {STANDBY}"));
    }
    Ok(())
}

/// The answer to a new replica, with certificates for those of its keys that it needs now.
pub(super) async fn enrolled(
    plane: &ControlPlane,
    fleet_keys: Arc<Keys>,
    head: &Head,
    member: Member,
    mut keys: Vec<PublicKey>,
) -> Result<FromControlPlane> {
    let needs = head.revision().needs(&member, head.current.step);
    keys.retain(|key| key.algorithm().is_ok_and(|one| needs.contains(&one)));
    let issued = issue_certificates(plane, fleet_keys.clone(), member.clone(), keys, None).await?;
    welcome(&fleet_keys, member, issued, head.current.directive())
}

/// With the expiry of the certificates that it is about to get, and sealed.
pub(super) fn renewed(plane: &ControlPlane, keys: &Keys, mut member: Member) -> Member {
    if let Some(replica) = &mut member.replica {
        // In whole seconds, as a certificate has it.
        let end = plane.clock.present() + clock::span(plane.settings.replica_certificate_lifetime);
        replica.expires = end - end % SECOND;
    }
    Member { nonce: keys.newest_seal(&sealed_fields(&member)), ..member }
}

/// Whoever stole an older generation's keys can seal anything, so such a seal counts only for a replica on record.
pub(super) async fn verify<'a>(
    plane: &ControlPlane,
    keys: &Keys,
    member: &'a Member,
) -> Result<&'a Replica> {
    let sealed = member.replica.as_ref().zip(keys.sealed_by(&sealed_fields(member), &member.nonce));
    let Some((replica, generation)) = sealed else {
        key_sets::check_not_replaced(&mut *plane.store.read().await?, keys).await?;
        return refuse("this fleet enrolled no replica with that name, those labels and that key");
    };
    if generation < keys.generation() {
        let mut db = plane.store.read().await?;
        if !standby_keys::has(&mut db, keys, member, &sha256(&replica.renewal_key)).await? {
            key_sets::check_not_replaced(&mut db, keys).await?;
            return refuse(format!(
                "{} was away while the fleet's keys were rotated; start it again with a join token",
                member.listed_name()
            ));
        }
    }
    Ok(replica)
}

/// For one that has been verified.
pub(super) async fn insert(keys: &Keys, db: &mut Connection, member: &Member) -> Result<()> {
    if member.is_pod()
        && !nodes::make_room(db, &member.name, member.node_id(), MAX_REPLICAS_PER_POD).await?
    {
        return refuse(format!(
            "this pod has {MAX_REPLICAS_PER_POD} sidecars running, the most that it can have"
        ));
    }
    if nodes::count_replicas(db, &member.name).await? >= MAX_REPLICAS {
        return refuse(format!(
            "{} has {MAX_REPLICAS} replicas, the most that a service can have",
            member.name
        ));
    }
    let replica = member.replica.as_ref().context("it is no replica")?;
    nodes::insert(db, keys, member, replica.expires).await?;
    standby_keys::record(db, keys, member, &[sha256(&replica.renewal_key)]).await
}

/// `binding` is what its renewal key had to sign.
pub(crate) async fn certify(
    plane: &ControlPlane,
    member: Member,
    keys: &[Key],
    binding: &[u8],
    signature: &[u8],
) -> Result<FromControlPlane> {
    let fleet_keys = plane.keys();
    let (replica, keys, name) =
        (verify(plane, &fleet_keys, &member).await?, usable_keys(keys)?, member.listed_name());
    qshield_crypto::verify(STANDBY, &replica.renewal_key, binding, b"", signature).map_err(
        |_| refusal(format!("the request isn't signed by the key that {name} enrolled with")),
    )?;
    let grace = plane.settings.expired_grace.min(MAX_REPLICA_EXPIRED_GRACE);
    if replica.expires + clock::span(grace) < plane.clock.at_least() {
        let (ended, grace) = (clock::date(replica.expires), humantime::format_duration(grace));
        return refuse(format!("{name}'s certificate expired at {ended}, over {grace} ago"));
    }
    if let Some(pod) = &replica.pod {
        super::pods::check_still_runs(plane, pod).await?;
    }
    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    if head.revision().has_removed(replica.node_id) {
        // It may have no certificate left to attach with, and so no other way to learn that.
        return Ok(FromControlPlane::Directive(head.current.directive()));
    }
    match nodes::get(&mut tx, &name).await? {
        // Otherwise a copy from before a renewal would work for the whole grace period.
        Some(row)
            if replica.expires < row.expires_at && replica.expires < plane.clock.at_least() =>
        {
            return refuse(format!("{name} has had a newer certificate than this one"));
        }
        Some(_) => {}
        // So that nothing holds a new certificate without being listed.
        None => insert(&fleet_keys, &mut tx, &member).await?,
    }
    tx.commit().await?;
    let member = renewed(plane, &fleet_keys, member);
    let (expires, seal) =
        (member.replica.as_ref().map_or(0, |one| one.expires), member.nonce.clone());
    Ok(FromControlPlane::IssuedToReplica {
        issued: issue_certificates(plane, fleet_keys, member, keys, None).await?,
        expires,
        seal,
    })
}

pub(crate) async fn drop_vanished(plane: &ControlPlane) -> Result<()> {
    let since = clock::now() - clock::span(plane.settings.replica_timeout);
    let absence = Absence { since, own_replica: &plane.replica };
    // After an outage, they first get their time to come back.
    if plane.ready_at() > since
        || nodes::absent_replicas(&mut *plane.store.read().await?, absence).await?.is_empty()
    {
        return Ok(());
    }
    loop {
        let mut tx = plane.store.write().await?;
        let mut vanished = nodes::absent_replicas(&mut tx, absence).await?;
        vanished.truncate(DROPPED_AT_ONCE);
        let (head, mut unconfirmed) = (plane.read_head(&mut tx).await?, Vec::new());
        for (node_id, name) in &vanished {
            // The entry for the rollout's end can't name them any more.
            if !head.is_finished
                && participants::is_pending(&mut tx, node_id, head.current.position()).await?
            {
                unconfirmed.push(name);
            }
            dropped_replicas::insert(&mut tx, node_id).await?;
            nodes::delete(&mut tx, node_id).await?;
        }
        if !unconfirmed.is_empty() {
            let detail =
                json!({ "revision": head.revision().number, "unconfirmed_nodes": unconfirmed });
            audit::append(&mut tx, &plane.keys(), audit::SELF, "drop", detail).await?;
        }
        tx.commit().await?;
        let timeout = humantime::format_duration(plane.settings.replica_timeout);
        vanished
            .iter()
            .for_each(|(_, name)| info!("dropped {name}, which has been away for {timeout}"));
        if vanished.len() < DROPPED_AT_ONCE {
            return Ok(());
        }
    }
}

fn sealed_fields(member: &Member) -> Value {
    json!(["replica", member.name, member.labels, member.replica])
}
