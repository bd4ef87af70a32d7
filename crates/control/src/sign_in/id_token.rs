//! Checking an ID token, as OpenID Connect Core 3.1.3.7 asks. Providers sign classically, which
//! `qshield_crypto::jwt` refuses.

use anyhow::{Context, Result, bail, ensure};
use aws_lc_rs::signature::{
    self, RsaParameters, RsaPublicKeyComponents, UnparsedPublicKey, VerificationAlgorithm,
};
use base64ct::{Base64UrlUnpadded, Encoding};
use qshield_base::text::sanitize;
use qshield_fleet::clock::{MINUTE, Millis, SECOND};
use serde_json::Value;

/// For clocks that differ.
const LEEWAY: Millis = MINUTE;

pub(super) struct Expected<'a> {
    pub(super) issuer: &'a str,
    pub(super) client_id: &'a str,
    pub(super) nonce: &'a str,
    pub(super) now: Millis,
}

enum Scheme {
    Rsa(&'static RsaParameters),
    /// With the curve's name in a JWK.
    Curve(&'static str, &'static dyn VerificationAlgorithm),
}

/// Gives its claims. `keys` is the provider's JWK set.
pub(super) fn verify(token: &str, keys: &Value, expected: &Expected<'_>) -> Result<Value> {
    let [header, payload, signature] = token.split('.').collect::<Vec<_>>()[..] else {
        bail!("it isn't a signed JWT; turn off the encryption of ID tokens for this client");
    };
    let signed = &token.as_bytes()[..header.len() + 1 + payload.len()];
    let (header, signature) = (object(header)?, Base64UrlUnpadded::decode_vec(signature)?);
    ensure!(header.get("crit").is_none(), "it requires an extension (`crit`)");
    let scheme = scheme(header["alg"].as_str().unwrap_or_default())?;
    let agrees =
        |key: &Value, field: &str, value: &Value| key.get(field).is_none_or(|own| own == value);
    let mut usable = keys["keys"].as_array().into_iter().flatten().filter(|key| {
        agrees(key, "use", &"sig".into())
            && agrees(key, "alg", &header["alg"])
            && agrees(&header, "kid", &key["kid"])
    });
    ensure!(
        usable.any(|key| scheme.verify(key, signed, &signature).is_some()),
        "no key of the provider's signed it"
    );

    let claims = object(payload)?;
    let audiences =
        claims["aud"].as_array().map_or(std::slice::from_ref(&claims["aud"]), Vec::as_slice);
    let millis =
        |name: &str| claims[name].as_f64().map(|seconds| (seconds * SECOND as f64) as Millis);
    ensure!(claims["iss"] == expected.issuer, "it is from another issuer");
    ensure!(
        audiences.iter().any(|one| one == expected.client_id)
            && claims.get("azp").map_or(audiences.len() == 1, |party| party == expected.client_id),
        "it is for another client"
    );
    ensure!(
        millis("exp").is_some_and(|end| expected.now - LEEWAY < end)
            && millis("nbf").is_none_or(|start| start <= expected.now + LEEWAY),
        "it has expired or isn't valid yet; check both clocks"
    );
    ensure!(claims["nonce"] == expected.nonce, "it is from another sign-in");
    ensure!(claims["sub"].is_string(), "it names no subject");
    Ok(claims)
}

fn scheme(name: &str) -> Result<Scheme> {
    Ok(match name {
        "RS256" => Scheme::Rsa(&signature::RSA_PKCS1_2048_8192_SHA256),
        "RS384" => Scheme::Rsa(&signature::RSA_PKCS1_2048_8192_SHA384),
        "RS512" => Scheme::Rsa(&signature::RSA_PKCS1_2048_8192_SHA512),
        "PS256" => Scheme::Rsa(&signature::RSA_PSS_2048_8192_SHA256),
        "PS384" => Scheme::Rsa(&signature::RSA_PSS_2048_8192_SHA384),
        "PS512" => Scheme::Rsa(&signature::RSA_PSS_2048_8192_SHA512),
        "ES256" => Scheme::Curve("P-256", &signature::ECDSA_P256_SHA256_FIXED),
        "ES384" => Scheme::Curve("P-384", &signature::ECDSA_P384_SHA384_FIXED),
        "ES512" => Scheme::Curve("P-521", &signature::ECDSA_P521_SHA512_FIXED),
        "EdDSA" | "Ed25519" => Scheme::Curve("Ed25519", &signature::ED25519),
        _ => bail!(
            "it is signed with {:?}; have the provider use RS256 or ES256",
            sanitize(name, 20)
        ),
    })
}

impl Scheme {
    fn verify(&self, key: &Value, message: &[u8], signature: &[u8]) -> Option<()> {
        let part = |name: &str| Base64UrlUnpadded::decode_vec(key[name].as_str()?).ok();
        match *self {
            Self::Rsa(parameters) => {
                // Java's providers have put a zero before the modulus.
                let n = Vec::from_iter(part("n")?.into_iter().skip_while(|byte| *byte == 0));
                RsaPublicKeyComponents { n, e: part("e")? }
                    .verify(parameters, message, signature)
                    .ok()
            }
            Self::Curve(curve, _) if key["crv"] != curve => None,
            Self::Curve(_, algorithm) => {
                let point = match part("y") {
                    Some(y) => [vec![4], part("x")?, y].concat(),
                    None => part("x")?,
                };
                UnparsedPublicKey::new(algorithm, point).verify(message, signature).ok()
            }
        }
    }
}

fn object(part: &str) -> Result<Value> {
    let parsed = serde_json::from_slice(&Base64UrlUnpadded::decode_vec(part)?).ok();
    parsed.filter(Value::is_object).context("a part of it isn't a JSON object")
}

#[cfg(test)]
mod tests {
    use aws_lc_rs::rand::SystemRandom;
    use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use serde_json::json;

