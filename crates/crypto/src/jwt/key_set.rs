use super::check_algorithm;
use crate::key::encoding::jwk::{self, Jwk, thumbprint};
use crate::key::encoding::{MAX_BYTES, check_count, text_of};
use crate::{Encoding, Error, Key, VerifyingKey};

/// The public keys that an issuer's tokens may be signed with.
#[derive(Clone, Debug)]
pub struct KeySet(pub(super) Vec<Named>);

#[derive(Clone, Debug)]
pub(super) struct Named {
    pub(super) kid: String,
    pub(super) key: VerifyingKey,
}

impl KeySet {
    /// Takes the ML-DSA keys among these, of which there must be one.
    pub fn new(keys: impl IntoIterator<Item = impl Into<Key>>) -> Result<Self, Error> {
        Self::of(keys.into_iter().map(|key| (None, key.into())).collect())
    }

    /// Reads a JWK set (JWKS), or keys in any other [`Encoding`].
    pub fn import(bytes: &[u8]) -> Result<Self, Error> {
        match text_of(bytes)
            .filter(|_| bytes.len() <= MAX_BYTES && Encoding::of(bytes) == Encoding::Jwk)
        {
            Some(text) => Self::of(jwk::read(text)?),
            None => Self::new(Key::import_all(bytes, None)?),
        }
    }

    /// The JWK set to publish. It holds no private key.
    pub fn to_jwks(&self) -> Result<String, Error> {
        let jwk = |named: &Named| Jwk::of(&named.key.clone().into(), Some(named.kid.clone()));
        let keys = self.0.iter().map(jwk).collect::<Result<Vec<_>, _>>()?;
        Ok(format!("{:#}\n", serde_json::json!({ "keys": keys })))
    }

    fn of(mut keys: Vec<(Option<String>, Key)>) -> Result<Self, Error> {
        check_count(keys.len())?;
        let first = check_algorithm(&keys[0].1);
        keys.retain(|(_, key)| check_algorithm(key).is_ok());
        if keys.is_empty() {
            first?;
        }
        let named = |(kid, key): (Option<String>, Key)| {
            let key = VerifyingKey::try_from(key)?;
            Ok(Named {
                kid: kid.unwrap_or_else(|| thumbprint(key.algorithm(), key.as_bytes())),
                key,
            })
        };
        keys.into_iter().map(named).collect::<Result<_, _>>().map(Self)
    }
}
