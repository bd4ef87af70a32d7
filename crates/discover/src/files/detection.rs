//! What the reader of one format returns, and how that becomes a finding.

use qshield_crypto::algorithm::{Algorithm, Purpose};
use qshield_findings::algorithms::{is_kyber_draft, kyber_note};
use qshield_findings::{ChainLink, FileFinding, Kind, LEAST_MODULUS_BITS, Status, Use, text};

pub(super) const MAX_IN_A_FILE: usize = 10_000;

/// What is known of an algorithm, wherever it was seen.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct AlgorithmInfo {
    pub(super) name: Option<String>,
    pub(super) status: Status,
    pub(super) purpose: Use,
    pub(super) is_weak: bool,
    /// Where the one for its purpose won't do.
    pub(super) replacement: Option<String>,
    pub(super) bits: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Detection {
    /// In the file's text.
    pub(super) offset: Option<usize>,
    pub(super) kind: Kind,
    pub(super) info: AlgorithmInfo,
    pub(super) evidence: String,
    pub(super) scope: Option<String>,
    /// The reason, if its status is unknown.
    pub(super) note: Option<String>,
    pub(super) certificate: Option<Box<ChainLink>>,
    /// See [`FileFinding::key_id`].
    pub(super) key_id: Option<u64>,
}

/// Those of one file.
#[derive(Default)]
pub(super) struct Detections {
    pub(super) kept: Vec<Detection>,
    pub(super) left_out: u64,
}

impl AlgorithmInfo {
    pub(super) const UNKNOWN: Self = Self {
        name: None,
        status: Status::Unknown,
        purpose: Use::PublicKey,
        is_weak: false,
        replacement: None,
        bits: None,
    };

    pub(super) fn classical(name: &str, purpose: Use) -> Self {
        Self { name: Some(name.to_owned()), status: Status::Classical, purpose, ..Self::UNKNOWN }
    }

    pub(super) fn quantum_safe(name: &str, purpose: Use) -> Self {
        Self { status: Status::QuantumSafe, ..Self::classical(name, purpose) }
    }

    pub(super) fn weak(name: &str, purpose: Use) -> Self {
        Self { is_weak: true, ..Self::classical(name, purpose) }
    }

    pub(super) fn of(row: &Algorithm) -> Self {
        let purpose = match row.purpose() {
            Purpose::KeyExchange => Use::KeyExchange,
            // The same keys encrypt, or agree on a secret.
            _ if row.name() == "RSA" || row.name().starts_with("ECDSA") => Use::PublicKey,
            _ => Use::Signature,
        };
        match row.is_quantum_safe() {
            true => Self::quantum_safe(row.name(), purpose),
            false => Self::classical(row.name(), purpose),
        }
    }

    /// For RSA, DSA and DH.
    pub(super) fn with_modulus(self, bits: Option<usize>) -> Self {
        Self { bits, is_weak: bits.is_some_and(|bits| bits < LEAST_MODULUS_BITS), ..self }
    }

    /// Settles the use of a key that could have either.
    pub(super) fn used_for(self, purpose: Use) -> Self {
        if self.purpose == Use::PublicKey { Self { purpose, ..self } } else { self }
    }

    fn usual_replacement(&self) -> Option<&'static str> {
        match self.purpose {
            _ if self.name.as_deref().is_some_and(is_kyber_draft) => Some("X25519MLKEM768"),
            _ if self.status != Status::Classical => None,
            Use::KeyExchange => Some("X25519MLKEM768, or X-Wing outside TLS"),
            Use::Signature => Some("ML-DSA-65"),
            Use::PublicKey => Some("ML-DSA-65 to sign, X-Wing to encrypt"),
            Use::Hash => Some("SHA-256"),
            Use::Cipher => Some("AES-256-GCM"),
            Use::Protocol => Some("TLSv1.3"),
            Use::Library => Some("a library with ML-KEM and ML-DSA"),
        }
    }
}

impl Detection {
    pub(super) fn new(kind: Kind, info: AlgorithmInfo, evidence: impl AsRef<str>) -> Self {
        let evidence = text(evidence.as_ref().as_bytes());
        Self {
            offset: None,
            kind,
            info,
            evidence,
            scope: None,
            note: None,
            certificate: None,
            key_id: None,
        }
    }

    pub(super) fn unknown(kind: Kind, evidence: impl AsRef<str>, reason: &str) -> Self {
        Self::new(kind, AlgorithmInfo::UNKNOWN, evidence).with_note(reason)
    }

    pub(super) fn at(self, offset: usize) -> Self {
        Self { offset: Some(offset), ..self }
    }

    pub(super) fn with_note(self, note: impl Into<String>) -> Self {
        Self { note: Some(note.into()), ..self }
    }

    /// With no path or fingerprint yet.
    pub(super) fn into_finding(self, line: Option<usize>) -> FileFinding {
        let Self { kind, info, evidence, scope, mut note, certificate, key_id, .. } = self;
        let usual = info.usual_replacement().map(str::to_owned);
        let AlgorithmInfo { name, status, purpose, is_weak, replacement, bits } = info;
        let reason = (status == Status::Unknown).then(|| {
            note.take().unwrap_or("its algorithm isn't one that qshield knows".to_owned())
        });
        let draft = name.as_deref().filter(|name| is_kyber_draft(name)).map(kyber_note);
        FileFinding {
            path: String::new(),
            line,
            kind,
            algorithm: name,
            key_bits: bits,
            purpose,
            weak: is_weak,
            evidence,
            scope,
            replacement: replacement.or(usual),
            fingerprint: String::new(),
            baseline: None,
            tree_id: None,
            scan_name: None,
            status,
            reason,
            notes: note.into_iter().chain(draft).collect(),
            certificate: certificate.map(|link| *link),
            is_in_cluster: false,
            archive: None,
            layer: None,
            commit: None,
            removed_in: None,
            count: None,
            is_ca_key: false,
            key_id,
        }
    }
}

impl Detections {
    pub(super) fn push(&mut self, detection: Detection) {
        if self.kept.len() < MAX_IN_A_FILE {
            self.kept.push(detection);
        } else {
            self.left_out += 1;
        }
    }
}

impl Extend<Detection> for Detections {
    fn extend<T: IntoIterator<Item = Detection>>(&mut self, all: T) {
        all.into_iter().for_each(|one| self.push(one));
    }
}
