//! `qshield._native`: the library's types as Python classes. Each call that takes more than a
//! moment releases the GIL.

mod age;
mod ca;
mod errors;
mod jwt;
mod kem;
mod keyring;
mod keys;
mod signature;

use pyo3::prelude::*;

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::age::{decrypt, decrypt_stream, encrypt, encrypt_stream, rewrap};
    #[pymodule_export]
    use super::ca::{CertificateAuthority, IssuedCertificate};
    #[pymodule_export]
    use super::jwt::{KeySet, sign_token, verify_token};
    #[pymodule_export]
    use super::kem::{KemKey, KemPublicKey, SharedSecret};
    #[pymodule_export]
    use super::keyring::{Keyring, KeyringEntry};
    #[pymodule_export]
    use super::keys::load_keys;
    #[pymodule_export]
    use super::signature::{SigningKey, VerifyingKey};

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}

/// Runs `work` without the GIL, and turns its error into our exception.
fn detached<T: Send>(
    py: Python<'_>,
    work: impl Send + FnOnce() -> Result<T, qshield_crypto::Error>,
) -> PyResult<T> {
    py.detach(work).map_err(errors::raise)
}
