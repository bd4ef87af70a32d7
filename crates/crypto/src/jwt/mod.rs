//! JSON Web Tokens signed with ML-DSA (RFC 9964).
//!
//! ```
//! use std::time::Duration;
//!
//! use qshield_crypto::jwt::{Claims, KeySet, Verifier};
//! use qshield_crypto::{SigningKey, algorithm};
//!
//! let key = SigningKey::generate_for(&algorithm::ML_DSA_65)?;
//! let claims = Claims::new("https://login.example", "billing", Duration::from_secs(900));
//! let token = claims.with("sub", "user-42").sign(&key)?;
//!
//! let jwks = KeySet::new([key.public_key().clone()])?.to_jwks()?;
//! let verifier = Verifier::new(KeySet::import(jwks.as_bytes())?, "https://login.example", "billing");
//! assert_eq!(verifier.verify(&token)?["sub"], "user-42");
//! # Ok::<(), qshield_crypto::Error>(())
//! ```

mod key_set;
mod verifier;

use std::time::{Duration, SystemTime};

use base64ct::{Base64UrlUnpadded as Base64, Encoding};
use serde_json::{Map, Value, json};

use crate::algorithm::{ML_DSA_44, ML_DSA_65, ML_DSA_87};
use crate::key::encoding::jwk::thumbprint;
use crate::{Algorithm, Error, Key, SigningKey};

pub use crate::error::TokenError;
pub use key_set::KeySet;
pub use verifier::Verifier;

/// Ten times the longest signature, and more than web servers take in a header.
const MAX_TOKEN_BYTES: usize = 64 << 10;

/// What a token will say.
#[derive(Clone, Debug)]
pub struct Claims {
    issuer: String,
    audience: String,
    lifetime: Duration,
    others: Map<String, Value>,
}

impl Claims {
    /// Who issues the token, whom it is for, and how long it lasts once signed.
    pub fn new(issuer: impl Into<String>, audience: impl Into<String>, lifetime: Duration) -> Self {
        Self { issuer: issuer.into(), audience: audience.into(), lifetime, others: Map::new() }
    }

    /// Adds a claim, such as `sub`. Signing refuses `iss`, `aud`, `iat` and `exp`, which it sets.
    #[must_use]
    pub fn with(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.others.insert(name.into(), value.into());
        self
    }

    /// Makes the token. The key must be ML-DSA, the only post-quantum kind that JOSE has.
    pub fn sign(&self, key: &SigningKey) -> Result<String, Error> {
        let algorithm = check_algorithm(&Key::Signing(key.clone()))?;
        let now = seconds_since_1970(SystemTime::now()).as_secs();
        let expiry = now.checked_add(self.lifetime.as_secs()).filter(|end| *end > now);
        let expiry = expiry.ok_or_else(|| {
            Error::Refused("a token must last a second or more, and not for ever".to_owned())
        })?;
        let mut claims = self.others.clone();
        let own = [
            ("iss", json!(self.issuer)),
            ("aud", json!(self.audience)),
            ("iat", json!(now)),
            ("exp", json!(expiry)),
        ];
        for (name, value) in own {
            if claims.insert(name.to_owned(), value).is_some() {
                return Err(Error::Refused(format!(
                    "signing sets the claim `{name}`; leave it out"
                )));
            }
        }
        let kid = thumbprint(algorithm, key.public_key().as_bytes());
        let header = json!({ "alg": algorithm.name(), "typ": "JWT", "kid": kid });
        let signed = [header, claims.into()]
            .map(|part| Base64::encode_string(part.to_string().as_bytes()))
            .join(".");
        let token = format!("{signed}.{}", Base64::encode_string(&key.sign(signed.as_bytes())?));
        match token.len() {
            ..=MAX_TOKEN_BYTES => Ok(token),
            _ => Err(Error::Refused(
                "the token would pass the limit of 64 KiB; give fewer claims".to_owned(),
            )),
        }
    }
}

fn check_algorithm(key: &Key) -> Result<&'static Algorithm, Error> {
    let found =
        [&ML_DSA_44, &ML_DSA_65, &ML_DSA_87].into_iter().find(|one| *one == key.algorithm());
    found.ok_or_else(|| {
        key.is_not("an ML-DSA key, such as ML-DSA-65, as tokens have no other post-quantum kind")
    })
}

fn seconds_since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}
