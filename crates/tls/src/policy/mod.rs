//! Which algorithms are acceptable.

pub(crate) mod allow;
pub(crate) mod file;
mod json;
mod key_schedule;
mod mix;
pub(crate) mod offer;
pub(crate) mod suite;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use qshield_base::files::FileError;
use qshield_base::toml_file::suggestion;
use qshield_crypto::Algorithm;
use qshield_crypto::algorithm::{self as alg, same_name};

use self::suite::{AES_256_GCM, Suite, TLS12_SUITES, TLS13_SUITES};
use crate::list;

/// Spelt out, so that a new row in the algorithm table changes no built-in policy.
static LATTICE_SIGNATURES: [&Algorithm; 7] = [
    &alg::ML_DSA_65,
    &alg::ML_DSA_87,
    &alg::ML_DSA_44,
    &alg::MLDSA65_ECDSA_P256,
    &alg::MLDSA65_ED25519,
    &alg::MLDSA87_ECDSA_P384,
    &alg::MLDSA44_ECDSA_P256,
];
pub(crate) static SLH_DSA: [&Algorithm; 12] = [
    &alg::SLH_DSA_SHA2_128S,
    &alg::SLH_DSA_SHA2_128F,
    &alg::SLH_DSA_SHA2_192S,
    &alg::SLH_DSA_SHA2_192F,
    &alg::SLH_DSA_SHA2_256S,
    &alg::SLH_DSA_SHA2_256F,
    &alg::SLH_DSA_SHAKE_128S,
    &alg::SLH_DSA_SHAKE_128F,
    &alg::SLH_DSA_SHAKE_192S,
    &alg::SLH_DSA_SHAKE_192F,
    &alg::SLH_DSA_SHAKE_256S,
    &alg::SLH_DSA_SHAKE_256F,
];
static CLASSICAL_SIGNATURES: [&Algorithm; 5] =
    [&alg::ECDSA_P256, &alg::ECDSA_P384, &alg::ECDSA_P521, &alg::ED25519, &alg::RSA];

/// The key exchanges, signatures and ciphers that a connection may use.
#[derive(Clone, Debug, PartialEq)]
pub struct Policy {
    pub(crate) name: String,
    pub(crate) summary: String,
    pub(crate) key_exchange: Vec<&'static Algorithm>,
    /// One of `key_exchange`, and quantum-safe.
    pub(crate) secondary_key_exchange: Option<&'static Algorithm>,
    pub(crate) signatures: Vec<&'static Algorithm>,
    /// Those of TLS 1.3. TLS 1.2, where allowed, gets the same ciphers.
    pub(crate) cipher_suites: Vec<&'static Suite>,
    pub(crate) min_version: Version,
    pub(crate) drain: Duration,
    pub(crate) max_session_age: Duration,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Version {
    Tls12,
    Tls13,
}

/// A policy as an operator names it.
#[derive(Clone, Debug)]
pub enum PolicySource {
    BuiltIn(Policy),
    File(PathBuf),
}

impl Policy {
    /// Once released these never change: a new opinion gets a new name.
    pub fn built_in() -> [Self; 6] {
        let quantum_safe_signatures = [&LATTICE_SIGNATURES[..], &SLH_DSA].concat();
        let hybrid = Self::default();

        let hybrids_and = |more: &[&'static Algorithm]| [&hybrid.key_exchange, more].concat();
        [
            Self {
                name: "compatible".to_owned(),
                summary: "hybrid whenever the peer can, else classical; TLS 1.2 too".to_owned(),
                key_exchange: hybrids_and(&[&alg::X25519, &alg::SECP256R1, &alg::SECP384R1]),
                min_version: Version::Tls12,
                ..Self::default()
            },
            Self::default(),
            Self {
                name: "post-quantum".to_owned(),
                summary: "quantum-safe key exchange, and post-quantum certificates only".to_owned(),
                key_exchange: hybrids_and(&[&alg::MLKEM768, &alg::MLKEM1024]),
                signatures: quantum_safe_signatures.clone(),
                ..Self::default()
            },
            Self {
                name: "cnsa2".to_owned(),
                summary: "CNSA 2.0: MLKEM1024, ML-DSA-87 and AES-256 only".to_owned(),
                key_exchange: vec![&alg::MLKEM1024],
                signatures: vec![&alg::ML_DSA_87],
                cipher_suites: vec![&AES_256_GCM],
                ..Self::default()
            },
            Self {
                name: "hqc".to_owned(),
                summary: "experimental, between qshield nodes: X25519HQC3 in place of ML-KEM"
                    .to_owned(),
                key_exchange: vec![&alg::X25519HQC3],
                signatures: quantum_safe_signatures,
                ..Self::default()
            },
            Self {
                name: "lattice-free".to_owned(),
                summary: "experimental, between qshield nodes: X25519HQC3 and SLH-DSA only"
                    .to_owned(),
                key_exchange: vec![&alg::X25519HQC3],
                signatures: SLH_DSA.to_vec(),
                ..Self::default()
            },
        ]
    }

    pub fn named(name: &str) -> Result<Self, String> {
        let all = Self::built_in();
        all.iter().find(|policy| same_name(&policy.name, name)).cloned().ok_or_else(|| {
            let names = all.iter().map(Self::name);
            let hint = suggestion(name, names.clone());
            format!("no built-in policy is named {name:?}{hint}; there are {}", list(names))
        })
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn summary(&self) -> &str {
        &self.summary
    }

    /// In order of preference.
    pub fn key_exchange(&self) -> &[&'static Algorithm] {
        &self.key_exchange
    }

    /// What a client offers alone, after a handshake has stalled.
    pub fn secondary_key_exchange(&self) -> Option<&'static Algorithm> {
        self.secondary_key_exchange
    }

    /// Takes these groups alone, and takes any certificate. For measuring.
    pub fn of_groups(key_exchange: Vec<&'static Algorithm>) -> Self {
        Self { name: "bench".to_owned(), key_exchange, ..Self::default() }
    }

    /// What any key in a chain may be.
    pub fn signatures(&self) -> &[&'static Algorithm] {
        &self.signatures
    }

    pub fn cipher_suites(&self) -> impl Iterator<Item = &'static Suite> {
        let tls12 = TLS12_SUITES.into_iter().filter(|suite| {
            self.min_version == Version::Tls12
                && self.cipher_suites.iter().any(|allowed| allowed.same_cipher(suite))
        });
        self.cipher_suites.iter().copied().chain(tls12)
    }

