//! The built-in policies against every group that OpenSSL has.

use serde_json::json;

use crate::peers::certificates::{Chain, ML_DSA_87};
use crate::peers::openssl::{Server, TRUST_LOCAL_CA, Visit, answers_through};
use crate::support::expect::refused;
use crate::support::{Sandbox, backend, logged};

const POLICIES: [&str; 4] = ["compatible", "hybrid", "post-quantum", "cnsa2"];
const HYBRIDS: [&str; 3] = ["X25519MLKEM768", "SecP256r1MLKEM768", "SecP384r1MLKEM1024"];

/// Each group, how `s_client` reports it, and the policies that admit it.
const GROUPS: [(&str, &str, &[&str]); 10] = [
    ("X25519MLKEM768", "group: X25519MLKEM768", &["compatible", "hybrid", "post-quantum"]),
    ("SecP256r1MLKEM768", "group: SecP256r1MLKEM768", &["compatible", "hybrid", "post-quantum"]),
    ("SecP384r1MLKEM1024", "group: SecP384r1MLKEM1024", &["compatible", "hybrid", "post-quantum"]),
    ("MLKEM512", "group: MLKEM512", &[]),
    ("MLKEM768", "group: MLKEM768", &["post-quantum"]),
    ("MLKEM1024", "group: MLKEM1024", &["post-quantum", "cnsa2"]),
    ("X25519", "Temp Key: X25519,", &["compatible"]),
    ("secp256r1", "Temp Key: ECDH, prime256v1", &["compatible"]),
    ("secp384r1", "Temp Key: ECDH, secp384r1", &["compatible"]),
    ("ffdhe2048", "Temp Key: DH, 2048", &[]),
];

fn status(group: &str) -> &'static str {
    if group.contains("MLKEM") { "quantum-safe" } else { "classical" }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_takes_exactly_the_groups_of_its_policy() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    for policy in POLICIES {
        let serve = sandbox.serve(&format!("--to {echo} --policy {policy}"));
        for (index, (group, reported, admitted_by)) in GROUPS.into_iter().enumerate() {
            let flags = format!("{TRUST_LOCAL_CA} -tls1_3 -groups {group}");
            let (visit, line) = (Visit::to(&sandbox, &serve, &flags), serve.access(index));
            if admitted_by.contains(&policy) {
                visit.assert_served().assert_says(reported);
                logged(&line, json!({"outcome": "ok", "group": group, "status": status(group)}));
                logged(&line, json!({"policy": policy, "retried": false}));
            } else {
                visit.assert_refused("handshake failure");
                let advice = match admitted_by {
                    [] => "no built-in policy".to_owned(),
                    policies => format!("policy {}", policies.join(" or ")),
                };
                let reason = format!("the client offered {group}; {advice} would admit it");
                refused(&line, "refused_policy", &reason);
                logged(&line, json!({"admitted_by": admitted_by, "status": "unknown"}));
                logged(&line["offered"], json!({"groups": [group], "versions": ["TLSv1.3"]}));
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_takes_exactly_the_groups_of_its_policy() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, ML_DSA_87);
    for (group, _, admitted_by) in GROUPS {
        for policy in POLICIES {
            let flags = format!("{} -tls1_3 -groups {group}", chain.openssl_flags());
            let mut server = Server::start(&sandbox, &flags);
            let tunnel =
                server.tunnel(&sandbox, &format!("--policy {policy} --ca {}", chain.root_file()));
            let admitted = admitted_by.contains(&policy);
            assert_eq!(answers_through(&tunnel), admitted, "{group} under {policy}");
            let line = tunnel.access(0);
            if admitted {
                server.process.wait_for("CONNECTION ESTABLISHED");
                logged(&line, json!({"outcome": "ok", "group": group, "status": status(group)}));
                logged(&line, json!({"identity": "localhost", "signature": "ML-DSA-87"}));
            } else {
                server.process.wait_for("no suitable key share");
                refused(&line, "peer_refused", &format!("policy {policy} offers"));
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn compatible_asks_again_for_a_hybrid_when_only_an_x25519_share_came() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve_echo("--policy compatible");
    for (index, hybrid) in HYBRIDS.into_iter().enumerate() {
        // The star marks the only group whose share goes in the first hello.
        let flags = format!("{TRUST_LOCAL_CA} -msg -groups *X25519:{hybrid}");
        let visit = Visit::to(&sandbox, &serve, &flags);
        let report = visit.assert_served().assert_says(&format!("group: {hybrid}"));
        assert_eq!(report.output.matches("ClientHello").count(), 2);
        logged(&serve.access(index), json!({"outcome": "ok", "group": hybrid, "retried": true}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_needs_a_retry_only_on_its_first_connection() {
    let (sandbox, group) = (Sandbox::new(), "SecP384r1MLKEM1024");
    let chain = Chain::uniform(&sandbox, ML_DSA_87);
    for (flag, resumes) in [("", true), ("--no-resumption", false)] {
        let flags = format!("{} -msg -groups {group}", chain.openssl_flags());
        let mut server = Server::start(&sandbox, &flags);
        let tunnel = server.tunnel(&sandbox, &format!("--ca {} {flag}", chain.root_file()));
        for index in 0..3 {
            assert!(answers_through(&tunnel));
            let (line, first) = (tunnel.access(index), index == 0);
            logged(&line, json!({"group": group, "retried": first, "resumed": resumes && !first}));
        }
        server.process.wait_for_times(3, "CONNECTION CLOSED");
        assert_eq!(server.process.output().matches("ClientHello").count(), 4);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_with_ml_kem_is_refused_by_the_policies_for_a_break_of_lattices() {
    for policy in ["hqc", "lattice-free"] {
        let sandbox = Sandbox::new();
        let serve = sandbox.serve_echo(&format!("--policy {policy}"));
        let flags = format!("{TRUST_LOCAL_CA} -groups X25519MLKEM768");
        Visit::to(&sandbox, &serve, &flags).assert_refused("handshake failure");
        refused(&serve.access(0), "refused_policy", "X25519HQC3");
    }
}
