//! Nodes, invites, join tokens and grants.

use std::num::NonZeroU32;

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::names::Labels;
use crate::revision::Step;

#[derive(Deserialize, Serialize)]
pub struct Nodes {
    pub nodes: Vec<NodeSummary>,
    pub invites: Vec<Invite>,
    /// Those that are open or have replicas.
    pub join_tokens: Vec<JoinToken>,
}

#[derive(Deserialize, Serialize)]
pub struct NodeSummary {
    /// For a replica, `SERVICE/INSTANCE`.
    pub name: String,
    pub instance: String,
    /// The one that it enrolled with, if it is a replica.
    pub join_token: Option<String>,
    pub labels: Labels,
    pub online: bool,
    /// What it has confirmed.
    pub revision: Option<u32>,
    pub step: Option<Step>,
    pub current: bool,
    /// What the latest revision gives it.
    pub policy: String,
    pub refusal: Option<String>,
    /// Says so if several processes use its identity.
    pub conflict: Option<String>,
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
    #[serde(default)]
    pub replicas: bool,
    pub max_uses: Option<NonZeroU32>,
    #[serde(default)]
    pub networks: Vec<IpNet>,
}

#[derive(Deserialize, Serialize)]
pub struct Invite {
    pub name: String,
    pub labels: Labels,
    pub expires: String,
    /// Only a join token for replicas has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub id: Option<String>,
    /// Only in the answer that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

#[derive(Deserialize, Serialize)]
pub struct JoinToken {
    pub id: String,
    pub name: String,
    pub labels: Labels,
    pub expires: String,
    /// Whether it can still enrol replicas.
    pub open: bool,
    pub uses: i64,
    pub max_uses: Option<i64>,
    /// Empty for any.
    pub networks: Vec<IpNet>,
    pub created_by: String,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveRequest {
    /// Each is a node's or a service's name, or `NAME/INSTANCE`.
    #[serde(default)]
    pub names: Vec<String>,
    /// Their IDs.
    #[serde(default)]
    pub join_tokens: Vec<String>,
    /// Only closes those join tokens.
    #[serde(default)]
    pub keep_replicas: bool,
}

#[derive(Deserialize, Serialize)]
pub struct Removal {
    pub removed: Vec<String>,
    pub withdrawn: Vec<String>,
    /// Who may not hear of it.
    pub unseen: Vec<String>,
    pub revision: u32,
}

#[derive(Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct GrantRequest {
    pub name: String,
    pub role: Role,
    pub expires: Option<String>,
    #[serde(default)]
    pub names: Vec<String>,
    #[serde(default)]
    pub labels: Labels,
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
    #[serde(flatten)]
    pub scope: EnrollerScope,
    /// Only in the answer that creates it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

/// What an enroller may invite. Empty for the other roles.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct EnrollerScope {
    /// Each may start with `*.`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub names: Vec<String>,
    /// All its invites have these and no others, since labels choose a node's policy and tenant.
    #[serde(skip_serializing_if = "Labels::is_empty")]
    pub labels: Labels,
}

#[derive(Deserialize, Serialize)]
pub struct Revoked {
    pub revoked: String,
    /// The IDs of those that it created.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub open_join_tokens: Vec<String>,
}

#[derive(Clone, Copy, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Role {
    Administrator,
    ReadOnly,
    /// Sends findings, and can do nothing else.
    Scanner,
    /// Makes invites and join tokens for some names, and can do nothing else.
    Enroller,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Administrator => "administrator",
            Self::ReadOnly => "read-only",
            Self::Scanner => "scanner",
            Self::Enroller => "enroller",
        }
    }
}
