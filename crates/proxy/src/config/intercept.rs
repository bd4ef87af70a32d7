//! Which addresses a sidecar takes over.

use std::collections::BTreeMap;
use std::net::{IpAddr, SocketAddr};

use ipnet::IpNet;
use qshield_tls::{AllowedName, ServerName};

use super::orders::InterceptPermission;
use super::settings::{ClientTls, Limits};

#[derive(Clone)]
pub struct Intercept {
    pub(crate) own: Addresses,
    /// Present if the control plane may add to them.
    pub(crate) leave: Option<InterceptPermission>,
    pub(crate) outbound_port: u16,
    pub(crate) inbound_port: u16,
    pub(crate) mark: u32,
    /// For both directions.
    pub(crate) tls: ClientTls,
    pub(crate) resumption: bool,
    pub(crate) limits: Limits,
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

/// The listener shares its socket with others, and gets only what was dialled to `address`.
#[derive(Clone, Copy)]
pub struct Intercepted {
    pub(crate) address: SocketAddr,
    pub(crate) mark: u32,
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
    pub(crate) fn is_empty(&self) -> bool {
        self.outbound.is_empty() && self.inbound.is_empty()
    }
}

impl Intercepted {
    /// The handshake covers it, so nobody on the path can steer a stream to another port.
    pub(crate) fn alpn(self) -> String {
        format!("qshield-intercept/1:{}", self.address.port())
    }
}
