//! One way in which one endpoint is spoken to, or one use of an algorithm in a file. Its fields are
//! a promise to whoever parses them.

mod file;

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

pub use file::{InFile, Kind, Skipped, Standing, Tree, Use};

pub const MAX_CLIENTS: usize = 16;
pub const UNABLE_CLIENT: &str = "a client offered no post-quantum group";
const MAX_NOTES: usize = 16;
const MAX_TEXT_CHARS: usize = 255;

/// What wasn't seen is null or empty.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Finding {
    /// `ip:port` where that is known. Empty for a file.
    pub server: String,
    /// From DNS, or from the target as it was given. For a file, its scan's name.
    pub name: Option<String>,
    pub protocol: Option<String>,
    /// Where packets were seen.
    pub transport: Option<Transport>,
    /// The cleartext protocol that came before TLS.
    pub starttls: Option<String>,
    pub version: Option<String>,
    pub key_exchange: Option<String>,
    pub signature: Option<String>,
    pub cipher: Option<String>,
    pub sni: Option<String>,
    /// Of the key exchange, or of a file's algorithm.
    pub status: Status,
    pub authentication: Status,
    /// Why `status` is unknown.
    pub reason: Option<String>,

    pub risk: Risk,
    pub risk_reasons: Vec<String>,
    /// Kinds, never values.
    pub sensitive: BTreeSet<String>,
    pub tenant: Option<String>,
    pub data_lifetime_years: Option<f64>,
    pub advice: Vec<String>,
    /// What must be run once before `command`.
    pub setup_commands: Vec<String>,
    pub command: Option<String>,
    /// For each client's host.
    pub client_command: Option<String>,
    pub profiles: BTreeMap<String, Verdict>,
    pub notes: BTreeSet<String>,

    pub sources: BTreeSet<Source>,
    pub connections: u64,
    pub first_seen: Option<Timestamp>,
    pub last_seen: Option<Timestamp>,
    /// The first connection's.
    pub client: Option<SocketAddr>,
    pub clients: BTreeSet<IpAddr>,
    pub client_key_shares: Vec<String>,
    pub hello_retry: Option<bool>,
    pub resumed: Option<bool>,
    pub banner: Option<String>,
    /// As the server sent it, leaf first.
    pub chain: Vec<ChainLink>,
    pub weakest_link: Option<String>,
    pub supported: Option<Box<Support>>,
    #[serde(flatten)]
    pub file: Option<Box<InFile>>,
    /// Whether its handshake came before the capture did.
    #[serde(skip)]
    pub is_midstream: bool,
}

/// Ordered from best to worst.
#[derive(
    Clone, Copy, Debug, Default, Deserialize, Eq, Hash, Ord, PartialEq, PartialOrd, Serialize,
)]
#[serde(rename_all = "kebab-case")]
pub enum Status {
    QuantumSafe,
    #[default]
    Unknown,
    Classical,
    Cleartext,
}

/// Ordered from best to worst.
#[derive(Clone, Copy, Debug, Default, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Risk {
    None,
    Low,
    #[default]
    Unknown,
    Moderate,
    Critical,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Ord, PartialEq, PartialOrd, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Source {
    Hosts,
    Capture,
    Live,
    Logs,
    Files,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    Tcp,
    Udp,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct ChainLink {
    pub subject: String,
    pub issuer: String,
    pub key: Option<String>,
    /// For RSA.
    pub key_bits: Option<usize>,
    /// Its issuer's, on it.
    pub signature: String,
    pub not_after: Option<Timestamp>,
    pub sha256: String,
}

/// What a probed server agreed to.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default)]
pub struct Support {
    pub versions: Vec<String>,
    pub key_exchanges: Vec<String>,
    pub signatures: Vec<String>,
    pub ciphers: Vec<String>,
    pub accepts_classical: Option<bool>,
    /// Whether a server with STARTTLS also goes on without it.
    pub accepts_cleartext: Option<bool>,
    pub tolerates_large_hello: Option<bool>,
    pub tolerates_split_hello: Option<bool>,
    /// False if the server stopped answering, so that the lists may lack something.
    pub complete: bool,
}

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The parts that fail, or else those that weren't seen.
    pub parts: Vec<String>,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    Meets,
    Fails,
    Unknown,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Meets => "meets",
            Self::Fails => "fails",
            Self::Unknown => "unknown",
        }
    }
}

