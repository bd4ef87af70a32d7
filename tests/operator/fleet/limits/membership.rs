//! The limits on tokens, replicas and label rules.

use std::io::Write;

use serde_json::{Value, json};

use super::Administered;
use crate::support::http::{bearer, read_answer};
use crate::support::{Sandbox, assert_says};

#[test]
fn each_limit_on_who_belongs_holds_one_past_it() {
    let plane = Administered::new(Sandbox::new());
    let fleet = &plane.fleet;
    let takes = |asked: &str, body: &Value| {
        let answer = plane.call(asked, body);
        assert_eq!(answer.code, 200, "{asked}: {answer:?}");
        answer.json()
    };

    let enroller =
        |count| json!({ "name": "ci", "role": "enroller", "names": vec!["*.ci.test"; count] });
    plane.refuses("POST /v1/grants", &enroller(1001), 400, "1 to 1000 names");
    let token = bearer(takes("POST /v1/grants", &enroller(1000))["token"].as_str().unwrap());
    // One with too long a life counts too, and costs no write.
    let invite = json!({ "name": "a.ci.test", "expires": "31d" });
    let (began, mut stream) = (std::time::Instant::now(), fleet.api());
    let body = invite.to_string();
    let request = format!(
        "POST /v1/invites HTTP/1.1\r\nHost: localhost\r\n{token}Content-Length: {}\r\n\r\n{body}",
        body.len()
    );
    let count = (0..2000)
        .take_while(|_| {
            stream.write_all(request.as_bytes()).unwrap();
            read_answer(&mut stream).unwrap().code == 409
        })
        .count();
    assert!((1000..=1001 + began.elapsed().as_secs() as usize / 3).contains(&count), "{count}");

    let join_token = |networks| json!({ "name": "web", "replicas": true, "networks": vec!["127.0.0.0/8"; networks] });
    plane.refuses("POST /v1/invites", &join_token(65), 409, "at most 64 networks");
    plane.insert(255, "INSERT INTO join_tokens (id, name, labels, expires_at, networks, seal, name_seal, created_by) \
         SELECT n, 'web', '{}', 9e12, '[]', n, '', '' FROM numbers");
    let token = takes("POST /v1/invites", &join_token(64))["token"].take();
    plane.refuses("POST /v1/invites", &join_token(0), 409, "256 open join tokens");

    plane.insert(9999, "INSERT INTO nodes (holder, name, labels, nonce, seal, enrolled_at, expires_at, reported_until, replica_of) \
         SELECT n, 'web/' || n, '{}', '', '', 9e12, 9e12, 0, 'web' FROM numbers");
    let join = format!("serve --listen 0 --public --join {}", token.as_str().unwrap());
    let _last = fleet.sandbox.start(&join);
    fleet.sandbox.fails(&join, 1, "web has 10000 replicas");
    assert_eq!(plane.get("/v1/keys")["unready_nodes"].as_array().unwrap().len(), 20);
}

#[test]
fn a_fleet_has_64_label_rules() {
    let plane = Administered::new(Sandbox::new());
    plane.insert(
        65,
        "INSERT INTO invites SELECT n, json_object('group', 'g' || n), 9e12, n, NULL FROM numbers",
    );
    let rule = |number| json!({ "policy": "hybrid", "labels": { "group": format!("g{number}") }, "now": true });
    for number in 1..=64 {
        assert_eq!(plane.call("POST /v1/apply", &rule(number)).code, 200, "{number}");
    }
    plane.refuses("POST /v1/apply", &rule(65), 409, "64");
}

#[test]
fn a_database_has_16_hosts_and_a_replicas_times_a_day() {
    let sandbox = Sandbox::new();
    let hosts = vec![crate::support::backend::lasting_address().to_string(); 17];
    let failure = |count| {
        sandbox
            .run(&format!(
                "control serve --listen 0 --database postgres://{}/db",
                hosts[..count].join(",")
            ))
            .stderr
    };
    assert_says(&failure(16), "host 16: ");
    assert_says(&failure(17), "at most 16 hosts");
    for flag in ["--replica-timeout", "--replica-certificate-lifetime"] {
        for time in ["2999ms", "86401s"] {
            sandbox.fails(&format!("control serve --listen 0 {flag} {time}"), 2, flag);
        }
    }
}
