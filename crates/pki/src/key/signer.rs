use std::fmt;
use std::path::Path;
use std::sync::Arc;

use qshield_crypto::{Algorithm, Encoding, SigningKey, VerifyingKey};
use zeroize::Zeroizing;

use super::file::{KeyFile, encrypted_pem, key_pem};
use super::passphrase::PassphraseSource;
use super::pkcs11::{Pkcs11Uri, TokenHealth, TokenKey};
use crate::Error;

/// A private key that signs, in memory or on a token. A token blocks the calling thread.
#[derive(Clone)]
pub struct Signer(Place);

#[derive(Clone)]
enum Place {
    Memory(SigningKey),
    Token(Arc<TokenKey>),
}

impl Signer {
    /// `location` is a `pkcs11:` URI, or a file with a key or such a URI.
    pub fn load(location: &Path, passphrase: &PassphraseSource) -> Result<Self, Error> {
        KeyFile::read(location, passphrase)?.open(None, passphrase)
    }

    /// Uses the token's key with this URI, and generates it there if there is none.
    pub fn find_or_generate(
        uri: &Pkcs11Uri,
        algorithm: &'static Algorithm,
        pin: &PassphraseSource,
    ) -> Result<Self, Error> {
        TokenKey::find_or_generate(uri, algorithm, pin.prompt).map(Self::from)
    }

    pub fn algorithm(&self) -> &'static Algorithm {
        self.public_key().algorithm()
    }

    pub fn public_key(&self) -> &VerifyingKey {
        match &self.0 {
            Place::Memory(key) => key.public_key(),
            Place::Token(key) => &key.public_key,
        }
    }

    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.sign_with_context(message, b"")
    }

    pub fn sign_with_context(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        match &self.0 {
            Place::Memory(key) => Ok(key.sign_with_context(message, context)?),
            Place::Token(key) => key.sign(None, message, context),
        }
    }

    /// `scheme` is one of its algorithm's TLS code points.
    pub fn sign_tls(&self, scheme: u16, message: &[u8]) -> Result<Vec<u8>, Error> {
        match &self.0 {
            Place::Memory(key) => Ok(key.sign_tls(scheme, message)?),
            Place::Token(key) => key.sign(Some(scheme), message, b""),
        }
    }

    /// Absent unless it is on a token.
    pub fn uri(&self) -> Option<&Pkcs11Uri> {
        self.token().map(|key| &key.uri)
    }

    pub fn token_health(&self) -> Option<TokenHealth> {
        self.token().map(TokenKey::health)
    }

    /// What a key file holds: PEM, encrypted if there is a passphrase, or the URI of a token's key.
    pub fn to_text(&self, passphrase: Option<&str>) -> Result<Zeroizing<String>, Error> {
        match (&self.0, passphrase) {
            (Place::Token(key), _) => Ok(format!("{}\n", key.uri).into()),
            (Place::Memory(key), None) => key_pem(key),
            (Place::Memory(key), Some(passphrase)) => {
                encrypted_pem(&key.export_with_passphrase(Encoding::Der, passphrase)?)
            }
        }
    }

    fn token(&self) -> Option<&TokenKey> {
        match &self.0 {
            Place::Memory(_) => None,
            Place::Token(key) => Some(key),
        }
    }
}

impl From<SigningKey> for Signer {
    fn from(key: SigningKey) -> Self {
        Self(Place::Memory(key))
    }
}

impl From<TokenKey> for Signer {
    fn from(key: TokenKey) -> Self {
        Self(Place::Token(Arc::new(key)))
    }
}

impl fmt::Debug for Signer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Signer({})", self.algorithm())
    }
}
