//! Making a key where its owner keeps keys.

use std::path::Path;

use qshield_base::files;
use qshield_crypto::{Algorithm, SigningKey, passphrase as encryption};
use zeroize::Zeroizing;

use super::passphrase::{Passphrase, PassphraseSource};
use super::pkcs11::{self, Pkcs11Uri};
use super::signer::Signer;
use crate::Error;

const ENCRYPTED: &str = "encrypted:";

/// Where a new key goes. Either way a file stands for it.
#[derive(Clone)]
pub enum KeyStorage {
    /// Encrypted, if there is a passphrase.
    File(Option<Passphrase>),
    /// The file holds its URI.
    Token(Box<Pkcs11Uri>, PassphraseSource),
}

impl KeyStorage {
    /// For one of several keys, which on a token differ by their labels.
    pub fn labelled(&self, label: &str) -> Self {
        match self {
            Self::File(_) => self.clone(),
            Self::Token(uri, pin) => Self::Token(uri.with_label(label).into(), pin.clone()),
        }
    }

    /// A token's key that has the URI already is used as it is, whatever its algorithm.
    pub fn make_key(&self, algorithm: &'static Algorithm) -> Result<Signer, Error> {
        match self {
            Self::File(_) => Ok(SigningKey::generate_for(algorithm)?.into()),
            Self::Token(uri, pin) => Signer::find_or_generate(uri, algorithm, pin),
        }
    }

    /// The text of that key's file.
    pub fn text_of(&self, key: &Signer) -> Result<Zeroizing<String>, Error> {
        match self {
            Self::File(Some(passphrase)) => key.to_text(Some(passphrase)),
            _ => key.to_text(None),
        }
    }

    /// The text of a file from which [`load_secret`] gets 32 random bytes.
    pub fn make_secret(&self) -> Result<Zeroizing<String>, Error> {
        let mut secret = Zeroizing::new([0; 32]);
        aws_lc_rs::rand::fill(&mut *secret).map_err(|_| qshield_crypto::Error::Failed)?;
        Ok(Zeroizing::new(match self {
            Self::File(None) => hex::encode(*secret),
            Self::File(Some(passphrase)) => {
                format!("{ENCRYPTED}{}\n", encryption::encrypt(&*secret, passphrase)?)
            }
            Self::Token(uri, pin) => {
                pkcs11::generate_hmac_key(uri, pin.prompt)?;
                format!("{uri}\n")
            }
        }))
    }
}

/// A token derives it from a key that never leaves it.
pub fn load_secret(
    path: &Path,
    passphrase: &PassphraseSource,
) -> Result<Zeroizing<Vec<u8>>, Error> {
    let text = files::read_text(path, 1 << 20)?;
    let at_fault = |why: String| Error::file(path, why);
    if let Some(uri) = Pkcs11Uri::on_first_line(text.as_bytes()) {
        pkcs11::hmac(&uri.map_err(at_fault)?, b"qshield secret", passphrase.prompt)
    } else if let Some(encrypted) = text.trim().strip_prefix(ENCRYPTED) {
        let passphrase = passphrase.get(&path.display().to_string()).map_err(at_fault)?;
        encryption::decrypt(encrypted, &passphrase).map_err(|why| Error::file(path, why))
    } else {
        let secret = hex::decode(text.trim()).ok().filter(|secret| secret.len() == 32);
        secret.map(Zeroizing::new).ok_or_else(|| Error::file(path, "it is damaged"))
    }
}
