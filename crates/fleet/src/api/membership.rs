//! Nodes, invites and grants.

use serde::{Deserialize, Serialize};

use crate::names::Labels;
use crate::revision::Step;

#[derive(Deserialize, Serialize)]
pub struct Nodes {
    pub nodes: Vec<NodeSummary>,
    pub invites: Vec<Invite>,
}

#[derive(Deserialize, Serialize)]
pub struct NodeSummary {
    pub name: String,
    pub labels: Labels,
    pub online: bool,
    /// What it has confirmed.
    pub revision: Option<u32>,
    pub step: Option<Step>,
    pub current: bool,
    /// What the latest revision gives it.
    pub policy: String,
    pub refusal: Option<String>,
    pub certificate_expires: String,
    pub last_seen: Option<String>,
    pub version: String,
    /// Both since it joined.
    pub retransmissions: i64,
    pub handshake_stalls: i64,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct InviteRequest {
    pub name: String,
    #[serde(default)]
    pub labels: Labels,
    pub expires: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Invite {
    pub name: String,
    pub labels: Labels,
    pub expires: String,
    /// Only in the answer that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveRequest {
    pub names: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Removal {
    pub removed: Vec<String>,
    pub withdrawn: Vec<String>,
    pub revision: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct GrantRequest {
    pub name: String,
    pub role: Role,
    pub expires: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Grants {
    pub grants: Vec<Grant>,
}

#[derive(Deserialize, Serialize)]
pub struct Grant {
    pub name: String,
    pub role: String,
    pub expires: String,
    /// Only in the answer that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct Revoked {
    pub revoked: String,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Administrator,
    ReadOnly,
    /// Sends findings, and can do nothing else.
    Scanner,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Administrator => "administrator",
            Self::ReadOnly => "read-only",
            Self::Scanner => "scanner",
        }
    }
}
