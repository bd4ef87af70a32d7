//! Every key in the data, as a gateway loads it and through `inspect`.

use std::path::{Path, PathBuf};

use qshield_crypto::algorithm::same_name;
use qshield_pki::CertifiedKey;
use serde_json::json;

use super::data::{self, CompositeVectors, algorithm_of, is_supported_signature, name_of};
use crate::support::ca::fails;
use crate::support::{Sandbox, logged};

fn example(file: &str) -> PathBuf {
    data::path(&format!("rfc9881-ml-dsa/{file}"))
}

/// The files that end so in the RFCs' folders, each with the algorithm that its name gives.
fn rfc_keys(ending: &str) -> Vec<(String, Vec<u8>)> {
    let folders = ["rfc9881-ml-dsa", "rfc9909-slh-dsa", "rfc9935-ml-kem"];
    let mut files = folders.map(|folder| data::files(folder, ending)).concat();
    files.retain(|file| !name_of(file).starts_with("bad-"));
    let read = |file: &PathBuf| {
        let parts = name_of(file).trim_end_matches(ending).split('-');
        let name = parts.filter(|part| !["id", "seed", "expanded", "both"].contains(part));
        (name.collect::<Vec<_>>().join("-"), std::fs::read(file).unwrap())
    };
    files.iter().map(read).collect()
}

fn providers_keys(ending: &str) -> Vec<(String, Vec<u8>)> {
    let read = |file: &PathBuf| (algorithm_of(file).to_owned(), data::der(file));
    data::providers_files(ending).iter().map(read).collect()
}

fn assert_matches(certificate: &Path, key: &Path) {
    let credential = CertifiedKey::load(certificate, key).unwrap();
    assert_eq!(credential.key().public_key().as_bytes(), credential.leaf().public_key().bytes());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn rfc9881_keys_match_their_certificates_in_every_form() {
    for set in ["ML-DSA-44", "ML-DSA-65", "ML-DSA-87"] {
        for form in ["seed", "expanded", "both"] {
            let key_file = example(&format!("{set}-{form}.priv"));
            let credential =
                CertifiedKey::load(&example(&format!("{set}.crt")), &key_file).unwrap();
            assert_eq!(credential.key().algorithm().name(), set);
            let (certificate, public_key) =
                (credential.leaf().der(), credential.key().public_key().as_bytes());
            assert!(certificate.windows(public_key.len()).any(|bytes| bytes == public_key));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn rfc9881_inconsistent_keys_are_refused_as_damaged() {
    for number in 1..=3 {
        let file = format!("bad-ML-DSA-44-{number}.priv");
        let error = CertifiedKey::load(&example("ML-DSA-44.crt"), &example(&file)).unwrap_err();
        assert!(
            error.to_string().contains(&format!("{file}: the private key is damaged")),
            "{error}"
        );
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_rfc9909_key_matches_its_certificate() {
    let file = |ending| data::path(&format!("rfc9909-slh-dsa/id-slh-dsa-sha2-128s.{ending}"));
    assert_matches(&file("pem"), &file("priv"));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_providers_signing_keys_match_their_certificates() {
    let mut keys = data::providers_files("_priv.der");
    keys.retain(|key| is_supported_signature(algorithm_of(key)));
    assert_eq!(keys.len(), 39);
    for key in keys {
        assert_matches(&data::providers_root(&key, algorithm_of(&key)), &key);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn inspect_names_every_key_and_says_which_it_did_not_check() {
    let (sandbox, vectors) = (Sandbox::new(), CompositeVectors::load());
    let composite =
        vectors.cases().map(|(name, case)| (name.to_owned(), data::decoded(&case["sk_pkcs8"])));
    let private = [composite.collect(), rfc_keys(".priv"), providers_keys("_priv.der")].concat();
    let public = [rfc_keys(".pub"), providers_keys("_public.der")].concat();
    assert_eq!((private.len(), public.len()), (109, 10));
    for (kind, keys) in [("private key", private), ("public key", public)] {
        for (algorithm, contents) in keys {
            sandbox.write(&algorithm, contents);
            let result = sandbox.json(&format!("inspect {algorithm}"));
            let found = &result["items"][0];
            logged(found, json!({"kind": kind}));
            assert!(same_name(found["algorithm"].as_str().unwrap(), &algorithm), "{result}");
            let is_kem = algorithm.to_uppercase().starts_with("ML-KEM");
            let readable = kind == "public key" || is_kem || is_supported_signature(&algorithm);
            assert_eq!(found["public_key_sha256"].is_string(), readable, "{result}");
            assert_eq!(
                result["notes"].to_string().contains("wasn't checked"),
                !readable,
                "{result}"
            );
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn inspect_refuses_the_inconsistent_ml_dsa_keys() {
    let sandbox = Sandbox::new();
    for number in 1..=3 {
        let file = format!("bad-ML-DSA-44-{number}.priv");
        std::fs::copy(example(&file), sandbox.path(&file)).unwrap();
        fails(
            &sandbox,
            &format!("inspect {file}"),
            &[&format!("{file}: the private key is damaged")],
        );
    }
}
