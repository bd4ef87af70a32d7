//! JSON Web Keys of type `AKP` (RFC 9964), and sets of them.

use aws_lc_rs::digest::{SHA256, digest};
use base64ct::{Base64UrlUnpadded as Base64, Encoding};
use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use super::check_count;
use crate::algorithm::{self, Algorithm};
use crate::{Error, KemKey, Key, SigningKey};

const KEY_TYPE: &str = "AKP";

/// A key, or with `keys` a set.
#[derive(Default, Deserialize, Serialize)]
pub(crate) struct Jwk {
    #[serde(skip_serializing_if = "Option::is_none")]
    keys: Option<Vec<Jwk>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kty: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    alg: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    kid: Option<String>,
    #[serde(rename = "pub", skip_serializing_if = "Option::is_none")]
    public: Option<String>,
    #[serde(rename = "priv", skip_serializing_if = "Option::is_none")]
    private: Option<Zeroizing<String>>,
    #[serde(rename = "use", skip_serializing)]
    usage: Option<String>,
}

/// Each key with its `kid`. In a set, keys of other types are passed over, as RFC 7517 asks.
pub(crate) fn read(text: &str) -> Result<Vec<(Option<String>, Key)>, Error> {
    // The parser's own message may quote a value.
    let mut jwk: Jwk = serde_json::from_str(text).map_err(|error| {
        let (line, column) = (error.line(), error.column());
        Error::NotAKey(format!("not a JWK: the JSON is wrong at line {line}, column {column}"))
    })?;
    let jwks = match jwk.keys.take() {
        Some(set) => set.into_iter().filter(|one| one.algorithm().is_some()).collect(),
        None => vec![jwk],
    };
    check_count(jwks.len())?;
    jwks.into_iter().map(|jwk| jwk.key().map(|key| (jwk.kid, key))).collect()
}

pub(super) fn write(key: &Key) -> Result<Zeroizing<Vec<u8>>, Error> {
    // With room for the largest key, so that growing leaves no copy of the secret behind.
    let mut text = Zeroizing::new(Vec::with_capacity(8 << 10));
    serde_json::to_writer_pretty(&mut *text, &Jwk::of(key, None)?).map_err(|_| Error::Failed)?;
    text.push(b'\n');
    Ok(text)
}

/// RFC 7638's, which serves as a key's `kid`.
pub(crate) fn thumbprint(algorithm: &Algorithm, public_key: &[u8]) -> String {
    let public = Base64::encode_string(public_key);
    let members = format!(r#"{{"alg":"{algorithm}","kty":"{KEY_TYPE}","pub":"{public}"}}"#);
    Base64::encode_string(digest(&SHA256, members.as_bytes()).as_ref())
}

impl Jwk {
    pub(crate) fn of(key: &Key, kid: Option<String>) -> Result<Self, Error> {
        let (algorithm, public_key) = key.public_parts();
        if !algorithm.is_quantum_safe() {
            return Err(Error::Refused(format!("qshield writes no JWK for {algorithm}; use PEM")));
        }
        let seedless = || {
            Error::Refused("a JWK holds a seed, and this key came without one; use PEM".to_owned())
        };
        let private = match key {
            Key::Kem(key) => Some(key.seed().ok_or_else(seedless)?.to_vec().into()),
            Key::Signing(key) => Some(key.seed().ok_or_else(seedless)?),
            _ => None,
        };
        Ok(Self {
            kty: Some(KEY_TYPE.to_owned()),
            alg: Some(algorithm.name().to_owned()),
            kid: kid.or_else(|| Some(thumbprint(algorithm, public_key))),
            public: Some(Base64::encode_string(public_key)),
            private: private.map(|seed| Base64::encode_string(&seed).into()),
            ..Self::default()
        })
    }

    fn algorithm(&self) -> Option<&'static Algorithm> {
        let algorithm = algorithm::by_name(self.alg.as_deref()?)?;
        let usage =
            if algorithm.purpose() == algorithm::Purpose::Signature { "sig" } else { "enc" };
        let fits = self.kty.as_deref() == Some(KEY_TYPE)
            && self.usage.as_deref().is_none_or(|stated| stated == usage);
        (fits && algorithm.is_quantum_safe() && algorithm.is_implemented()).then_some(algorithm)
    }

    fn key(&self) -> Result<Key, Error> {
        let why =
            "a JWK needs `kty` AKP, a post-quantum `alg` such as ML-DSA-65, and no other `use`";
        let algorithm = self.algorithm().ok_or_else(|| Error::NotAKey(why.to_owned()))?;
        let public = self.public.as_deref().and_then(|text| Base64::decode_vec(text).ok());
        let public = Key::from_public_parts(algorithm, &public.unwrap_or_default())?;
        let Some(private) = &self.private else { return Ok(public) };
        let seed = Zeroizing::new(Base64::decode_vec(private).map_err(|_| Error::BadPrivateKey)?);
        let key = match public {
            Key::KemPublic(_) => Key::Kem(KemKey::from_raw(algorithm, &seed)?),
            _ => Key::Signing(SigningKey::from_seed(algorithm, &seed)?),
        };
        (key.public_parts() == public.public_parts()).then_some(key).ok_or(Error::BadPrivateKey)
    }
}
