//! `cert verify` and `inspect`.

use qshield_pki::Certificate;
use serde_json::{Value, json};

use crate::support::Sandbox;

#[test]
fn verify_gives_each_reason_that_a_chain_fails() {
    let sandbox = Sandbox::with_ca();
    sandbox.ok("ca init --dir other --root-algorithm ML-DSA-44");
    sandbox.issue("a", "--usage server");
    sandbox.issue("revoked", "");
    sandbox.ok("ca revoke --dir ca --name revoked.test");
    let der = |file: &str| Certificate::load_all(&sandbox.path(file)).unwrap()[0].der().to_vec();
    sandbox.write("leaf.der", der("a.crt"));
    let mut damaged = der("ca/root.crt");
    *damaged.iter_mut().nth_back(100).unwrap() ^= 1;
    sandbox.write("damaged.der", damaged);
    sandbox.issue("foreign", "--dir other");
    sandbox.write(
        "masked.crt",
        sandbox.read("other/root.crt") + &sandbox.read("a.crt") + &sandbox.read("foreign.crt"),
    );
    sandbox.write("backwards.crt", sandbox.read("ca/root.crt") + &sandbox.read("a.crt"));

    for arguments in [
        "backwards.crt --ca ca/root.crt --name a.test",
        "leaf.der --ca ca/issuing/1.crt",
        "ca/issuing/1.crt --ca ca/root.crt",
        "ca/root.crt --ca ca/root.crt",
    ] {
        assert_eq!(sandbox.json(&format!("cert verify {arguments}"))["verified"], true);
    }
    for (arguments, message) in [
        ("a.crt --ca other/root.crt", "no trusted CA issued"),
        ("leaf.der --ca ca/root.crt", "add the missing intermediate"),
        ("leaf.der --ca leaf.der", "no trusted CA issued"),
        ("other/root.crt --ca ca/root.crt", "no trusted CA issued"),
        ("damaged.der --ca damaged.der", "the signature doesn't verify"),
        ("a.crt --ca damaged.der", "Root CA\": the signature doesn't verify"),
        ("a.crt --ca ca/root.crt --at 2120-01-01T02:00:00+02:00", "expired at"),
        ("a.crt --ca ca/root.crt --at 2001-01-01T00:00:00Z", "isn't valid until"),
        ("a.crt --ca ca/root.crt --usage client", "doesn't include client authentication"),
        ("a.crt --ca ca/root.crt --name b.test", "isn't for b.test"),
        ("a.crt --ca ca/root.crt --policy cnsa2", "policy cnsa2 forbids ML-DSA-65"),
        ("a.crt --ca ca/root.crt --crl ca/root.crl", "there is no CRL from the issuer"),
        ("revoked.crt --ca ca/root.crt --crl ca/crl.pem", "was revoked at"),
        ("ca/issuing/1.crt --ca ca/root.crt --usage client", "digitalSignature"),
        ("masked.crt --ca ca/root.crt", "it comes first in the file"),
        ("a.key --ca ca/root.crt", "a.key: no `BEGIN CERTIFICATE` block"),
    ] {
        sandbox.fails(&format!("cert verify {arguments}"), 1, message);
    }
    sandbox.fails("cert verify a.crt --ca ca/root.crt --at 2030-01-01", 2, "with its zone");
    sandbox.fails("serve --listen 0 --client-ca damaged.der", 1, "the signature doesn't verify");
}

#[test]
fn inspect_names_the_weakest_link_and_prints_no_secret() {
    let sandbox = Sandbox::new();
    sandbox.ok("ca init --dir ca --root-algorithm ECDSA-P256 --name Example");
    let issued = sandbox.issue("a", "--algorithm MLDSA65-Ed25519-SHA512");
    sandbox.issue("b", "");

    let chain = sandbox.json("inspect a.crt");
    let facts = ["authentication", "weakest_link", "weakest_link_owner", "policies"]
        .map(|key| chain[key].clone());
    assert_eq!(
        Value::from(facts),
        json!(["classical", "ECDSA", "CN=Example Root CA", ["compatible", "hybrid"]])
    );
    assert_eq!(
        [&chain["items"][0]["public_key_bytes"], &chain["items"][0]["signature_bytes"]],
        [1984, 3309]
    );
    assert_eq!(
        sandbox.json("inspect a.key")["items"][0]["public_key_sha256"],
        issued["public_key_sha256"]
    );
    assert_eq!(sandbox.json("inspect ca/crl.pem")["items"][0]["kind"], "CRL");

    sandbox.write("mixed.pem", sandbox.read("b.key") + &sandbox.read("a.crt"));
    let table = sandbox.ok("inspect mixed.pem");
    assert!(table.contains("the private key isn't that of \"CN=a.test\""), "{table}");
    assert!(sandbox.read("b.key").lines().all(|line| !table.contains(line)));
    sandbox.write("notes.txt", "hello");
    sandbox.fails("inspect notes.txt", 1, "notes.txt: not a certificate, key, request or CRL");
}
