//! Links between a fleet's nodes.

use rustix::process::Signal;

use crate::support::client::{ping, read_until_reset, tcp};
use crate::support::http::{ask, bearer};
use crate::support::qkd::Simulator;
use crate::support::{Fleet, Load, Pair, assert_says, backend, each, echoes, eventually};

pub fn linked(fleet: &Fleet, serving: &str, dialling: &str) -> Pair {
    let server = fleet.serve("db", &format!("--link --to {} {serving}", backend::echo()));
    let to = format!("--to {} --server-name db", server.address());
    let client = fleet.join("app", &format!("connect --listen 0 --admin 0 --link {to} {dialling}"));
    Pair { server, client }
}

#[test]
fn a_rollout_moves_live_streams_and_fails_no_connection() {
    let fleet = Fleet::new();
    let Pair { server, client } = linked(&fleet, "--allow app", "");
    let (mut lasting, load) = (tcp(client.address()), Load::on(&[client.address(); 2]));
    ping(&mut lasting).unwrap();
    for (policy, session) in [
        ("hqc", "group=\"X25519HQC3\",signature=\"ML-DSA-65\""),
        ("cnsa2", "MLKEM1024\",signature=\"ML-DSA-87\""),
        ("lattice-free", "group=\"X25519HQC3\",signature=\"SLH-DSA"),
        ("post-quantum", "group=\"X25519MLKEM768\",signature=\"ML-DSA-65\""),
    ] {
        fleet.json(&format!("apply {policy}"));
        load.go_on_for(20);
        for end in [&server, &client] {
            eventually(session, || end.metric("qshield_link_rekeys", session) > 0);
        }
        ping(&mut lasting).unwrap();
    }
    let count = load.finish();
    for end in [&server, &client] {
        assert_eq!(
            end.log().matches("\"event\":\"link\",").count(),
            1 + end.log().matches("\"rekeyed\"").count()
        );
    }
    fleet.collect_reports();
    assert!(fleet.json("traffic")["services"][0]["connections"].as_u64() > Some(count as u64));
}

#[test]
fn now_and_a_removal_cut_a_links_streams_at_once() {
    let fleet = Fleet::new();
    let Pair { server, client } = linked(&fleet, "--public", "");
    let open = || {
        eventually("a link is up", || echoes(client.address()).is_ok());
        let mut stream = tcp(client.address());
        ping(&mut stream).map(|()| stream).unwrap()
    };
    let stream = open();
    fleet.json("apply hqc --now");
    read_until_reset(stream);

    // Frozen, since a removed node would close the link by itself.
    let stream = open();
    client.signal(Signal::STOP);
    fleet.json("remove app");
    // The stream's own line has this outcome too, and may come first.
    server.wait_for(r#""change":"closed","cause":null,"outcome":"revoked""#);
    client.signal(Signal::CONT);
    read_until_reset(stream);
}

#[test]
fn running_dry_shows_in_the_alerts_the_dashboard_and_the_evidence() {
    let fleet = Fleet::new();
    let keys = Simulator::start(&fleet.sandbox, ["app", "db"], "--stock 1 --rate 0");
    let [serving, dialling] =
        [&keys.b, &keys.a].map(|site| format!("{} --qkd-mode preferred", site.flags()));
    let Pair { client, server: _server } =
        linked(&fleet, &format!("--allow app {serving}"), &dialling);
    echoes(client.address()).unwrap();
    assert_eq!(fleet.json("evidence --out e.json")["report"]["exceptions"], serde_json::json!([]));

    fleet.json("apply hqc");
    echoes(client.address()).unwrap();
    fleet.collect_reports();
    let report = fleet.json("evidence --out e2.json")["report"].take();
    let expected = "a link at app could get no QKD key";
    assert_says(&report["exceptions"].to_string(), expected);
    assert!(each(&report["traffic"]["services"], "qkd_failures").iter().all(|count| count != "0"));
    assert_says(&fleet.run("status").stdout, expected);

    let token = bearer(&fleet.grant("auditor"));
    assert_says(&ask(&mut fleet.api(), "GET /alerts", &token).unwrap().body, expected);
}
