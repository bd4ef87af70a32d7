//! One past each of the control plane's limits. Long lists are put straight into its database.

mod connections;
mod history;
mod membership;
mod pages;

use std::io::Read;

use qshield_findings::Finding;
use rustix::process::Signal;
use serde_json::{Value, json};

use crate::fleet::api::{begin, call};
use crate::fleet::channel::Channel;
use crate::fleet::keys::stolen::attach;
use crate::support::client::tcp;
use crate::support::http::{Answer, bearer, read_answer};
use crate::support::{Fleet, Sandbox, assert_says, each, eventually, items};

/// A control plane, and an administrator's token for it.
struct Administered {
    fleet: Fleet,
    token: String,
}

impl Administered {
    fn new(sandbox: Sandbox) -> Self {
        let fleet = Fleet::with(sandbox, "");
        Self { token: bearer(&fleet.grant("ops --role administrator")), fleet }
    }

    fn call(&self, asked: &str, body: &Value) -> Answer {
        call(&self.fleet, asked, &self.token, body)
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        let answer = self.call(&format!("GET {path}"), &json!({}));
        assert_eq!(answer.code, 200, "{answer:?}");
        answer.json()
    }

    #[track_caller]
    fn refuses(&self, asked: &str, body: &Value, code: u16, why: &str) {
        let answer = self.call(asked, body);
        assert_eq!(answer.code, code, "{asked}: {answer:?}");
        assert_says(answer.json()["error"].as_str().unwrap_or(&answer.head), why);
    }

    /// `insert` selects from `numbers`, whose `n` goes from 1 to `count`.
    fn insert(&self, count: usize, insert: &str) {
        let numbers =
            format!("numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers LIMIT {count})");
        self.fleet.sql(format!("WITH RECURSIVE {numbers} {insert}").leak());
    }

    /// The channel of a node that has been enrolled.
    fn attached(&self, node: &str) -> Channel {
        let mut channel = Channel::to(&self.fleet, Some(&format!("{node}/node/ml-dsa-65.key")));
        channel.send(&attach(&self.fleet, node, &Value::Null));
        channel.receive_a("ping");
        channel
    }
}

const NOW: &str = "unixepoch() * 1000";

fn sighting(peer: &str) -> Value {
    let negotiated = json!({
        "group": "X25519", "signature": "RSA", "safe_key_exchange": false, "safe_authentication": false, "downgrade": true,
    });
    json!({ "listener": "l", "peer": peer, "chain": [], "negotiated": negotiated })
}

fn report(sightings: Vec<Value>) -> Value {
    let sightings = Vec::from_iter(sightings.into_iter().map(|one| json!([one, 1])));
    json!({ "report": {
        "run": 1, "sequence": 1, "revision": 1, "length_ms": 0, "age_ms": 0, "uses": [], "sightings": sightings,
        "unlisted": 0, "trouble": { "retransmissions": 0, "stalls": 0 },
    } })
}

