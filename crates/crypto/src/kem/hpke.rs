//! One message under HPKE's base mode (RFC 9180).
//!
//! The hpke crate takes only its own KEMs, which leave out ML-KEM-512, HQC and keys without a seed.
//! So the key schedule is here, over aws-lc's HKDF and ciphers, and a test holds it to that crate's.

use aws_lc_rs::aead::{self, Aad, LessSafeKey, Nonce, UnboundKey};
use aws_lc_rs::{hkdf, hmac};
use zeroize::Zeroizing;

use super::{KemKey, KemPublicKey, SharedSecret};
use crate::Error;

const VERSION: &[u8] = b"HPKE-v1";
const BASE_MODE: &[u8] = &[0];

pub(super) struct Suite {
    /// Of the KEM, the key derivation and the cipher.
    ids: [u16; 3],
    kdf: hkdf::Algorithm,
    cipher: &'static aead::Algorithm,
}

/// HKDF with HPKE's labels.
pub(super) struct Labelled {
    kdf: hkdf::Algorithm,
    suite_id: Vec<u8>,
}

struct Length(usize);

impl KemPublicKey {
    /// Encrypts a message with HPKE, so that only the private key opens it. The opener must give
    /// the same `context` (HPKE's `info`), which may be empty. The result doesn't say who sealed it.
    ///
    /// ```
    /// let key = qshield_crypto::KemKey::generate()?;
    /// let sealed = key.public_key().seal(b"4111 1111 1111 1111", b"customer 42")?;
    /// assert_eq!(key.open(&sealed, b"customer 42")?, b"4111 1111 1111 1111");
    /// assert!(key.open(&sealed, b"customer 43").is_err());
    /// # Ok::<(), qshield_crypto::Error>(())
    /// ```
    pub fn seal(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        self.seal_with_aad(message, context, b"")
    }

    /// As [`seal`](Self::seal), for a protocol that also uses HPKE's associated data.
    pub fn seal_with_aad(
        &self,
        message: &[u8],
        context: &[u8],
        aad: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let (ciphertext, secret) = self.encapsulate()?;
        let (key, nonce) = self.kem.suite.schedule(&secret, context).ok_or(Error::Failed)?;
        let start = ciphertext.as_bytes().len();
        let mut sealed = Vec::with_capacity(start + message.len() + aead::MAX_TAG_LEN);
        sealed.extend(ciphertext.as_bytes());
        sealed.extend(message);
        let tag = key.seal_in_place_separate_tag(nonce, Aad::from(aad), &mut sealed[start..]);
        sealed.extend(tag.map_err(|_| Error::Failed)?.as_ref());
        Ok(sealed)
    }
}

impl KemKey {
    /// Decrypts what [`KemPublicKey::seal`] made.
    pub fn open(&self, sealed: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        self.open_with_aad(sealed, context, b"")
    }

    /// Decrypts what [`KemPublicKey::seal_with_aad`] made.
    pub fn open_with_aad(
        &self,
        sealed: &[u8],
        context: &[u8],
        aad: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let start = self.algorithm().output_len().unwrap_or_default();
        let (ciphertext, body) = sealed.split_at_checked(start).ok_or(Error::Undecryptable)?;
        let secret = self.decapsulate_bytes(ciphertext)?;
        let (key, nonce) =
            self.public_key.kem.suite.schedule(&secret, context).ok_or(Error::Failed)?;
        let mut message = body.to_vec();
        let opened = key.open_in_place(nonce, Aad::from(aad), &mut message);
        let length = opened.map_err(|_| Error::Undecryptable)?.len();
        message.truncate(length);
        Ok(message)
    }
}

impl Suite {
    pub(super) const fn aes_128(kem: u16) -> Self {
        Self { ids: [kem, 1, 1], kdf: hkdf::HKDF_SHA256, cipher: &aead::AES_128_GCM }
    }

    pub(super) const fn aes_256(kem: u16) -> Self {
        Self { ids: [kem, 2, 2], kdf: hkdf::HKDF_SHA384, cipher: &aead::AES_256_GCM }
    }

    pub(super) const fn chacha(kem: u16) -> Self {
        Self { ids: [kem, 1, 3], kdf: hkdf::HKDF_SHA256, cipher: &aead::CHACHA20_POLY1305 }
    }

    /// The key and the nonce of the first message.
    fn schedule(&self, shared: &SharedSecret, info: &[u8]) -> Option<(LessSafeKey, Nonce)> {
        let suite_id = [b"HPKE", self.ids.map(u16::to_be_bytes).as_flattened()].concat();
        let kdf = Labelled { kdf: self.kdf, suite_id };
        let (psk_id, info) =
            (kdf.extract(b"", b"psk_id_hash", b""), kdf.extract(b"", b"info_hash", info));
        let context = [BASE_MODE, psk_id.as_ref(), info.as_ref()].concat();
        let secret = kdf.extract(shared.expose(), b"secret", b"");
        let key = kdf.expand(secret.as_ref(), b"key", &context, self.cipher.key_len())?;
        let nonce = kdf.expand(secret.as_ref(), b"base_nonce", &context, aead::NONCE_LEN)?;
        let key = LessSafeKey::new(UnboundKey::new(self.cipher, &key).ok()?);
        Some((key, Nonce::try_assume_unique_for_key(&nonce).ok()?))
    }
}

impl Labelled {
    pub(super) fn for_kem(id: u16) -> Self {
        Self { kdf: hkdf::HKDF_SHA256, suite_id: [&b"KEM"[..], &id.to_be_bytes()].concat() }
    }

    /// HKDF-Extract is HMAC under the salt. aws-lc's own doesn't give up the result's bytes.
    pub(super) fn extract(&self, salt: &[u8], label: &[u8], input: &[u8]) -> hmac::Tag {
        let mut mac = hmac::Context::with_key(&hmac::Key::new(self.kdf.hmac_algorithm(), salt));
        [VERSION, &self.suite_id, label, input].iter().for_each(|part| mac.update(part));
        mac.sign()
    }

    pub(super) fn expand(
        &self,
        extracted: &[u8],
        label: &[u8],
        info: &[u8],
        length: usize,
    ) -> Option<Zeroizing<Vec<u8>>> {
        let info =
            [&u16::try_from(length).ok()?.to_be_bytes(), VERSION, &self.suite_id, label, info];
        let (key, mut output) =
            (hkdf::Prk::new_less_safe(self.kdf, extracted), Zeroizing::new(vec![0; length]));
        key.expand(&info, Length(length)).ok()?.fill(&mut output).ok()?;
        Some(output)
    }
}

impl hkdf::KeyType for Length {
    fn len(&self) -> usize {
        self.0
    }
}
