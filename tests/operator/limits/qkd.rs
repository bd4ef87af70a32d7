//! The simulated key managers.

use std::io::Write;

use qshield_qkd::KeyId;
use serde_json::json;

use crate::support::Sandbox;
use crate::support::client::{Abilities, Client, tcp};
use crate::support::http::{read_answer, send};
use crate::support::qkd::Simulator;

#[test]
fn a_request_has_64_kib_and_asks_for_up_to_128_keys_of_64_to_1024_bits() {
    let sandbox = Sandbox::new();
    let simulator = Simulator::start(&sandbox, ["a", "b"], "--stock 100000");
    let (ca, identity) = (simulator.a.ca.as_str(), Some(simulator.a.cert.as_str()));
    let client = Client::new(&sandbox, Abilities { ca, identity, ..Abilities::default() });
    let padded = |bytes: usize| " ".repeat(bytes - 2) + "{}";
    let ids = json!({ "key_IDs": vec![json!({ "key_ID": "a" }); 129] });
    for (call, body, code, expected) in [
        ("enc_keys", json!({ "number": 128, "size": 1024 }).to_string(), 200, "key_ID"),
        ("enc_keys", json!({ "number": 129 }).to_string(), 400, "from 1 to 128"),
        ("enc_keys", json!({ "size": 56 }).to_string(), 400, "from 64 to 1024"),
        ("enc_keys", json!({ "size": 1032 }).to_string(), 400, "from 64 to 1024"),
        ("dec_keys", ids.to_string(), 400, "from 1 to 128"),
        ("enc_keys", padded(64 << 10), 200, "key_ID"),
        ("enc_keys", padded((64 << 10) + 1), 400, "over 64 KiB"),
    ] {
        let mut stream = client.connect(simulator.a.address).unwrap();
        let length = format!("Content-Length: {}\r\n", body.len());
        send(&mut stream, &format!("POST /api/v1/keys/b/{call}"), &length).unwrap();
        stream.write_all(body.as_bytes()).unwrap();
        let answer = read_answer(&mut stream).unwrap();
        assert!(answer.code == code && answer.body.contains(expected), "{answer:?}");
    }
}

#[test]
fn a_key_managers_257th_connection_waits_for_another_to_end() {
    let sandbox = Sandbox::new();
    let simulator = Simulator::start(&sandbox, ["a", "b"], "");
    let mut held = Vec::from_iter((0..256).map(|_| tcp(simulator.a.address)));
    // The log tells of each that closes, once it has been accepted.
    let last = format!("dropped {}:", tcp(simulator.a.address).local_addr().unwrap());
    simulator.b.stock(&sandbox);
    held.pop();
    assert!(!simulator.process.wait_for("dropped ").contains(&last));
    simulator.process.wait_for(&last);
}

#[test]
fn a_key_id_has_128_letters() {
    "a".repeat(128).parse::<KeyId>().unwrap();
    assert!("a".repeat(129).parse::<KeyId>().unwrap_err().contains("1 to 128 ASCII letters"));
}