/// They share a control plane and two nodes, which take seconds to make.
#[test]
fn each_limit_holds_one_past_it() {
    let plane = Administered::new(Sandbox::new());
    ["a", "db"].iter().for_each(|node| drop(plane.fleet.serve(node, "")));
    a_request_one_past_a_limit_is_told_the_limit(&plane);
    a_node_one_past_a_limit_loses_its_channel(&plane);
    an_answer_has_250_000_kinds_of_traffic(&plane);
    evidence_lists_1000_peers_and_10_000_gaps_and_a_node_keeps_4096_clients(&plane);
    eight_rollouts_may_be_unfinished(&plane);
    of_2000_findings_a_fleet_orders_500_flows_each_from_16_addresses(&plane);
    a_rollout_names_1000_of_the_nodes_that_it_waits_for(&plane);
    the_inventory_holds_200_000_findings(&plane);
    nodes_are_told_of_16_addresses(&plane);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_peer_has_3_seconds_to_report_15_to_begin_and_35_of_silence() {
    let plane = Administered::new(Sandbox::with_own_clock());
    let fleet = &plane.fleet;
    drop(fleet.serve("a", ""));
    let (_no_hello, _no_request) = (tcp(fleet.address), Channel::to(fleet, None));
    let mut node = plane.attached("a");
    std::thread::scope(|scope| {
        let traffic = scope.spawn(|| plane.get("/v1/traffic"));
        while !node.receive().to_string().contains("collect") {}
        // By this answer it has begun to wait.
        plane.get("/v1/nodes");
        fleet.sandbox.set_clock("+3");
        assert_eq!(traffic.join().unwrap()["silent_nodes"], json!(["a"]));
    });
    fleet.sandbox.set_clock("+15");
    fleet.plane.wait_for("it didn't finish the handshake within 15 seconds");
    fleet.plane.wait_for("it sent no request within 15 seconds");
    node.receive_a("ping");
    fleet.sandbox.set_clock("+35");
    fleet.plane.wait_for("a has been silent for 35 seconds");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_requests_body_has_30_seconds() {
    let plane = Administered::new(Sandbox::with_own_clock());
    let headers = format!("{}Expect: 100-continue\r\n", plane.token);
    let mut stream = begin(&plane.fleet, "POST /v1/preview", &headers, 1);
    stream.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    plane.fleet.sandbox.set_clock("+30");
    assert_eq!(read_answer(&mut stream).unwrap().code, 408);
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_node_leaves_a_control_plane_that_is_silent_for_35_seconds() {
    let fleet = Fleet::with(Sandbox::with_own_clock(), "");
    let node = fleet.serve("a", "");
    fleet.plane.signal(Signal::STOP);
    // It has read whatever was on its way by the time that it answers.
    node.standing();
    fleet.sandbox.set_clock("+35");
    node.standing();
    node.wait_for("it has been silent for 35 seconds");
}

fn a_request_one_past_a_limit_is_told_the_limit(plane: &Administered) {
    let words = |count| Vec::from_iter((0..count).map(|number| format!("a{number}")));
    let invite = |labels, expires: &str| {
        let labels = Value::from_iter(words(labels).into_iter().map(|key| (key, "a")));
        json!({ "name": "new", "labels": labels, "expires": expires })
    };
    let reader = |expires: &str| json!({ "name": "a", "role": "read-only", "expires": expires });
    let finding = |bytes: usize| {
        let mut finding = json!(Finding::default());
        finding["server"] = "a".repeat(bytes - finding.to_string().len()).into();
        json!({ "findings": [finding] })
    };
    let body = |bytes: usize| json!({ "policy": "a".repeat(bytes - r#"{"policy":""}"#.len()) });
    for (asked, body, code, why) in [
        ("POST /v1/invites", invite(33, "30d"), 400, "at most 32 labels"),
        ("POST /v1/invites", invite(32, "30d 1s"), 409, "at most 30 days"),
        ("POST /v1/grants", reader("366d 1s"), 400, "at most 366 days"),
        ("POST /v1/remove", json!({ "names": words(1001) }), 400, "1 to 1000 names"),
        ("POST /v1/protect", json!({ "ids": words(501) }), 400, "1 to 500 ids"),
        ("POST /v1/unprotect", json!({ "ids": words(501) }), 400, "1 to 500 ids"),
        ("GET /v1/history?limit=201", json!({}), 400, "1 to 200"),
        ("POST /v1/findings", finding((32 << 10) + 1), 409, "up to 32 KiB"),
        ("POST /v1/findings", body((256 << 10) + 1), 413, "over 256 KiB"),
        ("POST /v1/findings", body(256 << 10), 400, "missing field `findings`"),
    ] {
        plane.refuses(asked, &body, code, why);
    }
    for (asked, body) in [
        ("POST /v1/invites", invite(32, "30d")),
        ("POST /v1/grants", reader("366d")),
        ("GET /v1/history?limit=200", json!({})),
        ("POST /v1/findings", finding(32 << 10)),
    ] {
        assert_eq!(plane.call(asked, &body).code, 200, "{asked}");
    }
}

fn an_answer_has_250_000_kinds_of_traffic(plane: &Administered) {
    let rows = format!("SELECT {NOW} - 120000, 1, 'a', '', n, '', '', 0, 0, 0, 1 FROM numbers");
    plane.insert(250_001, &format!("INSERT INTO traffic {rows}"));
    plane.refuses("GET /v1/traffic", &json!({}), 409, "over 250000 kinds of traffic");
    plane.fleet.sql("DELETE FROM traffic");
}

fn a_node_one_past_a_limit_loses_its_channel(plane: &Administered) {
    let mut channel = plane.attached("a");
    channel.send(&report(vec![sighting("a"); 1025]));
    plane.fleet.plane.wait_for("a sent a report of over 1024 entries");

    let mut channel = plane.attached("a");
    channel.send(&json!({ "description": {
        "version": "1".repeat(256 << 10), "certificate_expires": 0, "endpoints": [], "addresses": [], "enforcement": {},
    } }));
    assert_says(channel.receive_a("refused").as_str().unwrap(), "over 256 KiB");

    // The count has just begun, with the first ping.
    let mut channel = plane.attached("a");
    channel.send_bytes(&b"\0\0\0\x06\"pong\"".repeat(1001));
    plane.fleet.plane.wait_for("a sent over 1000 messages in ten seconds");

    let mut channel = Channel::to(&plane.fleet, Some("a/node/ml-dsa-65.key"));
    channel.send_bytes(&((4_u32 << 20) + 1).to_be_bytes());
    plane.fleet.plane.wait_for("a message of 4194305 bytes is over the limit of 4194304");
}

fn evidence_lists_1000_peers_and_10_000_gaps_and_a_node_keeps_4096_clients(plane: &Administered) {
    let seen = |count, name: &str| {
        let detail = sighting("old");
        plane.insert(count, &format!(
            "INSERT INTO sightings (holder, digest, admitted, classical, detail, first_seen, last_seen, count) \
             SELECT holder, '{name}' || n, 1, 1, '{detail}', 0, {NOW} - 9000 + n, 1 \
             FROM numbers, nodes WHERE name = 'a'"
        ));
    };
    seen(1001, "a");
    plane.insert(
        10_001,
        &format!("INSERT INTO gaps SELECT n, {NOW} - 9000, {NOW} - 8000 FROM numbers"),
    );
    let evidence = &plane.get("/v1/evidence")["report"];
    let (peers, gaps) = (&evidence["classical_peers"], &evidence["gaps"]);
    assert_eq!((items(&peers["busiest"]).len(), peers["count"].as_u64()), (1000, Some(1001)));
    assert!(items(&gaps["longest"]).len() == 10_000 && gaps["count"].as_u64() > Some(10_000));

    assert_eq!(items(&plane.get("/v1/traffic")["classical_peers"]).len(), 1000);

    seen(4096 - 1001, "b");
    let mut channel = plane.attached("a");
    channel.send(&report(vec![sighting("new")]));
    eventually("it is stored", || plane.fleet.sql("SELECT MAX(overflowed_at) FROM nodes") != [0]);
    let counts = "SELECT COUNT(*) FROM sightings UNION ALL SELECT COUNT(*) FROM sightings WHERE detail LIKE '%new%'";
    assert_eq!(plane.fleet.sql(counts), [4096, 1]);
    let peers = &plane.get("/v1/evidence")["report"]["classical_peers"];
    assert_eq!(peers["incomplete_nodes"], json!(["a"]));
    assert_says(
        &plane.call("GET /peers?q=new", &json!({})).body,
        "saw more than are kept: <bdi>a<",
    );

    // Other peers have a limit of their own, so they push out no classical one.
    let mut modern = sighting("modern");
    for field in ["safe_key_exchange", "safe_authentication"] {
        modern["negotiated"][field] = true.into();
    }
    let mut next = report(vec![modern]);
    next["report"]["sequence"] = 2.into();
    while channel.receive() != "stored" {}
    channel.send(&next);
    eventually("both kinds are kept", || plane.fleet.sql(counts)[0] == 4097);
}

fn the_inventory_holds_200_000_findings(plane: &Administered) {
    // The indexes would slow the filling.
    plane
        .fleet
        .sql("DELETE FROM findings; DROP INDEX findings_by_risk; DROP INDEX findings_by_tree; DROP INDEX findings_by_entry");
    plane.insert(
        500,
        "INSERT INTO findings (id, tenant, risk, status, seen_at, sent_at, body, tree) \
         SELECT NULL, '', 0, '', 0, 9e12, '{}', '' FROM numbers, numbers AS again LIMIT 199999",
    );
    plane.fleet.sql("DELETE FROM finding_counts; INSERT INTO finding_counts SELECT '', 0, '', COUNT(*) FROM findings");
    let one = |server: &str| json!({ "findings": [{ "server": server }] });
    assert_eq!(plane.call("POST /v1/findings", &one("last")).code, 200);
    plane.refuses("POST /v1/findings", &one("more"), 409, "full at 200000 findings");
}

fn eight_rollouts_may_be_unfinished(plane: &Administered) {
    let mut policy = plane.fleet.sandbox.json("policy show post-quantum");
    let mut change = |number: usize, now: bool| {
        policy["name"] = format!("p{number}").into();
        json!({ "policy": policy, "now": now })
    };
    for number in 1..=8 {
        assert_eq!(plane.call("POST /v1/apply", &change(number, false)).code, 200, "{number}");
    }
    plane.refuses("POST /v1/apply", &change(9, false), 409, "8 rollouts are unfinished");

    for number in 9..=10 {
        assert_eq!(plane.call("POST /v1/apply", &change(number, true)).code, 200);
    }
}

fn a_rollout_names_1000_of_the_nodes_that_it_waits_for(plane: &Administered) {
    plane.insert(999,
        "INSERT INTO nodes (holder, name, labels, nonce, seal, enrolled_at, position, expires_at, reported_until) \
         SELECT n, n, '{}', '', '', 0, position, 0, 0 FROM numbers, nodes WHERE name = 'a'",
    );
    let rollout = plane.get("/v1/rollout");
    assert_eq!((items(&rollout["waiting"]).len(), rollout["nodes"].as_u64()), (1000, Some(1001)));
}

fn of_2000_findings_a_fleet_orders_500_flows_each_from_16_addresses(plane: &Administered) {
    let clients = Vec::from_iter((1..=17).map(|host| format!("10.9.1.{host}")));
    let _sidecars =
        [("a", json!(clients)), ("db", json!(["10.9.0.1"]))].map(|(node, addresses)| {
            let mut channel = plane.attached(node);
            channel.send(&json!({ "description": {
            "version": "sidecar", "certificate_expires": 0, "endpoints": [], "addresses": addresses,
            "enforcement": { "leave": { "ports": [], "own_port": 302, "has_ipv6": false } },
        } }));
            eventually("it is described", || plane.fleet.node(node)["version"] == "sidecar");
            channel
        });
    let finding = json!({ "server": "10.9.0.1:PORT", "clients": ["10.9.1.1"], "transport": "tcp", "sources": ["live"] });
    // A minute on each side of seven days.
    plane.insert(
        2,
        &format!(
            "INSERT INTO findings (id, tenant, risk, status, seen_at, sent_at, body, tree) \
         SELECT n, '', 40, '', {NOW} - 7 * 86400000 + (3 - 2 * n) * 60000, 9e12, \
         replace('{finding}', 'PORT', n), '' FROM numbers"
        ),
    );
    assert_eq!(each(&plane.get("/v1/flows")["flows"], "address"), ["10.9.0.1:1"]);
    plane.fleet.sql("DELETE FROM findings");

    plane.insert(2001, &format!(
        "INSERT INTO findings (id, tenant, risk, status, seen_at, sent_at, body, tree) \
         SELECT n, '', 40, '', {NOW} - n, 9e12, replace('{finding}', 'PORT', 1000 + n), '' FROM numbers"
    ));
    let flows = plane.get("/v1/flows")["flows"].take();
    assert_eq!((items(&flows).len(), items(&flows[0]["from"]).len()), (2000, 16));

    let ids = each(&flows, "id");
    assert_eq!(plane.call("POST /v1/protect", &json!({ "ids": ids[..500] })).code, 200);
    plane.refuses("POST /v1/protect", &json!({ "ids": [ids[500]] }), 409, "can order 500 flows");
}

fn nodes_are_told_of_16_addresses(plane: &Administered) {
    let others =
        json!(Vec::from_iter((1..=16).map(|port| format!("{}:{port}", plane.fleet.address.ip()))));
    plane.insert(
        1,
        &format!(
            "INSERT INTO replicas (id, addresses, seen_at) SELECT n, '{others}', {NOW} FROM numbers"
        ),
    );
    let known = || items(&plane.fleet.sandbox.read_json("home/control/addresses.json")).len();
    eventually("it learns of the other replica", || known() > 1);
    assert_eq!(known(), 16);
}
