//! Signatures.

mod composite;
mod signing_key;
mod slh_dsa;
mod verifying_key;

pub use signing_key::SigningKey;
pub use verifying_key::{VerifyingKey, verify};
