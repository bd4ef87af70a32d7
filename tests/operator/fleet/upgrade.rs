//! Upgrades of a fleet's nodes and replicas.

use rustix::process::Signal;
use rustls::crypto::aws_lc_rs::kx_group::X25519;
use serde_json::json;

use super::NODE_CA;
use crate::support::client::{Abilities, Client, ping, read_until_reset, tcp};
use crate::support::{Fleet, Gateway, Load, Pair, Sandbox, backend, each, echoes, eventually};

const ATTACHED: &str = "following the control plane";

fn open(client: &Gateway) -> std::net::TcpStream {
    let mut stream = tcp(client.address());
    ping(&mut stream).unwrap();
    stream
}

/// Waits until the new process is attached too.
fn upgrade(node: &Gateway) {
    let attachments = node.log().matches(ATTACHED).count();
    node.upgrade();
    node.wait_for_nth(attachments, ATTACHED);
}

#[test]
fn rollouts_and_upgrades_at_once_fail_no_connection_and_leave_no_gap() {
    let fleet = Fleet::new();
    let Pair { server, client } = fleet.pair("db", "web");
    let load = Load::on(&[client.address(); 2]);
    std::thread::scope(|scope| {
        let apply = || {
            ["hqc", "cnsa2", "post-quantum"].map(|policy| fleet.json(&format!("apply {policy}")))
        };
        let rollouts = scope.spawn(apply);
        while !rollouts.is_finished() {
            [&server, &client].into_iter().for_each(upgrade);
            load.go_on_for(5);
        }
    });
    println!("{} connections", load.finish());
    fleet.converge();

    let report = fleet.json("evidence")["report"].take();
    assert_eq!((&report["gaps"]["count"], &report["exceptions"]), (&json!(0), &json!([])));
    assert!(!each(&report["audit"]["entries"], "action").contains(&"conflict".to_owned()));
    fleet.sandbox.fails("serve --listen 0 --home db", 1, "another process is this home's node");
}

#[test]
fn a_step_is_confirmed_only_when_the_old_processes_enforce_it() {
    let fleet = Fleet::new();
    let web = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    fleet.json("apply compatible");
    let generation = |()| {
        let classical = Abilities { groups: &[X25519], ..Abilities::default() };
        let stream = fleet.visit(web.address(), "web", classical).unwrap();
        upgrade(&web);
        stream
    };
    let streams = [(); 2].map(generation);
    web.signal(Signal::STOP);
    fleet.fails("apply hybrid --now --timeout 1s");
    web.signal(Signal::CONT);
    fleet.converge();
    streams.into_iter().for_each(|stream| drop(read_until_reset(stream)));
}

#[test]
fn a_removed_node_stops_with_its_old_processes() {
    let fleet = Fleet::new();
    let mut web = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    let stream = fleet.visit(web.address(), "web", Abilities::default()).unwrap();
    upgrade(&web);
    fleet.json("remove web");
    read_until_reset(stream);
    assert_eq!(web.wait_for_exit(), 1);
    web.wait_for("the newest process failed: web was removed from the fleet");
}

#[test]
fn a_replica_keeps_its_instance_without_its_token_and_leaves_only_when_it_stops() {
    let fleet = Fleet::with(Sandbox::new(), "--replica-certificate-lifetime 6s");
    let server = fleet.serve("db", &format!("--link --allow web --to {}", backend::echo()));
    fleet.sandbox.write("token", fleet.invite("web --replicas --max-uses 1"));
    let to = format!("--link --to {} --server-name db", server.address());
    let mut replica =
        fleet.sandbox.start(&format!("connect --listen 0 --admin 0 {to} --join-file token"));
    replica.wait_for(ATTACHED);
    let (name, mut stream) = (replica.listed_name(), open(&replica));
    std::fs::remove_file(fleet.sandbox.path("token")).unwrap();
    upgrade(&replica);
    upgrade(&replica);

    // The first process re-keys its link with the certificates that the third one gets.
    let renewals = || {
        let log = replica.log();
        log.lines()
            .filter(|line| {
                line.contains("\"link\":1,") && line.contains("\"cause\":\"certificate\"")
            })
            .count()
    };
    let before = renewals();
    eventually("its first certificates have expired", || renewals() >= before + 3);
    ping(&mut stream).unwrap();
    echoes(replica.address()).unwrap();
    assert_eq!(fleet.names(), ["db", &name]);
    assert!(!fleet.plane.log().contains("has left"));

    drop(stream);
    replica.signal(Signal::TERM);
    assert_eq!(replica.wait_for_exit(), 0);
    fleet.plane.wait_for(&format!("{name} has left"));
}

#[test]
fn with_no_control_plane_an_upgrade_works_and_loses_no_report() {
    let mut fleet = Fleet::new();
    let Pair { server, client } = fleet.pair("db", "web");
    fleet.kill_plane();
    let mut stream = open(&client);
    for node in [&server, &client] {
        node.upgrade();
        echoes(client.address()).unwrap();
    }
    ping(&mut stream).unwrap();

    fleet.start_plane();
    fleet.converge();
    assert_eq!(each(&fleet.json("traffic")["services"], "connections"), ["3"]);
}

#[test]
fn a_handshake_that_an_old_process_completes_is_reported() {
    let fleet = Fleet::new();
    let web = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    fleet.json("apply compatible");
    let socket = tcp(web.address());
    web.wait_for_metric("qshield_connections_live", "", 1);
    upgrade(&web);
    let classical = Abilities { groups: &[X25519], ca: NODE_CA, ..Abilities::default() };
    ping(&mut Client::new(&fleet.sandbox, classical).handshake(socket, "web").unwrap()).unwrap();
    web.wait_for_metric("qshield_old_processes", "", 0);

    assert_eq!(each(&fleet.json("traffic")["services"], "connections"), ["1"]);
    let report = fleet.json("evidence")["report"].take();
    assert_eq!(each(&report["classical_peers"]["busiest"], "key_exchange"), ["X25519"]);
}

#[test]
fn after_a_failed_upgrade_the_old_process_follows_its_fleet_again() {
    let fleet = Fleet::new();
    let config = format!("[[serve]]\nlisten = 0\nallow = 'web'\nto = '{}'\n", backend::echo());
    fleet.sandbox.write("q.toml", &config);
    let server = fleet.join("db", "run q.toml");
    let client = fleet.connect("web", &server, "db");
    let mut stream = open(&client);

    // The new process finds this out only when it has the node's state.
    fleet.sandbox.write("q.toml", format!("{config}client_ca = 'absent.crt'"));
    server.fail_to_upgrade();
    server.wait_for_nth(1, ATTACHED);
    ping(&mut stream).unwrap();
    client.signal(Signal::STOP);
    fleet.json("remove web");
    server.outcome("revoked");
}
