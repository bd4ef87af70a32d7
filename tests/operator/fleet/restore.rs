//! Backups, and what a restore must not take back.

use std::fs;

use super::LAST_REVISION;
use crate::support::client::Abilities;
use crate::support::{Fleet, Tokens, assert_says, each, echoes, eventually};

const REVOKED_TOKENS: &str = "home/control/revoked-tokens.json";

#[test]
fn restoring_the_database_alone_takes_no_revision_back() {
    let mut fleet = Fleet::new();
    fleet.json("apply hybrid");
    fleet.json("backup backup.db");
    assert_says(&fleet.fails("backup backup.db"), "exists");
    fleet.json("apply cnsa2");
    fleet.json("apply hqc");
    eventually("the home has it", || fleet.sandbox.read(LAST_REVISION).contains("\"revision\":4"));
    let before = jiff::Timestamp::now();
    fleet.kill_plane();
    fleet.restore_backup();
    fleet.start_plane();
    assert_eq!(each(&fleet.json("history")["revisions"], "revision"), ["5", "2", "1"]);
    assert_eq!(fleet.json("status")["policy"], "hqc for the fleet");
    assert_eq!(fleet.json("apply cnsa2")["revision"], 6);

    // The period was over before the restore, and lost two rollouts to it.
    let report = fleet.json(&format!("evidence --to {before}"))["report"].take();
    assert_eq!(each(&report["policies"], "revision"), ["1", "2"]);
    assert_eq!(each(&report["exceptions"], "kind"), ["classical_permitted", "restored"]);
}

#[test]
fn a_last_revision_that_could_not_be_written_is_written_once_it_can_be() {
    let fleet = Fleet::new();
    let path = fleet.sandbox.path(LAST_REVISION);
    eventually("the home has the first", || path.exists());
    fs::remove_file(&path).unwrap();
    fs::create_dir(&path).unwrap();
    fleet.json("apply cnsa2");
    fleet.plane.wait_for("can't keep the last revision");
    fs::remove_dir(&path).unwrap();
    fleet.plane.wait_for("can keep the last revision in the home again");
    assert_says(&fleet.sandbox.read(LAST_REVISION), "\"revision\":2");
}

#[test]
fn a_restore_revives_no_token_and_keeps_those_that_were_valid() {
    let mut fleet = Fleet::new();
    let tokens = Tokens::make(&fleet);
    fleet.json("backup backup.db");
    tokens.end_some(&fleet);
    // Twice, since the first restore mustn't use the record up.
    for _ in 0..2 {
        fleet.kill_plane();
        fleet.restore_backup();
        fleet.start_plane();
        tokens.assert_ended_stay_so(&fleet);
    }
    let report = fleet.json("evidence")["report"].take();
    assert_eq!(each(&report["exceptions"], "kind"), ["restored"]);
    tokens.assert_others_work(&fleet);
    fleet.restart("used", "serve --listen 0 --public");
}

#[test]
fn a_restore_on_a_new_host_revokes_every_token() {
    let mut fleet = Fleet::new();
    let tokens = Tokens::make(&fleet);
    fleet.json("backup backup.db");
    tokens.end_some(&fleet);
    fleet.kill_plane();
    fleet.sandbox.write(REVOKED_TOKENS, "{");
    fleet.sandbox.fails("control serve --listen 0", 1, "revoked-tokens.json is damaged");

    fleet.restore_backup();
    for file in [REVOKED_TOKENS, LAST_REVISION] {
        fs::remove_file(fleet.sandbox.path(file)).unwrap();
    }
    fleet.start_plane();
    fleet.plane.wait_for("revoked the grants [\"kept\", \"revoked\"]");
    tokens.assert_all_ended(&fleet);

    fleet.sandbox.write("new.token", fleet.grant("kept"));
    fleet.kill_plane();
    fleet.start_plane();
    fleet.json("status --token-file new.token");
}

