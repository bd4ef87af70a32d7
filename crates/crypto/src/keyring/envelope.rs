//! What a keyring seals or signs: a label that names the key and its algorithm, and then what the
//! key made. The label only chooses a key; the key decides the algorithm. A sealed message has its
//! label as associated data. A signature is the key's ordinary one, and holds without its label.

use super::Keyring;
use crate::{Error, KemKey, KemPublicKey, Key, KeyId, SignatureError, SigningKey, VerifyingKey};

/// Long enough that a bare signature or ciphertext never starts so by chance.
const MAGIC: &[u8] = b"qshield";
const VERSION: u8 = 1;

impl Keyring {
    /// As [`KemPublicKey::seal`], with the primary key.
    pub fn seal(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        let key = KemPublicKey::try_from(self.primary().key.clone())?;
        let label = label(&self.primary().key);
        Ok([&label[..], &key.seal_with_aad(message, context, &label)?].concat())
    }

    /// Opens what the ring sealed, or what one of its keys sealed before it joined.
    pub fn open(&self, sealed: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        self.with_its_key(sealed, Error::Undecryptable, |key: KemKey, label, body| {
            key.open_with_aad(body, context, label)
        })
    }

    /// As [`SigningKey::sign_with_context`], with the primary key.
    pub fn sign(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        let key = SigningKey::try_from(self.primary().key.clone())?;
        Ok([label(&self.primary().key), key.sign_with_context(message, context)?].concat())
    }

    /// Verifies what the ring signed, or what one of its keys signed before it joined. It gives the
    /// key, since a classical one proves less: retire those once they are no longer needed.
    pub fn verify(
        &self,
        message: &[u8],
        context: &[u8],
        signature: &[u8],
    ) -> Result<VerifyingKey, Error> {
        self.with_its_key(
            signature,
            SignatureError::Invalid.into(),
            |key: VerifyingKey, _, body| {
                key.verify_with_context(message, context, body)?;
                Ok(key)
            },
        )
    }

    /// The key that a sealed message or a signature names, so that what still rests on an old key
    /// can be found. Nothing is verified.
    pub fn key_named_in(data: &[u8]) -> Option<KeyId> {
        let named = data.strip_prefix(MAGIC)?.strip_prefix(&[VERSION])?;
        named.first_chunk().copied().map(KeyId)
    }

    fn with_its_key<K: TryFrom<Key, Error = Error>, T>(
        &self,
        data: &[u8],
        failure: Error,
        attempt: impl Fn(K, &[u8], &[u8]) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let primary = K::try_from(self.primary().key.clone())?;
        if let Some(id) = Self::key_named_in(data) {
            self.position(id).map_err(|_| Error::UnknownKey(id))?;
            let key = self.usable(id)?;
            let label = label(key);
            return attempt(
                key.clone().try_into()?,
                &label,
                data.strip_prefix(&*label).ok_or(failure)?,
            );
        } else if data.strip_prefix(MAGIC).and_then(<[u8]>::first).is_some_and(|it| *it > VERSION) {
            return Err(Error::Damaged("a newer qshield made it, or it is damaged".to_owned()));
        } else if self.entries.len() == 1 {
            return attempt(primary, b"", data);
        }
        let mut keys = self.active_keys().filter_map(|key| key.clone().try_into().ok());
        keys.find_map(|key| attempt(key, b"", data).ok()).ok_or(failure)
    }
}

fn label(key: &Key) -> Vec<u8> {
    let name = key.algorithm().name().as_bytes();
    [MAGIC, &[VERSION], &key.id().0, &[name.len() as u8], name].concat()
}
