//! Inviting a node, and enrolling it.

use std::time::Duration;

use anyhow::Result;
use qshield_fleet::api::Invite;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::member::Member;
use qshield_fleet::names::{Labels, node_name};
use qshield_fleet::node::messages::{FromControlPlane, Key};
use qshield_fleet::rules::STANDBY;
use qshield_fleet::sha256;
use qshield_fleet::token::Kind;
use serde_json::{Value, json};
use tracing::info;

use super::certificates::{issue_certificates, usable_keys, welcome};
use crate::error::{refusal, refuse};
use crate::rollout::recovery::head_to_build_on;
use crate::state::ControlPlane;
use crate::store::invites::{self, InviteRow};
use crate::store::nodes::{self, NodeRow};
use crate::store::{audit, current_tokens, join_tokens};

const MAX_LIFETIME: Duration = Duration::from_hours(30 * 24);

pub(crate) async fn invite(
    plane: &ControlPlane,
    actor: &str,
    name: String,
    labels: Labels,
    lifetime: Duration,
) -> Result<Invite> {
    let now = clock::now();
    check_lifetime(lifetime)?;
    let (token, expires_at) = (plane.new_token(Kind::Invite, &name)?, now + clock::span(lifetime));
    let stored_labels = serde_json::to_string(&labels)?;
    let seal = plane.keys().seal(&sealed_fields(&name, &stored_labels, expires_at, &token.secret));

    let mut tx = plane.store.write().await?;
    let is_node = nodes::get(&mut tx, &name).await?.is_some();
    let is_invited = invites::get(&mut tx, &name).await?.is_some_and(|old| old.expires_at > now);
    let has_replicas = nodes::count_replicas(&mut tx, &name).await?
        + join_tokens::count_open(&mut tx, &name, now).await?
        > 0;
    let holders = [
        (is_node, "a node"),
        (is_invited, "an open invite"),
        (has_replicas, "a service with replicas"),
    ];
    if let Some((_, by)) = holders.into_iter().find(|holder| holder.0) {
        return refuse(format!(
            "{name} is taken by {by}; choose another name, add --replicas to share it, or `qshield control remove {name}` first"
        ));
    }
    let row = InviteRow { labels: stored_labels, expires_at, seal, used_by: None };
    invites::replace(&mut tx, &name, &row).await?;
    current_tokens::insert(&mut tx, &plane.keys(), &row.seal).await?;
    let invited = Invite { name, labels, expires: clock::date(expires_at), id: None, token: None };
    audit::append(&mut tx, &plane.keys(), actor, "invite", &invited).await?;
    tx.commit().await?;
    Ok(Invite { token: Some(token.encode()?), ..invited })
}

pub(crate) async fn enrol(
    plane: &ControlPlane,
    name: &str,
    secret: &str,
    key: Key,
    address: &str,
) -> Result<FromControlPlane> {
    let (name, now, digest) =
        (node_name(name).map_err(refusal)?, clock::now(), sha256(&key.public));
    let keys = usable_keys(&[key])?;
    if keys.iter().any(|key| key.algorithm() != Ok(STANDBY)) {
        return refuse(format!("a node enrols with a key of {STANDBY}"));
    }

    let mut tx = plane.store.write().await?;
    let row = invites::get(&mut tx, &name).await?.filter(
        |InviteRow { labels, expires_at, seal, used_by }| {
            let is_revived = used_by.is_none() && plane.revocations.has(seal);
            plane.keys().is_sealed(&sealed_fields(&name, labels, *expires_at, secret), seal)
                && !is_revived
        },
    );
    let head = head_to_build_on(plane, &mut tx).await?;
    let fleet_keys = plane.keys();
    let is_current =
        current_tokens::has(&mut tx, &fleet_keys, row.as_ref().map_or("", |row| &row.seal)).await?;
    let Some(InviteRow { labels, expires_at, used_by, .. }) = row.filter(|_| is_current) else {
        return refuse(
            "the token has been used, was withdrawn or is unknown here; get a new one from `qshield control invite`",
        );
    };
    let enrolled = nodes::get(&mut tx, &name).await?;
    // From the secret, so that a token which a restore revives makes the node that was removed.
    let nonce = plane.keys().seal(&json!(["nonce", secret]));
    let member = Member { name, labels: serde_json::from_str(&labels)?, nonce, replica: None };
    let is_removed = head.revision().has_removed(member.node_id());
    match (used_by, enrolled) {
        (None, None) if expires_at <= now => {
            return refuse(format!(
                "the token expired at {}; get a new one from `qshield control invite`",
                clock::date(expires_at)
            ));
        }
        (None, None) if !is_removed => {
            invites::mark_used(&mut tx, &member.name, &digest).await?;
            nodes::insert(
                &mut tx,
                &plane.keys(),
                &member,
                now + clock::span(plane.settings.certificate_lifetime),
            )
            .await?;
            let detail =
                json!({ "name": member.name, "labels": member.labels, "address": address });
            audit::append(&mut tx, &plane.keys(), audit::SELF, "enrol", detail).await?;
        }
        // A retry: the node never got the first answer.
        (Some(first), Some(NodeRow { seen_at: None, .. }))
            if first == digest && now < expires_at && !is_removed => {}
        _ => {
            return refuse(
                "the token has been used, and each works once; if that wasn't you, remove the node",
            );
        }
    }
    let directive = head.current.directive();
    tx.commit().await?;
    plane.save_revocations().await;

    // Otherwise it tells its key when it attaches, which shows that its release can follow a rotation.
    let standby_key = (fleet_keys.generation() > 1).then_some(digest);
    let issued =
        issue_certificates(plane, fleet_keys.clone(), member.clone(), keys, standby_key).await?;
    info!("enrolled {} from {address}", member.name);
    welcome(&fleet_keys, member, issued, directive)
}

pub(super) fn check_lifetime(lifetime: Duration) -> Result<()> {
    if lifetime > MAX_LIFETIME || lifetime.is_zero() {
        return refuse("an invite lasts more than no time, and at most 30 days");
    }
    Ok(())
}

fn sealed_fields(name: &str, labels: &str, expires_at: Millis, secret: &str) -> Value {
    json!(["invite", name, labels, expires_at, secret])
}
