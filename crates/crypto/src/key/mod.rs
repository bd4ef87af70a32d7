//! Any key, and reading and writing the four kinds.

pub(crate) mod encoding;

use aws_lc_rs::digest::{SHA256, digest};
use zeroize::Zeroizing;

use self::encoding::Encoding;
use crate::{Algorithm, Error, KemKey, KemPublicKey, KeyId, SigningKey, VerifyingKey, asn1};

/// A key of any kind, for when a file decides which.
///
/// Each kind also has `import` and `export` of its own:
///
/// ```
/// use qshield_crypto::{Encoding, KemKey, KemPublicKey, SigningKey};
///
/// let pem = KemKey::generate()?.public_key().export(Encoding::Pem)?;
/// assert!(pem.starts_with(b"-----BEGIN PUBLIC KEY-----"));
/// assert!(KemPublicKey::import(&pem).is_ok());
/// assert!(SigningKey::import(&pem).is_err());
/// # Ok::<(), qshield_crypto::Error>(())
/// ```
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Key {
    /// Decapsulates and opens.
    Kem(KemKey),
    /// Encapsulates and seals.
    KemPublic(KemPublicKey),
    /// Signs.
    Signing(SigningKey),
    /// Verifies.
    Verifying(VerifyingKey),
}

impl Key {
    /// Makes a private key of a KEM or a signature algorithm.
    pub fn generate_for(algorithm: &'static Algorithm) -> Result<Self, Error> {
        match KemKey::algorithms().any(|one| one == algorithm) {
            true => KemKey::generate_for(algorithm).map(Self::Kem),
            false => SigningKey::generate_for(algorithm).map(Self::Signing),
        }
    }

    /// Reads one key in any [`Encoding`], which it tells by the content.
    pub fn import(bytes: &[u8]) -> Result<Self, Error> {
        encoding::read_one(bytes, None)
    }

    /// As [`import`](Self::import), for a key that may be encrypted.
    pub fn import_with_passphrase(bytes: &[u8], passphrase: &str) -> Result<Self, Error> {
        encoding::read_one(bytes, Some(passphrase))
    }

    /// Reads every key in a list: PEM blocks, a JWK set, or age's keys one to a line.
    pub fn import_all(bytes: &[u8], passphrase: Option<&str>) -> Result<Vec<Self>, Error> {
        encoding::read_all(bytes, passphrase)
    }

    /// Writes the key, unencrypted.
    pub fn export(&self, encoding: Encoding) -> Result<Zeroizing<Vec<u8>>, Error> {
        encoding.write(self)
    }

    /// Writes a private key under a passphrase. JWK has none.
    pub fn export_with_passphrase(
        &self,
        encoding: Encoding,
        passphrase: &str,
    ) -> Result<Vec<u8>, Error> {
        encoding.write_encrypted(self, passphrase)
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.public_parts().0
    }

    /// The same for both halves of a pair.
    pub fn id(&self) -> KeyId {
        let (algorithm, bytes) = self.public_parts();
        KeyId::of(algorithm, bytes)
    }

    /// Whether it holds a secret.
    pub fn is_private(&self) -> bool {
        matches!(self, Self::Kem(_) | Self::Signing(_))
    }

    /// The public half.
    pub fn to_public(&self) -> Self {
        match self {
            Self::Kem(key) => Self::KemPublic(key.public_key().clone()),
            Self::Signing(key) => Self::Verifying(key.public_key().clone()),
            public => public.clone(),
        }
    }

    pub(crate) fn from_public_parts(
        algorithm: &'static Algorithm,
        bytes: &[u8],
    ) -> Result<Self, Error> {
        match KemKey::algorithms().any(|one| one == algorithm) {
            true => KemPublicKey::from_bytes(algorithm, bytes).map(Self::KemPublic),
            false => VerifyingKey::from_bytes(algorithm, bytes).map(Self::Verifying),
        }
    }

    pub(crate) fn public_parts(&self) -> (&'static Algorithm, &[u8]) {
        match self {
            Self::Kem(key) => (key.algorithm(), key.public_key().as_bytes()),
            Self::KemPublic(key) => (key.algorithm(), key.as_bytes()),
            Self::Signing(key) => (key.algorithm(), key.public_key().as_bytes()),
            Self::Verifying(key) => (key.algorithm(), key.as_bytes()),
        }
    }

