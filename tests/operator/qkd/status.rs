use serde_json::json;

use super::{SAES, assert_says};
use crate::support::qkd::{Call, Mock, Reply, Simulator, Site};
use crate::support::{Sandbox, backend, logged};

#[test]
fn a_sound_key_manager_is_described_and_loses_no_key() {
    let sandbox = Sandbox::new();
    let simulator = Simulator::start(&sandbox, SAES, "--rate 0 --stock 7");
    let table = simulator.b.status(&sandbox, "");
    assert_eq!(table.code, 0, "{table:?}");
    assert_says(table.stdout, &["keys_in_stock  7", "no quantum security"]);

    let report = simulator.b.status(&sandbox, "--format json").json();
    let expected = json!({
        "schema": 1, "url": simulator.b.url(), "tls_version": "TLSv1.3",
        "key_exchange": "X25519MLKEM768", "signature": "ECDSA-P256",
        "kme_id": "qshield-simulator-b", "peer_kme_id": "qshield-simulator-a",
        "sae_id": "site-b", "peer_sae_id": "site-a", "keys_in_stock": 7, "capacity": 100_000,
        "problems": [], "notes": ["it is a simulator, and gives no quantum security"],
        "ready": true,
    });
    assert_eq!(report, expected);
}

#[test]
fn the_stock_is_counted_in_our_keys_and_a_useless_one_fails() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    for (size, stored, largest, keys, problem) in [
        (1024, 3, 1024, 12, None),
        (128, 1, 1024, 0, Some("no key in stock for site-b")),
        (128, 8, 128, 4, Some("no keys of 256 bits")),
        (u64::MAX, u64::MAX, 256, u64::MAX / 256, None),
    ] {
        let status = json!({
            "key_size": size, "stored_key_count": stored, "max_key_count": 9,
            "max_key_size": largest, "source_KME_ID": "a\u{1b}[2J",
        });
        mock.once(Call::Status, Reply::Http(200, status.to_string()));
        let finished = mock.a.status(&sandbox, "--format json");
        let report = finished.json();
        logged(&report, json!({"keys_in_stock": keys, "kme_id": "a?[2J"}));
        assert_eq!(finished.code, i32::from(problem.is_some()));
        assert_eq!(report["ready"], problem.is_none());
        assert_says(finished.stderr, problem.as_slice());
    }
    assert_eq!(mock.drawn(), 0);
}

#[test]
fn each_fault_on_the_way_is_named() {
    let sandbox = Sandbox::new();
    let (mock, other) = (Mock::start(&sandbox, SAES), Mock::start(&sandbox, SAES));
    let site = || mock.a.clone();
    let (_port, closed) = backend::dead();
    for (code, body) in [(400, r#"{"message":"no such SAE"}"#), (401, ""), (503, ""), (200, "{}")] {
        mock.once(Call::Status, Reply::Http(code, body.into()));
    }
    for (site, flags, expected) in [
        (site(), "", "(no such SAE); check that it knows the peer as site-b"),
        (site(), "", "401 Unauthorized; have our certificate registered"),
        (site(), "", "503 Service Unavailable; look at its own log"),
        (site(), "", "isn't a status"),
        (Site { address: closed, ..site() }, "", "that it is running"),
        (Site { ca: other.a.ca.clone(), ..site() }, "", "check the CA"),
        (Site { cert: other.a.cert.clone(), ..site() }, "", "accepts our certificate"),
        (Site { cert: "missing.pem".into(), ..site() }, "", "missing.pem: can't read it"),
        (site(), "--server-name kme.example", "isn't for kme.example"),
        (site(), "--policy post-quantum", "policy post-quantum"),
    ] {
        let finished = site.status(&sandbox, flags);
        assert_eq!((finished.code, &*finished.stdout), (1, ""), "{expected}");
        assert_says(finished.stderr, &[expected]);
    }
}

#[test]
fn a_classical_key_exchange_gets_a_note() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    sandbox.write("old.toml", "extends = \"compatible\"\nkey_exchange = [\"X25519\"]\n");
    let finished = mock.a.status(&sandbox, "--policy old.toml");
    assert_eq!(finished.code, 0, "{finished:?}");
    assert_says(finished.stdout, &["under a classical key exchange"]);
}

#[test]
fn limits_of_0_are_not_stated() {
    let sandbox = Sandbox::new();
    let mock = Mock::start(&sandbox, SAES);
    for (size, stored, keys) in [(0, 0, None), (256, 0, None), (0, 7, Some(7)), (512, 7, Some(14))]
    {
        let status = json!({
            "key_size": size, "stored_key_count": stored, "max_key_count": 0,
            "max_key_per_request": 0, "max_key_size": 0, "min_key_size": 0, "max_SAE_ID_count": 0,
        });
        mock.once(Call::Status, Reply::Http(200, status.to_string()));
        let report = mock.a.status(&sandbox, "--format json").json();
        logged(&report, json!({ "keys_in_stock": keys, "capacity": null, "ready": true }));
    }
}