impl Finding {
    pub fn is_over_tcp(&self) -> bool {
        self.transport == Some(Transport::Tcp)
    }

    pub fn unknown(reason: impl AsRef<str>) -> Self {
        Self { reason: Some(text(reason.as_ref().as_bytes())), ..Self::default() }
    }

    /// For a capture or a log, or a part of one, that wasn't read.
    pub fn unread(name: &str, source: Source, reason: impl AsRef<str>) -> Self {
        Self { server: text(name.as_bytes()), sources: [source].into(), ..Self::unknown(reason) }
    }

    /// Whether a probe saw it offer TLS and go on without it too.
    pub fn accepts_cleartext(&self) -> bool {
        self.supported.as_ref().is_some_and(|all| all.accepts_cleartext == Some(true))
    }

    pub fn cleartext(protocol: Option<&str>) -> Self {
        let (status, protocol) = (Status::Cleartext, protocol.map(str::to_owned));
        Self { protocol, status, authentication: status, ..Self::default() }
    }

    pub fn note(&mut self, note: impl Into<String>) {
        if self.notes.len() < MAX_NOTES {
            self.notes.insert(note.into());
        }
    }

    pub fn speaks(&self, protocol: &str) -> bool {
        self.protocol.as_deref() == Some(protocol)
    }

    /// With TLS after it or without.
    pub fn carries(&self, protocol: &str) -> bool {
        self.speaks(protocol) || self.starttls.as_deref() == Some(protocol)
    }

    /// The best name that is known for the server.
    pub fn host_name(&self) -> Option<&str> {
        self.sni.as_deref().or(self.name.as_deref())
    }

    /// Such as `smtp+tls`.
    pub fn full_protocol(&self) -> String {
        let parts: Vec<&str> =
            self.starttls.iter().chain(&self.protocol).map(|one| &**one).collect();
        parts.join("+")
    }
}

impl Status {
    pub const ALL: [Self; 4] = [Self::QuantumSafe, Self::Classical, Self::Cleartext, Self::Unknown];

    pub fn name(self) -> &'static str {
        match self {
            Self::QuantumSafe => "quantum-safe",
            Self::Unknown => "unknown",
            Self::Classical => "classical",
            Self::Cleartext => "cleartext",
        }
    }
}

impl Risk {
    pub const ALL: [Self; 5] =
        [Self::Critical, Self::Moderate, Self::Unknown, Self::Low, Self::None];

    pub fn name(self) -> &'static str {
        match self {
            Self::None => "none",
            Self::Low => "low",
            Self::Unknown => "unknown",
            Self::Moderate => "moderate",
            Self::Critical => "critical",
        }
    }
}

/// A stranger's bytes, cut to a bounded length.
pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(&bytes[..bytes.len().min(4 * MAX_TEXT_CHARS)])
        .chars()
        .take(MAX_TEXT_CHARS)
        .collect()
}

/// A last label that is a number is a mistyped address, which a resolver would guess at.
pub fn is_host_name(text: &str) -> bool {
    let name = text.strip_suffix('.').unwrap_or(text);
    let fits = |label: &str| {
        (1..=63).contains(&label.len())
            && !label.starts_with('-')
            && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
    };
    let last = name.rsplit('.').next().unwrap_or_default();
    let is_number =
        last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit() || byte == b'-');
    name.len() <= 253 && name.split('.').all(fits) && !is_number
}
