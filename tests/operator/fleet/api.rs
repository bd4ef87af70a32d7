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
pub fn begin(fleet: &Fleet, asked: &str, headers: &str, length: usize) -> Tls {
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
fn stalled_uploads_hold_up_only_their_own_token_and_store_nothing_once_it_is_revoked() {
    let fleet = Fleet::new();
    let [reader, scanner] =
        ["auditor", "ci --role scanner"].map(|grant| bearer(&fleet.grant(grant)));
    let body = json!({ "findings": [{ "server": "192.0.2.1:80" }] }).to_string();
    let upload = || {
        begin(
            &fleet,
            "POST /v1/findings",
            &format!("{scanner}Expect: 100-continue\r\n"),
            body.len(),
        )
    };
    let mut stalled = [(); 8].map(|()| upload());
    for stream in &mut stalled {
        assert_eq!(read_answer(stream).unwrap().code, 100);
    }
    let mut ninth = upload();
    assert_eq!(call(&fleet, "GET /", &reader, &Value::Null).code, 200);
    fleet.json("apply hybrid");
    ninth.sock.set_read_timeout(Some(std::time::Duration::from_millis(1))).unwrap();
    assert!(read_answer(&mut ninth).is_err());

    fleet.json("revoke ci");
    stalled[0].write_all(body.as_bytes()).unwrap();
    assert_eq!(read_answer(&mut stalled[0]).unwrap().code, 401);
    assert_eq!(fleet.json("inventory")["findings"], json!([]));
}

#[test]
fn long_lists_come_whole_and_findings_in_pages() {
    let fleet = Fleet::new();
    let findings = (1..=300).map(|port| json!({ "server": format!("192.0.2.1:{port}"), "risk": if port == 7 { "critical" } else { "low" } }));
    fleet.sandbox.write(
        "scan.json",
        json!({ "schema": 1, "findings": Vec::from_iter(findings) }).to_string(),
    );
    fleet.sandbox.ok("report scan.json --send");
    let servers = |answer: &Value| each(&answer["findings"], "server");
    let all = fleet.json("inventory");
    assert_eq!((qshield_base::distinct(servers(&all)).len(), &all["warnings"]), (300, &json!([])));
    let some = fleet.json("inventory --limit 130");
    assert_eq!(servers(&some), servers(&all)[..130]);
    assert_eq!(some["warnings"], json!(["only the worst 130 findings are listed"]));

    let reader = bearer(&fleet.grant("auditor"));
    let get =
        |query: &str| call(&fleet, &format!("GET /v1/findings{query}"), &reader, &Value::Null);
    let (whole, first) = (get("").json(), get("?limit=64").json());
    assert_eq!((servers(&whole), &whole["next"]), (servers(&all), &Value::Null));
    let rest = get(&format!("?after={}", first["next"].as_str().unwrap())).json();
    assert_eq!([servers(&first), servers(&rest)].concat(), servers(&all));
    assert_eq!(get("?after=1").code, 400);

    fleet.sql(
        "WITH RECURSIVE numbers(n) AS (SELECT 100 UNION ALL SELECT n + 1 FROM numbers LIMIT 128) \
         INSERT INTO nodes (holder, name, labels, nonce, seal, enrolled_at, expires_at, reported_until) \
         SELECT n, 'node' || n, '{}', '', '', 0, 0, 0 FROM numbers",
    );
    assert_eq!(fleet.names(), Vec::from_iter((100..228).map(|number| format!("node{number}"))));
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
