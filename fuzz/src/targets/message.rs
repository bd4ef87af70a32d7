//! JSON from a node, a control plane, a QKD key manager or either end of ACME, and evidence.

use qshield_fleet::evidence;
use qshield_fleet::keys::KeyUpdate;

use crate::{block_on, first_line, messages, parts};

pub fn run(input: &[u8]) {
    match first_line(input) {
        ("frames", frames) => block_on(messages::check(frames)),
        ("fleet", json) => {
            block_on(messages::check(&[&(json.len() as u32).to_be_bytes(), json].concat()));
        }
        ("evidence", json) => {
            assert!(evidence::verify(&String::from_utf8_lossy(json), &[vec![7; 32]]).is_err())
        }
        ("keys", json) => {
            let update = serde_json::from_slice::<KeyUpdate>(json).unwrap_or_default();
            assert!(update.follow(None, &[7; 32]).is_none());
        }
        ("acme", body) => qshield_acme::server::fuzz_request(body),
        ("acme-answer", rest) => qshield_acme::client::fuzzing::answer(parts(rest)),
        ("qkd", body) => qshield_qkd::fuzzing::answer(body, &"peer".parse().unwrap()),
        _ => {}
    }
}