    pub fn min_version(&self) -> Version {
        self.min_version
    }

    /// How long a connection that no longer complies may live.
    pub fn drain(&self) -> Duration {
        self.drain
    }

    /// How long a link may use one session's keys.
    pub fn max_session_age(&self) -> Duration {
        self.max_session_age
    }

    pub fn enforces_quantum_safe_key_exchange(&self) -> bool {
        self.key_exchange.iter().all(|group| group.is_quantum_safe())
    }

    pub fn enforces_quantum_safe_authentication(&self) -> bool {
        self.signatures.iter().all(|signature| signature.is_quantum_safe())
    }

    pub fn permits_signature(&self, algorithm: &Algorithm) -> bool {
        // A chain that stops short of its root shows only that the root is on some curve.
        let curves = [&alg::ECDSA_P256, &alg::ECDSA_P384, &alg::ECDSA_P521];
        self.signatures.iter().any(|permitted| {
            *permitted == algorithm || (*algorithm == alg::ECDSA && curves.contains(permitted))
        })
    }

    /// Its signatures for a message, with each large family as one entry.
    pub fn signature_names(&self) -> String {
        let (mut rest, mut names) = (&self.signatures[..], Vec::new());
        for (family, name) in
            [(&LATTICE_SIGNATURES[..], "ML-DSA, a composite"), (&SLH_DSA, "SLH-DSA")]
        {
            if let Some(after) = rest.strip_prefix(family) {
                rest = after;
                names.push(name);
            }
        }
        list(names.into_iter().chain(rest.iter().map(|one| one.name())))
    }

    /// The first algorithm of a chain that this policy forbids.
    pub fn forbidden_in(&self, chain: &[&'static Algorithm]) -> Option<&'static Algorithm> {
        chain.iter().copied().find(|algorithm| !self.permits_signature(algorithm))
    }
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            name: "hybrid".to_owned(),
            summary: "hybrid key exchange only; post-quantum certificates if the peer can"
                .to_owned(),
            key_exchange: vec![
                &alg::X25519MLKEM768,
                &alg::SECP256R1MLKEM768,
                &alg::SECP384R1MLKEM1024,
            ],
            secondary_key_exchange: None,
            signatures: [&LATTICE_SIGNATURES[..], &SLH_DSA, &CLASSICAL_SIGNATURES].concat(),
            cipher_suites: TLS13_SUITES.to_vec(),
            min_version: Version::Tls13,
            drain: Duration::from_secs(30),
            max_session_age: Duration::from_hours(1),
        }
    }
}

impl PolicySource {
    pub fn load(&self) -> Result<Policy, FileError> {
        match self {
            Self::BuiltIn(policy) => Ok(policy.clone()),
            Self::File(path) => file::read(path),
        }
    }
}

impl FromStr for PolicySource {
    type Err = String;

    /// Goes by spelling alone, so that a stray file can't stand in for a built-in policy.
    fn from_str(text: &str) -> Result<Self, String> {
        if text.contains(['/', '.']) {
            return Ok(Self::File(text.into()));
        }
        Policy::named(text)
            .map(Self::BuiltIn)
            .map_err(|unknown| format!("{unknown} (write a file's name as ./{text})"))
    }
}

impl Version {
    pub fn name(self) -> &'static str {
        match self {
            Self::Tls12 => "TLSv1.2",
            Self::Tls13 => "TLSv1.3",
        }
    }

    pub(crate) fn code(self) -> u16 {
        match self {
            Self::Tls12 => 0x0303,
            Self::Tls13 => 0x0304,
        }
    }
}

impl FromStr for Version {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.to_ascii_lowercase().trim_start_matches(['t', 'l', 's', 'v', ' ']) {
            "1.2" => Ok(Self::Tls12),
            "1.3" => Ok(Self::Tls13),
            _ => {
                Err(format!("{text:?} isn't a version that qshield speaks; use TLSv1.2 or TLSv1.3"))
            }
        }
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
