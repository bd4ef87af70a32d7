//! The addresses that a sidecar intercepts, and those that it lets its control plane add.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use qshield_tls::{AllowedName, ServerName};
use serde::{Deserialize, Serialize};

#[derive(Clone, Deserialize, PartialEq, Serialize)]
pub struct InterceptPermission {
    /// Those that an inbound order may take. Empty for any.
    pub ports: Vec<u16>,
    pub own_port: u16,
    pub has_ipv6: bool,
}

#[derive(Clone, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Enforcement {
    #[serde(rename = "leave")]
    pub permission: Option<InterceptPermission>,
    pub outbound: Vec<SocketAddr>,
    pub inbound: Vec<SocketAddr>,
    /// Orders, each with why.
    pub refused: Vec<(SocketAddr, String)>,
}

impl InterceptPermission {
    pub fn family_problem(&self, address: SocketAddr) -> Option<String> {
        (address.is_ipv6() && !self.has_ipv6)
            .then(|| "its host had no IPv6 when it read its file".to_owned())
    }

    pub fn inbound_problem(&self, address: SocketAddr) -> Option<String> {
        match address.port() {
            port if port == self.own_port => Some(format!("port {port} is its sidecar's own")),
            port if !self.ports.is_empty() && !self.ports.contains(&port) => {
                Some(format!("port {port} isn't in its `order_ports`"))
            }
            _ => self.family_problem(address),
        }
    }
}

#[derive(Clone, Default, PartialEq)]
pub struct Addresses {
    /// With the node that is expected at each.
    pub outbound: BTreeMap<SocketAddr, ServerName<'static>>,
    pub inbound: BTreeMap<SocketAddr, Callers>,
}

#[derive(Clone, Default, PartialEq)]
pub struct Callers {
    pub allow: Vec<AllowedName>,
    /// Other sources reach the service as they did.
    pub from: Vec<IpNet>,
}

/// Whether it names one host, wherever it is used.
pub fn can_be_intercepted(ip: IpAddr) -> bool {
    let is_special = match ip {
        IpAddr::V4(v4) => v4.is_broadcast(),
        IpAddr::V6(v6) => v6.is_unicast_link_local() || v6.to_ipv4_mapped().is_some(),
    };
    !(is_special || ip.is_loopback() || ip.is_unspecified() || ip.is_multicast())
}

impl Addresses {
    pub fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty()
    }
}
