//! What a copy of the old key folder is good for, during a rotation and after it.

use std::fs;
use std::time::{Duration, SystemTime};

use aws_lc_rs::hmac;
use base64ct::{Base64, Encoding};
use qshield_crypto::algorithm::{ED25519, ML_DSA_65, SLH_DSA_SHA2_128F};
use qshield_crypto::{Algorithm, SigningKey};
use qshield_fleet::member::Member;
use qshield_pki::{Authority, PublicKey, Subject, Usage, key_pem};
use serde_json::{Value, json};

use crate::fleet::LAST_REVISION;
use crate::fleet::channel::{Channel, credential, signed_directive, stored_directive};
use crate::fleet::keys::stolen::{attach, certify, proof, status_for};
use crate::support::client::Abilities;
use crate::support::{Fleet, Gateway, Tokens, assert_says, backend, echoes, eventually};

const LOOT: &str = "thief/control/keys";

fn steal(fleet: &Fleet) {
    for file in fs::read_dir(fleet.sandbox.path("home/control/keys")).unwrap().flatten() {
        fleet.sandbox.write(
            &format!("{LOOT}/{}", file.file_name().display()),
            fs::read(file.path()).unwrap(),
        );
    }
}

/// Writes a key, and a certificate from the stolen CA with the name and the ID of the node `app`.
fn forge(fleet: &Fleet, algorithm: &'static Algorithm, file: &str) {
    let identity = fleet.sandbox.read_json("app/node/identity.json");
    let member: Member = serde_json::from_value(identity["member"].clone()).unwrap();
    let issuer = if algorithm.is_quantum_safe() { algorithm } else { &ML_DSA_65 };
    let ca = Authority::load(
        &fleet.sandbox.path(&format!("{LOOT}/node-ca-{}.key", issuer.name().to_lowercase())),
    )
    .unwrap();
    let (key, now, hour) =
        (SigningKey::generate_for(algorithm).unwrap(), SystemTime::now(), Duration::from_hours(1));
    let subject = Subject {
        names: vec!["app".parse().unwrap()],
        usages: Usage::BOTH.to_vec(),
        claims: Default::default(),
    };
    let certificate = ca.certify_node(
        Some(member.node_id()),
        &PublicKey::of(key.public_key()).unwrap(),
        &subject,
        now - hour..now + hour,
    );
    fleet.sandbox.write(
        file,
        format!("{}{}", *key_pem(&key).unwrap(), certificate.unwrap().to_pem().unwrap()),
    );
}

/// Asks for a certificate as a replica of `app`, with a record under the stolen seal key.
fn as_made_up_replica(fleet: &Fleet) -> Value {
    let (key, mut channel) =
        (SigningKey::generate_for(&SLH_DSA_SHA2_128F).unwrap(), Channel::to(fleet, None));
    let expires = jiff::Timestamp::now().as_millisecond() + 3_600_000;
    let replica = json!({ "node_id": "4".repeat(24), "renewal_key": Base64::encode_string(key.public_key().as_bytes()), "expires": expires });
    let seal_key = hmac::Key::new(
        hmac::HMAC_SHA256,
        &hex::decode(fleet.sandbox.read(&format!("{LOOT}/seal.key"))).unwrap(),
    );
    let nonce = hex::encode(hmac::sign(
        &seal_key,
        json!(["replica", "app", {}, replica]).to_string().as_bytes(),
    ));
    let signature = key
        .sign(&qshield_fleet::node::messages::renewal_binding(&channel.stream).unwrap())
        .unwrap();
    let member = json!({ "name": "app", "labels": {}, "nonce": nonce, "replica": replica });
    let keys = certify(Value::Null)["certify"]["keys"].take();
    channel.send(&json!({ "certify_replica": { "member": member, "keys": keys, "signature": Base64::encode_string(&signature) } }));
    channel.receive()
}

/// A far later revision with another policy, under the stolen revision key.
fn forged_directive(fleet: &Fleet, from: &Value, number: u32) -> Value {
    let mut body: Value = from["signed"]["body"].as_str().unwrap().parse().unwrap();
    (body["number"], body["decided_at"]) = (json!(number), json!(i64::MAX / 2));
    body["rules"]["fleet"] =
        serde_json::to_value(qshield_tls::Policy::named("compatible").unwrap()).unwrap();
    signed_directive(fleet, "thief", &body)
}

