//! curl as a client of the control plane's API.

use serde_json::{Value, json};

use crate::peers::{Process, bin_folder};
use crate::support::Fleet;

/// Gives the status and the answer. With a body it is a POST.
fn call(fleet: &Fleet, token: Option<&str>, path: &str, body: Option<Value>) -> (u16, Value) {
    let arguments = format!(
        "--disable --silent --show-error --cacert home/control/keys/control-ca.crt \
         --write-out \\n%{{http_code}} https://{}{path}",
        fleet.address
    );
    let mut curl = fleet.sandbox.command(bin_folder().join("curl"), &arguments);
    curl.env_clear();
    if let Some(token) = token {
        curl.args(["--header", &format!("Authorization: Bearer {token}")]);
    }
    if let Some(body) = body {
        curl.args(["--json", &body.to_string()]);
    }
    let report = Process::run(curl);
    let (answer, status) = report.assert_success().output.rsplit_once('\n').unwrap();
    (status.parse().unwrap(), serde_json::from_str(answer).unwrap())
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn curl_drives_a_rollout_with_an_administrators_token_and_only_watches_with_another() {
    let fleet = Fleet::new();
    let node = fleet.serve("web", "--public");
    let tokens = ["deploy --role administrator", "auditor"].map(|grant| fleet.grant(grant));
    let [deploy, auditor] = tokens.each_ref().map(|token| Some(token.as_str()));
    let apply = |token, policy| call(&fleet, token, "/v1/apply", Some(json!({"policy": policy})));

    assert_eq!(call(&fleet, None, "/v1/nodes", None).0, 401);
    assert_eq!(call(&fleet, auditor, "/v1/nodes", None).1["nodes"][0]["name"], "web");
    assert_eq!(apply(None, "hqc").0, 401);
    assert_eq!(apply(auditor, "hqc").0, 403);

    // curl has no HQC, and must still be able to undo a move to it.
    for (revision, policy) in [(2, "lattice-free"), (3, "post-quantum")] {
        let (status, begun) = apply(deploy, policy);
        assert_eq!((status, &begun["revision"]), (200, &json!(revision)));
        assert_eq!(call(&fleet, auditor, "/v1/rollout?wait=25s", None).1["finished"], true);
        assert_eq!(node.standing()["policy"], policy);
    }
    assert!(fleet.json("history")["revisions"][0]["actor"].as_str().unwrap().contains("deploy"));
}
