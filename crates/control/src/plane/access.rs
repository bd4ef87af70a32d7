//! Who may call the API, beside the administrator's certificate.

use std::time::Duration;

use anyhow::Result;
use qshield_fleet::Token;
use qshield_fleet::clock::{self, Millis};
use qshield_fleet::names::word;
use qshield_fleet::token::Kind;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::store::{execute, fetch_all, fetch_optional};
use super::{ControlPlane, audit, refusal, refuse, revocations};

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Role {
    Administrator,
    ReadOnly,
    /// Sends findings, and can do nothing else.
    Scanner,
}

#[derive(Clone)]
pub(super) struct Caller {
    /// As the audit log has it.
    pub(super) actor: String,
    pub(super) role: Role,
}

impl Role {
    fn name(self) -> &'static str {
        match self {
            Self::Administrator => "administrator",
            Self::ReadOnly => "read-only",
            Self::Scanner => "scanner",
        }
    }
}

impl ControlPlane {
    pub(super) fn token(&self, kind: Kind, name: &str) -> Result<Token> {
        Ok(Token {
            kind,
            name: name.to_owned(),
            addresses: self.addresses(),
            control_key: self.keys.pinned_key(),
            revision_key: self.keys.revision.public_key().as_bytes().to_vec(),
            secret: hex::encode(qshield_pki::random::<32>()?).into(),
        })
    }

    pub(super) async fn grant(
        &self,
        actor: &str,
        name: &str,
        role: Role,
        lifetime: Duration,
    ) -> Result<Value> {
        let (name, now) = (word(name).map_err(refusal)?, clock::now());
        let (token, expires_at) = (self.token(Kind::Grant, &name)?, now + clock::span(lifetime));
        let seal = self.keys.seal(&facts(&token, role.name(), expires_at));
        let mut tx = self.store.write().await?;
        execute!(tx, "DELETE FROM grants WHERE expires_at <= $1", now);
        if execute!(
            tx,
            "INSERT INTO grants VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
            &name,
            role.name(),
            expires_at,
            seal
        ) == 0
        {
            return refuse(format!(
                "{name} has a grant already; revoke it first, or choose another name"
            ));
        }
        let mut granted = json!({ "name": name, "role": role, "expires": clock::date(expires_at) });
        audit::append(&mut tx, &self.keys, actor, "grant", granted.clone()).await?;
        tx.commit().await?;
        granted["token"] = token.encode()?.into();
        Ok(granted)
    }

    pub(super) async fn revoke_grant(&self, actor: &str, name: &str) -> Result<Value> {
        let (name, mut tx) = (word(name).map_err(refusal)?, self.store.write().await?);
        revocations::add_grant(&mut tx, &name).await?;
        if execute!(tx, "DELETE FROM grants WHERE name = $1", &name) == 0 {
            return refuse(format!("{name} has no grant; `qshield control grants` lists them"));
        }
        audit::append(&mut tx, &self.keys, actor, "revoke", json!({ "name": name })).await?;
        tx.commit().await?;
        self.save_revocations().await;
        Ok(json!({ "revoked": name }))
    }

    pub(super) async fn grants(&self) -> Result<Vec<Value>> {
        let mut db = self.store.read().await?;
        let rows: Vec<(String, String, Millis)> = fetch_all!(
            db,
            "SELECT name, role, expires_at FROM grants WHERE expires_at > $1 ORDER BY name",
            clock::now()
        );
        Ok(rows.into_iter().map(|(name, role, end)| json!({ "name": name, "role": role, "expires": clock::date(end) })).collect())
    }

    /// Looked up at each request, so a revocation is in force at once on every replica.
    pub(super) async fn bearer(&self, text: &str) -> Result<Option<Caller>> {
        let token = text
            .parse::<Token>()
            .ok()
            .filter(|token| token.kind == Kind::Grant && word(&token.name).is_ok());
        let Some(token) = token else { return Ok(None) };
        let mut db = self.store.read().await?;
        let row: Option<(String, Millis, String)> = fetch_optional!(
            db,
            "SELECT role, expires_at, seal FROM grants WHERE name = $1 AND expires_at > $2",
            qshield_base::text::sanitize(&token.name, 64),
            clock::now()
        );
        let row = row.filter(|(role, expires_at, seal)| {
            self.keys.is_sealed(&facts(&token, role, *expires_at), seal)
                && !self.revocations.has(seal)
        });
        let role = row.and_then(|(role, ..)| Role::deserialize(Value::from(role)).ok());
        Ok(role.map(|role| Caller { actor: token.name.clone(), role }))
    }
}

fn facts(token: &Token, role: &str, expires_at: Millis) -> Value {
    json!(["grant", token.name, role, expires_at, *token.secret])
}