fn poses_as_app(fleet: &Fleet, server: &Gateway) -> bool {
    fleet
        .visit(
            server.address(),
            "db",
            Abilities { identity: Some("forged.key"), ..Abilities::default() },
        )
        .is_ok()
}

fn assert_gets_no_certificate(fleet: &Fleet) {
    let mut channel = Channel::to(fleet, None);
    channel.send(&certify(proof(&credential(&fleet.sandbox, "forged-standby.key"), &channel)));
    assert_says(&channel.receive().to_string(), "wasn't known by this key");
    assert_says(&as_made_up_replica(fleet).to_string(), "while the fleet's keys were rotated");
}

#[test]
fn the_old_keys_get_nothing_from_the_new_and_then_pass_for_no_node() {
    let fleet = Fleet::new();
    let pair = fleet.pair("db", "app");
    fleet.add_root();
    steal(&fleet);
    forge(&fleet, &ML_DSA_65, "forged.key");
    forge(&fleet, &SLH_DSA_SHA2_128F, "forged-standby.key");
    let (administrator, forged) = (
        format!("{LOOT}/administrator-ml-dsa-65.key"),
        forged_directive(&fleet, &stored_directive(&fleet.sandbox, "app"), 99),
    );
    // All of it works at first, so what follows can fail.
    assert!(poses_as_app(&fleet, &pair.server));
    assert_eq!(status_for(&fleet, &administrator), Some(200));
    assert!(as_made_up_replica(&fleet).get("issued_to_replica").is_some());
    fleet.json(&format!("remove app/{}", "4".repeat(12)));

    fleet.rotate("--pause");
    assert_gets_no_certificate(&fleet);
    assert_says(
        &Channel::to(&fleet, Some("forged.key")).refusal_of(&certify(Value::Null)),
        "from the old CAs renews nothing",
    );
    assert_eq!(status_for(&fleet, &administrator), None);
    let mut planting = Channel::to(&fleet, Some("forged.key"));
    planting.send(&attach(&fleet, "app", &forged));
    assert!(planting.receive_a("directive")["position"]["revision"].as_u64() < Some(99));
    drop(planting);

    fleet.json("rotate-keys --timeout 30s");
    assert_gets_no_certificate(&fleet);
    assert!(
        !poses_as_app(&fleet, &pair.server)
            && Channel::to(&fleet, Some("forged.key")).receive().is_null()
    );
    let mut planting = Channel::to(&fleet, Some("app/node/ml-dsa-65.key"));
    planting.send(&attach(&fleet, "app", &forged));
    planting.receive_a("directive");
    assert_eq!(fleet.json("status")["policy"], "post-quantum for the fleet");
    echoes(pair.client.address()).unwrap();
}

#[test]
fn a_control_plane_on_the_old_keys_moves_no_node_and_no_token_outlasts_a_theft() {
    let mut fleet = Fleet::new();
    let command = format!("serve --listen 0 --admin 0 --public --to {}", backend::echo());
    let node = fleet.join("web", &command);
    let tokens = Tokens::make(&fleet);
    fleet.json("backup thief.db");
    steal(&fleet);
    fleet.add_root();
    assert_eq!(fleet.rotate("--stolen"), 2);
    tokens.assert_all_ended(&fleet);
    // Even for a thief who can write to the database, and put the rows back.
    fleet.kill_plane();

    fleet.sandbox.write("home/control/revoked-tokens.json", "{}");
    let put_back = format!(
        "ATTACH '{}' AS old; DELETE FROM revocations; INSERT INTO grants SELECT * FROM old.grants; \
         INSERT INTO invites SELECT * FROM old.invites WHERE used_by IS NULL",
        fleet.sandbox.path("thief.db").display()
    );
    fleet.sql(put_back.leak());
    fleet.start_plane();
    tokens.assert_all_ended(&fleet);
    fleet.sandbox.write("new.token", fleet.grant("new"));
    fleet.json("status --token-file new.token");

    // The thief takes the control plane's place, and rotates twice under a root key of their own.
    fleet.kill_plane();
    fs::rename(fleet.sandbox.path("thief.db"), fleet.sandbox.path("thief/control/control.db"))
        .unwrap();
    let thief =
        fleet.sandbox.start(&format!("control serve --home thief --listen {}", fleet.address));
    fleet.sandbox.ok("key generate --algorithm ML-DSA-44 --out thief.key");
    fleet.json("add-root --home thief --root-key thief.key --timeout 100ms");
    fleet.json("remove web --home thief --timeout 100ms");
    for _ in 0..2 {
        fleet.json("rotate-keys --home thief --root-key thief.key");
    }
    let refusals = || thief.log().matches("it doesn't trust the CA of our certificate").count();
    let before = refusals();
    eventually("the node has seen the thief's keys", || refusals() > before + 1);
    assert!(node.standing()["control_plane"].is_null());
    assert!(!node.log().contains("took generation 3"));
    drop(thief);
    fleet.start_plane();
    eventually("the node is back", || {
        fleet.node("web")["online"] == true && !node.standing()["control_plane"].is_null()
    });
}

