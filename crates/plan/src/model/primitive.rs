//! The algorithms that a plan can name, with their sizes and operations.

use std::fmt;

use qshield_base::toml_file::suggestion;
use qshield_crypto::algorithm::{self, Algorithm, Purpose, RSA, same_name};

/// The algorithm table has one row for RSA, whose sizes and costs go by its modulus.
const RSA_BITS: [(&str, usize); 3] = [("RSA-2048", 2048), ("RSA-3072", 3072), ("RSA-4096", 4096)];
/// The exponent and the encoding around an RSA key's modulus.
const RSA_FRAMING: usize = 14;
const OTHER_NAMES: [(&str, &str); 10] = [
    ("RSA", "RSA-2048"),
    ("curve25519-sha256", "X25519"),
    ("ecdh-sha2-nistp256", "secp256r1"),
    ("ecdh-sha2-nistp384", "secp384r1"),
    ("mlkem768x25519-sha256", "X25519MLKEM768"),
    ("mlkem768nistp256-sha256", "SecP256r1MLKEM768"),
    ("mlkem1024nistp384-sha384", "SecP384r1MLKEM1024"),
    ("ssh-ed25519", "Ed25519"),
    ("ecdsa-sha2-nistp256", "ECDSA-P256"),
    ("ecdsa-sha2-nistp384", "ECDSA-P384"),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Primitive {
    pub name: &'static str,
    pub algorithm: &'static Algorithm,
    /// Or the client's key share.
    pub(crate) public_key_len: usize,
    /// A ciphertext, or a signature.
    pub output_len: usize,
}

#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd)]
pub enum Operation {
    Keygen,
    Encaps,
    Decaps,
    Sign,
    Verify,
}

impl Primitive {
    /// Every one whose sizes are known.
    pub fn all() -> impl Iterator<Item = Self> {
        let rsa = RSA_BITS.into_iter().map(|(name, bits)| Self {
            name,
            algorithm: &RSA,
            public_key_len: bits / 8 + RSA_FRAMING,
            output_len: bits / 8,
        });
        algorithm::all().filter_map(Self::of).chain(rsa)
    }

    pub fn of(algorithm: &'static Algorithm) -> Option<Self> {
        let (public_key_len, output_len) =
            algorithm.public_key_len().zip(algorithm.output_len())?;
        Some(Self { name: algorithm.name(), algorithm, public_key_len, output_len })
    }

    pub fn named(typed: &str) -> Result<Self, String> {
        let bare = typed.trim().trim_end_matches("@openssh.com");
        let name = OTHER_NAMES
            .iter()
            .find(|(other, _)| same_name(other, bare))
            .map_or(bare, |(_, name)| name);
        let row = algorithm::by_name(name);
        let found = Self::all().find(|one| same_name(one.name, name) || row == Some(one.algorithm));
        found.ok_or_else(|| match row {
            Some(row) => format!("qshield doesn't know the sizes of {row}; name one like it, and give `bytes`"),
            None => {
                let hint = suggestion(bare, Self::all().map(|one| one.name));
                format!("unknown algorithm {typed:?}{hint}; use a name such as X25519MLKEM768 or ML-DSA-65")
            }
        })
    }

    pub(crate) fn key_exchange(typed: &str) -> Result<Self, String> {
        let found = Self::named(typed)?;
        (!found.signs()).then_some(found).ok_or_else(|| {
            format!("{found} is a signature; name a key exchange, such as X25519MLKEM768")
        })
    }

    pub(crate) fn signature(typed: &str) -> Result<Self, String> {
        let found = Self::named(typed)?;
        found.signs().then_some(found).ok_or_else(|| {
            format!("{found} is a key exchange; name a signature, such as ML-DSA-65")
        })
    }

    pub fn signs(self) -> bool {
        self.algorithm.purpose() == Purpose::Signature
    }

    pub fn operations(self) -> &'static [Operation] {
        use Operation::{Decaps, Encaps, Keygen, Sign, Verify};
        if self.signs() { &[Sign, Verify] } else { &[Keygen, Encaps, Decaps] }
    }

    /// Whether qshield's TLS has it, so that `bench calibrate` can time it.
    pub fn is_measurable(self) -> bool {
        self.algorithm.is_implemented() && !self.algorithm.tls_codes().is_empty()
    }
}

impl Operation {
    pub fn key(self) -> &'static str {
        match self {
            Self::Keygen => "keygen",
            Self::Encaps => "encaps",
            Self::Decaps => "decaps",
            Self::Sign => "sign",
            Self::Verify => "verify",
        }
    }
}

impl fmt::Display for Primitive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
