//! The fleet in `tests/stored/v1/fleet`, which the first release made.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::{Fleet, Sandbox, column};

pub const PERIOD: &str = "--from 2024-01-01T00:00:00Z --to 2024-01-01T12:01:00Z";

fn path(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v1/fleet").join(name)
}

pub fn read(name: &str) -> String {
    std::fs::read_to_string(path(name)).unwrap()
}

/// The whole home of the control plane on SQLite.
pub fn copy_home(sandbox: &Sandbox) {
    sandbox.copy_stored("v1/fleet/control", "home/control");
    for file in ["control.db", "last-revision.json"] {
        sandbox.copy_stored(&format!("v1/fleet/sqlite/{file}"), &format!("home/control/{file}"));
    }
}

/// The node's home, as `web`. It dials `plane`, since its own address may be another program's now.
pub fn copy_node(sandbox: &Sandbox, plane: SocketAddr) {
    sandbox.copy_stored("v1/fleet/web", "web");
    let identity = read("web/node/identity.json").replace("127.0.0.1:7443", &plane.to_string());
    sandbox.write("web/node/identity.json", identity);
}

/// All that no clock takes away.
pub fn assert_has_what_lasts(fleet: &Fleet) {
    let nodes = fleet.json("nodes")["nodes"].take();
    assert_eq!(column(&nodes, "name"), json!(["web"]));
    assert_eq!(
        json!([nodes[0]["labels"], nodes[0]["policy"], nodes[0]["revision"], nodes[0]["current"]]),
        json!([{ "tenant": "acme", "tier": "edge" }, "compatible", 5, true])
    );
    let history = fleet.json("history")["revisions"].take();
    assert_eq!(
        column(&history, "action"),
        json!(["rollback", "apply", "remove", "apply", "create"])
    );
    assert_eq!(history[1]["summary"], "cnsa2 for the fleet; compatible for tier=edge");
    assert_eq!(
        fleet.json("status")["policy"],
        "post-quantum for the fleet; compatible for tier=edge"
    );
    assert_eq!(
        fleet.json("target")["targets"][1],
        json!({ "tenant": "acme", "key_exchange": 99.9, "authentication": 95.0 })
    );
    assert_has_its_audit_log(&fleet.json(&format!("evidence {PERIOD}"))["report"]);
}

pub fn assert_has_its_audit_log(report: &Value) {
    assert_eq!(column(&report["policies"], "revision"), json!([1, 2, 4, 5]));
    let actions = "create invite enrol invite enrol apply finish remove finish apply finish rollback finish \
                   invite grant grant revoke target";
    assert_eq!(
        column(&report["audit"]["entries"], "action"),
        json!(Vec::from_iter(actions.split(' ')))
    );
}

/// `report` is signed evidence.
pub fn assert_has_its_traffic(report: &Value) {
    let (web, peers) = (&report["traffic"]["services"][0], &report["classical_peers"]["busiest"]);
    assert_eq!(
        json!([web["service"], web["tenant"], web["connections"], web["downgrades"]]),
        json!(["web", "acme", 5, 3])
    );
    assert_eq!(column(peers, "node"), json!(["web"]));
    assert_eq!(json!([peers[0]["key_exchange"], peers[0]["connections"]]), json!(["X25519", 3]));
}
