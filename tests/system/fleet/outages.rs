//! A fleet that loses a replica, its database for a while, or the database's latest rows.

use rustix::process::Signal;
use serde_json::json;

use crate::support::replicas::{Replicas, is_attached};
use crate::support::{Load, eventually};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn killing_a_replica_in_mid_rollout_fails_no_connection_and_loses_no_revision() {
    let mut replicas = Replicas::start();
    let (doomed, survivor) = (replicas.fleet.address, replicas.second_address);
    let pair = replicas.split_pair();
    let frozen = replicas.join_at(doomed, "frozen", "serve --public");
    let load = Load::on(&[pair.client.address(); 2]);
    load.go_on_for(10);

    assert!(replicas.fleet.stall(&frozen, "hqc").contains("frozen"));
    eventually("the pair has confirmed the first step", || {
        replicas.fleet.json("status")["confirmed"] == 2
    });
    assert!(is_attached(&pair.server, doomed));
    replicas.fleet.kill_plane();

    // Before and after the failover alike, the rollout stands where it stood.
    let assert_standing = || {
        let status = replicas.on_second("status");
        let found = json!([status["revision"], status["step"], status["confirmed"]]);
        assert_eq!(found, json!([2, "accept", 2]));
    };
    assert_standing();
    eventually("db fails over", || is_attached(&pair.server, survivor));
    assert_standing();
    load.go_on_for(10);

    frozen.signal(Signal::CONT);
    assert_eq!(replicas.fleet.converge(), 2);
    for node in [&pair.server, &pair.client, &frozen] {
        eventually("the node follows the survivor", || is_attached(node, survivor));
        assert_eq!(node.standing()["policy"], "hqc");
    }
    load.go_on_for(10);

    replicas.fleet.start_plane();
    let back = replicas.fleet.json("rollback");
    assert_eq!(json!([back["revision"], back["confirmed"]]), json!([3, 3]));
    load.go_on_for(10);
    load.finish();
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn replicas_and_traffic_outlast_a_restart_of_postgres() {
    let mut replicas = Replicas::start();
    let pair = replicas.split_pair();
    let frozen = replicas.join_at(replicas.second_address, "frozen", "serve --public");
    let load = Load::on(&[pair.client.address()]);
    replicas.fleet.stall(&frozen, "hqc");

    // Its confirmation comes while there is nowhere to write it.
    replicas.postgres.stop();
    frozen.signal(Signal::CONT);
    frozen.wait_for("on revision 2 (accept)");
    load.go_on_for(50);
    assert_eq!(pair.server.standing()["step"], "accept");

    replicas.postgres.start_again();
    assert_eq!(replicas.fleet.converge(), 2);
    assert_eq!(replicas.on_second("apply cnsa2")["confirmed"], 3);
    assert_eq!(pair.server.standing()["policy"], "cnsa2");
    load.go_on_for(10);
    load.finish();
    replicas.assert_password_is_unlogged();
}

/// `meanwhile` runs while the replicas are down.
fn restore_takes_nothing_back(meanwhile: impl FnOnce(&Replicas)) {
    let mut replicas = Replicas::start();
    let pair = replicas.split_pair();
    let mut retired = replicas.fleet.serve("retired", "--public");
    let dump = replicas.postgres.dump();

    replicas.fleet.json("apply hqc");
    replicas.fleet.json("apply cnsa2");
    // It never hears of its removal, so only the control plane can keep it out.
    retired.kill();
    replicas.fleet.json("remove retired");
    let highest = replicas.fleet.converge();

    let load = Load::on(&[pair.client.address()]);
    replicas.fleet.kill_plane();
    replicas.second.kill();
    replicas.postgres.restore(&dump);
    meanwhile(&replicas);
    replicas.fleet.start_plane();
    replicas.start_second();

    let fleet = &replicas.fleet;
    eventually("the lost revision is taken up", || {
        fleet.json("status")["revision"].as_u64().unwrap() > highest
    });
    let recovered = fleet.converge();
    assert_eq!(fleet.json("history")["revisions"][0]["action"], "recover");
    for node in [&pair.server, &pair.client] {
        let standing = node.standing();
        assert_eq!(json!([standing["revision"], standing["policy"]]), json!([recovered, "cnsa2"]));
    }
    assert!(fleet.node("retired").is_null());
    let back = "serve --listen 0 --public --home retired";
    fleet.sandbox.fails(back, 1, "was removed from the fleet");
    assert!(fleet.node("retired").is_null());
    assert_eq!(fleet.json("status")["policy"], "cnsa2 for the fleet");

    assert!(replicas.on_second("apply post-quantum")["revision"].as_u64().unwrap() > recovered);
    load.go_on_for(10);
    load.finish();
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn restoring_an_old_dump_takes_back_no_policy_removal_or_revision_number() {
    restore_takes_nothing_back(|_| {});
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_nodes_make_up_for_an_old_dump_when_the_replicas_have_forgotten_too() {
    restore_takes_nothing_back(|replicas| {
        for home in ["home", "second"] {
            let last = replicas.fleet.sandbox.path(&format!("{home}/control/last-revision.json"));
            std::fs::remove_file(last).unwrap();
        }
    });
}
