//! Keys as bytes.

#[cfg(feature = "age")]
pub(crate) mod age;
pub(crate) mod der;
pub(crate) mod jwk;
mod passphrase;
#[doc(hidden)]
pub mod pem;

use zeroize::Zeroizing;

use crate::{Error, Key};

/// In one list or keyring. Each costs time to check, and to try.
pub(crate) const MAX_KEYS: usize = 256;
/// Room for that many of the largest keys.
pub(crate) const MAX_BYTES: usize = 4 << 20;

/// A way to write a key.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[non_exhaustive]
pub enum Encoding {
    /// PKCS#8 or SubjectPublicKeyInfo, as text.
    Pem,
    /// PKCS#8 or SubjectPublicKeyInfo.
    Der,
    /// A JSON Web Key of type `AKP`, for all but classical keys.
    Jwk,
    /// An age identity or recipient, for X-Wing and X25519.
    #[cfg(feature = "age")]
    Age,
}

impl Encoding {
    /// The encoding that these bytes would be read as. An age key reads as DER without its feature.
    pub fn of(bytes: &[u8]) -> Self {
        let Some(text) = text_of(bytes) else { return Self::Der };
        match text.starts_with('{') {
            true => Self::Jwk,
            #[cfg(feature = "age")]
            false if age::is_in(text) => Self::Age,
            false if text.contains(pem::BEGIN) => Self::Pem,
            false => Self::Der,
        }
    }

    pub(crate) fn write(self, key: &Key) -> Result<Zeroizing<Vec<u8>>, Error> {
        let label = if key.is_private() { pem::PRIVATE_KEY } else { pem::PUBLIC_KEY };
        match self {
            Self::Pem => Ok(pem::encode(label, &der::write(key)?)?.into_bytes().into()),
            Self::Der => der::write(key),
            Self::Jwk => jwk::write(key),
            #[cfg(feature = "age")]
            Self::Age => Ok([age::write(key)?.as_bytes(), b"\n"].concat().into()),
        }
    }

    pub(crate) fn write_encrypted(self, key: &Key, passphrase: &str) -> Result<Vec<u8>, Error> {
        if !key.is_private() {
            return Err(key.is_not("a private key"));
        } else if passphrase.is_empty() {
            return Err(Error::Refused("the passphrase is empty".to_owned()));
        }
        let encrypted = || passphrase::encrypt(&der::write(key)?, passphrase);
        match self {
            Self::Pem => Ok(pem::encode(pem::ENCRYPTED_KEY, &encrypted()?)?.into_bytes()),
            Self::Der => encrypted(),
            Self::Jwk => Err(Error::Refused("a JWK takes no passphrase; use PEM".to_owned())),
            #[cfg(feature = "age")]
            Self::Age => age::encrypt(&self.write(key)?, passphrase),
        }
    }
}

pub(crate) fn read_one(bytes: &[u8], passphrase: Option<&str>) -> Result<Key, Error> {
    match <[Key; 1]>::try_from(read_all(bytes, passphrase)?) {
        Ok([key]) => Ok(key),
        Err(keys) => Err(Error::NotAKey(format!("{} keys in it; keep one to a file", keys.len()))),
    }
}

/// Gives at least one, and each once: a private key is often saved beside its own public key.
pub(crate) fn read_all(bytes: &[u8], passphrase: Option<&str>) -> Result<Vec<Key>, Error> {
    let mut distinct: Vec<Key> = Vec::new();
    for key in read_each(bytes, passphrase)? {
        match distinct.iter_mut().find(|kept| kept.public_parts() == key.public_parts()) {
            Some(kept) if key.is_private() => *kept = key,
            Some(_) => {}
            None => distinct.push(key),
        }
    }
    Ok(distinct)
}

fn read_each(bytes: &[u8], passphrase: Option<&str>) -> Result<Vec<Key>, Error> {
    if bytes.len() > MAX_BYTES {
        return Err(Error::NotAKey("larger than 4 MiB, the limit for keys".to_owned()));
    }
    #[cfg(feature = "age")]
    if age::is_encrypted(bytes) {
        return age::read_encrypted(bytes, passphrase);
    }
    let text = text_of(bytes).unwrap_or_default();
    match Encoding::of(bytes) {
        Encoding::Pem if has_key_line(text) => Err(Error::NotAKey(
            "it mixes PEM with age's or SSH's keys; give each kind a file".to_owned(),
        )),
        Encoding::Pem => pem::read(bytes, passphrase),
        Encoding::Der => der::read(bytes, passphrase).map(|key| vec![key]),
        Encoding::Jwk => Ok(jwk::read(text)?.into_iter().map(|(_, key)| key).collect()),
        #[cfg(feature = "age")]
        Encoding::Age => age::read(text),
    }
}

pub(crate) fn text_of(bytes: &[u8]) -> Option<&str> {
    Some(str::from_utf8(bytes).ok()?.trim_start_matches('\u{feff}').trim())
}

/// Whether a line starts as age's keys or SSH's do, and isn't just PEM's digits.
fn has_key_line(text: &str) -> bool {
    let is_base64 =
        |line: &str| line.contains(char::is_uppercase) && line.contains(char::is_lowercase);
    text.split(['\r', '\n']).map(str::trim).any(|line| {
        let starts = |start: &str| line.get(..4).is_some_and(|it| it.eq_ignore_ascii_case(start));
        starts("age-") || starts("ssh-") || (starts("age1") && !is_base64(line))
    })
}

pub(crate) fn check_count(count: usize) -> Result<(), Error> {
    match count {
        0 => Err(Error::NotAKey("there is no key in it that qshield can use".to_owned())),
        1..=MAX_KEYS => Ok(()),
        _ => Err(Error::Refused(format!("{count} keys, and the limit is {MAX_KEYS}"))),
    }
}
