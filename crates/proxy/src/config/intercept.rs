//! Which addresses a sidecar takes over.

use std::net::SocketAddr;

use qshield_fleet::intercept::{Addresses, InterceptPermission};

use super::settings::{ClientTls, Limits};

#[derive(Clone)]
pub struct Intercept {
    pub(crate) own: Addresses,
    /// Present if the control plane may add to them.
    pub(crate) permission: Option<InterceptPermission>,
    pub(crate) outbound_port: u16,
    pub(crate) inbound_port: u16,
    pub(crate) mark: u32,
    /// For both directions.
    pub(crate) tls: ClientTls,
    pub(crate) resumption: bool,
    pub(crate) limits: Limits,
}

/// The listener shares its socket with others, and gets only what was dialled to `address`.
#[derive(Clone, Copy)]
pub struct Intercepted {
    pub(crate) address: SocketAddr,
    pub(crate) mark: u32,
}

impl Intercepted {
    /// The handshake covers it, so nobody on the path can steer a stream to another port.
    pub(crate) fn alpn(self) -> String {
        format!("qshield-intercept/1:{}", self.address.port())
    }
}
