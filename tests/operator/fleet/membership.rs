//! Renewal, expiry and removal.

use std::time::SystemTime;

use rustix::process::Signal;

use super::LAST_REVISION;
use super::channel::credential;
use crate::support::client::{Abilities, ping, read_until_reset, tcp};
use crate::support::{
    Fleet, Gateway, Load, Sandbox, assert_says, backend, each, echoes, eventually,
};

/// Gives once the certificate in this file has expired.
pub fn await_expiry(sandbox: &Sandbox, file: &str) {
    let end = credential(sandbox, file).not_after() + std::time::Duration::from_secs(1);
    std::thread::sleep(end.duration_since(SystemTime::now()).unwrap_or_default());
}

#[test]
fn certificates_are_renewed_with_new_keys_and_no_connection_fails() {
    let fleet = Fleet::with(Sandbox::new(), "--certificate-lifetime 8s");
    let pair = fleet.pair("db", "app");
    let first = credential(&fleet.sandbox, "app/node/ml-dsa-65.key");
    let (mut lasting, load) = (tcp(pair.client.address()), Load::on(&[pair.client.address()]));
    pair.client.wait_for("renewed its certificates");
    assert!(SystemTime::now() < first.not_after());
    // By now the first certificates have run out.
    pair.client.wait_for_nth(2, "renewed its certificates");
    load.go_on_for(10);
    load.finish();
    ping(&mut lasting).unwrap();
    assert_ne!(
        credential(&fleet.sandbox, "app/node/ml-dsa-65.key").key().public_key(),
        first.key().public_key()
    );
}

#[test]
fn a_node_that_expired_while_off_renews_within_the_grace_and_needs_an_invite_after() {
    let mut fleet = Fleet::with(Sandbox::new(), "--certificate-lifetime 5s");
    let command = format!("serve --listen 0 --public --to {}", backend::echo());
    drop((fleet.join("a", &command), fleet.join("b", &command)));
    await_expiry(&fleet.sandbox, "b/node/ml-dsa-65.key");

    fleet.kill_plane();
    let plane = fleet.sandbox.start(&format!("control serve --listen {}", fleet.address));
    let node = fleet.restart("a", &command);
    fleet.visit(node.address(), "a", Abilities::default()).unwrap();
    drop(plane);

    let _plane = fleet
        .sandbox
        .start(&format!("control serve --listen {} --expired-grace 1ms", fleet.address));
    fleet.sandbox.fails(&format!("{command} --home b"), 1, "invite it again");
    fleet.json("remove b");
    let node = fleet.join("b", &command);
    fleet.visit(node.address(), "b", Abilities::default()).unwrap();
}

#[test]
fn a_removed_node_is_revoked_everywhere_and_its_name_can_be_used_again() {
    let fleet = Fleet::new();
    let mut pair = fleet.pair("db", "app");
    fleet.sandbox.write("stolen.pem", fleet.sandbox.read("app/node/ml-dsa-65.key"));
    let thief = || {
        fleet.visit(
            pair.server.address(),
            "db",
            Abilities { identity: Some("stolen.pem"), ..Abilities::default() },
        )
    };
    let live = thief().unwrap();

    assert_eq!(fleet.json("remove app")["unconfirmed"].as_array().unwrap().len(), 0);
    assert!(thief().is_err());
    read_until_reset(live);
    pair.server.outcome("revoked");
    assert_eq!(pair.client.wait_for_exit(), 1);
    assert_says(&pair.client.log(), "app was removed from the fleet");
    fleet.sandbox.fails("serve --listen 0 --home app", 1, "app was removed from the fleet");
    assert_says(&fleet.fails("remove app"), "no node or invite is named app");

    let again = fleet.connect("app", &pair.server, "db");
    echoes(again.address()).unwrap();
    assert!(thief().is_err());
    assert_eq!(each(&fleet.json("history")["revisions"], "action"), ["remove", "create"]);
}

#[test]
fn clients_refuse_a_removed_server_and_a_node_that_was_away_is_named() {
    let fleet = Fleet::new();
    let pair = fleet.pair("db", "app");
    drop(fleet.serve("away", ""));
    eventually("it shows as offline", || fleet.node("away")["online"] == false);
    // Frozen, it doesn't hear of its removal. Thawed with no control plane, it would serve on.
    pair.server.signal(Signal::STOP);
    let removal = fleet.run("remove db");
    assert_says(&removal.stderr, "still trust it until they confirm: away");

    fleet.sandbox.write("stolen.pem", fleet.sandbox.read("db/node/ml-dsa-65.key"));
    let address = pair.server.address();
    drop(pair.server);
    let _thief = fleet.sandbox.start(&format!(
        "serve --home thief --listen {address} --cert stolen.pem --to {}",
        backend::echo()
    ));
    assert!(echoes(pair.client.address()).is_err());
    pair.client.outcome("revoked");
}

#[test]
fn a_removal_holds_at_a_node_that_has_to_refuse_its_revision() {
    let fleet = Fleet::new();
    let pair = fleet.pair("db", "app");
    for slot in ["db/node/revision.0", "db/node/revision.1"].map(|slot| fleet.sandbox.path(slot)) {
        std::fs::remove_file(&slot).and(std::fs::create_dir(slot)).unwrap();
    }
    let as_app = Abilities { identity: Some("app/node/ml-dsa-65.key"), ..Abilities::default() };
    let live = fleet.visit(pair.server.address(), "db", as_app).unwrap();
    assert_eq!(fleet.json("remove app --timeout 300ms")["unconfirmed"][0], "db");
    read_until_reset(live);
}

#[test]
fn a_removal_in_mid_rollout_waits_for_every_node_online_and_outlasts_a_restart() {
    let mut fleet = Fleet::new();
    drop((fleet.serve("away --label tier=gold", ""), fleet.serve("gone", "")));
    let unaffected = fleet.serve("slow", "");
    fleet.sandbox.write("brief.toml", "extends = 'post-quantum'\ndrain = '1s'");
    fleet.fails("apply brief.toml --label tier=gold --timeout 100ms");
    unaffected.signal(Signal::STOP);
    let mut removal = Gateway::spawn(fleet.sandbox.qshield("control remove gone --timeout 25s"));
    eventually("it is issued", || fleet.latest_revision() == 3);
    // This waits out the frozen node, so a command that didn't wait has named it by now.
    fleet.json("traffic");
    unaffected.signal(Signal::CONT);
    assert_eq!(removal.wait_for_exit(), 0);
    assert!(removal.log().ends_with("until they confirm: away"), "{}", removal.log());

    unaffected.signal(Signal::STOP);
    let mut removal = Gateway::spawn(fleet.sandbox.qshield("control remove away --timeout 25s"));
    eventually("the home has it", || fleet.sandbox.read(LAST_REVISION).contains("\"revision\":4"));
    fleet.json("nodes");
    fleet.kill_plane();
    fleet.start_plane();
    assert_eq!(removal.wait_for_exit(), 0);
    assert_says(&removal.log(), "until they confirm: slow");
}
