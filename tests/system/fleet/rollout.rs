//! Changing a fleet's algorithms under traffic, with OpenSSL as the witness.

use serde_json::Value;

use crate::peers::Process;
use crate::peers::openssl::{self, Visit};
use crate::support::{Fleet, Gateway, Load, backend, eventually};

fn visit(fleet: &Fleet, web: &Gateway, group: &str) -> Visit {
    let arguments = format!(
        "s_client -connect {} -servername web -verify_hostname web -verify_return_error \
         -no-CApath -no-CAstore -CAfile home/control/keys/node-ca.crt -groups {group}",
        web.address()
    );
    Visit::by(Process::spawn(openssl::command(&fleet.sandbox, &arguments)))
}

fn last_connection_used(server: &Gateway, group: &str, signature: &str) -> bool {
    let log = server.log();
    let line = log.lines().rev().find_map(|line| serde_json::from_str::<Value>(line).ok());
    line.is_some_and(|line| line["group"] == group && line["signature"] == signature)
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn pairs_go_to_each_policy_and_back_with_no_failure_while_openssl_is_shut_out() {
    let fleet = Fleet::new();
    let pairs = [fleet.pair("db", "app"), fleet.pair("queue", "worker")];
    let web = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    let load = Load::on(&pairs.each_ref().map(|pair| pair.client.address()));
    let await_traffic = |group, signature| {
        load.go_on_for(6);
        eventually(&format!("both pairs use {group} and {signature}"), || {
            pairs.iter().all(|pair| last_connection_used(&pair.server, group, signature))
        });
    };
    let assert_post_quantum = || {
        await_traffic("X25519MLKEM768", "ML-DSA-65");
        visit(&fleet, &web, "X25519MLKEM768").assert_served().assert_says("X25519MLKEM768");
    };

    assert_post_quantum();
    for (policy, group, signature) in [
        ("hqc", "X25519HQC3", "ML-DSA-65"),
        ("cnsa2", "MLKEM1024", "ML-DSA-87"),
        ("lattice-free", "X25519HQC3", "SLH-DSA-SHA2-128f"),
    ] {
        assert_eq!(fleet.json(&format!("apply {policy} --cut-off"))["confirmed"], 5);
        visit(&fleet, &web, "X25519MLKEM768").assert_refused("handshake failure");
        if policy == "cnsa2" {
            visit(&fleet, &web, group).assert_served().assert_says("mldsa87");
        }
        await_traffic(group, signature);

        assert_eq!(fleet.json("apply post-quantum")["confirmed"], 5);
        assert_post_quantum();
    }
    load.finish();
}