    pub(crate) fn is_not(&self, expected: &'static str) -> Error {
        let kind = match self {
            Self::Kem(_) => "a private key for decrypting",
            Self::KemPublic(_) => "a public key for encrypting",
            Self::Signing(_) => "a private key for signing",
            Self::Verifying(_) => "a public key for verifying",
        };
        Error::WrongKeyType { expected, found: format!("{kind} ({})", self.algorithm()) }
    }
}

macro_rules! pair {
    ($private:ident = $variant:ident, $needs:literal; $public:ident = $public_variant:ident, $public_needs:literal) => {
        impl $private {
            /// Reads a key in any [`Encoding`], which it tells by the content.
            pub fn import(bytes: &[u8]) -> Result<Self, Error> {
                Key::import(bytes)?.try_into()
            }

            /// As [`import`](Self::import), for a key that may be encrypted.
            pub fn import_with_passphrase(bytes: &[u8], passphrase: &str) -> Result<Self, Error> {
                Key::import_with_passphrase(bytes, passphrase)?.try_into()
            }

            /// Writes the key, unencrypted. Where a seed is known, that is what it writes.
            pub fn export(&self, encoding: Encoding) -> Result<Zeroizing<Vec<u8>>, Error> {
                Key::from(self.clone()).export(encoding)
            }

            /// Writes the key under a passphrase. JWK has none.
            pub fn export_with_passphrase(
                &self,
                encoding: Encoding,
                passphrase: &str,
            ) -> Result<Vec<u8>, Error> {
                Key::from(self.clone()).export_with_passphrase(encoding, passphrase)
            }
        }

        impl $public {
            /// Reads a key in any [`Encoding`]. Of a private key it takes the public half.
            pub fn import(bytes: &[u8]) -> Result<Self, Error> {
                Key::import(bytes)?.try_into()
            }

            /// Writes the key.
            pub fn export(&self, encoding: Encoding) -> Result<Vec<u8>, Error> {
                Ok(Key::from(self.clone()).export(encoding)?.to_vec())
            }

            /// The name that a keyring knows the key by.
            pub fn id(&self) -> KeyId {
                KeyId::of(self.algorithm(), self.as_bytes())
            }
        }

        impl From<$private> for Key {
            fn from(key: $private) -> Self {
                Self::$variant(key)
            }
        }

        impl From<$public> for Key {
            fn from(key: $public) -> Self {
                Self::$public_variant(key)
            }
        }

        impl TryFrom<Key> for $private {
            type Error = Error;

            fn try_from(key: Key) -> Result<Self, Error> {
                match key {
                    Key::$variant(key) => Ok(key),
                    other => Err(other.is_not($needs)),
                }
            }
        }

        /// Of a private key it takes the public half.
        impl TryFrom<Key> for $public {
            type Error = Error;

            fn try_from(key: Key) -> Result<Self, Error> {
                match key.to_public() {
                    Key::$public_variant(key) => Ok(key),
                    _ => Err(key.is_not($public_needs)),
                }
            }
        }
    };
}

pair! {
    KemKey = Kem, "a private key for decrypting, such as X-Wing";
    KemPublicKey = KemPublic, "a key for encrypting, such as X-Wing"
}
pair! {
    SigningKey = Signing, "a private key for signing, such as ML-DSA-65";
    VerifyingKey = Verifying, "a key for verifying, such as ML-DSA-65"
}

impl KeyId {
    fn of(algorithm: &'static Algorithm, public_key: &[u8]) -> Self {
        let hash = digest(&SHA256, &asn1::write_public(algorithm, public_key).unwrap_or_default());
        Self(std::array::from_fn(|index| hash.as_ref()[index]))
    }
}

impl std::str::FromStr for KeyId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let is_digits = text.len() == 16 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let number = u64::from_str_radix(text, 16).ok().filter(|_| is_digits);
        let refused = || Error::Refused("a key's id is 16 hexadecimal digits".to_owned());
        number.map(|number| Self(number.to_be_bytes())).ok_or_else(refused)
    }
}
