//! What the first release stored, on today's clock. `tests/system/fleet/stored.rs` checks what expires.

use crate::support::{Fleet, Sandbox, assert_says, backend, stored_fleet};

#[test]
fn the_keys_and_the_database_open_and_take_new_revisions() {
    let sandbox = Sandbox::new();
    stored_fleet::copy_home(&sandbox);
    let mut fleet = Fleet::with(sandbox, "");
    stored_fleet::assert_has_what_lasts(&fleet);
    fleet.kill_plane();
    fleet.start_plane();
    stored_fleet::assert_has_what_lasts(&fleet);
    assert_eq!(fleet.sql("SELECT COUNT(*) FROM grants WHERE name = 'auditor'"), [1]);

    // Revision 5 undid `cnsa2`, so the next rollback undoes the label's rule.
    fleet.json("remove web");
    assert_eq!(fleet.json("rollback")["policy"], "post-quantum for the fleet");
    assert_eq!(fleet.serve("new", "--public").standing()["revision"], 7);
}

#[test]
fn evidence_verifies() {
    let sandbox = Sandbox::new();
    sandbox.copy_stored("v1/fleet/evidence.json", "evidence.json");
    sandbox.copy_stored("v1/fleet/control/keys/revision.pub", "revision.pub");
    let checked = sandbox.json("control evidence --verify evidence.json --key revision.pub");
    stored_fleet::assert_has_its_audit_log(&checked["report"]);
    stored_fleet::assert_has_its_traffic(&checked["report"]);
}

#[test]
fn a_nodes_revisions_open_and_one_alone_is_not_trusted() {
    let (sandbox, (_port, nowhere)) = (Sandbox::new(), backend::dead());
    sandbox.write("q.toml", "[intercept]\norders = true");
    let print = "intercept print q.toml --home web";
    for slot in ["web/node/revision.0", "web/node/revision.1"] {
        stored_fleet::copy_node(&sandbox, nowhere);
        assert_says(&sandbox.ok(print), "table inet qshield");
        // That release wrote them in turn, so the one that is left may be a step behind.
        sandbox.write(slot, &sandbox.read(slot)[..4096]);
        sandbox.fails(print, 1, "the stored revision in web/node is damaged");
    }
}
