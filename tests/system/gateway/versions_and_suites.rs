//! Protocol versions and cipher suites, with OpenSSL at the other end.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use crate::peers::certificates::{Chain, ML_DSA_87, P256, concatenate};
use crate::peers::openssl::{PROBE, Server, TRUST_LOCAL_CA, Visit, answers_through};
use crate::support::expect::refused;
use crate::support::{Sandbox, backend, logged};

const TLS13_ONLY_POLICIES: [&str; 3] = ["hybrid", "post-quantum", "cnsa2"];
/// OpenSSL needs its security level lowered before it will speak TLS 1.1.
const TLS11: &str = "-tls1_1 -cipher DEFAULT:@SECLEVEL=0";

const AES_128: &str = "TLS_AES_128_GCM_SHA256";
const AES_256: &str = "TLS_AES_256_GCM_SHA384";
const CHACHA: &str = "TLS_CHACHA20_POLY1305_SHA256";
const CCM: &str = "TLS_AES_128_CCM_SHA256";

/// Each TLS 1.2 suite by OpenSSL's name, and by its standard name if `compatible` takes it.
const TLS12_SUITES: [(&str, Option<&str>); 5] = [
    ("ECDHE-ECDSA-AES128-GCM-SHA256", Some("TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256")),
    ("ECDHE-ECDSA-AES256-GCM-SHA384", Some("TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384")),
    ("ECDHE-ECDSA-CHACHA20-POLY1305", Some("TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256")),
    ("ECDHE-ECDSA-AES128-SHA", None),
    ("ECDHE-ECDSA-AES256-SHA384", None),
];

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn compatible_serves_tls12_with_aead_suites_only() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve_echo("--policy compatible");
    for (index, (suite, taken_as)) in TLS12_SUITES.into_iter().enumerate() {
        let flags = format!("{TRUST_LOCAL_CA} -tls1_2 -cipher {suite}");
        let (visit, line) = (Visit::to(&sandbox, &serve, &flags), serve.access(index));
        if taken_as.is_some() {
            visit.assert_served().assert_says(&format!("TLSv1.2, Cipher is {suite}"));
            logged(&line, json!({"outcome": "ok", "version": "TLSv1.2", "cipher": taken_as}));
            logged(&line, json!({"status": "classical", "authentication": "classical"}));
        } else {
            visit.assert_refused("handshake failure");
            refused(&line, "refused_policy", "needs a cipher suite among");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn compatible_connects_over_tls12_with_aead_suites_only() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, P256);
    for (suite, taken_as) in TLS12_SUITES {
        let flags = format!("{} -tls1_2 -cipher {suite}", chain.openssl_flags());
        let mut server = Server::start(&sandbox, &flags);
        let tunnel =
            server.tunnel(&sandbox, &format!("--policy compatible --ca {}", chain.root_file()));
        assert_eq!(answers_through(&tunnel), taken_as.is_some(), "{suite}");
        let line = tunnel.access(0);
        if taken_as.is_some() {
            server.process.wait_for(&format!("Ciphersuite: {suite}"));
            logged(&line, json!({"outcome": "ok", "version": "TLSv1.2", "cipher": taken_as}));
        } else {
            server.process.wait_for("no shared cipher");
            refused(&line, "peer_refused", "HandshakeFailure");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn only_compatible_serves_tls12() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    for policy in TLS13_ONLY_POLICIES {
        let serve = sandbox.serve(&format!("--to {echo} --policy {policy}"));
        Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} -tls1_2"))
            .assert_refused("protocol version");
        let line = serve.access(0);
        refused(&line, "refused_policy", "needs TLSv1.3, and the client offered TLSv1.2");
        logged(&line, json!({"admitted_by": ["compatible"]}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn even_compatible_refuses_tls11_with_the_alert_for_an_old_version() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve_echo("--policy compatible");
    let visit = Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {TLS11}"));
    refused(&serve.access(0), "refused_policy", "1.1");

    visit.assert_refused("protocol version");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_refuses_versions_below_its_policy() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, P256);
    // The stricter policies won't start without a root that they permit.
    let roots = [chain.root_file(), Chain::uniform(&sandbox, ML_DSA_87).root_file()];
    concatenate(&sandbox, "roots.crt", &roots);
    let tls12 = TLS13_ONLY_POLICIES.map(|policy| (policy, "-tls1_2"));
    for (policy, version) in tls12.into_iter().chain([("compatible", TLS11)]) {
        let mut server = Server::start(&sandbox, &format!("{} {version}", chain.openssl_flags()));
        let tunnel = server.tunnel(&sandbox, &format!("--policy {policy} --ca roots.crt"));
        assert!(!answers_through(&tunnel), "{version} under {policy}");
        server.process.wait_for("unsupported protocol");
        refused(&tunnel.access(0), "peer_refused", "ProtocolVersion");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_takes_the_first_suite_of_the_clients_that_its_policy_has() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    // What the client lists, what most policies choose, and what cnsa2 chooses.
    let offers: [(&[&str], _, _); 5] = [
        (&[AES_128, CHACHA, AES_256], Some(AES_128), Some(AES_256)),
        (&[CHACHA, AES_256, AES_128], Some(CHACHA), Some(AES_256)),
        (&[CCM, AES_256, AES_128], Some(AES_256), Some(AES_256)),
        (&[CHACHA, AES_128], Some(CHACHA), None),
        (&[CCM], None, None),
    ];
    for policy in ["compatible", "hybrid", "post-quantum", "cnsa2"] {
        let serve = sandbox.serve(&format!("--to {echo} --policy {policy}"));
        for (index, (offer, usual, cnsa2)) in offers.into_iter().enumerate() {
            let suites = offer.join(":");
            let flags =
                format!("{TRUST_LOCAL_CA} -groups X25519MLKEM768:MLKEM1024 -ciphersuites {suites}");
            let (visit, line) = (Visit::to(&sandbox, &serve, &flags), serve.access(index));
            if let Some(suite) = if policy == "cnsa2" { cnsa2 } else { usual } {
                visit.assert_served().assert_says(&format!("TLSv1.3, Cipher is {suite}"));
                logged(&line, json!({"outcome": "ok", "cipher": suite}));
            } else {
                visit.assert_refused("handshake failure");
                refused(&line, "refused_policy", "needs a cipher suite among");
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_offers_only_the_suites_of_its_policy() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, ML_DSA_87);
    let usual = &[AES_128, AES_256, CHACHA][..];
    for (policy, offered) in
        [("compatible", usual), ("hybrid", usual), ("post-quantum", usual), ("cnsa2", &[AES_256])]
    {
        for suite in [AES_128, AES_256, CHACHA, CCM] {
            let flags = format!("-tls1_3 -groups X25519MLKEM768:MLKEM1024 -ciphersuites {suite}");
            let mut server = Server::start(&sandbox, &format!("{} {flags}", chain.openssl_flags()));
            let tunnel =
                server.tunnel(&sandbox, &format!("--policy {policy} --ca {}", chain.root_file()));
            assert_eq!(answers_through(&tunnel), offered.contains(&suite), "{suite}, {policy}");
            if offered.contains(&suite) {
                server.process.wait_for(&format!("Ciphersuite: {suite}"));
                logged(&tunnel.access(0), json!({"outcome": "ok", "cipher": suite}));
            } else {
                server.process.wait_for("no shared cipher");
                refused(&tunnel.access(0), "peer_refused", "HandshakeFailure");
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_server_that_asks_to_renegotiate_isnt_left_waiting() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, P256);
    let mut server = Server::spawn(&sandbox, &format!("-tls1_2 {}", chain.openssl_flags()));
    let tunnel =
        server.tunnel(&sandbox, &format!("--policy compatible --ca {}", chain.root_file()));

    let mut client = TcpStream::connect(tunnel.address()).unwrap();
    client.write_all(format!("{PROBE}\n").as_bytes()).unwrap();
    server.process.wait_for(PROBE);
    server.process.type_line("r");
    server.process.wait_for("no renegotiation");
}
