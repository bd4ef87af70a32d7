//! Private keys passed between our CA and OpenSSL.

use serde_json::json;

use crate::peers::certificates::{
    self, ED25519, ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384, P521, RSA,
};
use crate::peers::{Process, openssl};
use crate::support::ca::{QUICK_ROOT, fails, issue, sandbox_with_ca, slh_dsa_sets};
use crate::support::{Sandbox, logged};

#[track_caller]
fn assert_openssl_matches(sandbox: &Sandbox, key_flags: &str, certificate: &str) {
    let from_key = openssl::run(sandbox, &format!("pkey -pubout {key_flags}"));
    assert_eq!(from_key, openssl::run(sandbox, &format!("x509 -noout -pubkey -in {certificate}")));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn openssl_reads_each_kind_of_key_that_we_issue() {
    let sandbox = sandbox_with_ca(QUICK_ROOT);
    let others = [ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384, P521, ED25519];
    for name in slh_dsa_sets().chain(others.map(|kind| kind.name.to_owned())) {
        issue(&sandbox, &name, &format!("--name localhost --algorithm {name}"));
        assert_openssl_matches(&sandbox, &format!("-in {name}.key"), &format!("{name}.crt"));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn inspect_finds_the_public_key_in_each_kind_of_key_that_openssl_makes() {
    let sandbox = Sandbox::new();
    let others = [ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384, P521, ED25519, RSA];
    let others = others.map(|kind| (kind.name.to_owned(), kind.recipe.to_owned()));
    for (name, recipe) in slh_dsa_sets().map(|set| (set.clone(), set)).chain(others) {
        certificates::key(&sandbox, "theirs", &recipe);
        openssl::run(&sandbox, "pkey -in theirs.key -pubout -out theirs.pub");
        let [private, public] =
            ["key", "pub"].map(|ending| sandbox.json(&format!("inspect theirs.{ending}")));
        let hash = public["items"][0]["public_key_sha256"].as_str().unwrap();
        let name = name.replace("RSA", "RSA-2048");
        let expected = json!({"kind": "private key", "algorithm": name, "public_key_sha256": hash});
        logged(&private["items"][0], expected);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn openssl_opens_the_protected_root_key_only_with_its_passphrase() {
    let sandbox = Sandbox::new();
    sandbox.write("passphrase", "a long walk home\n");
    sandbox.json("ca init --dir ca --passphrase-file passphrase");
    assert_openssl_matches(&sandbox, "-in ca/root.key -passin file:passphrase", "ca/root.crt");
    Process::run(openssl::command(&sandbox, "pkey -in ca/root.key -passin pass:wrong"))
        .assert_failure()
        .assert_never_says("PRIVATE KEY");
    let structure = openssl::run(&sandbox, "asn1parse -in ca/root.key");
    for part in [":PBKDF2", &format!(":{:06X}", 600_000), ":aes-256-cbc"] {
        assert!(structure.contains(part), "no {part} in {structure}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_roll_takes_a_root_key_that_openssl_encrypted_again() {
    let sandbox = Sandbox::new();
    sandbox.write("old", "a long walk home\n");
    sandbox.write("new", "a short ride back\n");
    sandbox.json("ca init --dir ca --passphrase-file old");
    std::fs::rename(sandbox.path("ca/root.key"), sandbox.path("offline.key")).unwrap();

    let recipes = ["pkey -aes256", "pkcs8 -topk8 -v2 aes128 -outform DER", "pkcs8 -topk8 -scrypt"];
    for (number, recipe) in (2..).zip(recipes) {
        let files = "-in offline.key -passin file:old -out vault.key -passout file:new";
        openssl::run(&sandbox, &format!("{recipe} {files}"));
        let roll = "ca roll --dir ca --root-key vault.key --passphrase-file";
        fails(&sandbox, &format!("{roll} old"), &["vault.key", "passphrase"]);
        sandbox.json(&format!("{roll} new"));
        let verify = format!("verify -x509_strict -trusted ca/root.crt ca/issuing/{number}.crt");
        openssl::run(&sandbox, &verify);
    }
}
