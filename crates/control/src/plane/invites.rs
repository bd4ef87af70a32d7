//! Inviting a node, and enrolling it.

use std::time::Duration;

use anyhow::Result;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::names::{Labels, Member, node_name};
use qshield_fleet::node::messages::{FromControlPlane, Key};
use qshield_fleet::rules::STANDBY;
use qshield_fleet::sha256;
use qshield_fleet::token::Kind;
use serde_json::{Value, json};
use tracing::info;

use super::store::{Connection, execute, fetch_one, fetch_optional};
use super::{ControlPlane, audit, keys, nodes, refusal, refuse, revocations};

const MAX_LIFETIME: Duration = Duration::from_hours(30 * 24);

impl ControlPlane {
    pub(super) async fn invite(
        &self,
        actor: &str,
        name: &str,
        labels: Labels,
        lifetime: Duration,
    ) -> Result<Value> {
        let (name, now) = (node_name(name).map_err(refusal)?, clock::now());
        if lifetime > MAX_LIFETIME || lifetime.is_zero() {
            return refuse("an invite lasts more than no time, and at most 30 days");
        }
        let (token, expires_at) = (self.token(Kind::Invite, &name)?, now + clock::span(lifetime));
        let stored_labels = serde_json::to_string(&labels)?;
        let seal = self.keys.seal(&facts(&name, &stored_labels, expires_at, &token.secret));

        let mut tx = self.store.write().await?;
        let (nodes, invites): (i64, i64) = fetch_one!(
            tx,
            "SELECT (SELECT COUNT(*) FROM nodes WHERE name = $1), (SELECT COUNT(*) FROM invites WHERE name = $1 AND expires_at > $2)",
            &name,
            now
        );
        if nodes + invites > 0 {
            let by = if nodes > 0 { "a node" } else { "an open invite" };
            return refuse(format!(
                "{name} is taken by {by}; choose another name, or `qshield control remove {name}` first"
            ));
        }
        execute!(tx, "DELETE FROM invites WHERE name = $1", &name);
        execute!(
            tx,
            "INSERT INTO invites VALUES ($1, $2, $3, $4, NULL)",
            &name,
            stored_labels,
            expires_at,
            seal
        );
        let mut invited =
            json!({ "name": name, "labels": labels, "expires": clock::date(expires_at) });
        audit::append(&mut tx, &self.keys, actor, "invite", invited.clone()).await?;
        tx.commit().await?;
        invited["token"] = token.encode()?.into();
        Ok(invited)
    }

    pub(super) async fn enrol(
        &self,
        name: &str,
        secret: &str,
        key: Key,
        address: &str,
    ) -> Result<FromControlPlane> {
        let (name, now, digest) =
            (node_name(name).map_err(refusal)?, clock::now(), sha256(&key.public));
        let keys = self.usable_keys(&[key])?;
        if keys.iter().any(|key| key.algorithm() != Ok(STANDBY)) {
            return refuse(format!("a node enrols with a key of {STANDBY}"));
        }

        let mut tx = self.store.write().await?;
        let row: Option<(String, Millis, String, Option<String>)> = fetch_optional!(
            tx,
            "SELECT labels, expires_at, seal, used_by FROM invites WHERE name = $1",
            &name
        );
        let row = row.filter(|(labels, expires_at, seal, used_by)| {
            let is_revived = used_by.is_none() && self.revocations.has(seal);
            self.keys.is_sealed(&facts(&name, labels, *expires_at, secret), seal) && !is_revived
        });
        let Some((labels, expires_at, _, used_by)) = row else {
            return refuse(
                "the token has been used, was withdrawn or is unknown here; get a new one from `qshield control invite`",
            );
        };
        let enrolled: Option<(Option<Millis>,)> =
            fetch_optional!(tx, "SELECT seen_at FROM nodes WHERE name = $1", &name);
        // From the secret, so that a token which a restore revives makes the node that was removed.
        let nonce = self.keys.seal(&json!(["nonce", secret]));
        let member = Member { name, labels: serde_json::from_str(&labels)?, nonce };
        let head = self.head_to_build_on(&mut tx).await?;
        let is_removed = head.revision().removed.contains_key(&member.node_id().to_string());
        match (used_by, enrolled) {
            (None, None) if expires_at <= now => {
                return refuse(format!(
                    "the token expired at {}; get a new one from `qshield control invite`",
                    clock::date(expires_at)
                ));
            }
            (None, None) if !is_removed => {
                execute!(
                    tx,
                    "UPDATE invites SET used_by = $1 WHERE name = $2",
                    digest,
                    &member.name
                );
                revocations::add_invite(&mut tx, &member.name).await?;
                nodes::insert(
                    &mut tx,
                    &self.keys,
                    &member,
                    now + clock::span(self.settings.certificate_lifetime),
                )
                .await?;
                let detail =
                    json!({ "name": member.name, "labels": member.labels, "address": address });
                audit::append(&mut tx, &self.keys, audit::SELF, "enrol", detail).await?;
            }
            // The node never had the first answer.
            (Some(first), Some((None,))) if first == digest && now < expires_at && !is_removed => {}
            _ => {
                return refuse(
                    "the token has been used, and each works once; if that wasn't you, remove the node",
                );
            }
        }
        let directive = head.directive();
        tx.commit().await?;
        self.save_revocations().await;

        let issued = self.issue_certificates(member.clone(), keys).await?;
        info!("enrolled {} from {address}", member.name);
        Ok(FromControlPlane::Enrolled {
            member,
            control_roots: keys::bundle(&self.keys.control_cas)?,
            issued,
            directive,
        })
    }
}

/// Says whether there was one.
pub(super) async fn delete(db: &mut Connection, name: &str) -> Result<bool> {
    revocations::add_invite(db, name).await?;
    Ok(execute!(db, "DELETE FROM invites WHERE name = $1", name) > 0)
}

fn facts(name: &str, labels: &str, expires_at: Millis, secret: &str) -> Value {
    json!(["invite", name, labels, expires_at, secret])
}
