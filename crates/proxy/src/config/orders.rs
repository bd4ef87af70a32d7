//! What a node lets its control plane order, and what it then does.

use std::net::SocketAddr;

use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct InterceptPermission {
    /// Those that an inbound order may take. Empty for any.
    pub(crate) ports: Vec<u16>,
    pub(crate) own_port: u16,
    pub(crate) has_ipv6: bool,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Enforcement {
    pub leave: Option<InterceptPermission>,
    pub outbound: Vec<SocketAddr>,
    pub inbound: Vec<SocketAddr>,
    /// Orders, each with why.
    pub refused: Vec<(SocketAddr, String)>,
}

impl InterceptPermission {
    pub fn family_fault(&self, address: SocketAddr) -> Option<String> {
        (address.is_ipv6() && !self.has_ipv6)
            .then(|| "its host had no IPv6 when it read its file".to_owned())
    }

    pub fn inbound_fault(&self, address: SocketAddr) -> Option<String> {
        match address.port() {
            port if port == self.own_port => Some(format!("port {port} is its sidecar's own")),
            port if !self.ports.is_empty() && !self.ports.contains(&port) => {
                Some(format!("port {port} isn't in its `order_ports`"))
            }
            _ => self.family_fault(address),
        }
    }
}
