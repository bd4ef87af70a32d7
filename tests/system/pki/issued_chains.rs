//! What our CA makes, judged by OpenSSL.

use serde_json::json;

use crate::peers::openssl::{self, Server, Visit, answers_through};
use crate::peers::{Process, Report};
use crate::support::ca::{
    CLIENT_NAME, issue, openssl_presenting, presenting, sandbox_with_ca, slh_dsa_sets,
};
use crate::support::{Sandbox, backend, logged};

const CNSA2: &str = "--root-algorithm ML-DSA-87 --algorithm ML-DSA-87";

/// OpenSSL's strictest check of `NAME.crt`, with the root's own signature and every CRL.
fn verify(sandbox: &Sandbox, name: &str, flags: &str) -> Report {
    let arguments = format!(
        "verify -x509_strict -check_ss_sig -crl_check_all -CRLfile ca/crl.pem \
         -trusted ca/root.crt -untrusted {name}.crt {flags} {name}.crt"
    );
    Process::run(openssl::command(sandbox, &arguments))
}

fn assert_each_leaf_verifies_for_its_own_end(sandbox: &Sandbox) {
    verify(sandbox, "server", "-purpose sslserver -verify_hostname localhost").assert_success();
    verify(sandbox, "client", "-purpose sslclient").assert_success();
    for (name, purpose) in [("server", "-purpose sslclient"), ("client", "-purpose sslserver")] {
        verify(sandbox, name, purpose)
            .assert_failure()
            .assert_says("unsuitable certificate purpose");
    }
}

fn assert_mutual_tls_both_ways(sandbox: &Sandbox, policy: &str, group: &str, leaf: &str) {
    let ours = format!("--policy {policy} --crl ca/crl.pem");
    let theirs = format!("-groups {group} -x509_strict -CAfile ca/root.crt");
    let negotiated = json!({
        "outcome": "ok", "group": group, "signature": leaf, "client_signature": leaf,
        "authentication": "quantum-safe", "downgrade": false,
    });

    let (echo, server) = (backend::echo(), presenting("server"));
    let serve = sandbox.serve(&format!("--to {echo} {ours} --client-ca ca/root.crt {server}"));
    Visit::to(sandbox, &serve, &format!("{theirs} {}", openssl_presenting("client")))
        .assert_served();
    logged(&serve.access(0), negotiated.clone());
    logged(&serve.access(0), json!({"identity": CLIENT_NAME, "tenant": "acme"}));

    let asks = format!("{theirs} -Verify 2 -verify_return_error {}", openssl_presenting("server"));
    let mut server = Server::start(sandbox, &asks);
    let tunnel =
        server.tunnel(sandbox, &format!("{ours} --ca ca/root.crt {}", presenting("client")));
    assert!(answers_through(&tunnel));
    server.process.wait_for("acme-submitter");
    server.process.wait_for("Verification: OK");
    logged(&tunnel.access(0), negotiated);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_default_chain_verifies_and_completes_mutual_tls() {
    let sandbox = sandbox_with_ca("");
    let root = openssl::run(&sandbox, "x509 -in ca/root.crt -noout -text");
    assert!(root.contains("Public Key Algorithm: SLH-DSA-SHA2-128s"), "{root}");
    assert_each_leaf_verifies_for_its_own_end(&sandbox);
    assert_mutual_tls_both_ways(&sandbox, "post-quantum", "X25519MLKEM768", "ML-DSA-65");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_ml_dsa_87_chain_verifies_and_completes_mutual_tls_under_cnsa2() {
    let sandbox = sandbox_with_ca(CNSA2);
    assert_each_leaf_verifies_for_its_own_end(&sandbox);
    assert_mutual_tls_both_ways(&sandbox, "cnsa2", "MLKEM1024", "ML-DSA-87");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_chain_under_each_fast_slh_dsa_set_verifies() {
    // The small sets sign for a minute in all. They have the public vectors, and `their_chains`.
    for set in slh_dsa_sets().filter(|set| set.ends_with('f')) {
        let sandbox = sandbox_with_ca(&format!("--root-algorithm {set}"));
        let issuer = openssl::run(&sandbox, "x509 -in ca/issuing/1.crt -noout -text");
        assert!(issuer.contains(&format!("Signature Algorithm: {set}")), "{set}");
        verify(&sandbox, "client", "").assert_success();
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_crls_follow_a_revocation_a_roll_and_the_old_issuers_revocation() {
    let sandbox = sandbox_with_ca("");
    let assert_revoked = |name: &str| {
        verify(&sandbox, name, "")
            .assert_failure()
            .assert_says("0 depth lookup: certificate revoked");
    };
    verify(&sandbox, "client", "").assert_success();

    sandbox.json("ca revoke --dir ca --cert client.crt --reason key-compromise");
    assert_revoked("client");
    verify(&sandbox, "server", "").assert_success();

    sandbox.json("ca roll --dir ca");
    issue(&sandbox, "renewed", "--name localhost");
    verify(&sandbox, "renewed", "-show_chain").assert_success().assert_says("Issuing CA 2");
    verify(&sandbox, "server", "-show_chain").assert_success().assert_says("Issuing CA 1");
    assert_revoked("client");

    let serial = openssl::run(&sandbox, "x509 -in ca/issuing/1.crt -noout -serial");
    sandbox.json(&format!("ca revoke --dir ca --{serial}"));
    assert_revoked("ca/issuing/1");
    // A revoked CA signs no more CRLs, and OpenSSL stops at that before it looks further up.
    verify(&sandbox, "server", "").assert_failure().assert_says("unable to get certificate CRL");
    verify(&sandbox, "renewed", "").assert_success();
}
