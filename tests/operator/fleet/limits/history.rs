//! The limits that only a long history reaches. The fleet's own keys write that history.

use aws_lc_rs::hmac;
use qshield_fleet::clock;
use qshield_fleet::evidence::Entry;
use serde_json::{Value, json};

use crate::fleet::channel::{Channel, signed_directive, stored_directive};
use crate::fleet::keys::stolen::attach;
use crate::support::{Fleet, assert_says, eventually};

/// Replaces the audit log with these details, each the only entry of its millisecond, from 1970 on.
fn write_audit_log(fleet: &mut Fleet, details: impl Iterator<Item = Value>) {
    let key = hex::decode(fleet.sandbox.read("home/control/keys/seal.key")).unwrap();
    let (key, mut previous) = (hmac::Key::new(hmac::HMAC_SHA256, &key), String::new());
    let rows = details.zip(1..).map(|(detail, sequence)| {
        let (actor, action, hash) = Default::default();
        let mut entry = Entry {
            sequence,
            time: clock::date(sequence),
            actor,
            action,
            detail,
            previous: previous.clone(),
            hash,
        };
        entry.hash = entry.computed_hash();
        previous.clone_from(&entry.hash);
        let seal = hex::encode(hmac::sign(
            &key,
            json!(["audit", sequence, entry.hash]).to_string().as_bytes(),
        ));
        format!("({sequence}, {sequence}, '{}', '{}', '{seal}')", entry.hash, json!(entry))
    });
    let statements =
        format!("DELETE FROM audit; INSERT INTO audit VALUES {}", Vec::from_iter(rows).join(","));
    fleet.kill_plane();
    fleet.sql(statements.leak());
    fleet.start_plane();
}

fn evidence_until(fleet: &Fleet, last_entry: i64) -> String {
    let end = jiff::Timestamp::from_millisecond(last_entry).unwrap();
    fleet.fails(&format!("evidence --from 1970-01-01T00:00:00Z --to {end}"))
}

/// At each limit, the next check is the one that refuses these made-up logs.
#[test]
fn evidence_takes_5000_rollouts_and_100_000_audit_entries() {
    let mut fleet = Fleet::new();
    write_audit_log(
        &mut fleet,
        (1..=5001).map(|number| json!({ "digest": "", "revision": number, "rollout": number })),
    );
    assert_says(&evidence_until(&fleet, 5001), "over 5000 rollouts; choose a shorter one");
    assert_says(&evidence_until(&fleet, 5000), "revision 1");

    write_audit_log(&mut fleet, (1..=100_001).map(|_| Value::Null));
    assert_says(
        &evidence_until(&fleet, 100_001),
        "over 100000 audit entries; choose a shorter one",
    );
    assert_says(&evidence_until(&fleet, 100_000), "revision 1 was cut");
}

#[test]
fn a_revision_takes_2_mib() {
    let fleet = Fleet::new();
    drop(fleet.serve("app", ""));
    let stored = stored_directive(&fleet.sandbox, "app");
    let mut body: Value = stored["signed"]["body"].as_str().unwrap().parse().unwrap();
    // A removal takes 43 bytes. This leaves room for some, and none for a hundred.
    let room = (2 << 20) - stored["signed"].to_string().len() - 2000;
    body["removed"] =
        (0..room / 43).map(|number| (format!("{number:024x}"), clock::now())).collect();
    body["number"] = 2.into();
    let held = signed_directive(&fleet, "home", &body);
    let mut node = Channel::to(&fleet, Some("app/node/ml-dsa-65.key"));
    node.send(&attach(&fleet, "app", &held));
    node.receive_a("directive");
    eventually("the control plane builds on it", || fleet.latest_revision() == 3);
    drop(node);

    let labels =
        Vec::from_iter((0..16).map(|number| format!("{number:a<64}={:b<64}", ""))).join(",");
    fleet.invite(&format!("other --label {labels}"));
    assert_says(
        &fleet.fails(&format!("apply hqc --cut-off --label {labels}")),
        "over the limit of 2 MiB",
    );
    assert_eq!(fleet.latest_revision(), 3);
}
