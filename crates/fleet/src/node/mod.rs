//! What a node and its control plane tell each other.

pub mod messages;
pub mod usage;

use std::net::IpAddr;

use self::messages::Endpoint;
use crate::intercept::Enforcement;
use crate::names::Labels;

/// What the control plane knows of a node, for checking a policy or a flow.
#[derive(Default)]
pub struct NodeRecord {
    pub node_id: String,
    /// Replicas share it.
    pub name: String,
    pub is_replica: bool,
    pub labels: Labels,
    pub endpoints: Vec<Endpoint>,
    pub addresses: Vec<IpAddr>,
    pub enforcement: Enforcement,
    pub is_online: bool,
}
