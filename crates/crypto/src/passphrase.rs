//! Private keys under a passphrase, as encrypted PKCS#8.

use pkcs8::pkcs5::pbes2::Parameters;
use pkcs8::{EncryptedPrivateKeyInfoRef, PrivateKeyInfoRef};

use crate::{KeyError, SigningKey};

/// OWASP's figure for PBKDF2-HMAC-SHA256. OpenSSL refuses scrypt at a comparable cost.
const ITERATIONS: u32 = 600_000;

impl SigningKey {
    /// The key as PKCS#8 under a passphrase, with PBKDF2-HMAC-SHA256 and AES-256-CBC.
    pub fn to_encrypted_pkcs8(&self, passphrase: &[u8]) -> Result<Vec<u8>, KeyError> {
        let (plain, salt, iv) = (self.to_pkcs8()?, crate::random(16)?, crate::random(16)?);
        let encrypt = || {
            let iv = iv[..].try_into().ok()?;
            let scheme =
                Parameters::generate_pbkdf2_sha256_aes256cbc(ITERATIONS, &salt, iv).ok()?;
            let info = PrivateKeyInfoRef::try_from(&plain[..]).ok()?;
            Some(info.encrypt_with_params(scheme, passphrase).ok()?.as_bytes().to_vec())
        };
        encrypt().ok_or(KeyError::Failed)
    }

    /// Reads PKCS#8 that is encrypted with PBES2 and AES.
    pub fn from_encrypted_pkcs8(der: &[u8], passphrase: &[u8]) -> Result<Self, KeyError> {
        let info = EncryptedPrivateKeyInfoRef::try_from(der).map_err(|_| KeyError::Unreadable)?;
        Self::from_der(info.decrypt(passphrase).map_err(|_| KeyError::WrongPassphrase)?.as_bytes())
    }
}
