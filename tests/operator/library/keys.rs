use serde_json::json;

use crate::pki::ca::kill_at_every_stage;
use crate::support::{Sandbox, assert_says, column};

#[test]
fn a_key_is_hybrid_private_and_never_overwritten() {
    let sandbox = Sandbox::new();
    assert_eq!(sandbox.json("key generate --out a")["algorithm"], "X-Wing");
    assert_eq!(
        sandbox.json("key generate --algorithm signing -o b")["algorithm"],
        "MLDSA65-Ed25519-SHA512"
    );
    let before = sandbox.read("a");
    sandbox.fails("key generate --out a", 1, "never overwritten");
    sandbox.fails("key convert b --out a", 1, "never overwritten");
    assert_eq!((sandbox.read("a"), sandbox.mode("a")), (before, 0o600));
    assert_says(&sandbox.run("key generate --algorithm ed25519 --out c").stderr, "is classical");
    sandbox.fails("key generate --algorithm X25519MLKEM768", 2, "X-Wing is the same pair");
    sandbox.fails(
        "key generate --algorithm RSA",
        2,
        "choose from age, encryption, signing, X-Wing",
    );
}

#[test]
fn an_age_identity_gives_its_recipient_and_survives_every_conversion() {
    let sandbox = Sandbox::new();
    sandbox.key_pair("a", "age");
    sandbox.write("phrase", "a long walk\n");
    assert!(sandbox.read("a.key").starts_with("AGE-SECRET-KEY-PQ-1"));
    assert!(
        sandbox.read("a.pub").starts_with("age1pq1") && sandbox.read("a.pub").lines().count() == 1
    );
    let steps = [
        "key convert --to der",
        "key convert --to JWK",
        "key convert --new-passphrase-file phrase",
        "key convert --passphrase-file phrase --no-passphrase --to age",
    ];
    assert_eq!(sandbox.pipeline("a.key", &steps), sandbox.bytes("a.key"));
    assert_eq!(
        sandbox.pipeline("a.key", &["key public --to der", "key public --to age"]),
        sandbox.bytes("a.pub")
    );
}

#[test]
fn an_encrypted_key_stays_encrypted_unless_that_is_waived() {
    let sandbox = Sandbox::new();
    sandbox.write("phrase", "a long walk\n");
    let id = sandbox.json("key generate --passphrase-file phrase -o a")["id"].clone();
    sandbox.ok("key convert a --passphrase-file phrase --to der -o b");
    let locked = qshield_crypto::Key::import(&sandbox.bytes("b"));
    assert!(matches!(locked, Err(qshield_crypto::Error::NeedsPassphrase)));
    assert_eq!(sandbox.json("key list b --passphrase-file phrase")["keys"][0]["id"], id);
    sandbox.ok("key add e a --passphrase-file phrase");
    sandbox.fails("key list e", 1, "it takes a passphrase");
    sandbox.ok("key rotate d --algorithm encryption");
    for command in ["key convert a --to jwk -o c", "key add d a"] {
        sandbox.fails(&format!("{command} --passphrase-file phrase"), 1, "add `--no-passphrase`");
        sandbox.ok(&format!("{command} --passphrase-file phrase --no-passphrase"));
    }
    for (file, index) in [("c", 0), ("d", 1)] {
        assert_eq!(sandbox.json(&format!("key list {file}"))["keys"][index]["id"], id);
    }
}

#[test]
fn a_private_key_on_the_command_line_is_refused_unquoted() {
    let sandbox = Sandbox::new();
    for (algorithm, command) in
        [("age", "decrypt -i"), ("age", "encrypt -r"), ("signing", "sign -k")]
    {
        let key = sandbox.ok(&format!("key generate --algorithm {algorithm}"));
        let done = sandbox.qshield(command).arg(&key).output().unwrap();
        let message = String::from_utf8(done.stderr).unwrap();
        assert!(
            message.contains("name its file") && key.lines().all(|line| !message.contains(line)),
            "{message}"
        );
    }
}

