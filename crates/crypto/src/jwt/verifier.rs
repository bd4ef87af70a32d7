use std::time::{Duration, SystemTime};

use base64ct::{Base64UrlUnpadded as Base64, Encoding};
use serde_json::{Map, Value};

use super::key_set::{KeySet, Named};
use super::{MAX_TOKEN_BYTES, seconds_since_1970};
use crate::error::TokenError;

/// Accepts one issuer's tokens for one audience.
#[derive(Clone, Debug)]
pub struct Verifier {
    keys: KeySet,
    issuer: String,
    audience: String,
    leeway: Duration,
}

impl Verifier {
    /// A token must be signed by one of `keys`, name this issuer and audience, and not have expired.
    pub fn new(keys: KeySet, issuer: impl Into<String>, audience: impl Into<String>) -> Self {
        Self { keys, issuer: issuer.into(), audience: audience.into(), leeway: Duration::ZERO }
    }

    /// Allows for clocks that differ by this much. The default is none.
    #[must_use]
    pub fn with_leeway(self, leeway: Duration) -> Self {
        Self { leeway, ..self }
    }

    /// Gives the claims of a token that passes every check.
    pub fn verify(&self, token: &str) -> Result<Map<String, Value>, TokenError> {
        self.verify_at(token, SystemTime::now())
    }

    /// As [`verify`](Self::verify), at another time.
    pub fn verify_at(
        &self,
        token: &str,
        now: SystemTime,
    ) -> Result<Map<String, Value>, TokenError> {
        let claims = object(self.signed_payload(token)?)
            .ok_or(TokenError::Malformed("its claims aren't a JSON object"))?;
        let time = |name| {
            let not_a_time = TokenError::Malformed("`exp` or `nbf` isn't a number");
            claims.get(name).map(|value| value.as_f64().ok_or(not_a_time)).transpose()
        };
        let (now, leeway) = (seconds_since_1970(now).as_secs_f64(), self.leeway.as_secs_f64());
        let audiences = claims
            .get("aud")
            .map(|aud| aud.as_array().map_or(std::slice::from_ref(aud), Vec::as_slice));
        if claims.get("iss").is_none_or(|issuer| *issuer != self.issuer) {
            Err(TokenError::WrongIssuer)
        } else if !audiences.into_iter().flatten().any(|audience| *audience == self.audience) {
            Err(TokenError::WrongAudience)
        } else if now - leeway >= time("exp")?.ok_or(TokenError::Malformed("it has no `exp`"))? {
            Err(TokenError::Expired)
        } else if time("nbf")?.is_some_and(|start| now + leeway < start) {
            Err(TokenError::NotYetValid)
        } else {
            Ok(claims)
        }
    }

    fn signed_payload<'a>(&self, token: &'a str) -> Result<&'a str, TokenError> {
        if token.len() > MAX_TOKEN_BYTES {
            return Err(TokenError::Malformed("it is past the limit of 64 KiB"));
        }
        let shapeless =
            TokenError::Malformed("it isn't three parts in base64url, with dots between");
        let (signed, signature) = token.rsplit_once('.').ok_or(shapeless)?;
        let (header, payload) =
            signed.split_once('.').filter(|(_, rest)| !rest.contains('.')).ok_or(shapeless)?;
        let (header, signature) =
            object(header).zip(Base64::decode_vec(signature).ok()).ok_or(shapeless)?;
        if header.contains_key("crit") {
            return Err(TokenError::Malformed("it requires an extension (`crit`)"));
        }

        // The header only narrows the choice of key, and each key verifies by its own algorithm.
        let text = |name| header.get(name).and_then(Value::as_str);
        let is_named = |one: &Named| Some(one.kid.as_str()) == text("kid");
        let is_known = self.keys.0.iter().any(is_named);
        let mut keys: Vec<_> =
            self.keys.0.iter().filter(|one| !is_known || is_named(one)).collect();
        keys.retain(|one| Some(one.key.algorithm().name()) == text("alg"));
        if keys.iter().any(|one| one.key.verify(signed.as_bytes(), &signature).is_ok()) {
            Ok(payload)
        } else if !is_known && text("kid").is_some() {
            Err(TokenError::UnknownKey)
        } else if keys.is_empty() {
            Err(TokenError::WrongAlgorithm)
        } else {
            Err(TokenError::BadSignature)
        }
    }
}

fn object(part: &str) -> Option<Map<String, Value>> {
    serde_json::from_slice(&Base64::decode_vec(part).ok()?).ok()
}
