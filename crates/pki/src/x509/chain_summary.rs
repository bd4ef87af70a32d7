//! What is left of a verified chain: enough to check it again without the certificates.

use std::fmt;
use std::str::FromStr;
use std::time::SystemTime;

use qshield_crypto::Algorithm;

use crate::{Certificate, DistributionPoint};

#[derive(Clone, Debug, PartialEq)]
pub struct ChainSummary {
    /// What each key on the path is, from the leaf to the root.
    pub algorithms: Vec<&'static Algorithm>,
    /// One for each certificate but the root, leaf first; or one for a leaf that is itself trusted.
    pub links: Vec<ChainEntry>,
    /// When the first certificate on the path expires.
    pub not_after: SystemTime,
}

#[derive(Clone, Debug, PartialEq)]
pub struct ChainEntry {
    pub issuer: IssuerId,
    /// Absent for a self-signed leaf, which no CRL can list.
    pub serial: Option<Serial>,
    /// With the next, it decides which of a CA's partitioned CRLs cover the certificate.
    pub is_ca: bool,
    pub distribution_points: Vec<DistributionPoint>,
}

/// SHA-256 of a CA's name and key, so it outlasts a renewal of the CA's certificate.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct IssuerId(pub [u8; 32]);

/// A certificate's serial number, with no leading zero bytes.
#[derive(Clone, Debug, Eq, Hash, Ord, PartialEq, PartialOrd)]
pub struct Serial(Box<[u8]>);

impl ChainSummary {
    pub fn is_quantum_safe(&self) -> bool {
        self.algorithms.iter().all(|link| link.is_quantum_safe())
    }

    /// The leaf's.
    pub fn serial(&self) -> Option<&Serial> {
        self.links.first()?.serial.as_ref()
    }
}

impl ChainEntry {
    /// `path` runs from a leaf to a trusted certificate, which may be the same one.
    pub(crate) fn along(path: &[&Certificate]) -> Vec<Self> {
        let link = |[issued, issuer]: &[&Certificate; 2]| Self {
            issuer: issuer.issuer_id(),
            serial: Some(issued.serial()),
            is_ca: issued.is_ca(),
            distribution_points: DistributionPoint::named_by(issued),
        };
        match path {
            [only] => vec![Self { serial: None, ..link(&[only, only]) }],
            _ => path.array_windows().map(link).collect(),
        }
    }
}

impl Serial {
    pub fn new(bytes: &[u8]) -> Self {
        let zeros = bytes.iter().take_while(|byte| **byte == 0).count();
        Self(bytes[zeros.min(bytes.len().saturating_sub(1))..].into())
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }
}

impl FromStr for Serial {
    type Err = String;

    /// Takes it as we or OpenSSL print it.
    fn from_str(text: &str) -> Result<Self, String> {
        let digits = text.trim().trim_start_matches("serial=").replace(':', "");
        let bytes = hex::decode(digits.trim_start_matches("0x")).ok();
        bytes.filter(|bytes| (1..=32).contains(&bytes.len())).map(|all| Self::new(&all)).ok_or_else(
            || format!("{text:?} isn't a serial number; give it in hex, as `ca list` shows it"),
        )
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode_upper(&self.0))
    }
}
