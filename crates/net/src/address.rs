//! Addresses as operators write them.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use rustls_pki_types::ServerName;

/// Where to listen: `IP:PORT`, a port alone for loopback, or `unix:PATH`.
#[derive(Clone, Debug, Eq, Hash, PartialEq)]
pub enum ListenAddress {
    Tcp(SocketAddr),
    Unix(PathBuf),
}

/// Where to connect: `HOST:PORT`, a port alone for loopback, or `unix:PATH`.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum UpstreamAddress {
    Ip(SocketAddr),
    Named(String, u16),
    Unix(PathBuf),
}

impl ListenAddress {
    pub fn is_local(&self) -> bool {
        match self {
            Self::Tcp(address) => is_loopback(address.ip()),
            Self::Unix(_) => true,
        }
    }

    /// Whether the system picks the port, so that two of these never clash.
    pub fn is_ephemeral(&self) -> bool {
        matches!(self, Self::Tcp(address) if address.port() == 0)
    }
}

impl UpstreamAddress {
    pub fn is_local(&self) -> bool {
        match self {
            Self::Ip(address) => is_loopback(address.ip()),
            Self::Named(host, _) => host == "localhost",
            Self::Unix(_) => true,
        }
    }

    /// The name to expect in its certificate, unless the operator gives another.
    pub fn server_name(&self) -> Option<ServerName<'static>> {
        match self {
            Self::Ip(address) => Some(address.ip().into()),
            Self::Named(host, _) => ServerName::try_from(host.clone()).ok(),
            Self::Unix(_) => ServerName::try_from("localhost").ok(),
        }
    }

    pub fn leads_to(&self, listener: &ListenAddress) -> bool {
        match (self, listener) {
            (Self::Unix(path), ListenAddress::Unix(own)) => path == own,
            (Self::Ip(to), ListenAddress::Tcp(own)) => {
                to == own
                    || (to.port() == own.port() && own.ip().is_unspecified() && self.is_local())
            }
            (Self::Named(_, port), ListenAddress::Tcp(own)) if self.is_local() => {
                *port == own.port()
                    && (own.ip().is_unspecified()
                        || [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()]
                            .contains(&own.ip()))
            }
            _ => false,
        }
    }
}

/// A listening address that can't be a Unix socket.
pub fn tcp_listener(text: &str) -> Result<SocketAddr, String> {
    match text.parse()? {
        ListenAddress::Tcp(address) => Ok(address),
        ListenAddress::Unix(_) => Err("this listens on TCP; give IP:PORT".to_owned()),
    }
}

/// Shows an IPv4 client of a dual-stack socket as IPv4.
pub fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}

/// What a limit for each source counts a peer as. One host has a whole /64.
pub fn source_of(peer: IpAddr) -> IpAddr {
    match peer.to_canonical() {
        ip if ip.is_loopback() => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(ip) => IpAddr::V6((ip.to_bits() >> 64 << 64).into()),
        ip => ip,
    }
}

pub fn is_loopback(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback()
}

impl FromStr for ListenAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse(text)? {
            UpstreamAddress::Ip(address) => Ok(Self::Tcp(address)),
            UpstreamAddress::Unix(path) => Ok(Self::Unix(path)),
            UpstreamAddress::Named(host, port) if host == "localhost" => {
                Ok(Self::Tcp((Ipv4Addr::LOCALHOST, port).into()))
            }
            UpstreamAddress::Named(_, port) => Err(format!(
                "{text:?} names a host; listen on an IP address, such as 0.0.0.0:{port} for all"
            )),
        }
    }
}

impl FromStr for UpstreamAddress {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match parse(text)? {
            Self::Ip(address) if address.port() == 0 => Err("port 0 can't be dialled".to_owned()),
            Self::Named(_, 0) => Err("port 0 can't be dialled".to_owned()),
            address => Ok(address),
        }
    }
}

fn parse(text: &str) -> Result<UpstreamAddress, String> {
    if let Some(path) = text.strip_prefix("unix:").filter(|path| !path.is_empty()) {
        return Ok(UpstreamAddress::Unix(path.into()));
    }
    if let Ok(address) = text.parse() {
        return Ok(UpstreamAddress::Ip(address));
    }
    let (host, port) = text.rsplit_once(':').unwrap_or(("", text));
    match port.parse() {
        Ok(port) if host.is_empty() => Ok(UpstreamAddress::Ip((Ipv4Addr::LOCALHOST, port).into())),
        Ok(port) if matches!(ServerName::try_from(host), Ok(ServerName::DnsName(_))) => {
            Ok(UpstreamAddress::Named(host.to_ascii_lowercase(), port))
        }
        _ if text.contains("://") => Err(format!("{text:?} is a URL; give only its HOST:PORT")),
        _ => Err(format!("{text:?} isn't an address; write HOST:PORT, [IPV6]:PORT or unix:PATH")),
    }
}

impl fmt::Display for ListenAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

impl fmt::Display for UpstreamAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip(address) => address.fmt(f),
            Self::Named(host, port) => write!(f, "{host}:{port}"),
            Self::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_port_alone_means_loopback() {
        for text in ["8443", ":8443", "localhost:8443"] {
            assert_eq!(text.parse::<ListenAddress>().unwrap().to_string(), "127.0.0.1:8443");
        }
    }

    #[test]
    fn mistakes_say_what_to_write() {
        for (text, hint) in [
            ("http://db:80", "is a URL"),
            ("db", "HOST:PORT"),
            ("::1:80", "[IPV6]:PORT"),
            ("db:65536", "HOST:PORT"),
            ("db:0", "port 0"),
        ] {
            assert!(text.parse::<UpstreamAddress>().unwrap_err().contains(hint), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn what_parses_prints_as_the_same_address(text in "(unix|\\[::1\\]|10\\.0\\.0\\.1|[a-zA-Z.]{0,5}|\\PC{0,4}):?[0-9]{0,5}") {
            if let Ok(address) = text.parse::<UpstreamAddress>() {
                prop_assert_eq!(address.to_string().parse(), Ok(address));
            }
        }
    }
}
