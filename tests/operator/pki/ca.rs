//! `qshield ca`: what it writes, and what it survives.

use std::collections::HashSet;
use std::time::Instant;

use qshield_pki::{Certificate, Contents};
use serde_json::{Value, json};

use crate::support::{Finished, Sandbox, logged};

fn records(sandbox: &Sandbox, status: &str) -> HashSet<String> {
    let all = sandbox.json("ca list --dir ca")["certificates"].as_array().unwrap().clone();
    let wanted = all.iter().filter(|one| one["kind"] == "certificate" && one["status"] == status);
    wanted.map(|one| one["serial"].as_str().unwrap().to_owned()).collect()
}

fn published(sandbox: &Sandbox) -> HashSet<String> {
    let crls = Contents::load(&sandbox.path("ca/crl.pem"), &Default::default()).unwrap().crls;
    crls.iter().flat_map(|crl| crl.revoked.keys()).map(ToString::to_string).collect()
}

fn serial_in(sandbox: &Sandbox, file: &str) -> Option<String> {
    let path = Some(sandbox.path(file)).filter(|path| path.exists())?;
    Some(Certificate::load_all(&path).unwrap()[0].serial().to_string())
}

/// Runs `command(n)` for rising n, each killed a little later, until several have finished.
pub fn kill_at_every_stage(
    sandbox: &Sandbox,
    command: impl Fn(u32) -> String,
    after: impl Fn(u32),
) {
    let start = Instant::now();
    sandbox.ok(&command(0));
    let step = start.elapsed() / 16;
    let mut finished = 0;
    for round in 1..40 {
        let mut child = sandbox.spawn_quietly(&command(round));
        std::thread::sleep(step * round);
        child.kill().unwrap();
        finished += u32::from(child.wait().unwrap().success());
        after(round);
        if finished == 3 {
            break;
        }
    }
}

#[test]
fn the_defaults_make_a_chain_that_says_what_was_asked() {
    let sandbox = Sandbox::new();
    let made = sandbox.json("ca init --dir ca");
    logged(&made, json!({"root_algorithm": "SLH-DSA-SHA2-128s", "algorithm": "ML-DSA-65"}));
    sandbox.ok("ca issue --dir ca --name API.example --name ::1 --name spiffe://example/a+b --tenant acme --role b --role a --usage client --out api.example");
    let verified = sandbox.json("cert verify api.example.crt --ca ca/root.crt --crl ca/crl.pem --policy post-quantum --name ::1 --usage client");
    let leaf = &verified["chain"][0];
    assert_eq!(leaf["names"], json!(["api.example", "::1", "spiffe://example/a+b"]));
    logged(leaf, json!({"tenant": "acme", "roles": ["a", "b"], "usages": ["client"]}));
    assert_eq!(sandbox.issue("both", "")["usages"], json!(["server", "client"]));
    for key in ["ca/root.key", "ca/issuing/1.key", "api.example.key"] {
        assert_eq!(sandbox.mode(key), 0o600);
    }
}

#[test]
fn an_encrypted_root_works_from_elsewhere_and_only_with_its_passphrase() {
    let sandbox = Sandbox::new();
    sandbox.write("right", "correct horse\n");
    sandbox.write("windows", "\u{feff}correct horse\r\n");
    sandbox.write("wrong", "battery staple\n");
    sandbox.ok("ca init --dir ca --root-algorithm SLH-DSA-SHAKE-128f --passphrase-file right");
    assert!(sandbox.read("ca/root.key").starts_with("-----BEGIN ENCRYPTED PRIVATE KEY"));
    std::fs::rename(sandbox.path("ca/root.key"), sandbox.path("vault.key")).unwrap();

    sandbox.fails("ca roll --dir ca", 1, "name its file with `--root-key`");
    sandbox.fails("ca revoke --dir ca --cert ca/issuing/1.crt", 1, "`--root-key`");
    sandbox.fails("ca roll --dir ca --root-key vault.key", 1, "use `--passphrase-file`");
    sandbox.fails(
        "ca roll --dir ca --root-key vault.key --passphrase-file wrong",
        1,
        "vault.key: the passphrase is wrong",
    );
    sandbox.fails("ca roll --dir ca --root-key ca/issuing/1.key", 1, "doesn't match");
    let rolled = sandbox.json("ca roll --dir ca --root-key vault.key --passphrase-file windows");
    assert_eq!(rolled["issuing_ca"], "ca/issuing/2.crt");
}

