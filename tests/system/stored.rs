//! What 0.2.0 stored. Each test has the clock of that day, and a network with the same ports.

use serde_json::json;

use crate::peers::postgres::Postgres;
use crate::peers::{self, Process};
use crate::support::{
    Fleet, Sandbox, assert_holds, assert_says, backend, echoes, eventually, in_own_network,
    in_own_network_with_users, observed,
};

const PASSPHRASE: &str = "--passphrase-file passphrase";
const CA: &str = "--dir ca --issuing-passphrase-file passphrase";

fn soon_after() -> Sandbox {
    let sandbox = Sandbox::at_date("2025-03-01T12:10:00Z");
    sandbox.copy_stored("v2", ".");
    sandbox
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_subordinate_ca_keeps_its_records_and_its_encrypted_key() {
    let sandbox = soon_after();
    assert_holds(&sandbox.json("ca list --dir ca"), &sandbox.read_json("ca-list.json"), "list");
    sandbox.ok(&format!("ca issue {CA} --name new.test --usage client --out new"));
    sandbox.ok("cert verify new.crt --ca company.crt");
    let verify = "cert verify stolen.crt --ca ca/issuing/1.crt --crl ca/crl.pem";
    sandbox.fails(verify, 1, "was revoked at 2025-03-01");
}

#[test]
#[ignore = "needs namespaces; run scripts/ci/system-tests"]
fn a_gateway_has_its_downloaded_crl_and_the_revocation_that_it_left_out() {
    in_own_network("", || {
        let sandbox = soon_after();
        let gateway = sandbox.serve_echo(
            "--home crl-home --client-ca ca/issuing/1.crt --crl http://127.0.0.1:8080/crl.pem",
        );
        let visit = |name| {
            let to = format!("--to {} --ca crl-home/local-ca/ca.crt", gateway.address());
            echoes(sandbox.connect(&format!("{to} --cert {name}.crt --key {name}.key")).address())
        };
        assert!(visit("kept").is_ok() && visit("stolen").is_err());
        gateway.outcome("revoked");
    });
}

#[test]
#[ignore = "needs namespaces; run scripts/ci/system-tests"]
fn an_acme_client_serves_its_certificate_and_renews_with_its_account() {
    in_own_network("", || {
        let sandbox = soon_after();
        let gateway = sandbox.start(&format!(
            "serve --home acme-home --to {} --name localhost --acme https://localhost:8555/directory \
             --acme-ca ca/acme/local-ca/ca.crt",
            backend::echo()
        ));
        echoes(sandbox.connect("--to localhost:8443 --ca company.crt").address()).unwrap();

        // With no binding key, only its stored account can order. It does once it is told of this.
        let issued = sandbox.json("ca list --dir ca")["certificates"].take();
        let own =
            issued.as_array().unwrap().iter().find(|one| one["names"] == json!(["localhost"]));
        sandbox
            .ok(&format!("ca revoke {CA} --serial {}", own.unwrap()["serial"].as_str().unwrap()));
        let _server = sandbox.start(&format!(
            "ca acme serve {CA} --allow localhost --network 127.0.0.0/8 --tls-port 8443"
        ));
        gateway.signal(rustix::process::Signal::HUP);
        gateway.wait_for("got a certificate");
        assert_eq!(std::fs::read_dir(sandbox.path("ca/acme/issued")).unwrap().count(), 2);
    });
}

/// `folder` has this database's files.
fn assert_fleet_is_whole(folder: &str, flags: &str) {
    let sandbox = soon_after();
    sandbox.copy_stored(&format!("v2/{folder}"), ".");
    let fleet =
        Fleet::at("127.0.0.1:7443".parse().unwrap(), sandbox, &format!("{PASSPHRASE} {flags}"));
    let (sandbox, control) =
        (&fleet.sandbox, |command: &str| fleet.json(&format!("{command} {PASSPHRASE}")));
    let then = |command: &str| sandbox.read_json(&format!("answers/{command}.json"));
    for command in ["nodes", "history", "keys", "grants", "target"] {
        assert_holds(&control(command), &then(command), command);
    }
    assert_holds(&observed(control("inventory")), &observed(then("inventory")), "inventory");
    for list in ["map", "services", "findings"] {
        let token = sandbox.read("auditor.token");
        let flags =
            format!("-sSk --oauth2-bearer {token} https://localhost:7443/{list}?format=csv");
        let stored = sandbox.read(&format!("answers/{list}.csv"));
        let first_cells = Vec::from_iter(stored.lines().nth(1).unwrap().split(',').take(5));
        Process::run(sandbox.command(peers::bin_folder().join("curl"), &flags))
            .assert_says(&first_cells.join(","));
    }

    let verify =
        |file| format!("control evidence --verify {file} --key home/control/keys/revision.pub");
    assert_eq!(sandbox.json(&verify("evidence-before-rotation.json"))["key_replaced"], true);
    let (signed, report) = (sandbox.json(&verify("evidence.json")), control("evidence"));
    assert_holds(&report["report"]["audit"], &signed["report"]["audit"], "audit");

    // Its node, its tokens and its root key all go on working.
    let web = sandbox.start(&format!("serve --home web --to {} --allow app", backend::echo()));
    let replica = "connect --listen 0 --to 8443 --server-name web --join-file";
    sandbox.fails(&format!("{replica} revoked.token"), 1, "revoked");
    let app = sandbox.start(&format!("{replica} join.token"));
    assert_says(
        &sandbox.ok("control invite --name app --replicas --token-file deploy.token"),
        "qshield1_",
    );
    web.wait_for("following the control plane");
    assert_eq!(control("rotate-keys --root-key root.key --cut-off")["generation"], 3);
    eventually("the nodes talk", || echoes(app.address()).is_ok());
}

#[test]
#[ignore = "needs namespaces; run scripts/ci/system-tests"]
fn a_rotated_fleet_on_sqlite_is_whole() {
    in_own_network("", || assert_fleet_is_whole("sqlite", ""));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_rotated_fleet_on_postgres_is_whole() {
    in_own_network_with_users("", || {
        let postgres = Postgres::start("off");
        postgres.restore(&soon_after().read("postgres/dump.sql"));
        assert_fleet_is_whole("postgres", &format!("--database {}", postgres.url()));
    });
}
