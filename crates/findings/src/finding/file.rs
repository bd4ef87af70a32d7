//! One key, setting, use of an algorithm or dependency in a file.

use std::collections::BTreeSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{ChainLink, Status};

#[derive(Clone, Debug, Deserialize, PartialEq, Serialize)]
pub struct FileFinding {
    /// From the working folder, if it is under that.
    pub path: String,
    /// None in a binary file.
    pub line: Option<usize>,
    pub kind: Kind,
    pub algorithm: Option<String>,
    pub key_bits: Option<usize>,
    #[serde(rename = "use")]
    pub purpose: Use,
    /// Broken or too small today, with no quantum computer.
    pub weak: bool,
    /// Names alone, and never a line's text or a key's bytes.
    pub evidence: String,
    /// The function or the token that it is in.
    pub scope: Option<String>,
    pub replacement: Option<String>,
    /// The same while only the lines around it change.
    pub fingerprint: String,
    pub baseline: Option<BaselineState>,
    /// Tells one unnamed tree from another. Two checkouts of the same files have the same.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tree_id: Option<String>,

    // In JSON, these are in the fields that a network finding has for them.
    #[serde(skip)]
    pub scan_name: Option<String>,
    #[serde(skip)]
    pub status: Status,
    /// Why `status` is unknown.
    #[serde(skip)]
    pub reason: Option<String>,
    #[serde(skip)]
    pub notes: BTreeSet<String>,
    #[serde(skip)]
    pub certificate: Option<ChainLink>,
    /// Whether `path` names an object in a Kubernetes cluster.
    #[serde(skip)]
    pub is_in_cluster: bool,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, Hash, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    Certificate,
    Request,
    Crl,
    PrivateKey,
    PublicKey,
    SecretKey,
    Parameters,
    EncryptedFile,
    Setting,
    Code,
    Dependency,
    Mechanism,
    /// The pods of one controller in a Kubernetes cluster.
    Workload,
    /// A file or a folder that wasn't read.
    Unread,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Use {
    /// Encrypting to a public key too.
    KeyExchange,
    Signature,
    /// Either of those.
    PublicKey,
    Hash,
    Cipher,
    Protocol,
    Library,
}

#[derive(Clone, Copy, Debug, Deserialize, Eq, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum BaselineState {
    New,
    Known,
}

/// What a scan of files went through.
#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct TreeSummary {
    pub name: Option<String>,
    pub read: u64,
    /// Files that git ignores, whose source and dependencies are skipped.
    pub ignored: u64,
    pub source_lines: u64,
    /// Findings that a comment turned off.
    pub suppressed: u64,
    pub skipped: Skipped,
    /// Those that were read from a Kubernetes cluster, if one was scanned.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub objects: Option<u64>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Skipped {
    pub unreadable: u64,
    pub binary: u64,
    pub too_large: u64,
    /// To a folder, to nothing, or in a loop.
    pub links: u64,
    /// Pipes, sockets and devices.
    pub special: u64,
}

impl FileFinding {
    /// Such as `RSA-2048`.
    pub fn sized_algorithm(&self) -> Option<String> {
        let bits = self.key_bits.map(|bits| format!("-{bits}")).unwrap_or_default();
        Some(format!("{}{bits}", self.algorithm.as_ref()?))
    }

    /// Whether what it protects today could be read later.
    pub(crate) fn may_guard_secrets(&self) -> bool {
        self.kind != Kind::Mechanism
            && matches!(self.purpose, Use::KeyExchange | Use::PublicKey | Use::Protocol)
    }
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Self::Certificate => "certificate",
            Self::Request => "request",
            Self::Crl => "crl",
            Self::PrivateKey => "private-key",
            Self::PublicKey => "public-key",
            Self::SecretKey => "secret-key",
            Self::Parameters => "parameters",
            Self::EncryptedFile => "encrypted-file",
            Self::Setting => "setting",
            Self::Code => "code",
            Self::Dependency => "dependency",
            Self::Mechanism => "mechanism",
            Self::Workload => "workload",
            Self::Unread => "unread",
        }
    }
}

impl Use {
    pub fn name(self) -> &'static str {
        match self {
            Self::KeyExchange => "key-exchange",
            Self::Signature => "signature",
            Self::PublicKey => "public-key",
            Self::Hash => "hash",
            Self::Cipher => "cipher",
            Self::Protocol => "protocol",
            Self::Library => "library",
        }
    }
}

impl TreeSummary {
    pub(crate) fn plus(self, other: Self) -> Self {
        let (own, more) = (self.skipped, other.skipped);
        Self {
            name: None,
            read: self.read.saturating_add(other.read),
            ignored: self.ignored.saturating_add(other.ignored),
            source_lines: self.source_lines.saturating_add(other.source_lines),
            suppressed: self.suppressed.saturating_add(other.suppressed),
            objects: [self.objects, other.objects]
                .into_iter()
                .flatten()
                .reduce(u64::saturating_add),
            skipped: Skipped {
                unreadable: own.unreadable.saturating_add(more.unreadable),
                binary: own.binary.saturating_add(more.binary),
                too_large: own.too_large.saturating_add(more.too_large),
                links: own.links.saturating_add(more.links),
                special: own.special.saturating_add(more.special),
            },
        }
    }
}

impl fmt::Display for TreeSummary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let files = (self.objects.is_none() || self.read > 0).then(|| {
            format!("Files read: {}, with {} lines of source.", self.read, self.source_lines)
        });
        let objects = self.objects.map(|count| format!("Kubernetes objects read: {count}."));
        f.write_str(&Vec::from_iter(objects.into_iter().chain(files)).join(" "))?;
        if self.ignored > 0 {
            write!(f, " Ignored by git, and searched for keys: {}.", self.ignored)?;
        }
        let skipped: Vec<_> =
            self.skipped.counts().map(|(count, why)| format!("{count} {why}")).collect();
        if !skipped.is_empty() {
            write!(f, " Skipped: {}.", skipped.join(", "))?;
        }
        match self.suppressed {
            0 => Ok(()),
            count => write!(f, " Turned off by comments: {count}."),
        }
    }
}

impl Skipped {
    /// Those that aren't zero.
    fn counts(&self) -> impl Iterator<Item = (u64, &'static str)> {
        let all = [
            (self.unreadable, "unreadable"),
            (self.binary, "binary"),
            (self.too_large, "too large"),
            (self.links, "links"),
            (self.special, "pipes, sockets or devices"),
        ];
        all.into_iter().filter(|(count, _)| *count > 0)
    }
}
