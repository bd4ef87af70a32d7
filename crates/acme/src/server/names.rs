//! The names that may be ordered.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use ipnet::IpNet;
use qshield_pki::SubjectName;
use qshield_tls::matches_dns;
use serde::{Deserialize, Serialize};

/// One entry of a list of permitted names.
#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub enum PermittedName {
    /// A leading `*.` stands for one label.
    Dns(String),
    Network(IpNet),
}

impl PermittedName {
    pub(super) fn covers(&self, name: &SubjectName) -> bool {
        match (self, name) {
            (Self::Dns(pattern), SubjectName::Dns(name)) => matches_dns(pattern, name),
            (Self::Network(network), SubjectName::Ip(ip)) => network.contains(ip),
            _ => false,
        }
    }
}

impl FromStr for PermittedName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match (text.parse(), text.parse()) {
            (Ok(network), _) => Ok(Self::Network(network)),
            (_, Ok(SubjectName::Ip(ip))) => Ok(Self::Network(IpAddr::into(ip))),
            (_, Ok(SubjectName::Dns(name))) => Ok(Self::Dns(name)),
            _ => Err(format!(
                "{text:?} isn't a DNS name (api.example, *.example), an IP address or a network"
            )),
        }
    }
}

impl fmt::Display for PermittedName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Dns(pattern) => f.write_str(pattern),
            Self::Network(network) => network.fmt(f),
        }
    }
}

impl TryFrom<String> for PermittedName {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<PermittedName> for String {
    fn from(name: PermittedName) -> Self {
        name.to_string()
    }
}
