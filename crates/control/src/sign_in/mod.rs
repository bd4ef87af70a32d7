//! Signing in to the dashboard. A session is a row in the database, so any replica can serve it or end it.

mod claims;
mod exchanges;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod id_token;
pub(crate) mod oidc;

use anyhow::Result;
use qshield_fleet::api::Role;
use qshield_fleet::clock::{self, HOUR, Millis};
use qshield_fleet::sha256;
use serde::Deserialize;
use serde_json::{Value, json};
use tracing::info;
use zeroize::Zeroizing;

use crate::error::refuse;
use crate::membership::grants::{self, Caller};
use crate::state::ControlPlane;
use crate::store::sign_ins::{self, SignInRow};

const TOKEN_SESSION: Millis = 12 * HOUR;
/// Short, since only a new sign-in shows that someone has left a group.
const OIDC_SESSION: Millis = HOUR;

pub(crate) struct NewSession {
    /// The cookie's value.
    pub(crate) secret: Zeroizing<String>,
    pub(crate) lifetime: Millis,
}

pub(crate) async fn with_token(plane: &ControlPlane, token: &str) -> Result<NewSession> {
    let Some((caller, grant)) = grants::find(plane, token.trim()).await? else {
        return refuse("That isn't a token of this fleet, or it has expired or been revoked.");
    };
    if !matches!(caller.role, Role::Administrator | Role::ReadOnly) {
        return refuse(format!("A token with the role {} doesn't open the dashboard.", grant.role));
    }
    let lifetime = TOKEN_SESSION.min(grant.expires_at - clock::now());
    start(plane, caller.actor, caller.role, grant.seal, lifetime).await
}

async fn start(
    plane: &ControlPlane,
    name: String,
    role: Role,
    grant_seal: String,
    lifetime: Millis,
) -> Result<NewSession> {
    let (secret, now) = (Zeroizing::new(hex::encode(qshield_pki::random::<32>()?)), clock::now());
    let (id, role) = (sha256(&*secret), role.name().to_owned());
    let mut row =
        SignInRow { name, role, grant_seal, expires_at: now + lifetime, seal: String::new() };
    row.seal = plane.keys().newest_seal(&sealed_fields(plane, &id, &row));
    let mut tx = plane.store.write_own_rows().await?;
    sign_ins::insert(&mut tx, &id, &row, now).await?;
    tx.commit().await?;
    info!("{} signed in to the dashboard as {}", row.name, row.role);
    Ok(NewSession { secret, lifetime })
}

/// Looked up at each request, so a session ends with its grant, or with the keys that sealed it.
pub(crate) async fn find(plane: &ControlPlane, secret: &str) -> Result<Option<Caller>> {
    let (id, keys) = (sha256(secret), plane.keys());
    let row = sign_ins::get(&mut *plane.store.read().await?, &id, clock::now()).await?;
    let is_sealed = |row: &SignInRow| {
        keys.sealed_by(&sealed_fields(plane, &id, row), &row.seal) == Some(keys.generation())
    };
    let Some(row) = row.filter(is_sealed) else { return Ok(None) };
    if !row.grant_seal.is_empty()
        && grants::in_force(plane, &row.name)
            .await?
            .is_none_or(|grant| grant.seal != row.grant_seal)
    {
        return Ok(None);
    }
    let role = Role::deserialize(Value::from(row.role))?;
    Ok(Some(Caller { actor: row.name, role, scope: Default::default() }))
}

pub(crate) async fn end(plane: &ControlPlane, secret: &str) -> Result<()> {
    let mut tx = plane.store.write_own_rows().await?;
    sign_ins::delete(&mut tx, &sha256(secret)).await?;
    tx.commit().await
}

/// Each of a session's forms carries it, and no other site can work it out.
pub(crate) fn form_token(plane: &ControlPlane, secret: &str) -> String {
    plane.keys().seal(&json!(["form", secret]))
}

pub(crate) fn is_form_token(plane: &ControlPlane, secret: &str, token: &str) -> bool {
    plane.keys().is_sealed(&json!(["form", secret]), token)
}

/// They cover the provider and the roles, so that changing either ends the sessions that came from them.
fn sealed_fields(plane: &ControlPlane, id: &str, row: &SignInRow) -> Value {
    let provider = plane.settings.oidc.as_ref().filter(|_| row.grant_seal.is_empty());
    let provider = provider
        .map(|one| json!([one.issuer.to_string(), one.client_id, one.groups_claim, one.roles]));
    json!(["sign-in", id, row.name, row.role, row.grant_seal, row.expires_at, provider])
}
