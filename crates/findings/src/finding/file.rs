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
    /// The file on disk that `path` leads into.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub archive: Option<String>,
    /// Its number in the image, from 1, and the start of its digest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub layer: Option<String>,
    /// The one that added it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// What deleted or replaced it, though it can still be read.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub removed_in: Option<String>,
    /// How many findings were folded into this one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub count: Option<u64>,
    /// Whether the scan found a CA's certificate for this private key.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_ca_key: bool,
    /// For a private key or a CA's certificate: tells one key from another, within one process.
    #[serde(skip)]
    pub key_id: Option<u64>,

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
    /// A compiled program, a TLS library or a runtime.
    Program,
    /// Many roots, in one file or folder.
    TrustStore,
    /// The findings in another project's code.
    Vendored,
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

    /// Such as `layer 2 (5f70bf18a086)`, if it is in an image or in git's history.
    pub fn origin(&self) -> Option<String> {
        let layer = self.layer.as_ref().map(|layer| format!("layer {layer}"));
        layer.or(self.commit.as_ref().map(|commit| format!("commit {commit}")))
    }

    /// Whether what it protects today could be read later.
    pub fn may_guard_secrets(&self) -> bool {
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
            Self::Program => "program",
            Self::TrustStore => "trust-store",
            Self::Vendored => "vendored",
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
    /// Adds the other's counts.
    pub fn add(&mut self, other: &Self) {
        let (own, more) = (&mut self.skipped, &other.skipped);
        for (sum, count) in [
            (&mut self.read, other.read),
            (&mut self.ignored, other.ignored),
            (&mut self.source_lines, other.source_lines),
            (&mut self.suppressed, other.suppressed),
            (&mut own.unreadable, more.unreadable),
            (&mut own.binary, more.binary),
            (&mut own.too_large, more.too_large),
            (&mut own.links, more.links),
            (&mut own.special, more.special),
        ] {
            *sum = sum.saturating_add(count);
        }
        self.objects = self.objects.into_iter().chain(other.objects).reduce(u64::saturating_add);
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