#[test]
fn mistakes_name_the_cause_and_lose_nothing() {
    let sandbox = Sandbox::with_ca();
    let serial = sandbox.issue("a", "")["serial"].as_str().unwrap().to_owned();
    sandbox.write("combined.crt", sandbox.read("a.key") + &sandbox.read("a.crt"));
    let files = ["ca/root.crt", "ca/root.key", "ca/crl.pem", "a.key", "a.crt", "combined.crt"];
    let before = files.map(|file| sandbox.read(file));
    let issue = "ca issue --dir ca --usage both --name b.test";
    for (arguments, code, message) in [
        ("ca init --dir ca".to_owned(), 1, "never overwritten"),
        ("ca init --dir new --algorithm RSA".to_owned(), 2, "unsupported algorithm"),
        ("ca list --dir absent".to_owned(), 1, "absent: no CA is here"),
        (format!("{issue} --out a"), 1, "a.key: it exists"),
        (format!("{issue} --out combined"), 1, "combined.crt: it exists"),
        (format!("{issue} --out ca/"), 2, "that is a folder"),
        (format!("{issue} --out absent/b"), 1, "its folder doesn't exist"),
        (format!("{issue} --out b --algorithm MLKEM768"), 2, "choose from ML-DSA-44"),
        (format!("{issue} --out b --tenant a/b"), 2, "isn't a tenant's"),
        (format!("{issue} --out b --valid 90"), 2, "with its unit"),
        (
            "ca sign a.crt --dir ca --usage both --out b".to_owned(),
            1,
            "a.crt: no `BEGIN CERTIFICATE REQUEST` block",
        ),
        (
            format!("ca revoke --dir ca --serial {serial} --serial 0102"),
            1,
            "issued nothing with serial 0102",
        ),
        ("ca revoke --dir ca --name b.test".to_owned(), 1, "issued nothing for b.test"),
    ] {
        sandbox.fails(&arguments, code, message);
    }
    assert_eq!(files.map(|file| sandbox.read(file)), before);
    assert_eq!(records(&sandbox, "valid"), HashSet::from([serial]));
    sandbox.write("ca/format", "2\n");
    sandbox.fails("ca list --dir ca", 1, "a newer qshield");
}

#[test]
fn a_leaf_ends_with_its_issuer_and_a_revoked_issuer_signs_no_more() {
    let sandbox = Sandbox::new();
    let made = sandbox.json("ca init --dir ca --root-algorithm P-384 --valid 1d");
    assert_eq!(sandbox.issue("a", "")["not_after"], made["not_after"]);
    sandbox.ok("ca revoke --dir ca --cert ca/issuing/1.crt");
    sandbox.fails("ca issue --dir ca --usage both --name b --out b", 1, "qshield ca roll");
    assert_eq!(records(&sandbox, "revoked").len(), 1);
}

#[test]
fn crl_numbers_rise_and_the_lifetime_sticks() {
    let sandbox = Sandbox::with_ca();
    let first = |sandbox: &Sandbox| {
        Contents::load(&sandbox.path("ca/crl.pem"), &Default::default())
            .unwrap()
            .crls
            .swap_remove(0)
    };
    sandbox.issue("a", "");
    sandbox.ok("ca crl --dir ca --valid 30d");
    let before = first(&sandbox);
    let revoked: Value = sandbox.json("ca revoke --dir ca --name a.test --reason keyCompromise");
    assert_eq!(revoked["certificates"][0]["reason"], "key-compromise");
    let after = first(&sandbox);
    assert!(after.number > before.number);
    assert_eq!(after.next_update.duration_since(after.this_update).unwrap().as_secs(), 30 * 86_400);

    std::fs::remove_file(sandbox.path("ca/crl.pem")).unwrap();
    sandbox.ok("ca crl --dir ca");
    assert!(first(&sandbox).number > after.number && first(&sandbox).revoked == after.revoked);
}

