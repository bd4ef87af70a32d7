//! Private keys under a passphrase, as encrypted PKCS#8.

use pkcs8::pkcs5::pbes2::{Kdf, Parameters, Pbkdf2Prf};
use pkcs8::{EncryptedPrivateKeyInfoRef, PrivateKeyInfoRef, SecretDocument};

use crate::Error;
use crate::passphrase::{ITERATIONS, MAX_ITERATIONS};

/// A file sets its own cost, so without a limit it could take all the memory.
const MAX_SCRYPT_BYTES: u128 = 1 << 30;

/// With PBKDF2-HMAC-SHA256 and AES-256-CBC.
pub(super) fn encrypt(pkcs8: &[u8], passphrase: &str) -> Result<Vec<u8>, Error> {
    let (salt, iv) = (crate::random(16)?, crate::random(16)?);
    let encrypt = || {
        let iv = iv[..].try_into().ok()?;
        let scheme = Parameters::generate_pbkdf2_sha256_aes256cbc(ITERATIONS, &salt, iv).ok()?;
        let info = PrivateKeyInfoRef::try_from(pkcs8).ok()?;
        Some(info.encrypt_with_params(scheme, passphrase).ok()?.as_bytes().to_vec())
    };
    encrypt().ok_or(Error::Failed)
}

pub(super) fn decrypt(
    info: &EncryptedPrivateKeyInfoRef<'_>,
    passphrase: Option<&str>,
) -> Result<SecretDocument, Error> {
    let is_usable = match info.encryption_algorithm.pbes2().map(|scheme| &scheme.kdf) {
        Some(Kdf::Pbkdf2(cost)) => {
            cost.iteration_count <= MAX_ITERATIONS && cost.prf != Pbkdf2Prf::HmacWithSha1
        }
        Some(Kdf::Scrypt(cost)) => {
            let blocks = u128::from(cost.block_size) * u128::from(cost.parallelization);
            // The pkcs5 crate panics at a cost of zero.
            cost.cost_parameter > 1
                && 128 * u128::from(cost.cost_parameter) * blocks <= MAX_SCRYPT_BYTES
        }
        _ => false,
    };
    if !is_usable {
        return Err(unusable_scheme());
    }
    info.decrypt(passphrase.ok_or(Error::NeedsPassphrase)?).map_err(|_| Error::WrongPassphrase)
}

pub(super) fn unusable_scheme() -> Error {
    Error::NotAKey(format!(
        "the key is damaged, or isn't encrypted with AES or 3DES under PBKDF2 (SHA-2, at most {MAX_ITERATIONS} \
         rounds) or scrypt (at most 1 GiB); encrypt it again with `openssl pkey -aes256`"
    ))
}
