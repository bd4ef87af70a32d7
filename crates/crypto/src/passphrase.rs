//! Any secret under a passphrase: PBKDF2-HMAC-SHA256, and then AES-256-GCM. It is not part of the stable API.

use std::num::NonZeroU32;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::pbkdf2::{PBKDF2_HMAC_SHA256, derive};
use base64ct::{Base64, Encoding};
use zeroize::Zeroizing;

use crate::Error;

/// OWASP's figure for PBKDF2-HMAC-SHA256. OpenSSL refuses scrypt at a comparable cost.
pub(crate) const ITERATIONS: u32 = 600_000;
/// A file sets its own cost, so without a limit it could take hours.
pub(crate) const MAX_ITERATIONS: u32 = 10_000_000;
const SALT_BYTES: usize = 16;

/// Gives base64 of the number of rounds in four bytes, the salt, and the ciphertext with its tag.
pub fn encrypt(secret: &[u8], passphrase: &str) -> Result<String, Error> {
    if passphrase.is_empty() {
        return Err(Error::Refused("the passphrase is empty".to_owned()));
    }
    let (salt, mut sealed) =
        (crate::random(SALT_BYTES)?, Zeroizing::new(Vec::with_capacity(secret.len() + 16)));
    sealed.extend(secret);
    let key = key(ITERATIONS, &salt, passphrase).ok_or(Error::Failed)?;
    key.seal_in_place_append_tag(nonce(), Aad::empty(), &mut *sealed).map_err(|_| Error::Failed)?;
    Ok(Base64::encode_string(&[&ITERATIONS.to_be_bytes()[..], &salt, &sealed].concat()))
}

/// Reads what [`encrypt`] wrote.
pub fn decrypt(text: &str, passphrase: &str) -> Result<Zeroizing<Vec<u8>>, Error> {
    let open = || {
        let bytes = Base64::decode_vec(text).ok()?;
        let (rounds, rest) = bytes.split_first_chunk()?;
        let (salt, sealed) = rest.split_at_checked(SALT_BYTES)?;
        let (key, mut secret) =
            (key(u32::from_be_bytes(*rounds), salt, passphrase)?, Zeroizing::new(sealed.to_vec()));
        let length = key.open_in_place(nonce(), Aad::empty(), &mut secret).ok()?.len();
        secret.truncate(length);
        Some(secret)
    };
    open().ok_or(Error::WrongPassphrase)
}

fn key(rounds: u32, salt: &[u8], passphrase: &str) -> Option<LessSafeKey> {
    let (rounds, mut key) =
        (NonZeroU32::new(rounds).filter(|_| rounds <= MAX_ITERATIONS)?, Zeroizing::new([0; 32]));
    derive(PBKDF2_HMAC_SHA256, rounds, salt, passphrase.as_bytes(), &mut *key);
    UnboundKey::new(&AES_256_GCM, &*key).ok().map(LessSafeKey::new)
}

/// Each salt gives a key that encrypts once.
fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}
