//! What the first release stored still opens. The fleet's formats are tested in `fleet/`.

use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65, ML_DSA_87};
use qshield_pki::{LocalCa, TrustStore, Usage};
use serde_json::Value;

use crate::support::Sandbox;
use crate::support::client::Client;
use crate::support::http::{ANY_CLIENT, Mirror, ask, bearer};

/// A sandbox with a copy of the files.
fn version_1() -> Sandbox {
    let sandbox = Sandbox::new();
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v1/.");
    assert!(sandbox.command("cp", "-R").arg(stored).arg(".").status().unwrap().success());
    sandbox
}

/// A later version may add fields.
#[track_caller]
fn assert_holds(now: &Value, then: &Value, place: &str) {
    match then {
        Value::Object(fields) => fields
            .iter()
            .for_each(|(name, value)| assert_holds(&now[name], value, &format!("{place}.{name}"))),
        Value::Array(items) => {
            assert_eq!(now.as_array().map(Vec::len), Some(items.len()), "{place}");
            for (index, item) in items.iter().enumerate() {
                assert_holds(&now[index], item, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(now, then, "{place}"),
    }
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
    let sandbox = version_1();
    for scan in ["hosts", "live", "logs", "files", "files-named"] {
        let file = format!("scans/{scan}.json");
        let mut then = sandbox.read_json(&file)["findings"].take();
        assert!(then[0].is_object());
        for finding in then.as_array_mut().unwrap() {
            // These are worked out afresh, by today's guidance.
            for derived in ["profiles", "advice", "command"] {
                finding.as_object_mut().unwrap().remove(derived);
            }
        }
        // So is their order.
        let mut now = sandbox.json(&format!("report {file}"))["findings"].take();
        for all in [&mut then, &mut now] {
            all.as_array_mut().unwrap().sort_by_key(|one| one["fingerprint"].to_string());
        }
        assert_holds(&now, &then, scan);
    }
}
