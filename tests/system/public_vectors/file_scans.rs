//! `scan files` on the public keys and certificates, whose files' names say what they are.

use std::path::Path;

use qshield_crypto::algorithm::same_name;
use serde_json::Value;

use super::data::{self, CompositeVectors};
use crate::peers::{Process, python};
use crate::support::{Sandbox, items};

/// Under a name that says nothing, each finding as its kind and algorithm.
fn scan(sandbox: &Sandbox, bytes: &[u8]) -> Vec<(String, String)> {
    sandbox.write("rsa", bytes);
    let scan = sandbox.json("scan files rsa");
    let text = |value: &Value| value.as_str().unwrap_or("unknown").to_owned();
    items(&scan["findings"]).map(|one| (text(&one["kind"]), text(&one["algorithm"]))).collect()
}

#[track_caller]
fn assert_named(sandbox: &Sandbox, file: &Path, kind: &str, algorithm: &str) {
    let found = scan(sandbox, &std::fs::read(file).unwrap());
    let is_right = matches!(&found[..], [(own, name)] if own == kind && same_name(name, algorithm));
    assert!(is_right, "{}: {found:?}", file.display());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn every_key_and_certificate_is_named_rightly() {
    let (sandbox, mut count) = (Sandbox::new(), 0);
    let kind_of = |file: &Path| match data::name_of(file)
        .rsplit(['_', '.'])
        .find(|part| *part != "der")
        .unwrap()
    {
        "priv" => "private-key",
        "pub" | "public" => "public-key",
        _ => "certificate",
    };
    let providers = data::providers_files(".der").into_iter();
    let mut all =
        Vec::from_iter(providers.map(|file| (data::algorithm_of(&file).to_owned(), file)));
    for folder in ["rfc9881-ml-dsa", "rfc9909-slh-dsa", "rfc9935-ml-kem", "xwing"] {
        for file in
            [".priv", ".pub", ".crt", ".pem"].map(|ending| data::files(folder, ending)).concat()
        {
            let name = file.file_stem().unwrap().to_str().unwrap().trim_start_matches("bad-");
            let is_variant =
                |part: &&str| ["both", "expanded", "seed", "1", "2", "3", "4"].contains(part);
            all.push((name.split('-').filter(|part| !is_variant(part)).collect(), file));
        }
    }
    for (algorithm, file) in all {
        assert_named(&sandbox, &file, kind_of(&file), algorithm.trim_start_matches("id"));
        count += 1;
    }
    for file in data::files("jose", ".jose.json") {
        assert_named(
            &sandbox,
            &file,
            "private-key",
            data::name_of(&file).trim_end_matches(".jose.json"),
        );
        count += 1;
    }
    for (algorithm, case) in CompositeVectors::load().cases() {
        for (field, kind) in [("x5c", "certificate"), ("sk_pkcs8", "private-key")] {
            assert_eq!(
                scan(&sandbox, &data::decoded(&case[field])),
                [(kind.to_owned(), algorithm.to_owned())]
            );
            count += 1;
        }
    }
    assert_eq!(count, 195);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn age_identities_are_named_rightly_and_raw_bytes_are_not_named() {
    let sandbox = Sandbox::new();
    for file in data::files("age", "") {
        let bytes = std::fs::read(&file).unwrap();
        let text = String::from_utf8_lossy(&bytes);
        let kind_of =
            |key: &str| if key.starts_with("AGE-SECRET-KEY-PQ-") { "X-Wing" } else { "X25519" };
        let mut expected = Vec::from_iter(
            text.lines().filter_map(|line| line.strip_prefix("identity: ")).map(kind_of),
        );
        let keys = scan(&sandbox, &bytes).into_iter().filter(|(kind, _)| kind == "private-key");
        let mut found = Vec::from_iter(keys.map(|(_, name)| name));
        expected.sort();
        found.sort();
        assert_eq!(found, expected, "{}", file.display());
    }
    for file in data::providers_files(".bin").into_iter().chain(data::files("acvp", ".json")) {
        let found = scan(&sandbox, &std::fs::read(&file).unwrap());
        assert!(found.iter().all(|(kind, _)| kind == "unread"), "{}", file.display());
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn sarif_and_cboms_of_files_are_valid_whether_full_or_empty() {
    let sandbox = Sandbox::new();
    sandbox.write(
        "full/a b.py",
        "import hashlib, rsa\ndef f(): hashlib.md5(rsa.newkeys('RC4', '3DES', 'ML-KEM'))",
    );
    sandbox.write(
        "full/a.conf",
        "ssl_protocols TLSv1;\nssl_ecdh_curve X25519;\nssl_ecdh_curve $a;\nProtocol 1",
    );
    sandbox.write("full/requirements.txt", "cryptography==40.0");
    sandbox.write("empty/nothing", "");
    let server = sandbox.serve("--policy compatible");
    for command in [
        format!("scan files full {} --out files.json", data::path("").display()),
        format!("scan hosts {} --out hosts.json", server.address()),
    ] {
        sandbox.ok(&command);
    }
    let schemas = data::path("cyclonedx").display().to_string();
    for (command, is_empty) in [("report files.json hosts.json", false), ("scan files empty", true)]
    {
        for (file, script, first) in [
            ("sarif", "validate_sarif.py", ""),
            ("cbom", "validate_cbom.py", &schemas),
            ("cbom-1.7", "validate_cbom.py", &schemas),
        ] {
            sandbox.ok(&format!("{command} --format {file} --out {file}"));
            let report =
                Process::run(python::command(&sandbox, script, &format!("{first} {file}")));
            assert_eq!(report.assert_success().output.starts_with("0 "), is_empty);
        }
    }
}
