//! Join tokens for replicas: making one, and enrolling with it.

use std::net::IpAddr;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::Result;
use ipnet::IpNet;
use qshield_fleet::api::Invite;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::member::{Member, Replica};
use qshield_fleet::names::Labels;
use qshield_fleet::node::messages::{FromControlPlane, Key};
use qshield_fleet::sha256;
use qshield_fleet::token::Kind;
use qshield_pki::JoinTokenId;
use serde_json::{Value, json};
use tracing::info;

use super::certificates::usable_keys;
use super::invites::check_lifetime;
use super::replicas;
use crate::error::refuse;
use crate::home::keys::Keys;
use crate::rollout::recovery::head_to_build_on;
use crate::state::ControlPlane;
use crate::store::join_tokens::{self, JoinTokenRow, Terms};
use crate::store::{audit, current_tokens, nodes};

/// For one service.
const MAX_OPEN: i64 = 256;
const MAX_NETWORKS: usize = 64;
const ADVICE: &str = "get a new one from `qshield control invite --replicas`";

/// Who may use a join token, and how often.
pub(crate) struct TokenLimits {
    pub(crate) lifetime: Duration,
    pub(crate) max_uses: Option<NonZeroU32>,
    pub(crate) networks: Vec<IpNet>,
}

pub(crate) async fn create(
    plane: &ControlPlane,
    actor: &str,
    name: String,
    labels: Labels,
    TokenLimits { lifetime, max_uses, networks }: TokenLimits,
) -> Result<Invite> {
    check_lifetime(lifetime)?;
    if networks.len() > MAX_NETWORKS {
        return refuse(format!(
            "a join token has at most {MAX_NETWORKS} networks; give wider ones"
        ));
    }
    let (token, now) = (plane.new_token(Kind::Replicas, &name)?, clock::now());
    let id = id_of(&plane.keys(), &token.secret).to_string();
    let terms = Terms {
        name: name.clone(),
        labels: serde_json::to_string(&labels)?,
        expires_at: now + clock::span(lifetime),
        max_uses: max_uses.map(|most| most.get().into()),
        networks: serde_json::to_string(&networks)?,
    };
    let expires = clock::date(terms.expires_at);
    let row = JoinTokenRow {
        seal: plane.keys().seal(&sealed_fields(&terms, &token.secret)),
        name_seal: plane.keys().seal(&sealed_name(&id, &name)),
        uses: 0,
        is_closed: false,
        terms,
    };
    let mut tx = plane.store.write().await?;
    if join_tokens::count_open(&mut tx, &name, now).await? >= MAX_OPEN {
        return refuse(format!(
            "{name} has {MAX_OPEN} open join tokens; close some with `qshield control remove --join-token ID --keep-replicas`"
        ));
    }
    join_tokens::insert(&mut tx, &id, &row, actor).await?;
    current_tokens::insert(&mut tx, &plane.keys(), &row.seal).await?;
    let invited = Invite { name, labels, expires, id: Some(id), token: None };
    let mut detail = serde_json::to_value(&invited)?;
    (detail["max_uses"], detail["networks"]) = (json!(max_uses), json!(networks));
    audit::append(&mut tx, &plane.keys(), actor, "invite", detail).await?;
    tx.commit().await?;
    Ok(Invite { token: Some(token.encode()?), ..invited })
}

