//! Resumption, early data and key updates, with `s_client` as the client.

use rustix::process::Signal;
use serde_json::json;

use crate::peers::certificates::{Chain, ML_DSA_65};
use crate::peers::openssl::{self, Server, TRUST_LOCAL_CA, Visit};
use crate::support::{Sandbox, logged};

const FULL: &str = "New, TLSv1.3";
const RESUMED: &str = "Reused, TLSv1.3";

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_ticket_resumes_with_a_fresh_key_exchange_also_after_a_reload() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, ML_DSA_65);
    let serve = sandbox.serve_echo(&chain.qshield_flags());
    let visit = |flags: &str| {
        Visit::to(&sandbox, &serve, &format!("-CAfile {} {flags}", chain.root_file()))
    };

    visit("-sess_out ticket").assert_served().assert_says(FULL);
    logged(&serve.access(0), json!({"outcome": "ok", "resumed": false}));

    // The client would settle for a resumption with no key exchange.
    let resumed = visit("-sess_in ticket -allow_no_dhe_kex");
    resumed.assert_served().assert_says(RESUMED).assert_says("group: X25519MLKEM768");
    logged(&serve.access(1), json!({"outcome": "ok", "resumed": true, "group": "X25519MLKEM768"}));

    serve.signal(Signal::HUP);
    serve.wait_for("reloaded");
    visit("-sess_in ticket").assert_served().assert_says(RESUMED);

    logged(&serve.access(2), json!({"outcome": "ok", "resumed": true}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_resumed_client_keeps_its_identity() {
    let sandbox = Sandbox::new();
    let chain =
        Chain::new(&sandbox, "api", [ML_DSA_65; 3], "-addext subjectAltName=DNS:api.example");
    let admits = format!("--client-ca {} --allow api.example", chain.root_file());
    let serve = sandbox.serve_echo(&admits);
    let first = format!("{} -sess_out ticket", chain.openssl_flags());
    for (index, (flags, resumed)) in
        [(&*first, false), ("-sess_in ticket", true)].iter().enumerate()
    {
        Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {flags}"))
            .assert_served()
            .assert_says(if *resumed { RESUMED } else { FULL });
        logged(&serve.access(index), json!({"identity": "api.example", "resumed": resumed}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn no_resumption_gives_no_ticket() {
    let sandbox = Sandbox::new();
    for (flag, gives_ticket) in [("--no-resumption", false), ("", true)] {
        let serve = sandbox.serve_echo(flag);
        Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} -sess_out ticket")).assert_served();
        logged(&serve.access(0), json!({"outcome": "ok", "resumed": false}));
        assert_eq!(sandbox.path("ticket").exists(), gives_ticket);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn early_data_is_neither_invited_nor_relayed() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, ML_DSA_65);
    let trust = format!("-CAfile {}", chain.root_file());
    let serve = sandbox.serve_echo(&chain.qshield_flags());
    Visit::to(&sandbox, &serve, &format!("{trust} -sess_out ours"))
        .assert_served()
        .assert_says("Max Early Data: 0");
    serve.access(0);

    // Only a ticket that invites early data makes s_client send some, as would one from the server
    // that qshield has replaced.
    let former =
        Server::start(&sandbox, &format!("{} -max_early_data 1024", chain.openssl_flags()));
    let mut client =
        openssl::client(&sandbox, former.address, &format!("{trust} -sess_out theirs"));
    client.type_line("drawer");
    client.wait_for("reward");
    client.finish().assert_success().assert_says("Max Early Data: 1024");

    sandbox.write("early", "too early\n");
    for (index, ticket, fate) in [(1, "ours", "not sent"), (2, "theirs", "rejected")] {
        Visit::to(&sandbox, &serve, &format!("{trust} -sess_in {ticket} -early_data early"))
            .assert_served()
            .assert_says(&format!("Early data was {fate}"))
            .assert_never_says("too early");
        let probe_bytes = openssl::PROBE.len() + 1;
        logged(&serve.access(index), json!({"outcome": "ok", "bytes_in": probe_bytes}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn data_flows_across_key_updates() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve_echo("");
    let mut client = openssl::client(&sandbox, serve.address(), &format!("{TRUST_LOCAL_CA} -msg"));
    client.type_line("first keys");
    client.wait_for("first keys");
    // `k` updates the client's keys; `K` asks the server to update its own too.
    for (updates, command) in (1..).zip(["k", "K", "K"]) {
        client.type_line(command);
        client.wait_for_times(updates, "KEYUPDATE");
        client.type_line(&format!("after update {updates}"));
        client.wait_for(&format!("after update {updates}"));
    }
    let report = client.finish();
    let updates = |direction: &str| {
        let lines = report.output.lines();
        lines.filter(|line| line.starts_with(direction) && line.ends_with("KeyUpdate")).count()
    };
    report.assert_success();
    assert_eq!((updates(">>>"), updates("<<<")), (3, 2));
    logged(&serve.access(0), json!({"outcome": "ok"}));
}