#[test]
fn a_node_shows_that_the_whole_home_was_restored_and_every_token_is_revoked() {
    let mut fleet = Fleet::new();
    let (tokens, _witness) = (Tokens::make(&fleet), fleet.serve("witness", ""));
    fleet.json("backup backup.db");
    let saved = [REVOKED_TOKENS, LAST_REVISION].map(|file| (file, fleet.sandbox.read(file)));
    tokens.end_some(&fleet);
    fleet.json("remove used");
    fleet.kill_plane();
    fleet.restore_backup();
    saved.iter().for_each(|(file, text)| fleet.sandbox.write(file, text));
    fleet.start_plane();
    fleet.plane.wait_for("took up revision 2");
    tokens.assert_all_ended(&fleet);
}

#[test]
fn on_a_new_host_the_nodes_bring_back_the_policy_the_removals_and_themselves() {
    let mut fleet = Fleet::new();
    let server = fleet.serve("db", &format!("--allow * --to {}", crate::support::backend::echo()));
    drop(fleet.connect("gone", &server, "db"));
    fleet.json("backup backup.db");
    fleet.json("remove gone");
    let late = fleet.connect("late --label tenant=acme", &server, "db");
    fleet.sandbox.write("new.toml", "extends = 'post-quantum'\ndrain = '1s'");
    assert_eq!(fleet.json("apply new.toml")["revision"], 3);

    fleet.kill_plane();
    fleet.restore_backup();
    fs::remove_file(fleet.sandbox.path(LAST_REVISION)).unwrap();
    fleet.start_plane();
    eventually("both are back", || each(&fleet.json("nodes")["nodes"], "name") == ["db", "late"]);
    assert_eq!(fleet.converge(), 4);
    assert_eq!(fleet.node("late")["labels"]["tenant"], "acme");
    assert_eq!(server.standing()["policy"], "new.toml");
    echoes(late.address()).unwrap();
    let gone = Abilities { identity: Some("gone/node/ml-dsa-65.key"), ..Abilities::default() };
    assert!(fleet.visit(server.address(), "db", gone).is_err());
    assert!(
        each(&fleet.json("evidence")["report"]["exceptions"], "kind")
            .contains(&"restored".to_owned())
    );
}

#[test]
fn a_policy_applied_before_the_nodes_are_back_still_reaches_them() {
    let mut fleet = Fleet::new();
    let command = "serve --listen 0 --admin 0";
    let node = fleet.join("a", command);
    fleet.json("backup backup.db");
    ["hybrid", "compatible", "cnsa2"]
        .iter()
        .for_each(|policy| drop(fleet.json(&format!("apply {policy}"))));
    drop(node);
    fleet.kill_plane();
    fleet.restore_backup();
    fs::remove_file(fleet.sandbox.path(LAST_REVISION)).unwrap();
    fleet.start_plane();

    assert_says(&fleet.fails("apply hqc --timeout 300ms"), "a (offline)");
    let node = fleet.restart("a", command);
    assert_eq!(fleet.converge(), 5);
    assert_eq!(node.standing()["policy"], "hqc");
}

#[test]
fn a_database_opens_only_with_its_own_keys() {
    let (mut fleet, other) = (Fleet::new(), Fleet::new());
    fleet.kill_plane();
    let (keys, start) = (fleet.sandbox.path("home/control/keys"), "control serve --listen 0");
    let seal = fleet.sandbox.read("home/control/keys/seal.key");
    fleet
        .sandbox
        .write("home/control/keys/seal.key", other.sandbox.read("home/control/keys/seal.key"));
    fleet.sandbox.fails(start, 1, "aren't those of the database's fleet");
    fleet.sandbox.write("home/control/keys/seal.key", seal);

    fs::rename(&keys, fleet.sandbox.path("keys")).unwrap();
    fleet.sandbox.fails(start, 1, "is missing; copy control/keys");
    assert!(!keys.exists());
    fs::rename(fleet.sandbox.path("keys"), keys).unwrap();
    fleet.start_plane();
}
