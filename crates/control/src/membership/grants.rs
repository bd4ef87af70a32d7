//! Who may call the API, beside the administrator's certificate.

use std::time::Duration;

use anyhow::Result;
use qshield_base::text::sanitize;
use qshield_fleet::Token;
use qshield_fleet::api::{Grant, Revoked, Role};
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::names::word;
use qshield_fleet::token::Kind;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::error::{refusal, refuse};
use crate::state::ControlPlane;
use crate::store::audit;
use crate::store::grants::{self, GrantRow};

#[derive(Clone)]
pub(crate) struct Caller {
    /// As the audit log has it.
    pub(crate) actor: String,
    pub(crate) role: Role,
}

pub(crate) async fn grant(
    plane: &ControlPlane,
    actor: &str,
    name: &str,
    role: Role,
    lifetime: Duration,
) -> Result<Grant> {
    let (name, now) = (word(name).map_err(refusal)?, clock::now());
    let (token, expires_at) = (plane.new_token(Kind::Grant, &name)?, now + clock::span(lifetime));
    let seal = plane.keys.seal(&sealed_fields(&token, role.name(), expires_at));
    let mut tx = plane.store.write().await?;
    let row = GrantRow { role: role.name().to_owned(), expires_at, seal };
    if !grants::insert(&mut tx, &name, &row, now).await? {
        return refuse(format!(
            "{name} has a grant already; revoke it first, or choose another name"
        ));
    }
    let granted = Grant { name, role: row.role, expires: clock::date(expires_at), token: None };
    audit::append(&mut tx, &plane.keys, actor, "grant", &granted).await?;
    tx.commit().await?;
    Ok(Grant { token: Some(token.encode()?), ..granted })
}

pub(crate) async fn revoke_grant(plane: &ControlPlane, actor: &str, name: &str) -> Result<Revoked> {
    let (name, mut tx) = (word(name).map_err(refusal)?, plane.store.write().await?);
    if !grants::revoke(&mut tx, &name).await? {
        return refuse(format!("{name} has no grant; `qshield control grants` lists them"));
    }
    audit::append(&mut tx, &plane.keys, actor, "revoke", json!({ "name": name })).await?;
    tx.commit().await?;
    plane.save_revocations().await;
    Ok(Revoked { revoked: name })
}

/// Looked up at each request, so a revocation is in force at once on every replica.
pub(crate) async fn authenticate(plane: &ControlPlane, text: &str) -> Result<Option<Caller>> {
    let token = text
        .parse::<Token>()
        .ok()
        .filter(|token| token.kind == Kind::Grant && word(&token.name).is_ok());
    let Some(token) = token else { return Ok(None) };
    let mut db = plane.store.read().await?;
    let row = grants::get(&mut db, &sanitize(&token.name, 64), clock::now()).await?;
    let row = row.filter(|GrantRow { role, expires_at, seal }| {
        plane.keys.is_sealed(&sealed_fields(&token, role, *expires_at), seal)
            && !plane.revocations.has(seal)
    });
    let role = row.and_then(|row| Role::deserialize(Value::from(row.role)).ok());
    Ok(role.map(|role| Caller { actor: token.name.clone(), role }))
}

fn sealed_fields(token: &Token, role: &str, expires_at: Millis) -> Value {
    json!(["grant", token.name, role, expires_at, *token.secret])
}