/// Attaches as `app` with the certificate in `shown`, and says that the key in `claimed` is its standby key.
fn claim_standby_key(fleet: &Fleet, shown: &str, claimed: &str) -> Value {
    let digest =
        qshield_fleet::sha256(credential(&fleet.sandbox, claimed).key().public_key().as_bytes());
    let mut request = attach(fleet, "app", &Value::Null);
    request["attach"]["keys"] = json!({ "set": 1, "standby_key": digest });
    let mut channel = Channel::to(fleet, Some(shown));
    channel.send(&request);
    channel.receive()
}

fn proof_refusal(fleet: &Fleet, file: &str) -> String {
    let channel = Channel::to(fleet, None);
    let request = certify(proof(&credential(&fleet.sandbox, file), &channel));
    channel.refusal_of(&request)
}

#[test]
fn only_a_nodes_standby_key_can_put_another_on_record() {
    let mut fleet = Fleet::new();
    let command = format!("serve --listen 0 --admin 0 --public --to {}", backend::echo());
    drop(fleet.join("app", &command));
    fleet.add_root();
    steal(&fleet);
    forge(&fleet, &SLH_DSA_SHA2_128F, "other.key");
    assert_eq!(claim_standby_key(&fleet, "app/node/ml-dsa-65.key", "other.key"), "needs_standby");

    // As after a restore: the node puts its record right, and so follows the rotation.
    fleet.kill_plane();
    fleet.sql("UPDATE nodes SET standby_keys = 'earlier'");
    fleet.start_plane();
    let _node = fleet.restart("app", &command);
    fleet.converge();
    assert_eq!(fleet.rotate(""), 2);
    assert_says(&proof_refusal(&fleet, "other.key"), "wasn't known by this key");
}

#[test]
fn a_thief_cant_put_a_key_on_record_beside_the_nodes_own() {
    const OWN: &str = "app/node/slh-dsa-sha2-128f.key";
    let fleet = Fleet::new();
    drop(fleet.serve("app", ""));
    fleet.add_root();
    steal(&fleet);
    forge(&fleet, &SLH_DSA_SHA2_128F, "other.key");
    claim_standby_key(&fleet, "other.key", "other.key");
    assert_eq!(claim_standby_key(&fleet, "other.key", OWN), "needs_standby");

    let own = Base64::encode_string(credential(&fleet.sandbox, OWN).key().public_key().as_bytes());
    for is_signed in [true, false] {
        let mut channel = Channel::to(&fleet, Some("other.key"));
        let signature =
            proof(&credential(&fleet.sandbox, "other.key"), &channel)["signature"].take();
        let keys = json!([{ "algorithm": "SLH-DSA-SHA2-128f", "public": own }]);
        channel.send(&json!({ "certify": { "keys": keys, "new_key_signature": if is_signed { signature } else { "".into() } } }));
        assert_says(
            &channel.receive().to_string(),
            if is_signed { "isn't signed by its new" } else { "issued" },
        );
    }
    // The thief has taken the name, and the node says so.
    fleet.rotate("--force");
    assert_says(&proof_refusal(&fleet, OWN), "wasn't known by this key");
}

