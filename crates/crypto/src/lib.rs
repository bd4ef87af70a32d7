#![cfg_attr(all(feature = "age", feature = "jwt", feature = "keyring"), doc = include_str!("../README.md"))]
#![cfg_attr(
    not(all(feature = "age", feature = "jwt", feature = "keyring")),
    doc = "Post-quantum encryption and signatures, hybrid by default. Start at [`KemKey`] or [`SigningKey`]."
)]
#![warn(missing_docs)]

#[cfg(feature = "age")]
pub mod age;
#[cfg(feature = "age")]
mod age_header;
pub mod algorithm;
mod asn1;
#[cfg(any(feature = "age", feature = "keyring"))]
mod atomic_file;
mod error;
#[cfg(feature = "jwt")]
pub mod jwt;
mod kem;
mod key;
mod key_id;
#[cfg(feature = "keyring")]
pub mod keyring;
mod overwrite;
#[doc(hidden)]
pub mod passphrase;
#[cfg(feature = "files")]
#[doc(hidden)]
pub mod platform;
mod signature;

pub use algorithm::Algorithm;
pub use error::{Error, Half, SignatureError};
#[cfg(feature = "hqc")]
#[doc(hidden)]
pub use kem::hqc;
pub use kem::{Ciphertext, KemKey, KemPublicKey, SharedSecret};
pub use key::Key;
pub use key::encoding::Encoding;
#[doc(hidden)]
pub use key::encoding::pem;
pub use key_id::KeyId;
#[doc(hidden)]
pub use overwrite::check_holds_no_key;
#[doc(hidden)]
pub use signature::verify;
pub use signature::{SigningKey, VerifyingKey};
pub use zeroize::Zeroizing;

/// Seeds the random generator, whose first use takes tens of milliseconds.
#[doc(hidden)]
pub fn seed_random() -> Result<(), Error> {
    random(1).map(drop)
}

fn random(length: usize) -> Result<Zeroizing<Vec<u8>>, Error> {
    let mut bytes = Zeroizing::new(vec![0; length]);
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| Error::Failed)?;
    Ok(bytes)
}
