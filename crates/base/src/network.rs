//! IP networks, as people type them.

use std::net::IpAddr;

use ipnet::IpNet;

/// A network in CIDR form, or one address.
pub fn parse(text: &str) -> Result<IpNet, String> {
    text.parse()
        .or_else(|_| text.parse::<IpAddr>().map(IpNet::from))
        .map_err(|_| format!("{text:?} isn't an IP address or a network such as 10.0.0.0/8"))
}
