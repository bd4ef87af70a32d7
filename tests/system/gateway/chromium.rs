//! Chromium loads the page of a `serve` whose local CA it has been told to trust.

use serde_json::json;

use crate::peers::Report;
use crate::peers::chromium::{self, UNTRUSTED};
use crate::support::expect::refused;
use crate::support::{Gateway, Sandbox, logged};

#[track_caller]
fn assert_page_shows(page: &Report, serve: &Gateway, signature: &str) {
    page.assert_success()
        .assert_never_says(UNTRUSTED)
        .assert_says("<td>X25519MLKEM768 (quantum-safe)</td>")
        .assert_says(&format!("<td>{signature} ("));
    // A browser opens spare connections, so the line to judge is the first that names a group.
    let line = serve.json_line(0, "\"group\":\"");
    logged(&line, json!({"group": "X25519MLKEM768", "signature": signature, "retried": false}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn chromium_loads_the_default_page_once_its_profile_trusts_the_ml_dsa_root() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve("");
    // This visit also makes the profile's certificate store.
    chromium::load(&sandbox, serve.address())
        .assert_says(UNTRUSTED)
        .assert_never_says("X25519MLKEM768");
    refused(&serve.outcome("peer_refused"), "peer_refused", "doesn't accept our certificate");

    let hint = serve.wait_for("for Chromium, import ");
    let root = hint.split_once("import ").unwrap().1.split(' ').next().unwrap();
    chromium::trust(&sandbox, root);
    assert_page_shows(&chromium::load(&sandbox, serve.address()), &serve, "ML-DSA-65");
}

/// An NSS database can't always hold an ML-DSA root, so this way needs the ECDSA chain.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn chromium_loads_the_page_with_the_ecdsa_root_in_its_nss_database() {
    let sandbox = Sandbox::new();
    sandbox.write("ecdsa.toml", "extends = \"hybrid\"\nsignatures = [\"ECDSA-P256\"]\n");
    let serve = sandbox.serve("--policy ecdsa.toml");

    chromium::trust_in_nss(&sandbox, "home/local-ca/ecdsa-p256.crt");
    assert_page_shows(&chromium::load(&sandbox, serve.address()), &serve, "ECDSA-P256");
}
