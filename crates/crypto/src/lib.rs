//! qshield's cryptography: the table of algorithms, and signatures.
//!
//! ```
//! use qshield_crypto::{SigningKey, algorithm, verify};
//!
//! let composite = algorithm::by_name("mldsa65-ed25519-sha512").unwrap();
//! assert!(composite.is_quantum_safe());
//! let key = SigningKey::generate(composite)?;
//! let signature = key.sign(b"message")?;
//! verify(composite, key.public_key(), b"message", b"", &signature)?;
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
#![warn(missing_docs)]

pub mod algorithm;
mod composite;
#[doc(hidden)]
pub mod hqc;
mod passphrase;
mod signing_key;
mod slh_dsa;
mod verify;

pub use algorithm::Algorithm;
pub use signing_key::{KeyError, SigningKey};
pub use verify::{Half, SignatureError, verify};
use zeroize::Zeroizing;

/// Seeds the random generator, whose first use takes tens of milliseconds.
pub fn seed_random() -> Result<(), KeyError> {
    random(1).map(drop)
}

fn random(length: usize) -> Result<Zeroizing<Vec<u8>>, KeyError> {
    let mut bytes = Zeroizing::new(vec![0; length]);
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| KeyError::Failed)?;
    Ok(bytes)
}
