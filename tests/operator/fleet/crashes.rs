//! kill -9, at the worst times.

use rustix::process::Signal;

use crate::support::{Fleet, Gateway, Load, assert_says, backend, echoes, eventually};

#[test]
fn a_rollout_survives_the_control_planes_death_midway() {
    let mut fleet = Fleet::new();
    let (pair, slow) = (fleet.pair("db", "app"), fleet.serve("slow", ""));
    let load = Load::on(&[pair.client.address()]);
    slow.signal(Signal::STOP);
    let mut apply = Gateway::spawn(fleet.sandbox.qshield("control apply cnsa2 --timeout 25s"));
    eventually("the others have confirmed", || {
        fleet.node("db")["revision"] == 2 && fleet.node("app")["revision"] == 2
    });

    fleet.kill_plane();
    assert_says(
        &pair.server.wait_for("no control plane"),
        "revision 2 stays, and the certificate lasts until",
    );
    assert_eq!(pair.server.metric("qshield_control_connected", ""), 0);
    load.go_on_for(20);
    fleet.start_plane();
    slow.signal(Signal::CONT);
    assert_eq!(apply.wait_for_exit(), 0);
    assert_eq!(fleet.converge(), 2);
    load.go_on_for(20);
    load.finish();
    assert_eq!(pair.client.standing()["policy"], "cnsa2");
}

#[test]
fn a_node_killed_midway_restarts_on_the_step_that_it_confirmed() {
    let mut fleet = Fleet::new();
    let (pair, slow) = (fleet.pair("db", "app"), fleet.serve("slow", ""));
    let command = format!("serve --listen 0 --admin 0 --public --to {}", backend::echo());
    let mut victim = fleet.join("victim", &command);
    let load = Load::on(&[pair.client.address()]);
    fleet.stall(&slow, "hqc");
    eventually("it has confirmed", || fleet.node("victim")["revision"] == 2);
    victim.kill();
    fleet.kill_plane();

    let victim = fleet.sandbox.start(&format!("{command} --home victim"));
    victim.wait_for("on revision 2 (accept), policy hqc or post-quantum");
    fleet.start_plane();
    slow.signal(Signal::CONT);
    assert_eq!(fleet.converge(), 2);
    load.finish();
    assert_eq!(victim.standing()["policy"], "hqc");
}

#[test]
fn nodes_restart_and_work_while_the_control_plane_is_away() {
    let mut fleet = Fleet::new();
    drop(fleet.pair("db", "app"));
    let serve = format!("serve --listen 0 --admin 0 --allow app --to {}", backend::echo());
    let server = fleet.restart("db", &serve);
    let connect = format!("connect --listen 0 --server-name db --to {}", server.address());
    let client = fleet.restart("app", &connect);
    fleet.json("apply cnsa2");
    fleet.kill_plane();
    drop(client);

    let client = fleet.sandbox.start(&format!("{connect} --home app"));
    echoes(client.address()).unwrap();
    assert_eq!(server.access(0)["group"], "MLKEM1024");
    assert_says(&client.wait_for("no control plane"), "6days 23h");
    assert!(server.standing()["control_plane"].is_null());
    assert_says(&fleet.fails("nodes"), "is `qshield control serve` running?");

    // What it saw meanwhile isn't lost.
    fleet.start_plane();
    fleet.converge();
    assert_eq!(fleet.json("traffic")["services"][0]["connections"], 1);
}

#[test]
fn a_damaged_database_is_named_with_what_to_do() {
    let mut fleet = Fleet::new();
    fleet.json("backup backup.db");
    fleet.kill_plane();
    fleet.restore_backup();
    let whole = fleet.sandbox.bytes(super::DATABASE);
    let overwritten = [&whole[..4096], &vec![0xa5; whole.len() - 4096]].concat();
    for damaged in [b"not a database, but long enough to have a header".repeat(4), overwritten] {
        fleet.sandbox.write(super::DATABASE, damaged);
        let said =
            fleet.sandbox.fails("control serve --listen 0", 1, "control.db is damaged").stderr;
        assert_says(&said, "restore a backup");
    }
}
