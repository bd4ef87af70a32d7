//! What the first release stored, with the clock put back to before any of it expired.

use base64ct::{Base64UrlUnpadded, Encoding};
use serde_json::{Value, json};

use crate::peers::postgres::Postgres;
use crate::peers::{self, Process};
use crate::support::stored_fleet::{self, PERIOD};
use crate::support::{Fleet, Gateway, Sandbox, assert_says, backend, column};

const SOON_AFTER: &str = "2024-01-01T12:05:00Z";
const NODE: &str = "serve --listen 0 --admin 0 --public";

/// A stored token, with this control plane's address in place of its own.
fn token(fleet: &Fleet, file: &str) -> String {
    let stored = stored_fleet::read(file);
    let body = &stored["qshield1_".len()..stored.trim_end().len() - 8];
    let mut fields: Value =
        serde_json::from_slice(&Base64UrlUnpadded::decode_vec(body).unwrap()).unwrap();
    fields["a"] = json!([fleet.address]);
    let body = Base64UrlUnpadded::encode_string(fields.to_string().as_bytes());
    let digest = aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, body.as_bytes());
    format!("qshield1_{body}{}", &hex::encode(digest)[..8])
}

/// `tokens` is the stored folder that has this database's.
fn assert_is_whole(fleet: &Fleet, tokens: &str) {
    stored_fleet::assert_has_what_lasts(fleet);
    stored_fleet::assert_has_its_traffic(&fleet.json(&format!("evidence {PERIOD}"))["report"]);
    assert_eq!(column(&fleet.json("inventory")["findings"], "server"), json!(["127.0.0.1:8080"]));
    assert_eq!(column(&fleet.json("preview hybrid")["clients"], "connections"), json!([3]));
    assert_eq!(column(&fleet.json("grants")["grants"], "name"), json!(["auditor"]));
    assert_eq!(column(&fleet.json("nodes")["invites"], "name"), json!(["spare"]));

    for name in ["auditor", "former", "invite", "used"] {
        fleet.sandbox.write(name, token(fleet, &format!("{tokens}/{name}.token")));
    }
    assert_eq!(fleet.json("status --token-file auditor")["revision"], 5);
    for (list, cell) in
        [("findings", "127.0.0.1:8080"), ("peers", "127.0.0.1"), ("algorithms", "X25519")]
    {
        let url = format!("https://{}/{list}?q={cell}&format=csv", fleet.address);
        let flags =
            format!("-sS --insecure --oauth2-bearer {} {url}", fleet.sandbox.read("auditor"));
        Process::run(fleet.sandbox.command(peers::bin_folder().join("curl"), &flags))
            .assert_says(&format!("\n\"{cell}\","));
    }
    assert_says(&fleet.fails("status --token-file former"), "neither expired nor revoked");
    let again = format!("{NODE} --home again --join-file used");
    fleet.sandbox.fails(&again, 1, "the token has been used");
    fleet.restart("spare", &format!("{NODE} --join-file invite"));
    assert_eq!(fleet.node("spare")["labels"], json!({ "tier": "core" }));
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn the_fleet_on_sqlite_is_whole_and_its_node_follows_a_rollout() {
    let sandbox = Sandbox::at_date(SOON_AFTER);
    stored_fleet::copy_home(&sandbox);
    let fleet = Fleet::with(sandbox, "");
    assert_is_whole(&fleet, "sqlite");

    fleet.json("remove spare");
    stored_fleet::copy_node(&fleet.sandbox, fleet.address);
    let web = fleet.restart("web", NODE);
    assert_eq!(fleet.json("apply cnsa2 --label tier=edge --cut-off")["confirmed"], 1);
    assert_eq!(web.standing()["policy"], "cnsa2");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_fleet_on_postgres_is_whole_and_its_dump_restores_over_the_upgraded_database() {
    let (postgres, sandbox) = (Postgres::start("off"), Sandbox::at_date(SOON_AFTER));
    postgres.restore(&stored_fleet::read("postgres/dump.sql"));
    let before_upgrade = postgres.dump();
    sandbox.copy_stored("v1/fleet/control", "home/control");
    let mut fleet = Fleet::with(sandbox, &format!("--database {}", postgres.url()));
    assert_is_whole(&fleet, "postgres");

    fleet.json("revoke auditor");
    fleet.kill_plane();
    postgres.restore(&before_upgrade);
    fleet.start_plane();
    stored_fleet::assert_has_what_lasts(&fleet);
    assert_eq!(
        json!([fleet.json("grants")["grants"], fleet.json("nodes")["invites"]]),
        json!([[], []])
    );
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn the_node_starts_alone_on_its_last_step_and_never_on_the_one_before() {
    let (sandbox, address) = (Sandbox::at_date(SOON_AFTER), backend::lasting_address());
    let (start, last) = (format!("{NODE} --home web"), "web/node/revision.0");
    let truncate = || sandbox.write(last, &sandbox.read(last)[..4096]);
    stored_fleet::copy_node(&sandbox, address);
    sandbox.start(&start).wait_for("on revision 5 (require), policy compatible");
    // That start made each file a copy of the other.
    truncate();
    sandbox.start(&start).wait_for("on revision 5 (require), policy compatible");

    stored_fleet::copy_node(&sandbox, address);
    truncate();
    let node = Gateway::spawn(sandbox.qshield(&start));
    node.wait_for("is damaged; waiting for the control plane");
    node.wait_for("no control plane");
    stored_fleet::copy_home(&sandbox);
    let _fleet = Fleet::at(address, sandbox, "");
    assert!(node.wait_for("on revision").contains("on revision 5 (require)"));
}
