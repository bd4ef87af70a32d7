//! The report that evidence signs.

use serde::{Deserialize, Serialize};

use super::{ClassicalPeer, Gap, RevisionRecord, ServiceTraffic, TenantTraffic};
use crate::evidence::Entry;

#[derive(Deserialize, Serialize)]
pub struct EvidenceReport {
    pub from: String,
    pub to: String,
    pub signed: String,
    pub requested_by: String,
    pub nodes: usize,
    pub policies: Vec<PolicyRecord>,
    pub traffic: TrafficSection,
    pub exceptions: Vec<Exception>,
    pub classical_peers: ClassicalSection,
    pub gaps: GapSection,
    pub audit: AuditSection,
}

#[derive(Deserialize, Serialize)]
pub struct PolicyRecord {
    #[serde(flatten)]
    pub revision: RevisionRecord,
    pub replaced: Option<String>,
    pub enforces_quantum_safe_key_exchange: bool,
    pub enforces_quantum_safe_authentication: bool,
}

#[derive(Deserialize, Serialize)]
pub struct TrafficSection {
    pub from: String,
    pub to: String,
    pub tenants: Vec<TenantTraffic>,
    pub services: Vec<ServiceTraffic>,
}

#[derive(Deserialize, Serialize)]
pub struct Exception {
    pub kind: String,
    pub detail: String,
}

#[derive(Deserialize, Serialize)]
pub struct ClassicalSection {
    pub from: String,
    pub count: i64,
    pub busiest: Vec<ClassicalPeer>,
    /// Absent in evidence from 0.1.0.
    #[serde(default)]
    pub incomplete_nodes: Vec<String>,
}

#[derive(Deserialize, Serialize)]
pub struct GapSection {
    pub count: i64,
    pub longest: Vec<Gap>,
}

#[derive(Deserialize, Serialize)]
pub struct AuditSection {
    pub entries: Vec<Entry>,
    pub last_sequence: i64,
    pub last_hash: String,
}
