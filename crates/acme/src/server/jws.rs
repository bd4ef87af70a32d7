//! Signed requests: flattened JWS, and the public keys in them.

use aws_lc_rs::hmac;
use aws_lc_rs::signature::{self, ParsedPublicKey, RsaPublicKeyComponents, VerificationAlgorithm};
use qshield_pki::Fingerprint;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::problem::{ALGORITHMS, Problem, Result};
use crate::protocol::{decode, encode};

/// Parsed, and not yet verified.
pub(super) struct Jws {
    pub(super) header: Header,
    payload: Vec<u8>,
    signed: String,
    signature: Vec<u8>,
}

#[derive(Deserialize)]
pub(super) struct Header {
    alg: String,
    pub(super) url: String,
    pub(super) nonce: Option<String>,
    pub(super) jwk: Option<Jwk>,
    pub(super) kid: Option<String>,
    crit: Option<Value>,
}

/// The members that a thumbprint covers, in its order (RFC 7638).
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub(super) struct Jwk {
    #[serde(skip_serializing_if = "Option::is_none")]
    crv: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    e: Option<String>,
    kty: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    n: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    x: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    y: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Flattened {
    protected: String,
    payload: String,
    signature: String,
}

impl Jws {
    pub(super) fn parse(body: &[u8]) -> Result<Self> {
        let Flattened { protected, payload, signature } = from_json(body, "JWS")?;
        let bytes = |text: &String| {
            decode(text).ok_or_else(|| Problem::malformed("the JWS isn't in unpadded base64url"))
        };
        let header: Header = from_json(&bytes(&protected)?, "JWS header")?;
        if header.crit.is_some() || header.jwk.is_some() == header.kid.is_some() {
            return Err(Problem::malformed("the JWS header needs either jwk or kid, and no crit"));
        }
        header.nonce.as_ref().map(bytes).transpose()?;
        let signed = format!("{protected}.{payload}");
        Ok(Self { header, payload: bytes(&payload)?, signature: bytes(&signature)?, signed })
    }

    /// Whether it is a POST-as-GET.
    pub(super) fn is_empty(&self) -> bool {
        self.payload.is_empty()
    }

    pub(super) fn payload<T: DeserializeOwned>(&self) -> Result<T> {
        from_json(&self.payload, "payload")
    }

    pub(super) fn verify(&self, key: &Jwk) -> Result<()> {
        let algorithm = &*self.header.alg;
        if !ALGORITHMS.contains(&algorithm) {
            return Err(Problem::new(
                "badSignatureAlgorithm",
                format_args!("sign with one of {}", ALGORITHMS.join(", ")),
            ));
        }
        let bad_key =
            |why: &str| Problem::new("badPublicKey", format_args!("the key {why} for {algorithm}"));
        let [e, n, x, y] = [&key.e, &key.n, &key.x, &key.y].map(|part| part.as_deref().map(decode));
        let is_good = match (algorithm, &*key.kty, key.crv.as_deref(), [e, n, x, y]) {
            ("RS256", "RSA", None, [Some(Some(e)), Some(Some(n)), None, None]) => {
                if !(256..=1024).contains(&n.len()) {
                    return Err(bad_key("needs 2048 to 8192 bits"));
                }
                let (key, scheme) =
                    (RsaPublicKeyComponents { n, e }, &signature::RSA_PKCS1_2048_8192_SHA256);
                key.verify(scheme, self.signed.as_bytes(), &self.signature).is_ok()
            }
            ("ES256", "EC", Some("P-256"), [None, None, Some(Some(x)), Some(Some(y))])
            | ("ES384", "EC", Some("P-384"), [None, None, Some(Some(x)), Some(Some(y))])
            | ("ES512", "EC", Some("P-521"), [None, None, Some(Some(x)), Some(Some(y))]) => {
                let point = [&[4], &x[..], &y].concat();
                let key = self.parse_key(&point).filter(|_| x.len() == y.len());
                self.is_signed_with(&key.ok_or_else(|| bad_key("isn't a point on the curve"))?)
            }
            ("EdDSA", "OKP", Some("Ed25519"), [None, None, Some(Some(x)), None])
                if x.len() == 32 =>
            {
                self.is_signed_by(&x)
            }
            _ => return Err(bad_key("isn't one")),
        };
        is_good
            .then_some(())
            .ok_or_else(|| Problem::malformed("the JWS's signature doesn't verify"))
    }

    /// `key` is as a certificate has it.
    pub(super) fn is_signed_by(&self, key: &[u8]) -> bool {
        self.parse_key(key).is_some_and(|key| self.is_signed_with(&key))
    }

    fn is_signed_with(&self, key: &ParsedPublicKey) -> bool {
        key.verify_sig(self.signed.as_bytes(), &self.signature).is_ok()
    }

    fn parse_key(&self, key: &[u8]) -> Option<ParsedPublicKey> {
        let algorithm: &'static dyn VerificationAlgorithm = match &*self.header.alg {
            "RS256" => &signature::RSA_PKCS1_2048_8192_SHA256,
            "ES256" => &signature::ECDSA_P256_SHA256_FIXED,
            "ES384" => &signature::ECDSA_P384_SHA384_FIXED,
            "ES512" => &signature::ECDSA_P521_SHA512_FIXED,
            "EdDSA" => &signature::ED25519,
            _ => return None,
        };
        ParsedPublicKey::new(algorithm, key).ok()
    }

    pub(super) fn has_mac_of(&self, secret: &[u8]) -> bool {
        let algorithm = match &*self.header.alg {
            "HS256" => hmac::HMAC_SHA256,
            "HS384" => hmac::HMAC_SHA384,
            "HS512" => hmac::HMAC_SHA512,
            _ => return false,
        };
        hmac::verify(&hmac::Key::new(algorithm, secret), self.signed.as_bytes(), &self.signature)
            .is_ok()
    }
}

impl Jwk {
    pub(super) fn thumbprint(&self) -> String {
        encode(Fingerprint::of(&serde_json::to_vec(self).unwrap_or_default()).0)
    }
}

fn from_json<T: DeserializeOwned>(bytes: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(bytes)
        .map_err(|why| Problem::malformed(format_args!("can't read the {what}: {why}")))
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::signature::{Ed25519KeyPair, KeyPair};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_changed_byte_verifies_or_panics(at: prop::sample::Index, change in 1..=255u8) {
            let key = Ed25519KeyPair::from_seed_unchecked(&[7; 32]).unwrap();
            let jwk = json!({ "kty": "OKP", "crv": "Ed25519", "x": encode(key.public_key()) });
            let protected = encode(json!({ "alg": "EdDSA", "url": "u", "jwk": jwk }).to_string());
            let signature = encode(key.sign(format!("{protected}.e30").as_bytes()));
            let request = json!({ "protected": protected, "payload": "e30", "signature": signature });
            let verifies = |body: &[u8]| {
                Jws::parse(body).is_ok_and(|jws| jws.header.jwk.as_ref().is_some_and(|key| jws.verify(key).is_ok()))
            };
            let mut body = request.to_string().into_bytes();
            prop_assert!(verifies(&body));
            let at = at.index(body.len());
            body[at] ^= change;
            prop_assert!(!verifies(&body));
        }
    }
}
