use std::collections::BTreeSet;
use std::io;
use std::net::IpAddr;

/// Those of this network namespace's interfaces.
pub fn own_addresses() -> io::Result<BTreeSet<IpAddr>> {
    let ip = |entry: nix::ifaddrs::InterfaceAddress| {
        let address = entry.address?;
        let v4 = address.as_sockaddr_in().map(|v4| v4.ip().into());
        v4.or_else(|| address.as_sockaddr_in6().map(|v6| v6.ip().into()))
    };
    Ok(nix::ifaddrs::getifaddrs()?.filter_map(ip).collect())
}
