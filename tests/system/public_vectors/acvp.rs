//! NIST's cases. docs/reference/library.md says which kinds the public interface can't reach.

use pkcs8::der::Encode;
use pkcs8::der::asn1::OctetStringRef;
use qshield_crypto::{Algorithm, KemKey, KemPublicKey, SigningKey, VerifyingKey, algorithm};
use serde_json::Value;

use super::data::{json, octet_string, private_key, seed_field, unhex};

/// Each case with its group's fields added, and its algorithm.
fn cases(file: &str) -> Vec<(&'static Algorithm, Value)> {
    let mut all = Vec::new();
    for group in json(&format!("acvp/{file}.json"))["testGroups"].as_array().unwrap() {
        for case in group["tests"].as_array().unwrap() {
            let mut fields = group.as_object().unwrap().clone();
            fields.remove("tests");
            fields.extend(case.as_object().unwrap().clone());
            all.push((
                algorithm::by_name(group["parameterSet"].as_str().unwrap()).unwrap(),
                fields.into(),
            ));
        }
    }
    all
}

/// Holds both, so that it is read only if the seed expands to this very key.
fn both(seed: &[u8], expanded: &[u8]) -> Vec<u8> {
    Vec::from([seed, expanded].map(|part| OctetStringRef::new(part).unwrap())).to_der().unwrap()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ml_kem_seeds_give_their_keys() {
    let cases = cases("ML-KEM-keyGen-FIPS203");
    assert_eq!(cases.len(), 12);
    for (set, case) in cases {
        let seed = [unhex(&case["d"]), unhex(&case["z"])].concat();
        for field in [seed_field(&seed), both(&seed, &unhex(&case["dk"]))] {
            assert_eq!(
                KemPublicKey::try_from(private_key(set, &field)).unwrap().as_bytes(),
                unhex(&case["ek"])
            );
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ml_kem_ciphertexts_give_their_secrets_and_changed_ones_their_rejection_values() {
    let cases = cases("ML-KEM-encapDecap-FIPS203");
    assert_eq!(cases.len(), 30);
    for (set, case) in cases {
        let key = KemKey::try_from(private_key(set, &octet_string(&unhex(&case["dk"])))).unwrap();
        assert_eq!(*key.public_key(), KemPublicKey::from_bytes(set, &unhex(&case["ek"])).unwrap());
        assert_eq!(
            key.decapsulate(&unhex(&case["c"]).into()).unwrap().expose()[..],
            unhex(&case["k"])
        );
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ml_dsa_seeds_give_their_keys() {
    let cases = cases("ML-DSA-keyGen-FIPS204");
    assert_eq!(cases.len(), 12);
    for (set, case) in cases {
        let (seed, expanded) = (unhex(&case["seed"]), unhex(&case["sk"]));
        for field in [seed_field(&seed), octet_string(&expanded), both(&seed, &expanded)] {
            let key = SigningKey::try_from(private_key(set, &field)).unwrap();
            assert_eq!(key.public_key().as_bytes(), unhex(&case["pk"]));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ml_dsa_signatures_get_their_verdicts() {
    let mut cases = cases("ML-DSA-sigVer-FIPS204");
    cases.retain(|(_, case)| case["signatureInterface"] == "external");
    assert_eq!(cases.len(), 21);
    for (set, case) in cases {
        let [key, message, context, signature] =
            ["pk", "message", "context", "signature"].map(|name| unhex(&case[name]));
        let verdict = VerifyingKey::from_bytes(set, &key)
            .unwrap()
            .verify_with_context(&message, &context, &signature);
        assert_eq!(case["testPassed"], verdict.is_ok(), "case {}", case["tcId"]);
    }
}

/// Reading a key computes its root again from its seeds.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn slh_dsa_seeds_give_their_keys() {
    let cases = cases("SLH-DSA-keyGen-FIPS205");
    assert_eq!(cases.len(), 36);
    for (set, case) in cases {
        let key = VerifyingKey::try_from(private_key(set, &unhex(&case["sk"]))).unwrap();
        assert_eq!(key.as_bytes(), unhex(&case["pk"]));
    }
}
