//! qshield's cryptography: the table of algorithms, and signing keys.
//!
//! ```
//! use qshield_crypto::{SigningKey, algorithm};
//!
//! let ml_dsa = algorithm::by_name("mldsa65").unwrap();
//! assert!(ml_dsa.is_quantum_safe());
//! let signature = SigningKey::generate(ml_dsa)?.sign(b"message")?;
//! assert_eq!(Some(signature.len()), ml_dsa.output_len());
//! # Ok::<(), qshield_crypto::KeyError>(())
//! ```
#![warn(missing_docs)]

pub mod algorithm;
mod signing_key;

pub use algorithm::Algorithm;
pub use signing_key::{KeyError, SigningKey};

/// Seeds the random generator, whose first use takes tens of milliseconds.
pub fn seed_random() -> Result<(), KeyError> {
    aws_lc_rs::rand::fill(&mut [0]).map_err(|_| KeyError::Failed)
}