pub(crate) async fn enrol(
    plane: &ControlPlane,
    secret: &str,
    renewal_key: Key,
    keys: &[Key],
    source: IpAddr,
) -> Result<FromControlPlane> {
    let keys = usable_keys(keys)?;
    replicas::check_renewal_key(&renewal_key)?;
    let token_id = id_of(&plane.keys(), secret);
    // From the key, so that a retry after a lost answer is the same replica and the same use.
    let instance =
        plane.keys().derive_id(&json!(["instance", secret, sha256(&renewal_key.public)]));
    let (id, node_id, now) = (token_id.to_string(), token_id.replica(instance), clock::now());

    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let (fleet_keys, row) = (plane.keys(), join_tokens::get(&mut tx, &id).await?);
    let Some(row) =
        row.filter(|row| plane.keys().is_sealed(&sealed_fields(&row.terms, secret), &row.seal))
    else {
        return refuse(format!("the join token is unknown here, or expired long ago; {ADVICE}"));
    };
    let member = Member {
        name: row.terms.name.clone(),
        labels: serde_json::from_str(&row.terms.labels)?,
        nonce: String::new(),
        replica: Some(Replica { node_id, renewal_key: renewal_key.public, expires: 0, pod: None }),
    };
    let member = replicas::renewed(plane, &fleet_keys, member);
    let known = nodes::get(&mut tx, &member.listed_name()).await?;
    let state = TokenState {
        is_removed: head.revision().has_removed(node_id),
        is_closed: row.is_closed
            || plane.revocations.has(&row.seal)
            || !current_tokens::has(&mut tx, &fleet_keys, &row.seal).await?,
        uses: row.uses,
        is_retry: known.as_ref().is_some_and(|known| known.seen_at.is_none()),
    };
    if let Some(why) = objection(&row.terms, &state, source, now)? {
        return refuse(format!("the join token {id} {why}"));
    }
    let is_last = !state.is_retry && row.terms.max_uses == Some(row.uses + 1);
    if !state.is_retry {
        if known.is_some() {
            return refuse("a replica has enrolled with this key already");
        }
        replicas::insert(&fleet_keys, &mut tx, &member).await?;
        join_tokens::count_use(&mut tx, &id, now).await?;
        // The audit log is never pruned, so it has only a token's first use.
        if row.uses == 0 {
            let detail = json!({ "name": member.listed_name(), "labels": member.labels, "address": source, "join_token": id });
            audit::append(&mut tx, &plane.keys(), audit::SELF, "enrol", detail).await?;
        }
    }
    if is_last {
        join_tokens::close(&mut tx, &id).await?;
    }
    tx.commit().await?;
    if is_last {
        plane.save_revocations().await;
    }

    info!("enrolled {} from {source} with the join token {id}", member.listed_name());
    replicas::enrolled(plane, fleet_keys, &head, member, keys).await
}

/// What has happened to a token since it was made.
struct TokenState {
    is_removed: bool,
    is_closed: bool,
    uses: i64,
    /// The same replica has used it before, and never got the answer.
    is_retry: bool,
}

fn objection(
    terms: &Terms,
    state: &TokenState,
    source: IpAddr,
    now: Millis,
) -> Result<Option<String>> {
    let networks: Vec<IpNet> = serde_json::from_str(&terms.networks)?;
    let used_up = terms.max_uses.filter(|most| state.uses >= *most);
    Ok(if state.is_removed || (state.is_closed && used_up.is_none()) {
        Some(format!("was revoked; {ADVICE}"))
    } else if terms.expires_at <= now {
        Some(format!("expired at {}; {ADVICE}", clock::date(terms.expires_at)))
    } else if !networks.is_empty() && !networks.iter().any(|network| network.contains(&source)) {
        Some(format!(
            "doesn't work from {source}; enrol from one of its networks, which `qshield control nodes` lists"
        ))
    } else {
        used_up
            .filter(|_| !state.is_retry)
            .map(|most| format!("is used up, since --max-uses was {most}; {ADVICE}"))
    })
}

pub(super) fn id_of(keys: &Keys, secret: &str) -> JoinTokenId {
    JoinTokenId::new(keys.derive_id(&json!(["join token ID", secret])))
}

fn sealed_fields(terms: &Terms, secret: &str) -> Value {
    json!([
        "join token",
        terms.name,
        terms.labels,
        terms.expires_at,
        terms.max_uses,
        terms.networks,
        secret
    ])
}

pub(super) fn sealed_name(id: &str, name: &str) -> Value {
    json!(["join token name", id, name])
}
