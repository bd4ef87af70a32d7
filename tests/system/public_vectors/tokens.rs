//! RFC 9964's examples.

use qshield_crypto::jwt::{KeySet, TokenError, Verifier};
use qshield_crypto::{Encoding, SigningKey};
use serde_json::Value;

use super::data::{json, unhex};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn keys_encode_as_they_came_and_signatures_verify() {
    for level in [44, 65, 87] {
        let case = json(&format!("jose/ML_DSA_{level}.jose.json"));
        let (jwk, token) = (case["jwk"].to_string(), case["jws"].as_str().unwrap());
        let key = SigningKey::import(jwk.as_bytes()).unwrap();
        assert_eq!(
            serde_json::from_slice::<Value>(&key.export(Encoding::Jwk).unwrap()).unwrap(),
            case["jwk"]
        );
        key.public_key()
            .verify(&unhex(&case["raw_to_be_signed"]), &unhex(&case["raw_signature"]))
            .unwrap();

        // Its payload is prose, which is looked at only once the signature holds.
        let verifier = Verifier::new(KeySet::import(jwk.as_bytes()).unwrap(), "", "");
        assert_eq!(
            verifier.verify(token),
            Err(TokenError::Malformed("its claims aren't a JSON object"))
        );
        assert_eq!(
            verifier.verify(&token.replacen(".SX", ".TX", 1)),
            Err(TokenError::BadSignature)
        );
    }
}
