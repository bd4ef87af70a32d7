//! The names, labels and addresses that operators give.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use qshield_net::address::UpstreamAddress;
use qshield_pki::{Label, SubjectName};
use serde::{Deserialize, Serialize};

/// What nodes and commands ask for in their hello.
pub const CONTROL_PLANE: &str = "control.qshield.internal";
pub const ADMINISTRATOR: &str = "administrator.qshield.internal";
const RESERVED: [&str; 2] = ["localhost", "qshield.internal"];
const MAX_LABELS: usize = 32;
pub const MAX_ADDRESSES: usize = 16;

pub type Labels = BTreeMap<String, String>;

/// Where a control plane can be reached.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address(UpstreamAddress);

pub fn node_name(text: &str) -> Result<String, String> {
    let Ok(SubjectName::Dns(name)) = text.trim().parse() else {
        return Err(format!(
            "{text:?} can't name a node; give a DNS name, such as db or api.example"
        ));
    };
    let is_under = |domain: &&str| name == *domain || name.ends_with(&format!(".{domain}"));
    if name.contains('*') {
        Err(format!("{name} is a wildcard, and would stand for other nodes; give one name"))
    } else if let Some(domain) = RESERVED.into_iter().find(is_under) {
        Err(format!("{domain} and the names under it are reserved; choose another"))
    } else {
        Ok(name)
    }
}

/// The DNS name in a node's listed name, which for a replica is `SERVICE/INSTANCE`.
pub fn service_of(listed_name: &str) -> &str {
    listed_name.split_once('/').map_or(listed_name, |(service, _)| service)
}

/// A node's name, or `*.DOMAIN` for those one level below a domain.
pub fn name_pattern(text: &str) -> Result<String, String> {
    match text.trim().strip_prefix("*.") {
        Some(domain) => Ok(format!("*.{}", node_name(domain)?)),
        None => node_name(text),
    }
}

/// As the SPIFFE ID specification has it, in lower case.
pub fn trust_domain(text: &str) -> Result<String, String> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
    if (1..=255).contains(&text.len()) && text.bytes().all(is_allowed) {
        Ok(text.to_ascii_lowercase())
    } else {
        Err("give a name such as example.org, with no scheme, port or path".to_owned())
    }
}

/// A tenant, a label's key or value, or a grant's name, in lower case.
pub fn word(text: &str) -> Result<String, String> {
    text.trim().parse::<Label>().map(|word| word.to_string()).map_err(|_| {
        format!("{text:?} won't do; use up to 64 letters, digits, dots, hyphens and underscores, a letter or digit first")
    })
}

/// One `KEY=VALUE`.
pub fn label(text: &str) -> Result<(String, String), String> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE, such as tenant=acme")?;
    Ok((word(key)?, word(value)?))
}

pub fn labels(pairs: impl IntoIterator<Item = (String, String)>) -> Result<Labels, String> {
    let mut labels = Labels::new();
    for (key, value) in pairs {
        let (key, value) = (word(&key)?, word(&value)?);
        if labels.insert(key.clone(), value.clone()).is_some_and(|other| other != value) {
            return Err(format!("the label {key} has two values, and a node has one; keep one"));
        }
    }
    if labels.len() > MAX_LABELS {
        return Err(format!("there can be at most {MAX_LABELS} labels"));
    }
    Ok(labels)
}

pub fn describe(labels: &Labels) -> String {
    labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(",")
}

impl Address {
    /// For its certificate.
    pub fn host(&self) -> Option<SubjectName> {
        match &self.0 {
            UpstreamAddress::Ip(address) => Some(SubjectName::Ip(address.ip())),
            UpstreamAddress::Named(host, _) => host.parse().ok(),
            UpstreamAddress::Unix(_) => None,
        }
    }
}

impl FromStr for Address {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.parse()? {
            UpstreamAddress::Unix(_) => {
                Err("nodes reach a control plane over TCP; give HOST:PORT".to_owned())
            }
            UpstreamAddress::Ip(address) if address.ip().is_unspecified() => {
                Err(format!("no node can dial {address}; give an address that they reach"))
            }
            address => Ok(Self(address)),
        }
    }
}

impl TryFrom<String> for Address {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The user name that an administrator's command reports. It isn't verified.
pub const USER_HEADER: &str = "qshield-user";

pub const HTTP: &str = "http/1.1";