    use super::*;

    const EXPECTED: Expected<'_> =
        Expected { issuer: "https://id.test", client_id: "qshield", nonce: "n", now: 1_000_000 };

    /// A good token with these changes, and the key set that it verifies with.
    fn signed(header_changes: &Value, changes: &Value) -> (String, Value) {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        let part = |mut good: Value, changes: &Value| {
            good.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
            Base64UrlUnpadded::encode_string(good.to_string().as_bytes())
        };
        let claims = json!({ "iss": "https://id.test", "aud": "qshield", "exp": 1001, "nonce": "n", "sub": "s" });
        let text = format!(
            "{}.{}",
            part(json!({ "alg": "ES256", "kid": "a" }), header_changes),
            part(claims, changes)
        );
        let signature = key.sign(&SystemRandom::new(), text.as_bytes()).unwrap();
        let [x, y] = [1..33, 33..65]
            .map(|range| Base64UrlUnpadded::encode_string(&key.public_key().as_ref()[range]));
        let keys = json!({ "keys": [{ "kty": "EC", "crv": "P-256", "kid": "a", "x": x, "y": y }] });
        (format!("{text}.{}", Base64UrlUnpadded::encode_string(signature.as_ref())), keys)
    }

    #[test]
    fn a_token_must_pass_every_check() {
        for (header, claims, problem) in [
            (json!({}), json!({}), ""),
            (
                json!({}),
                json!({ "aud": ["other", "qshield"], "azp": "qshield", "exp": 941, "nbf": 1060 }),
                "",
            ),
            (json!({ "alg": "none" }), json!({}), "signed with \"none\""),
            (json!({ "alg": "HS256" }), json!({}), "signed with \"HS256\""),
            (json!({ "alg": "ES384" }), json!({}), "no key"),
            (json!({ "alg": "ES512" }), json!({}), "no key"),
            (json!({ "alg": "PS512" }), json!({}), "no key"),
            (json!({ "kid": "b" }), json!({}), "no key"),
            (json!({ "crit": ["b64"] }), json!({}), "extension"),
            (json!({}), json!({ "iss": "https://id.test/other" }), "another issuer"),
            (json!({}), json!({ "aud": "other" }), "another client"),
            (json!({}), json!({ "aud": ["other", "qshield"] }), "another client"),
            (json!({}), json!({ "azp": "other" }), "another client"),
            (json!({}), json!({ "exp": 940 }), "expired"),
            (json!({}), json!({ "exp": null }), "expired"),
            (json!({}), json!({ "nbf": 1061 }), "isn't valid yet"),
            (json!({}), json!({ "nonce": null }), "another sign-in"),
            (json!({}), json!({ "sub": 1 }), "no subject"),
        ] {
            let (token, keys) = signed(&header, &claims);
            let said = verify(&token, &keys, &EXPECTED)
                .err()
                .map(|error| error.to_string())
                .unwrap_or_default();
            assert!(
                said.contains(problem) && said.is_empty() == problem.is_empty(),
                "{header} {claims}: {said}"
            );
        }
        let ((token, _), (_, others)) =
            (signed(&json!({}), &json!({})), signed(&json!({}), &json!({})));
        assert!(verify(&token, &others, &EXPECTED).is_err());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_changed_token_passes(place in 0..200_usize, text in "\\PC{0,3}") {
            let (token, keys) = signed(&json!({}), &json!({}));
            let changed = format!("{}{text}{}", &token[..place], &token[place + 1..]);
            prop_assert_eq!(verify(&changed, &keys, &EXPECTED).is_ok(), changed == token);
        }
    }
}
