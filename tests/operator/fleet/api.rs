//! The HTTP API and its roles.

use std::io::Write;

use base64ct::{Base64, Encoding};
use serde_json::{Value, json};

use crate::support::client::Tls;
use crate::support::http::{Answer, bearer, read_answer, send};
use crate::support::{Fleet, assert_says, each};

const READING: [&str; 10] = [
    "GET /v1/findings",
    "GET /v1/nodes",
    "GET /v1/rollout",
    "GET /v1/history",
    "GET /v1/alerts",
    "GET /v1/traffic",
    "GET /v1/evidence",
    "GET /v1/targets",
    "GET /v1/grants",
    "POST /v1/preview",
];
const CHANGING: [&str; 8] = [
    "POST /v1/findings",
    "POST /v1/invites",
    "POST /v1/remove",
    "POST /v1/apply",
    "POST /v1/rollback",
    "PUT /v1/targets/acme",
    "POST /v1/grants",
    "DELETE /v1/grants/auditor",
];

/// Sends a request's head.
fn begin(fleet: &Fleet, asked: &str, headers: &str, length: usize) -> Tls {
    let mut stream = fleet.api();
    send(&mut stream, asked, &format!("{headers}Content-Length: {length}\r\n")).unwrap();
    stream
}

pub fn call(fleet: &Fleet, asked: &str, headers: &str, body: &Value) -> Answer {
    // A body that the server never reads would make its close a reset.
    let body = if asked.starts_with("GET") { String::new() } else { body.to_string() };
    let mut stream = begin(fleet, asked, headers, body.len());
    // A refusal may come before the body is wanted.
    let _ = stream.write_all(body.as_bytes());
    read_answer(&mut stream).unwrap()
}

#[test]
fn nothing_is_open_without_a_token_and_a_read_only_one_changes_nothing() {
    let (fleet, hqc) = (Fleet::new(), json!({ "policy": "hqc" }));
    let (auditor, expired, revoked) =
        (fleet.grant("auditor"), fleet.grant("old --valid 1ms"), fleet.grant("left"));
    fleet.json("revoke left");
    fleet.grant("left");
    let password = format!(
        "Authorization: Basic {}\r\n",
        Base64::encode_string(format!("x:{auditor}").as_bytes())
    );
    for asked in READING.iter().chain(&CHANGING).chain(&["GET /", "GET /other"]) {
        assert_eq!(call(&fleet, asked, "", &hqc).code, 401, "{asked}");
    }
    for headers in [
        bearer(&expired),
        bearer(&revoked),
        bearer(&fleet.invite("auditor")),
        password,
        "qshield-user: root\r\n".to_owned(),
    ] {
        assert_eq!(call(&fleet, "GET /v1/nodes", &headers, &hqc).code, 401, "{headers}");
    }
    for (routes, code) in [(&READING[..], 200), (&CHANGING, 403)] {
        for asked in routes {
            let answer = call(&fleet, asked, &bearer(&auditor), &hqc);
            assert_eq!((answer.code, answer.json()["schema"].as_u64()), (code, Some(1)), "{asked}");
        }
    }
    assert_eq!(fleet.latest_revision(), 1);
    assert_eq!(each(&fleet.json("grants")["grants"], "name"), ["auditor", "left"]);
}

#[test]
fn readers_take_turns_two_at_a_time_and_hold_up_no_rollout() {
    let fleet = Fleet::new();
    let reader = bearer(&fleet.grant("auditor"));
    let busy = [(); 2].map(|()| {
        let mut stream =
            begin(&fleet, "POST /v1/preview", &format!("{reader}Expect: 100-continue\r\n"), 1);
        assert_eq!(read_answer(&mut stream).unwrap().code, 100);
        stream
    });
    let mut third = begin(&fleet, "GET /v1/history", &reader, 0);
    fleet.json("apply hybrid");
    assert_eq!(call(&fleet, "GET /v1/rollout", &reader, &Value::Null).json()["revision"], 2);
    drop(busy);
    assert_eq!(each(&read_answer(&mut third).unwrap().json()["revisions"], "revision"), ["2", "1"]);
}

#[test]
fn commands_work_from_elsewhere_with_a_token_and_history_names_who() {
    let fleet = Fleet::new();
    fleet.sandbox.write("token", fleet.grant("ops --role administrator"));
    fleet.json("apply lattice-free --home elsewhere --token-file token");
    let mut local = fleet.sandbox.qshield("control rollback");
    assert!(local.env("USER", "oncall").env_remove("SUDO_USER").output().unwrap().status.success());
    assert_eq!(
        each(&fleet.json("history")["revisions"], "actor"),
        ["administrator (oncall)", "ops", "control plane"]
    );
    assert_says(&fleet.fails("grant --name ops"), "has a grant already");
}

#[test]
fn a_bad_request_is_told_what_is_wrong() {
    let fleet = Fleet::new();
    let token = bearer(&fleet.grant("ops --role administrator"));
    let shown = |name: &str| fleet.sandbox.json(&format!("policy show {name}"));
    let mut disguised = shown("compatible");
    disguised["name"] = "CNSA2".into();
    for (asked, body, code, why) in [
        ("POST /v1/apply", json!({ "policy": "hcq" }), 400, "no built-in policy is named"),
        ("POST /v1/apply", json!({ "policy": "hqc", "label": {} }), 400, "unknown field `label`"),
        ("POST /v1/apply", json!({ "policy": disguised }), 400, "a built-in policy's name"),
        ("POST /v1/apply", json!({ "policy": "hqc", "labels": { "a": "<b>" } }), 400, "won't do"),
        ("POST /v1/invites", json!({ "name": "a\u{0}b" }), 409, "can't name a node"),
        ("PUT /v1/targets/acme", json!({ "key_exchange": 101 }), 409, "0 to 100"),
        ("GET /v1/evidence?from=yesterday", json!({}), 400, "isn't a time"),
        ("GET /v1/evidence?from=2999-01-01T00:00:00Z", json!({}), 400, "must start before"),
        ("GET /v1/history?limit=0", json!({}), 400, "1 to 200"),
        ("GET /v1/apply", json!({}), 405, "this method"),
        ("GET /v2/nodes", json!({}), 404, "no such route"),
    ] {
        let answer = call(&fleet, asked, &token, &body);
        assert_eq!(answer.code, code, "{asked}: {answer:?}");
        assert_says(answer.json()["error"].as_str().unwrap(), why);
    }
    let applied = call(&fleet, "POST /v1/apply", &token, &json!({ "policy": shown("compatible") }));
    assert_eq!(applied.json()["policy"], "compatible for the fleet");
}
