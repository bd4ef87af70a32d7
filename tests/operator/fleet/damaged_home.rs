//! Damage to a node's home never loosens its policy.

use std::fs;

use crate::support::{Fleet, Gateway, assert_says};

const COMMAND: &str = "serve --listen 0 --admin 0 --public";
const SLOTS: [&str; 2] = ["a/node/revision.0", "a/node/revision.1"];

#[test]
fn damage_to_either_copy_of_the_revision_takes_no_step_back() {
    let mut fleet = Fleet::new();
    let node = fleet.join("a", COMMAND);
    let first = fleet.sandbox.read(SLOTS[0]);
    fleet.json("apply hqc");
    drop(node);
    fleet.kill_plane();
    let (sandbox, start) = (&fleet.sandbox, format!("{COMMAND} --home a"));
    let whole = SLOTS.map(|slot| sandbox.read(slot));
    let assert_starts = || {
        assert_says(&sandbox.start(&start).wait_for("on revision"), "2 (require), policy hqc");
    };
    for (slot, text) in SLOTS.into_iter().zip(&whole) {
        let earlier_step = text.replace("\"step\":\"require\"", "\"step\":\"accept\"");
        for damage in [Some(&text[..4096]), Some(""), None, Some(&first), Some(&earlier_step)] {
            SLOTS.iter().zip(&whole).for_each(|(slot, text)| sandbox.write(slot, text));
            match damage {
                Some(text) => sandbox.write(slot, text),
                None => fs::remove_file(sandbox.path(slot)).unwrap(),
            }
            assert_starts();
        }
    }
    // Each start repairs the damaged copy, so the other may go next.
    for slot in SLOTS {
        sandbox.write(slot, "");
        assert_starts();
    }

    SLOTS.iter().for_each(|slot| sandbox.write(slot, "damaged"));
    let node = Gateway::spawn(sandbox.qshield(&start));
    node.wait_for("no control plane");
    assert!(!node.log().contains("listening on"));
    fleet.start_plane();
    assert_says(&node.wait_for("on revision"), "2 (require), policy hqc");
}

#[test]
fn a_node_whose_labels_or_keys_are_not_its_own_does_not_start() {
    let mut fleet = Fleet::new();
    drop((fleet.join("a --label tier=gold", COMMAND), fleet.join("b --label tier=tin", COMMAND)));
    fleet.json("apply hybrid --label tier=tin --force --timeout 25s");
    fleet.kill_plane();
    let (sandbox, identity) = (&fleet.sandbox, "a/node/identity.json");
    for (file, text) in [
        (identity, sandbox.read(identity).replace("gold", "tin")),
        (identity, sandbox.read("b/node/identity.json")),
        ("a/node/ml-dsa-65.key", sandbox.read("b/node/ml-dsa-65.key")),
    ] {
        let own = sandbox.read(file);
        sandbox.write(file, text);
        sandbox.fails(&format!("{COMMAND} --home a"), 1, "isn't for the name and labels");
        sandbox.write(file, own);
    }
}

#[test]
fn a_home_that_lost_its_node_folder_does_not_start_outside_the_fleet() {
    let fleet = Fleet::new();
    let (sandbox, start) = (&fleet.sandbox, format!("{COMMAND} --home a"));
    drop(fleet.join("a", COMMAND));
    fs::remove_dir_all(sandbox.path("a/node")).unwrap();
    sandbox.fails(&start, 1, "a/node is missing, and this home was a node");

    fleet.json("remove a");
    drop(fleet.join("a", COMMAND));
    fs::remove_dir_all(sandbox.path("a/node")).unwrap();
    fs::remove_file(sandbox.path("a/node.lock")).unwrap();
    sandbox.start(&start).wait_for("the local CA made them");
}

#[test]
fn one_altered_character_in_a_certificate_is_repaired_or_named() {
    let fleet = Fleet::new();
    drop(fleet.join("a", COMMAND));
    let alter = |file: &str| {
        let (path, whole) =
            (format!("a/node/{file}"), fleet.sandbox.read(&format!("a/node/{file}")));
        // In the last signature, and not at the end of a line.
        let at = whole[..whole.rfind("-----END CERTIFICATE").unwrap() - 200]
            .rfind(char::is_uppercase)
            .unwrap();
        let other = if &whole[at..=at] == "A" { "B" } else { "A" };
        fleet.sandbox.write(&path, [&whole[..at], other, &whole[at + 1..]].concat());
        (path, whole)
    };
    for file in ["slh-dsa-sha2-128f.key", "roots.crt", "identity.json"] {
        let (path, whole) = alter(file);
        fleet.sandbox.fails(&format!("{COMMAND} --home a"), 1, &format!("{file} is damaged"));
        fleet.sandbox.write(&path, whole);
    }
    for (format, why) in [("", "format: it is damaged"), ("2\n", "a newer qshield")] {
        fleet.sandbox.write("a/node/format", format);
        fleet.sandbox.fails(&format!("{COMMAND} --home a"), 1, why);
    }
    fleet.sandbox.write("a/node/format", "1\n");

    alter("ml-dsa-65.key");
    let node = fleet.restart("a", &format!("{COMMAND} --to {}", crate::support::backend::echo()));
    node.wait_for("ml-dsa-65.key is damaged");
    fleet.visit(node.address(), "a", Default::default()).unwrap();
}
