//! Whom a certificate is for.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use rustls_pki_types::DnsName;
use x509_cert::der;
use x509_cert::der::asn1::{Ia5String, ObjectIdentifier, OctetString};
use x509_cert::der::oid::db::rfc5280;
use x509_cert::ext::pkix::name::GeneralName;

use crate::Claims;

/// All that a CA says of a server or a client.
#[derive(Clone, Debug)]
pub struct Subject {
    pub names: Vec<SubjectName>,
    pub usages: Vec<Usage>,
    pub claims: Claims,
}

/// A name that a certificate vouches for.
#[derive(Clone, Debug, Eq, PartialEq)]
pub enum SubjectName {
    /// In lower case; it may start with `*.`.
    Dns(String),
    Ip(IpAddr),
    Uri(String),
}

/// Which end of a connection a certificate is for.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub enum Usage {
    Server,
    Client,
}

impl SubjectName {
    pub(crate) fn encode(&self) -> der::Result<GeneralName> {
        Ok(match self {
            Self::Dns(name) => GeneralName::DnsName(Ia5String::new(name)?),
            Self::Uri(uri) => GeneralName::UniformResourceIdentifier(Ia5String::new(uri)?),
            Self::Ip(IpAddr::V4(ip)) => GeneralName::IpAddress(OctetString::new(ip.octets())?),
            Self::Ip(IpAddr::V6(ip)) => GeneralName::IpAddress(OctetString::new(ip.octets())?),
        })
    }

    /// The DNS, IP and URI names among these, as they stand.
    pub(crate) fn decode(names: &[GeneralName]) -> impl Iterator<Item = Self> {
        names.iter().filter_map(|name| match name {
            // A URI has a colon and a DNS name has none, so neither can pose as the other.
            GeneralName::UniformResourceIdentifier(uri) if uri.as_str().contains(':') => {
                Some(Self::Uri(uri.to_string()))
            }
            GeneralName::DnsName(host) if !host.as_str().contains(':') => {
                Some(Self::Dns(host.to_string()))
            }
            GeneralName::IpAddress(octets) => Self::ip(octets.as_bytes()),
            _ => None,
        })
    }

    pub(crate) fn ip(octets: &[u8]) -> Option<Self> {
        let v4 = <[u8; 4]>::try_from(octets).map(IpAddr::from);
        v4.or_else(|_| <[u8; 16]>::try_from(octets).map(IpAddr::from)).ok().map(Self::Ip)
    }
}

impl FromStr for SubjectName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let host = text.strip_suffix('.').unwrap_or(text);
        if let Ok(ip) = text.trim_matches(['[', ']']).parse() {
            Ok(Self::Ip(ip))
        } else if DnsName::try_from(host.strip_prefix("*.").unwrap_or(host)).is_ok() {
            Ok(Self::Dns(host.to_ascii_lowercase()))
        } else if (text.contains("://") || text.starts_with("urn:"))
            && text.bytes().all(|byte| byte.is_ascii_graphic())
        {
            Ok(Self::Uri(text.to_owned()))
        } else {
            Err(format!(
                "{text:?} is not a DNS name (in ASCII, without a port), an IP address or a URI"
            ))
        }
    }
}

impl fmt::Display for SubjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(text) | Self::Uri(text) => f.write_str(text),
            Self::Ip(ip) => ip.fmt(f),
        }
    }
}

impl Usage {
    pub const BOTH: [Self; 2] = [Self::Server, Self::Client];

    pub(crate) fn oid(self) -> ObjectIdentifier {
        match self {
            Self::Server => rfc5280::ID_KP_SERVER_AUTH,
            Self::Client => rfc5280::ID_KP_CLIENT_AUTH,
        }
    }
}

impl FromStr for Usage {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let named =
            Self::BOTH.into_iter().find(|usage| usage.to_string().eq_ignore_ascii_case(text));
        named.ok_or_else(|| "write server or client".to_owned())
    }
}

impl fmt::Display for Usage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Server => "server",
            Self::Client => "client",
        })
    }
}
