//! What `apply` and `rollback` refuse, what they name, and how far back a rollback goes.

use rustls::crypto::aws_lc_rs::kx_group::X25519;
use serde_json::json;

use super::api::call;
use crate::support::client::Abilities;
use crate::support::http::bearer;
use crate::support::{Fleet, Gateway, assert_says, backend, each, echoes};

/// A node under `compatible` for its label, which a classical client has just used.
fn with_classical_client() -> (Fleet, Gateway) {
    let fleet = Fleet::new();
    let web = fleet.serve("web --label tier=edge", &format!("--public --to {}", backend::echo()));
    fleet.json("apply compatible --label tier=edge");
    assert!(admits_classical(&fleet, &web));
    (fleet, web)
}

fn admits_classical(fleet: &Fleet, web: &Gateway) -> bool {
    let classical = Abilities { groups: &[X25519], ..Abilities::default() };
    fleet.visit(web.address(), "web", classical).is_ok()
}

#[test]
fn a_change_that_cuts_off_a_known_client_stops_with_the_list() {
    let (fleet, web) = with_classical_client();
    for command in
        ["apply hybrid", "apply hybrid --force", "apply hybrid --label tier=edge", "rollback"]
    {
        let stopped = fleet.run(command);
        assert_eq!(stopped.code, 1, "{stopped:?}");
        assert_says(&stopped.stderr, "would cut off 127.0.0.1 at web");
        assert_says(&stopped.stdout, "Clients that would be cut off:");
        assert_says(&stopped.stdout, "label rule that would end: compatible for tier=edge");
    }
    let listed = fleet.run("apply hybrid --format json").json();
    assert_eq!(each(&listed["clients"], "groups"), ["[\"X25519\"]"]);
    assert!(fleet.latest_revision() == 2 && admits_classical(&fleet, &web));

    assert_eq!(fleet.json("apply hybrid --keep-label-rules")["ended_label_rules"], json!([]));
    for flag in ["--cut-off", "--now"] {
        assert!(admits_classical(&fleet, &web));
        let done = fleet.run(&format!("apply hybrid {flag}"));
        assert_eq!(done.code, 0, "{done:?}");
        assert_says(&done.stderr, "ended the label rule compatible for tier=edge");
        assert!(!admits_classical(&fleet, &web));
        fleet.json("rollback");
    }
}

#[test]
fn the_api_stops_too_and_names_the_label_rules_that_end() {
    let (fleet, _web) = with_classical_client();
    let token = bearer(&fleet.grant("ops --role administrator"));
    let ended = json!([{ "labels": { "tier": "edge" }, "policy": "compatible" }]);
    for (route, body) in
        [("POST /v1/apply", json!({ "policy": "hybrid" })), ("POST /v1/rollback", json!({}))]
    {
        let answer = call(&fleet, route, &token, &body);
        assert_eq!((answer.code, &answer.json()["ended_label_rules"]), (409, &ended));
        assert_eq!(each(&answer.json()["clients"], "node"), ["web"]);
    }
    assert_eq!(fleet.latest_revision(), 2);
    let answer =
        call(&fleet, "POST /v1/apply", &token, &json!({ "policy": "hybrid", "cut_off": true }));
    assert_eq!((answer.code, &answer.json()["ended_label_rules"]), (200, &ended));
}

#[test]
fn an_outside_server_stops_it_and_another_node_does_not() {
    let fleet = Fleet::new();
    fleet.sandbox.write("old.toml", "extends = 'compatible'\nkey_exchange = ['X25519']");
    fleet.json("apply old.toml");
    let pair = fleet.pair("db", "app");
    echoes(pair.client.address()).unwrap();
    fleet.json("apply hybrid");

    let outside = fleet.sandbox.serve_echo("--home outside");
    let dial =
        format!("connect --listen 0 --to {} --ca outside/local-ca/ca.crt", outside.address());
    let out = fleet.join("out", &dial);
    echoes(out.address()).unwrap();
    assert_says(&fleet.fails("apply hqc"), &format!("cut off {} at out", outside.address()));
}

#[test]
fn each_rollback_goes_further_back() {
    let fleet = Fleet::new();
    let back = |flags: &str| {
        let policy = fleet.json(&format!("rollback {flags}"))["policy"].take();
        policy.as_str().unwrap().replace(" for the fleet", "")
    };
    for policy in ["hybrid", "cnsa2", "hqc"] {
        fleet.json(&format!("apply {policy}"));
    }
    assert_eq!(back(""), "cnsa2");
    fleet.json("apply compatible");
    assert_eq!([back(""), back(""), back("")], ["cnsa2", "hybrid", "post-quantum"]);
    assert_says(&fleet.fails("rollback"), "no earlier policy");
    assert_eq!([back("--to 3"), back("")], ["cnsa2", "hybrid"]);
}

#[test]
fn repeating_a_rollback_that_waits_for_a_node_goes_no_further_back() {
    let fleet = Fleet::new();
    fleet.json("apply hybrid");
    fleet.json("apply cnsa2");
    drop(fleet.serve("away", ""));
    assert_says(&fleet.fails("rollback --timeout 100ms"), "rollback --to 2 --force");
    let forced = fleet.json("rollback --force --timeout 25s");
    assert_eq!(json!([forced["revision"], forced["policy"]]), json!([4, "hybrid for the fleet"]));
}

#[test]
fn a_classical_client_from_last_month_stops_a_change() {
    let (fleet, web) = with_classical_client();
    fleet.json("preview hybrid");
    fleet.sql("UPDATE sightings SET last_seen = last_seen - 34 * 86400000");
    // Another client at the same address doesn't hide it.
    fleet.visit(web.address(), "web", Abilities::default()).unwrap();
    assert_says(&fleet.fails("apply hybrid"), "would cut off 127.0.0.1 at web");

    fleet.sql("UPDATE sightings SET last_seen = last_seen - 2 * 86400000; UPDATE nodes SET overflowed_at = seen_at");
    let done = fleet.run("apply hybrid");
    assert_eq!(done.code, 0, "{done:?}");
    assert_says(&done.stderr, "these nodes saw more clients than are kept: web");
}

#[test]
fn a_command_waits_for_a_control_plane_that_is_starting() {
    let mut fleet = Fleet::new();
    fleet.kill_plane();
    let mut command = fleet.sandbox.qshield("control nodes").spawn().unwrap();
    fleet.start_plane();
    assert!(command.wait().unwrap().success());
}
