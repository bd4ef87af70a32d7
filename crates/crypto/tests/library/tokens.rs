use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use base64ct::{Base64UrlUnpadded as Base64, Encoding};
use proptest::prelude::*;
use proptest::sample::Index;
use qshield_crypto::SigningKey;
use qshield_crypto::algorithm::{ML_DSA_44, ML_DSA_65};
use qshield_crypto::jwt::{Claims, KeySet, TokenError, Verifier};
use serde_json::{Value, json};

use crate::{changed, refused, seeded};

static KEY: LazyLock<SigningKey> = LazyLock::new(|| SigningKey::generate_for(&ML_DSA_44).unwrap());

fn claims() -> Claims {
    Claims::new("issuer", "audience", Duration::from_mins(1))
}

fn verifier() -> Verifier {
    Verifier::new(KeySet::new([KEY.clone()]).unwrap(), "issuer", "audience")
}

/// A token that our key signed, whatever it says.
fn forged(header: &Value, claims: &Value) -> String {
    let signed =
        [header, claims].map(|part| Base64::encode_string(part.to_string().as_bytes())).join(".");
    format!("{signed}.{}", Base64::encode_string(&KEY.sign(signed.as_bytes()).unwrap()))
}

fn at(seconds: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(seconds)
}

proptest! {
    #![proptest_config(seeded(256))]

    #[test]
    fn claims_come_back_and_any_changed_byte_fails(subject: String, change: (Index, u8, u8)) {
        let token = claims().with("sub", subject.clone()).sign(&KEY).unwrap();
        prop_assert_eq!(&verifier().verify(&token).unwrap()["sub"], &subject);
        prop_assert!(verifier().verify(&String::from_utf8_lossy(&changed(token.as_bytes(), change))).is_err());
        prop_assert!(verifier().verify(&token[..change.0.index(token.len())]).is_err());
    }
}

#[test]
fn each_claim_is_checked() {
    let check = |name: &str, value: Option<Value>| {
        let mut claims = json!({ "iss": "issuer", "aud": "audience", "exp": 101 });
        match value {
            Some(value) => claims[name] = value,
            None => drop(claims.as_object_mut().unwrap().remove(name)),
        }
        verifier().verify_at(&forged(&json!({ "alg": "ML-DSA-44" }), &claims), at(100)).err()
    };
    assert_eq!(check("aud", Some(json!(["other", "audience"]))), None);
    assert_eq!(check("nbf", Some(json!(100))), None);
    assert_eq!(check("exp", Some(json!(100))), Some(TokenError::Expired));
    assert_eq!(check("nbf", Some(json!(100.5))), Some(TokenError::NotYetValid));
    for value in [None, Some(json!("other")), Some(json!([])), Some(json!(null))] {
        assert_eq!(check("iss", value.clone()), Some(TokenError::WrongIssuer));
        assert_eq!(check("aud", value.clone()), Some(TokenError::WrongAudience));
        assert!(matches!(check("exp", value), Some(TokenError::Malformed(_))));
    }
}

#[test]
fn leeway_is_exact() {
    let token = forged(
        &json!({ "alg": "ML-DSA-44" }),
        &json!({ "iss": "issuer", "aud": "audience", "nbf": 50, "exp": 100 }),
    );
    let holds =
        |now| verifier().with_leeway(Duration::from_secs(10)).verify_at(&token, at(now)).is_ok();
    assert_eq!([39, 40, 109, 110].map(holds), [false, true, true, false]);
}

#[test]
fn the_key_decides_the_algorithm() {
    let good = json!({ "iss": "issuer", "aud": "audience", "exp": 101 });
    let check = |header| verifier().verify_at(&forged(&header, &good), at(100)).err();
    for name in [json!("none"), json!("HS256"), json!("ML-DSA-65"), json!("ml-dsa-44"), json!(null)]
    {
        assert_eq!(check(json!({ "alg": name })), Some(TokenError::WrongAlgorithm));
    }
    assert!(matches!(
        check(json!({ "alg": "ML-DSA-44", "crit": ["b64"] })),
        Some(TokenError::Malformed(_))
    ));
    assert_eq!(check(json!({ "alg": "ML-DSA-44", "kid": "the issuer's own name for it" })), None);
}

#[test]
fn a_published_set_has_no_secret_and_may_hold_other_kinds() {
    let [next, stranger] = [(); 2].map(|()| SigningKey::generate_for(&ML_DSA_65).unwrap());
    let jwks = KeySet::new([KEY.clone(), next.clone()]).unwrap().to_jwks().unwrap();
    assert!(!jwks.contains("\"priv\""));
    let mixed =
        jwks.replacen('[', r#"[{"kty": "RSA", "alg": "RS256", "n": "AQAB", "e": "AQAB"},"#, 1);
    let verifier = Verifier::new(KeySet::import(mixed.as_bytes()).unwrap(), "issuer", "audience");
    let errors =
        [&*KEY, &next, &stranger].map(|key| verifier.verify(&claims().sign(key).unwrap()).err());
    assert_eq!(errors, [None, None, Some(TokenError::UnknownKey)]);
}

#[test]
fn signing_refuses_what_would_not_verify() {
    refused(claims().sign(&SigningKey::generate().unwrap()), "takes an ML-DSA key");
    refused(claims().with("exp", 1).sign(&KEY), "signing sets the claim `exp`");
    refused(Claims::new("a", "b", Duration::from_millis(999)).sign(&KEY), "a second or more");
    refused(claims().with("sub", "a".repeat(48 << 10)).sign(&KEY), "64 KiB");
    assert_eq!(
        verifier().verify(&"a".repeat((64 << 10) + 1)),
        Err(TokenError::Malformed("it is past the limit of 64 KiB"))
    );
}
