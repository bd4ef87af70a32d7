//! The composite draft's vectors, for our four composites and pure ML-DSA.

use qshield_crypto::{Encoding, SigningKey, VerifyingKey, algorithm};
use serde_json::Value;

use super::data::{CompositeVectors, decoded, is_supported_signature};
use crate::support::ca::with_flipped_bit;

fn supported(vectors: &CompositeVectors) -> Vec<(&str, &Value)> {
    let cases: Vec<_> = vectors.cases().filter(|(name, _)| is_supported_signature(name)).collect();
    assert_eq!(cases.len(), 7);
    cases
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn signatures_verify_only_whole_and_with_their_own_context() {
    let vectors = CompositeVectors::load();
    let (message, context) = (decoded(&vectors.0["m"]), decoded(&vectors.0["ctx"]));
    for (name, case) in supported(&vectors) {
        let key =
            VerifyingKey::from_bytes(algorithm::by_name(name).unwrap(), &decoded(&case["pk"]))
                .unwrap();
        let holds = |context: &[u8], signature: &[u8]| {
            key.verify_with_context(&message, context, signature).is_ok()
        };
        for (field, own, other) in [("s", &[][..], &context[..]), ("sWithContext", &context, &[])] {
            let signature = decoded(&case[field]);
            assert!(holds(own, &signature), "{name} {field}");
            assert!(!holds(other, &signature), "{name} {field} with the other context");
            // The first byte is in a composite's ML-DSA half, and the last in its classical one.
            for place in [signature.len(), 1] {
                assert!(
                    !holds(own, &with_flipped_bit(&signature, place)),
                    "{name} {field} {place}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn private_keys_give_their_public_keys_sign_and_encode_as_they_came() {
    let vectors = CompositeVectors::load();
    let (message, context) = (decoded(&vectors.0["m"]), decoded(&vectors.0["ctx"]));
    for (name, case) in supported(&vectors) {
        let (pkcs8, public_key) = (decoded(&case["sk_pkcs8"]), decoded(&case["pk"]));
        let key = SigningKey::import(&pkcs8).unwrap();
        assert_eq!(key.algorithm().name(), name);
        assert_eq!(key.public_key().as_bytes(), public_key, "{name}");
        assert_eq!(*key.export(Encoding::Der).unwrap(), pkcs8, "{name}");
        for (context, signature) in
            [(&[][..], key.sign(&message)), (&context, key.sign_with_context(&message, &context))]
        {
            key.public_key().verify_with_context(&message, context, &signature.unwrap()).unwrap();
        }
    }
}
