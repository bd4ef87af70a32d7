//! The example keys of RFC 9881 (ML-DSA in X.509), from the folder that `QSHIELD_TEST_DATA` names.

use std::path::PathBuf;

use qshield_pki::Credential;

fn example(file: &str) -> PathBuf {
    let data = std::env::var_os("QSHIELD_TEST_DATA").expect("QSHIELD_TEST_DATA isn't set");
    let path = PathBuf::from(data).join("rfc9881-ml-dsa").join(file);
    assert!(path.is_file(), "{} is missing", path.display());
    path
}

#[test]
#[ignore = "needs real peers; run scripts/system-tests"]
fn rfc9881_keys_match_their_certificates_in_every_form() {
    for set in ["ML-DSA-44", "ML-DSA-65", "ML-DSA-87"] {
        for form in ["seed", "expanded", "both"] {
            let key_file = example(&format!("{set}-{form}.priv"));
            let credential = Credential::load(&example(&format!("{set}.crt")), &key_file).unwrap();
            assert_eq!(credential.key().algorithm().name(), set);
            let (certificate, public_key) =
                (credential.leaf().der(), credential.key().public_key());
            assert!(certificate.windows(public_key.len()).any(|bytes| bytes == public_key));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/system-tests"]
fn rfc9881_inconsistent_keys_are_refused_as_damaged() {
    for number in 1..=3 {
        let file = format!("bad-ML-DSA-44-{number}.priv");
        let error = Credential::load(&example("ML-DSA-44.crt"), &example(&file)).unwrap_err();
        assert!(
            error.to_string().contains(&format!("{file}: the private key is damaged")),
            "{error}"
        );
    }
}
