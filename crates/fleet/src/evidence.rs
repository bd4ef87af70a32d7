//! A signed report, and the audit log's chain within it. Checking them needs no control plane.

use anyhow::{Context, Result, ensure};
use qshield_pki::Signer;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::rules::STANDBY;
use crate::{base64, sha256};

pub const MAX_BYTES: u64 = 256 << 20;
const CONTEXT: &[u8] = b"qshield evidence";
const FORMAT: u32 = 1;

/// The signature covers `report` as compact JSON.
#[derive(Deserialize, Serialize)]
struct Document {
    schema: u32,
    report: Value,
    /// In hex. It only helps to find the right key, and is never trusted.
    key: String,
    signature: String,
}

/// One line of the audit log.
#[derive(Clone, Deserialize, Serialize)]
pub struct Entry {
    pub sequence: i64,
    pub time: String,
    pub actor: String,
    pub action: String,
    pub detail: Value,
    pub previous: String,
    pub hash: String,
}

impl Entry {
    pub fn computed_hash(&self) -> String {
        let Self { sequence, time, actor, action, detail, previous, .. } = self;
        sha256(json!([sequence, time, actor, action, detail, previous]).to_string())
    }

    pub fn follows(&self, sequence: i64, hash: &str) -> bool {
        sequence.checked_add(1) == Some(self.sequence)
            && self.previous == hash
            && self.hash == self.computed_hash()
    }
}

pub fn sign(report: Value, key: &Signer) -> Result<Value> {
    let signature = base64::encode(&key.sign_with_context(report.to_string().as_bytes(), CONTEXT)?);
    Ok(serde_json::to_value(Document {
        schema: FORMAT,
        report,
        key: hex::encode(key.public_key().as_bytes()),
        signature,
    })?)
}

/// Gives the report and which of `keys` signed it, if one did and its audit log's chain is whole.
pub fn verify(text: &str, keys: &[Vec<u8>]) -> Result<(Value, usize)> {
    let document: Document = serde_json::from_str(text)
        .context("not evidence as `control evidence --out` writes it (JSON in UTF-8)")?;
    ensure!(document.schema == FORMAT, "it has format {}; upgrade qshield", document.schema);
    let index = keys.iter().position(|key| document.key == hex::encode(key));
    let index = index.context("it names another fleet's key than the one given, or a later key; get the fleet's present revision.pub")?;
    let signature = base64::decode(&document.signature).unwrap_or_default();
    let signed = document.report.to_string();
    let holds =
        qshield_crypto::verify(STANDBY, &keys[index], signed.as_bytes(), CONTEXT, &signature)
            .is_ok();
    // A parser drops a repeated or unknown field, which a reader of the file would still see.
    let bare = |text: &str| text.replace([' ', '\t', '\r', '\n'], "");
    ensure!(
        holds && bare(text) == bare(&serde_json::to_string(&document)?),
        "it was altered after it was signed; only its white space may change"
    );

    let entries = Vec::<Entry>::deserialize(&document.report["audit"]["entries"])?;
    let is_chained =
        entries.array_windows().all(|[first, next]| next.follows(first.sequence, &first.hash));
    ensure!(
        is_chained && entries.first().is_none_or(|first| first.hash == first.computed_hash()),
        "its audit log's chain is broken"
    );
    Ok((document.report, index))
}

/// A fleet's public revision keys, from a line of hex for each, the newest first.
pub fn parse_keys(text: &str) -> Option<Vec<Vec<u8>>> {
    let parse =
        |line| hex::decode(line).ok().filter(|key| Some(key.len()) == STANDBY.public_key_len());
    text.split_whitespace().map(parse).collect::<Option<Vec<_>>>().filter(|keys| !keys.is_empty())
}