#[test]
fn a_ring_migrates_from_a_classical_key_and_old_signatures_hold_until_it_is_retired() {
    let sandbox = Sandbox::new();
    sandbox.key_pair("old", "Ed25519");
    sandbox.ok("sign -k old.key -o old.sig old.pub");
    sandbox.fails("key rotate ring", 1, "add `--algorithm encryption`");
    sandbox.fails("key rotate old.key", 1, "it isn't a keyring");
    let old = sandbox.json("key add ring old.key")["keys"][0]["id"].as_str().unwrap().to_owned();
    sandbox.ok("key rotate ring");
    let listing = sandbox.json("key rotate ring --algorithm ML-DSA-87");
    assert_eq!(column(&listing["keys"], "state"), json!(["classical", "hybrid", "post-quantum"]));
    assert_eq!(
        (column(&listing["keys"], "primary"), sandbox.mode("ring")),
        (json!([false, false, true]), 0o600)
    );
    sandbox.fails(&format!("key promote ring {old}"), 1, "is classical, and can't take over");

    sandbox.write("public", sandbox.ok("key public ring"));
    assert_eq!(
        column(&sandbox.json("key list public")["keys"], "private"),
        json!([false, false, false])
    );
    assert_says(
        &sandbox.run("verify -k public -s old.sig old.pub").stderr,
        "warning: Ed25519 is classical",
    );
    sandbox.fails(&format!("key remove ring {old}"), 1, "retire it first");
    sandbox.ok(&format!("key retire ring {old}"));
    sandbox.fails("verify -k ring -s old.sig old.pub", 1, "doesn't verify");
    sandbox.ok(&format!("key reinstate ring {old}"));
    assert_eq!(sandbox.json("verify -k ring -s old.sig old.pub")["key"], json!(old));
    sandbox.ok(&format!("key retire ring {old}"));
    assert_eq!(
        column(&sandbox.json(&format!("key remove ring {old}"))["keys"], "state"),
        json!(["hybrid", "post-quantum"])
    );
}

#[test]
fn a_kill_during_a_rotation_loses_no_key() {
    let sandbox = Sandbox::new();
    let known = std::cell::RefCell::new(Vec::new());
    kill_at_every_stage(
        &sandbox,
        |_| "key rotate ring --algorithm age".to_owned(),
        |_| {
            let ids =
                column(&sandbox.json("key list ring")["keys"], "id").as_array().unwrap().clone();
            assert!(ids.starts_with(&known.borrow()) && !ids.is_empty());
            known.replace(ids);
        },
    );
    assert!(known.borrow().len() > 1);
}

#[test]
fn rotations_at_once_each_add_their_key() {
    let sandbox = Sandbox::new();
    let rotate = |_| sandbox.spawn_quietly("key rotate ring --algorithm age");
    assert!([(); 8].map(rotate).iter_mut().all(|child| child.wait().unwrap().success()));
    assert_eq!(sandbox.json("key list ring")["keys"].as_array().unwrap().len(), 8);
}

#[test]
fn a_keyring_stays_encrypted_through_every_change() {
    let sandbox = Sandbox::new();
    sandbox.write("phrase", "a long walk\r\n");
    sandbox.write("other", "a short walk");
    let first =
        sandbox.json("key rotate ring --algorithm encryption --passphrase-file phrase")["keys"][0]
            ["id"]
            .take();
    sandbox.write("ring.pub", sandbox.ok("key public ring --passphrase-file phrase"));
    sandbox.fails("key rotate ring", 1, "it takes a passphrase");
    sandbox.fails("key rotate ring --passphrase-file other", 1, "the passphrase is wrong");
    sandbox.ok("key rotate ring --passphrase-file phrase");
    sandbox.ok(&format!("key retire ring {} --passphrase-file phrase", first.as_str().unwrap()));
    sandbox.ok("key passphrase ring --passphrase-file phrase --new-passphrase-file other");
    assert_eq!(
        Vec::from_iter(sandbox.read_json("ring").as_object().unwrap().keys()),
        ["qshield_keyring", "encrypted"]
    );
    sandbox.fails("key list ring --passphrase-file phrase", 1, "the passphrase is wrong");

    sandbox.ok("key passphrase ring --passphrase-file other --no-passphrase");
    assert_eq!(sandbox.json("key list ring")["keys"][0]["state"], "retired");
    assert_eq!(sandbox.json("key list ring.pub")["keys"][0]["id"], first);
    sandbox.fails("key rotate ring --passphrase-file phrase", 1, "the keyring has no passphrase");
}

#[test]
fn an_encrypted_keyring_also_stands_for_its_public_keys() {
    let sandbox = Sandbox::new();
    sandbox.write("phrase", "open sesame");
    let ok = |command: &str| sandbox.ok(&format!("{command} --passphrase-file phrase"));
    ok("key rotate ring --algorithm encryption");
    ok("encrypt -r ring -o phrase.age phrase");
    ok("key rotate ring");
    // It is unlocked as an identity and as a recipient, and a pipe gives the passphrase once.
    let mut piped = sandbox.command("sh", "-c");
    piped.arg("cat phrase | $0 rewrap -i ring -r ring --passphrase-file /dev/stdin phrase.age");
    assert!(piped.arg(env!("CARGO_BIN_EXE_qshield")).status().unwrap().success());

    ok("key rotate signer --algorithm ML-DSA-44");
    sandbox.write("token", ok("token sign -k signer --issuer a --audience b --subject c"));
    ok("token verify -k signer --issuer a --audience b token");
}
