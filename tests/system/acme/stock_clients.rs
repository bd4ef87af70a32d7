//! certbot and lego get certificates from `ca acme serve`.

use super::with_test_names;
use crate::peers::certificates::{self, ML_DSA_65};
use crate::peers::{Process, Report, bin_folder, openssl};
use crate::support::ca::fails;
use crate::support::{Gateway, Sandbox, assert_says};

const DIRECTORY: &str = "https://localhost:8555/directory";
const SERVER_CA: &str = "ca/acme/local-ca/ca.crt";

/// With the default CA. Also gives the HMAC key of `team`.
fn start_server(sandbox: &Sandbox) -> (Gateway, String) {
    sandbox.ok("ca init --dir ca");
    let key =
        sandbox.json("ca acme add-key team --dir ca")["hmac_key"].as_str().unwrap().to_owned();
    (sandbox.start("ca acme serve --dir ca --allow app.test --network 127.0.0.0/8"), key)
}

/// OpenSSL verifies the chain. Gives its account of the leaf.
#[track_caller]
fn verified(sandbox: &Sandbox, chain: &str) -> String {
    let purpose = "-purpose sslserver -verify_hostname app.test";
    openssl::run(
        sandbox,
        &format!("verify -x509_strict {purpose} -trusted ca/root.crt -untrusted {chain} {chain}"),
    );
    openssl::run(sandbox, &format!("x509 -in {chain} -noout -text"))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn certbot_gets_an_ml_dsa_certificate_and_revokes_one_by_its_key() {
    with_test_names(|| {
        let sandbox = Sandbox::new();
        let (_server, key) = start_server(&sandbox);
        let certbot = |arguments: &str| -> Report {
            let folders = "--config-dir certbot --work-dir certbot --logs-dir certbot";
            let arguments = format!("{arguments} --non-interactive --server {DIRECTORY} {folders}");
            let mut command =
                sandbox.command(bin_folder().with_file_name("python/bin/certbot"), &arguments);
            command.env_clear().env("REQUESTS_CA_BUNDLE", SERVER_CA);
            Process::run(command)
        };
        let get = format!(
            "certonly --standalone --agree-tos --register-unsafely-without-email --eab-kid team --eab-hmac-key={key}"
        );
        certificates::key(&sandbox, "app", ML_DSA_65.recipe);
        openssl::run(
            &sandbox,
            "req -new -key app.key -subj /CN=app.test -addext subjectAltName=DNS:app.test -out app.csr",
        );
        certbot(&format!("{get} --csr app.csr --fullchain-path app.crt")).assert_success();
        assert_says(&verified(&sandbox, "app.crt"), "Public Key Algorithm: ML-DSA-65");
        sandbox.serve("--cert app.crt --key app.key --policy post-quantum");

        certbot(&format!("{get} -d api.test"))
            .assert_failure()
            .assert_says("isn't among the names");
        certbot(&format!("{get} -d app.test")).assert_success();
        let live = "certbot/live/app.test";
        certbot(&format!("revoke --cert-path {live}/cert.pem --key-path {live}/privkey.pem --no-delete-after-revoke"))
            .assert_success();
        fails(
            &sandbox,
            &format!("cert verify {live}/fullchain.pem --ca ca/root.crt --crl ca/crl.pem"),
            &["was revoked"],
        );
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn lego_gets_a_classical_certificate_by_either_challenge_and_renews_and_revokes_it() {
    with_test_names(|| {
        let sandbox = Sandbox::new();
        let (_server, key) = start_server(&sandbox);
        let lego = |arguments: &str| {
            let account =
                format!("--accept-tos --email ops@example.test --eab --kid team --hmac={key}");
            let mut command = sandbox.command(
                "lego",
                &format!("--server {DIRECTORY} {account} -d app.test {arguments}"),
            );
            command.env("LEGO_CA_CERTIFICATES", SERVER_CA).env("no_proxy", "*");
            Process::run(command).assert_success();
        };
        lego("--path tls --key-type ec384 --tls run");
        assert_says(&verified(&sandbox, "tls/certificates/app.test.crt"), "NIST CURVE: P-384");

        let chain = "http/certificates/app.test.crt";
        lego("--path http --key-type rsa2048 --http run");
        let first = verified(&sandbox, chain);
        assert_says(&first, "Public Key Algorithm: rsaEncryption");
        lego("--path http --key-type rsa2048 --http renew --days 90 --no-random-sleep");
        assert_ne!(verified(&sandbox, chain), first);
        lego("--path http revoke --keep");
        fails(
            &sandbox,
            &format!("cert verify {chain} --ca ca/root.crt --crl ca/crl.pem"),
            &["was revoked"],
        );
    });
}