#[test]
fn commands_at_once_lose_no_record() {
    let sandbox = Sandbox::with_ca();
    std::thread::scope(|scope| {
        for worker in 0..6 {
            let sandbox = &sandbox;
            scope.spawn(move || {
                for round in 0..4 {
                    sandbox.issue(&format!("{worker}-{round}"), "");
                }
                sandbox.ok(&format!("ca revoke --dir ca --cert {worker}-0.crt"));
                sandbox.ok("ca roll --dir ca");
            });
        }
    });
    let held = |rounds: std::ops::Range<u32>| -> HashSet<String> {
        let files = (0..6)
            .flat_map(|worker| rounds.clone().map(move |round| format!("{worker}-{round}.crt")));
        files.map(|file| serial_in(&sandbox, &file).unwrap()).collect()
    };
    assert_eq!((held(0..4).len(), records(&sandbox, "valid")), (24, held(1..4)));
    assert_eq!((records(&sandbox, "revoked"), published(&sandbox)), (held(0..1), held(0..1)));
    assert!(sandbox.path("ca/issuing/7.crt").exists());
}

#[test]
fn a_kill_at_any_stage_of_issuing_or_revoking_loses_no_record() {
    let sandbox = Sandbox::with_ca();
    kill_at_every_stage(
        &sandbox,
        |round| format!("ca issue --dir ca --usage both --name a --out {round}"),
        |round| {
            if let Some(serial) = serial_in(&sandbox, &format!("{round}.crt")) {
                assert!(
                    sandbox.path(&format!("ca/issued/{serial}.crt")).exists()
                        && sandbox.path(&format!("{round}.key")).exists()
                );
            }
        },
    );
    let revoke = |round| {
        format!(
            "ca revoke --dir ca --serial {}",
            sandbox.issue(&format!("r{round}"), "")["serial"].as_str().unwrap()
        )
    };
    // Listing is the next command, and publishes what the last left undone.
    kill_at_every_stage(&sandbox, revoke, |_| {
        assert_eq!(records(&sandbox, "revoked"), published(&sandbox))
    });
}

#[test]
fn a_kill_at_any_stage_of_making_a_ca_leaves_it_whole_or_ready_to_make_again() {
    let sandbox = Sandbox::with_ca();
    let works = |folder: &str, round: u32| {
        sandbox.issue(&format!("{folder}-{round}"), &format!("--dir {folder}"));
        sandbox.ok(&format!(
            "cert verify {folder}-{round}.crt --ca {folder}/root.crt --crl {folder}/crl.pem"
        ));
    };
    let init = |round| format!("ca init --dir ca{round} --root-algorithm ML-DSA-65");
    kill_at_every_stage(&sandbox, init, |round| {
        let again = sandbox.run(&init(round));
        assert!(again.code == 0 || again.stderr.contains("never overwritten"), "{again:?}");
        works(&format!("ca{round}"), round);
    });
    kill_at_every_stage(&sandbox, |_| "ca roll --dir ca".to_owned(), |round| works("ca", round));
}

#[test]
fn a_certificate_is_for_neither_end_unless_that_is_asked_for() {
    let sandbox = Sandbox::with_ca();
    sandbox.fails("ca issue --dir ca --name a.test --out a", 2, "--usage");
    sandbox.fails("ca sign a.csr --dir ca --out a", 2, "--usage");
    assert!(!sandbox.path("a.key").exists());
}

#[test]
fn a_full_disk_leaves_nothing_that_blocks_the_retry() {
    let sandbox = Sandbox::new();
    // Room for nothing, for a key, and for one certificate.
    for room in [0, 1000, 9000] {
        for command in [
            format!("ca init --dir {room} --root-algorithm ML-DSA-65"),
            format!("ca issue --dir {room} --usage both --name a --out {room}"),
            format!("ca roll --dir {room}"),
        ] {
            let failed = Finished::run(sandbox.qshield_with_room(room, &command));
            assert!(failed.code == 1 && failed.stderr.contains("can't write it"), "{failed:?}");
            sandbox.ok(&command);
        }
        assert_eq!(sandbox.path(&format!("{room}/issued")).read_dir().unwrap().count(), 1);
        let serve = format!("serve --listen 0 --home home-{room}");
        assert_eq!(Finished::run(sandbox.qshield_with_room(room, &serve)).code, 1);
        sandbox.start(&serve);
    }
}
