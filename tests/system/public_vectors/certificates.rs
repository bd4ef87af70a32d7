//! Every certificate in the data, through `cert verify` and `inspect`.

use std::path::{Path, PathBuf};

use qshield_crypto::algorithm::same_name;
use serde_json::json;

use super::data::{self, CompositeVectors, algorithm_of, der, is_supported_signature, name_of};
use crate::support::ca::{fails, with_flipped_bit};
use crate::support::{Sandbox, logged};

/// All of them are valid then.
const AT: &str = "--at 2026-12-01T00:00:00Z";

struct Sample {
    /// A name for its file that says where it is from.
    file: String,
    /// Of its key, by the data's own account.
    algorithm: String,
    der: Vec<u8>,
}

impl Sample {
    fn read(file: &Path, algorithm: &str) -> Self {
        let name = format!("{}-{}", name_of(file.parent().unwrap()), name_of(file));
        Self { file: name, algorithm: algorithm.to_owned(), der: der(file) }
    }

    fn from_provider(file: &Path) -> Self {
        Self::read(file, algorithm_of(file))
    }

    fn from_rfc(file: &Path) -> Self {
        Self::read(file, file.file_stem().unwrap().to_str().unwrap().trim_start_matches("id-"))
    }
}

fn self_signed() -> Vec<Sample> {
    let vectors = CompositeVectors::load();
    let composite = vectors.cases().map(|(name, case)| Sample {
        file: format!("composite-sigs-{name}.der"),
        algorithm: name.to_owned(),
        der: data::decoded(&case["x5c"]),
    });
    let rfcs = [data::files("rfc9881-ml-dsa", ".crt"), data::files("rfc9909-slh-dsa", ".pem")];
    composite
        .chain(data::providers_files("_ta.der").iter().map(|file| Sample::from_provider(file)))
        .chain(rfcs.iter().flatten().map(|file| Sample::from_rfc(file)))
        .collect()
}

/// The ML-KEM certificates, each with its issuer's file.
fn issued() -> Vec<(Sample, PathBuf)> {
    let mut all = Vec::new();
    for (kem, signature) in [("512", "44"), ("768", "65"), ("1024", "87")] {
        all.push((
            Sample::from_rfc(&data::path(&format!("rfc9935-ml-kem/ML-KEM-{kem}.crt"))),
            data::path(&format!("rfc9881-ml-dsa/ML-DSA-{signature}.crt")),
        ));
        for file in data::providers_files("_ee.der") {
            if algorithm_of(&file).ends_with(kem) {
                let issuer = data::providers_root(&file, &format!("ml-dsa-{signature}"));
                all.push((Sample::from_provider(&file), issuer));
            }
        }
    }
    all
}

/// `issuer` may be the sample's own file, which then has the flipped bit too.
fn assert_verifies_until_a_bit_is_flipped(sandbox: &Sandbox, sample: &Sample, issuer: &str) {
    let verify = format!("cert verify {} --ca {issuer} {AT}", sample.file);
    sandbox.write(&sample.file, &sample.der);
    let result = sandbox.json(&verify);
    logged(&result, json!({"verified": true}));
    let signature_bytes = result["chain"][0]["signature_bytes"].as_u64().unwrap();
    // One in each half of a composite.
    for place in [signature_bytes as usize, 1] {
        sandbox.write(&sample.file, with_flipped_bit(&sample.der, place));
        fails(sandbox, &verify, &[&format!("{}: ", sample.file), "signature"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn self_signed_certificates_verify_until_a_bit_is_flipped() {
    let (sandbox, mut samples) = (Sandbox::new(), self_signed());
    samples.retain(|sample| is_supported_signature(&sample.algorithm));
    assert_eq!(samples.len(), 32);
    for sample in samples {
        assert_verifies_until_a_bit_is_flipped(&sandbox, &sample, &sample.file);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ml_kem_certificates_verify_against_their_issuers_until_a_bit_is_flipped() {
    let (sandbox, samples) = (Sandbox::new(), issued());
    assert_eq!(samples.len(), 15);
    for (sample, issuer) in samples {
        std::fs::copy(issuer, sandbox.path("issuer")).unwrap();
        assert_verifies_until_a_bit_is_flipped(&sandbox, &sample, "issuer");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_unsupported_algorithm_is_named() {
    let (sandbox, mut samples) = (Sandbox::new(), self_signed());
    samples.retain(|sample| !is_supported_signature(&sample.algorithm));
    assert_eq!(samples.len(), 17);
    for Sample { file, algorithm, der } in samples {
        sandbox.write(&file, der);
        let cause = format!("unsupported algorithm: {algorithm}");
        fails(&sandbox, &format!("cert verify {file} --ca {file} {AT}"), &[&file, &cause]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn inspect_reads_every_certificate() {
    let (sandbox, mut samples) = (Sandbox::new(), self_signed());
    samples.extend(issued().into_iter().map(|(sample, _)| sample));
    assert_eq!(samples.len(), 64);
    for Sample { file, algorithm, der } in samples {
        sandbox.write(&file, &der);
        let found = &sandbox.json(&format!("inspect {file}"))["items"][0];
        assert!(same_name(found["algorithm"].as_str().unwrap(), &algorithm), "{file}: {found}");
        logged(found, json!({"bytes": der.len(), "key_status": "quantum-safe"}));
    }
}
