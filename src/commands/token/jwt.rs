//! `token sign` and `token verify`: JSON Web Tokens under ML-DSA.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;
use qshield_crypto::SigningKey;
use qshield_crypto::jwt::{Claims, KeySet, Verifier};
use qshield_crypto::keyring::Keyring;
use serde_json::{Map, Value, json};

use crate::support::key_file::{self, Unlock};
use crate::support::output::{Output, plain};
use crate::support::streams;

#[derive(Args)]
pub(crate) struct Sign {
    /// An ML-DSA private key, or a keyring
    #[arg(short, long, value_name = "FILE")]
    key: PathBuf,
    #[command(flatten)]
    parties: Parties,
    /// Whom it is about (`sub`)
    #[arg(long, value_name = "TEXT")]
    subject: Option<String>,
    /// Its lifetime
    #[arg(long, value_name = "TIME", default_value = "15m", value_parser = humantime::parse_duration)]
    valid: Duration,
    /// A claim whose value is text; repeat it for more
    #[arg(long, value_name = "NAME=TEXT", value_parser = claim)]
    claim: Vec<(String, String)>,
    /// A JSON object of claims
    #[arg(long, value_name = "FILE")]
    claims: Option<PathBuf>,
    #[command(flatten)]
    unlock: Unlock,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
pub(crate) struct Verify {
    /// The issuer's public key, its JWK set, or a keyring
    #[arg(short, long, visible_alias = "jwks", value_name = "FILE")]
    key: PathBuf,
    #[command(flatten)]
    parties: Parties,
    /// How far the clocks may differ
    #[arg(long, value_name = "TIME", default_value = "0s", value_parser = humantime::parse_duration)]
    leeway: Duration,
    /// The file that holds the token
    #[arg(value_name = "FILE", default_value = "-")]
    token: PathBuf,
    #[command(flatten)]
    unlock: Unlock,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
struct Parties {
    /// Who issues it (`iss`)
    #[arg(long, value_name = "TEXT")]
    issuer: String,
    /// Whom it is for (`aud`)
    #[arg(long, value_name = "TEXT")]
    audience: String,
}

impl Sign {
    pub(super) fn execute(self) -> Result<()> {
        let mut others = Map::new();
        if let Some(path) = &self.claims {
            streams::check_one_reader(&[path, &self.key])?;
            others = serde_json::from_str(&text(path)?)
                .with_context(|| format!("{}: not a JSON object", streams::name(path)))?;
        }
        for (name, value) in
            self.claim.into_iter().chain(self.subject.map(|text| ("sub".to_owned(), text)))
        {
            ensure!(
                others.insert(name.clone(), value.into()).is_none(),
                "the claim `{name}` is given twice"
            );
        }
        let claims = Claims::new(self.parties.issuer, self.parties.audience, self.valid);
        let claims =
            others.into_iter().fold(claims, |claims, (name, value)| claims.with(name, value));
        let token = claims.sign(&self.unlock.load_one::<SigningKey>(&self.key)?)?;
        self.output.print([[token.clone()]], json!({ "token": token }))
    }
}

impl Verify {
    pub(super) fn execute(self) -> Result<()> {
        let Self { key, parties: Parties { issuer, audience }, leeway, token, unlock, output } =
            self;
        let given = token.to_string_lossy();
        ensure!(
            !given.contains("eyJ") || given.len() < 256,
            "that is a token, where its file's name belongs; others can see a command line, so pipe it in"
        );
        streams::check_one_reader(&[&key, &token])?;
        let bytes = key_file::read(&key)?;
        let keys = match Keyring::is_in(&bytes) {
            true => {
                KeySet::new(unlock.parse(&bytes).with_context(|| streams::name(&key))?.active())
            }
            false => KeySet::import(&bytes),
        };
        let verifier = Verifier::new(keys.with_context(|| streams::name(&key))?, issuer, audience);
        let claims = verifier
            .with_leeway(leeway)
            .verify(text(&token)?.trim().trim_start_matches("Bearer "))?;
        let row = |(name, value): (&String, &Value)| [name.clone(), plain(value)];
        output.print(claims.iter().map(row), json!({ "verified": true, "claims": claims }))
    }
}

fn text(path: &std::path::Path) -> Result<String> {
    let bytes = streams::read_all(path, 1 << 20, "a token is at most 64 KiB")?;
    let text = qshield_base::text::decode(&bytes)
        .with_context(|| format!("{}: save it as UTF-8", streams::name(path)))?;
    Ok(text.into_owned())
}

fn claim(text: &str) -> Result<(String, String), &'static str> {
    let parts = text.split_once('=').filter(|(name, _)| !name.is_empty());
    parts.map(|(name, value)| (name.to_owned(), value.to_owned())).ok_or("write it as NAME=TEXT")
}
