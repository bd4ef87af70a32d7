//! Flows between nodes, and protecting them.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use crate::flow::Flow;

#[derive(Deserialize, Serialize)]
pub struct Flows {
    pub flows: Vec<FlowSummary>,
}

#[derive(Deserialize, Serialize)]
pub struct FlowSummary {
    pub id: String,
    #[serde(flatten)]
    pub flow: Flow,
    pub state: FlowState,
    /// What keeps it from being protected.
    pub problem: Option<String>,
    /// What approves it, if it is between Kubernetes workloads.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub command: Option<String>,
    /// The client's addresses that the server intercepts, or would.
    pub from: Vec<IpAddr>,
    #[serde(flatten)]
    pub finding: FlowFinding,
}

/// What the scan said.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct FlowFinding {
    pub protocol: Option<String>,
    pub reason: Option<String>,
    pub last_seen: Option<String>,
}

/// Those that need attention come first.
#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FlowState {
    Unconfirmed,
    Proposed,
    Protecting,
    Undoing,
    Undone,
    Protected,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct ProtectRequest {
    pub ids: Vec<String>,
}

#[derive(Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub struct UnprotectRequest {
    pub ids: Vec<String>,
    #[serde(default)]
    pub force: bool,
}

#[derive(Deserialize, Serialize)]
pub struct FlowsChanged {
    pub changed: Vec<String>,
    pub revision: u32,
    pub rollout: u32,
}
