//! A database that goes silent or fails over, and one behind PgBouncer.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use crate::peers::postgres::Postgres;
use crate::support::replicas::{Replicas, is_attached};
use crate::support::{Load, Pair, backend, echoes, eventually};

/// A relay that swallows everything once `is_silent` is set, and keeps its connections open.
fn silenceable(server: SocketAddr, is_silent: Arc<AtomicBool>) -> SocketAddr {
    backend::with(move |client| {
        let server = TcpStream::connect(server).unwrap();
        let pass = |mut from: &TcpStream, mut to: &TcpStream| {
            let (mut buffer, _) = ([0; 16_384], to.set_nodelay(true));
            while let Ok(length @ 1..) = from.read(&mut buffer) {
                if !is_silent.load(Ordering::SeqCst) {
                    let _ = to.write_all(&buffer[..length]);
                }
            }
            if !is_silent.load(Ordering::SeqCst) {
                let _ = to.shutdown(Shutdown::Both);
            }
        };
        std::thread::scope(|scope| {
            scope.spawn(|| pass(&client, &server));
            pass(&server, &client);
        });
    })
}

/// Through the second replica, with traffic running.
fn assert_a_rollout_and_a_removal_reach_every_node(replicas: &Replicas, pair: &mut Pair) {
    let load = Load::on(&[pair.client.address()]);
    eventually("a command works", || replicas.fleet.run("status --home second").code == 0);
    assert_eq!(replicas.on_second("apply cnsa2 --timeout 30s")["confirmed"], 2);
    assert!([&pair.server, &pair.client].iter().all(|node| node.standing()["policy"] == "cnsa2"));
    load.go_on_for(10);
    load.finish();
    assert_eq!(replicas.on_second("remove app")["unconfirmed"], serde_json::json!([]));
    assert_eq!(pair.client.wait_for_exit(), 1);
    replicas.assert_password_is_unlogged();
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_replica_whose_database_goes_silent_sends_its_nodes_and_commands_elsewhere() {
    let (postgres, is_silent) = (Postgres::start("off"), Arc::<AtomicBool>::default());
    let (direct, relay) = (postgres.url(), silenceable(postgres.address, is_silent.clone()));
    let relayed = direct.replace(&postgres.address.to_string(), &relay.to_string());
    let replicas = Replicas::with_urls(postgres, &relayed, &direct);
    let mut pair = replicas.split_pair();
    is_silent.store(true, Ordering::SeqCst);
    assert_a_rollout_and_a_removal_reach_every_node(&replicas, &mut pair);
    assert!(is_attached(&pair.server, replicas.second_address));
    replicas.fleet.plane.wait_for("sending nodes and commands to other replicas");
    assert_eq!(replicas.fleet.json("status")["revision"], 3);

    is_silent.store(false, Ordering::SeqCst);
    replicas.fleet.plane.wait_for("taking nodes and commands again");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn both_replicas_follow_a_failover_to_the_standby() {
    let primary = Postgres::start("off");
    let mut standby = primary.standby();
    // The standby is first, so it must be passed over while it is read-only.
    let url = standby.url().replace(
        "/postgres",
        &format!(",{}/postgres?target_session_attrs=read-write", primary.address),
    );
    let mut replicas = Replicas::with_urls(primary, &url, &url);
    let mut pair = replicas.split_pair();
    replicas.fleet.json("apply hqc");
    replicas.postgres.crash();
    standby.promote();
    assert_a_rollout_and_a_removal_reach_every_node(&replicas, &mut pair);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn replicas_work_behind_pgbouncer() {
    for mode in ["session", "transaction"] {
        let postgres = Postgres::start("off");
        let (_pgbouncer, url) = postgres.behind_pgbouncer(mode);
        let replicas = Replicas::with_urls(postgres, &url, &url);
        let mut pair = replicas.split_pair();
        echoes(pair.client.address()).unwrap();
        assert_a_rollout_and_a_removal_reach_every_node(&replicas, &mut pair);
        replicas.fleet.json("evidence");
        replicas.assert_logs_lack("ERROR");
    }
}
