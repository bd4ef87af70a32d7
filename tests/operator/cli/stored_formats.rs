//! What each release stored still opens. `fleet/stored.rs` and the system tests have the rest.

use std::time::{Duration, UNIX_EPOCH};

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65, ML_DSA_87};
use qshield_pki::{LocalCa, TrustStore, Usage};

use crate::support::client::Client;
use crate::support::http::{ANY_CLIENT, Mirror, ask, bearer};
use crate::support::{Sandbox, assert_holds, column, observed};

fn version_1() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_stored("v1", ".");
    sandbox
}

fn version_2() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.copy_stored("v2", ".");
    sandbox
}

#[test]
fn a_ca_folder_keeps_its_records_and_goes_on_issuing() {
    let sandbox = version_1();
    assert_holds(&sandbox.json("ca list --dir ca"), &sandbox.read_json("ca-list.json"), "list");

    sandbox.write("passphrase", "fixture");
    sandbox.issue("second", "");
    sandbox.ok("ca roll --dir ca --passphrase-file passphrase");
    sandbox.issue("third", "");
    let verify = |name| format!("cert verify {name}.crt --ca ca/root.crt --crl ca/crl.pem");
    for name in ["kept", "second", "third"] {
        sandbox.ok(&verify(name));
    }
    sandbox.fails(&verify("stolen"), 1, "was revoked at 2026-01-02");
}

#[test]
fn a_local_ca_issues_under_the_roots_that_clients_already_trust() {
    let sandbox = version_1();
    let home = sandbox.path("gateway-home");
    let bundle = sandbox.read("gateway-home/local-ca/ca.crt");
    let trust = TrustStore::load(&LocalCa::bundle_path(&home)).unwrap();
    // In 2027, since its roots last only ten years.
    let now = UNIX_EPOCH + Duration::from_hours(500_000);
    let ca = LocalCa::open(&home, &[], now).unwrap();
    for algorithm in [&ML_DSA_65, &ML_DSA_87, &ECDSA_P256] {
        let issued = ca.issue(algorithm, &[], now).unwrap();
        trust.verify(issued.leaf().der(), &[], Usage::Server, &|_| true, now).unwrap();
    }
    assert_eq!(sandbox.read("gateway-home/local-ca/ca.crt"), bundle);
}

#[test]
fn a_homes_newest_crls_still_outrank_an_older_file() {
    let sandbox = version_1();
    std::fs::create_dir(sandbox.path("home")).unwrap();
    std::fs::rename(sandbox.path("gateway-home/crls"), sandbox.path("home/crls")).unwrap();
    let gateway = sandbox.serve_echo("--client-ca ca/root.crt --crl crl-before-revocation.pem");
    let visit = |name| Client::with_identity(&sandbox, name).visit(gateway.address());
    assert!(visit("kept").is_ok() && visit("stolen").is_err());
    gateway.outcome("revoked");
}

#[test]
fn token_keys_open_their_token_and_rotate() {
    let (sandbox, service) = (version_1(), Mirror::new());
    let trust = "client_ca = 'ca/root.crt'\ncrl = 'ca/crl.pem'\n\
                 tokens = { keys = 'token.keys', audience = 'api' }\n";
    let gateway = sandbox.serve_http(service.address, &format!("{trust}{ANY_CLIENT}"));
    let token = bearer(sandbox.read("token").trim());
    let answer = ask(&mut sandbox.open(&gateway, None), "GET /", &token).unwrap();
    assert!(answer.code == 200 && answer.body.contains("kept.test"), "{answer:?}");

    let before = sandbox.read_json("token.keys");
    sandbox.ok("token rotate token.keys");
    let after = sandbox.read_json("token.keys");
    assert_eq!((&after["previous"], &after["current"]), (&before["current"], &before["next"]));
}

#[test]
fn scans_keep_all_that_they_observed() {
    let sandbox = Sandbox::new();
    sandbox.copy_stored(".", ".");
    for folder in ["v1/scans", "v2/scans"] {
        for file in std::fs::read_dir(sandbox.path(folder)).unwrap() {
            let file = format!("{folder}/{}", file.unwrap().file_name().display());
            let now = sandbox.json(&format!("report {file}"));
            assert_holds(&observed(now), &observed(sandbox.read_json(&file)), &file);
        }
    }
}

#[test]
fn an_encrypted_keyring_opens_with_its_earlier_key() {
    let sandbox = version_2();
    let ring = "-k encrypted.ring --passphrase-file passphrase";
    sandbox.ok(&format!("verify {ring} -s company.crt.sig company.crt"));
    sandbox.ok(&format!("sign {ring} -o new.sig company.crt"));
}

#[test]
fn a_calibration_with_a_cost_for_each_byte_gives_the_same_times() {
    let sandbox = version_2();
    let now =
        sandbox.json("plan --rate 100 --suite X25519+ECDSA-P256 --calibration calibration.toml");
    let then = sandbox.read_json("plan.json");
    for end in ["client_us", "server_us"] {
        assert_eq!(column(&now["demands"], end), column(&then["demands"], end));
    }
}