#[test]
fn the_bytes_of_a_key_on_record_prove_nothing_as_a_classical_key() {
    let fleet = Fleet::new();
    drop(fleet.serve("app", ""));
    fleet.add_root();
    steal(&fleet);
    // Both algorithms' keys have 32 bytes. This stands in for finding the Ed25519 key with an SLH-DSA key's.
    forge(&fleet, &ED25519, "classical.key");
    fleet.sql("UPDATE nodes SET standby_keys = ''");
    let answer = claim_standby_key(&fleet, "app/node/ml-dsa-65.key", "classical.key");
    assert!(answer.get("directive").is_some(), "{answer:.200}");
    fleet.rotate("--force");
    assert_says(&proof_refusal(&fleet, "classical.key"), "isn't signed by the key of a node's");
}

#[test]
fn a_stolen_key_cant_use_up_the_revision_numbers_to_prevent_a_rotation() {
    let fleet = Fleet::new();
    drop(fleet.serve("app", ""));
    fleet.add_root();
    steal(&fleet);
    let last = forged_directive(&fleet, &stored_directive(&fleet.sandbox, "app"), u32::MAX - 1);
    let mut planting = Channel::to(&fleet, Some("app/node/ml-dsa-65.key"));
    planting.send(&attach(&fleet, "app", &last));
    planting.receive_a("directive");
    drop(planting);
    assert_eq!(fleet.rotate("--stolen --force"), 2);
}

/// Hands the control plane the latest revision with this change, and gives the size of the one that it makes of that.
fn plant(fleet: &Fleet, change: impl Fn(&mut Value)) -> usize {
    let latest = || fleet.sandbox.read_json(LAST_REVISION)["signed"].take();
    let mut body: Value = latest()["body"].as_str().unwrap().parse().unwrap();
    let (number, decided_at) =
        (fleet.latest_revision().as_u64().unwrap() + 100, body["decided_at"].as_i64().unwrap() + 1);
    (body["number"], body["decided_at"]) = (number.into(), decided_at.max(1 << 41).into());
    (body["actor"], body["summary"]) = ("thief".into(), "".into());
    change(&mut body);
    let mut planting = Channel::to(fleet, Some("app/node/ml-dsa-65.key"));
    planting.send(&attach(fleet, "app", &signed_directive(fleet, "thief", &body)));
    planting.receive_a("directive");
    eventually("it is in the home", || {
        fleet.sandbox.read_json(LAST_REVISION)["position"]["revision"] == number + 1
    });
    latest().to_string().len()
}

#[test]
fn a_stolen_key_cant_fill_the_revision_to_prevent_a_recovery() {
    const FAR_AHEAD: i64 = 1 << 50;
    let fleet = Fleet::new();
    drop([fleet.serve("app", ""), fleet.serve("gone", ""), fleet.serve("thiefs", "")]);
    fleet.json("remove gone");
    steal(&fleet);
    let removal = |bytes: usize| {
        move |body: &mut Value| body["removed"]["0".repeat(bytes)] = FAR_AHEAD.into()
    };
    plant(&fleet, removal(12));
    let size = plant(&fleet, removal(2_000_000));
    // An entry takes 22 bytes beside its ID.
    assert_eq!(plant(&fleet, removal((2 << 20) - size - 22)), 2 << 20);
    assert_says(&fleet.fails("apply hqc"), "`qshield control rotate-keys --stolen` makes room");

    fleet.sandbox.ok("key generate --algorithm ML-DSA-65 --out root.key");
    fleet.json("add-root --root-key root.key --timeout 1s");
    let rotated = fleet.run("rotate-keys --root-key root.key --stolen --force");
    assert_says(&(rotated.stdout + &rotated.stderr), "this dropped the latest removals");
    fleet.json("remove thiefs --timeout 1s");
    fleet.json("apply hqc --force");
    eventually("it is in the home", || {
        fleet.sandbox.read_json(LAST_REVISION)["position"]["revision"] == fleet.latest_revision()
    });
    let body: Value =
        fleet.sandbox.read_json(LAST_REVISION)["signed"]["body"].as_str().unwrap().parse().unwrap();
    let removed = Vec::from_iter(
        body["removed"].as_object().unwrap().values().map(|time| time.as_i64().unwrap()),
    );
    let now = jiff::Timestamp::now().as_millisecond();
    assert!(removed.len() == 3 && removed.iter().all(|time| *time <= now), "{removed:?}");
}
