//! Who gets in, and whom `connect` believes, by certificates that OpenSSL made.

use serde_json::json;

use crate::peers::certificates::{
    self, Chain, FOR_LOCALHOST, KeyKind, ML_DSA_65, ML_DSA_87, P256, certify, concatenate,
};
use crate::peers::openssl::{Server, TRUST_LOCAL_CA, Visit, answers_through};
use crate::support::expect::refused;
use crate::support::{Sandbox, backend, logged};

const KINDS: [KeyKind; 2] = [ML_DSA_65, P256];
const LONG_AGO: &str = "-not_before 20200101000000Z -not_after 20200201000000Z";

/// Makes `root.crt` with an intermediate under it, for [`issue`].
fn make_authority(sandbox: &Sandbox, kind: KeyKind) {
    certificates::root(sandbox, "root", kind);
    certificates::intermediate(sandbox, "issuer", kind, "root");
}

/// Gives the flags with which OpenSSL presents the new certificate and its intermediate.
fn issue(sandbox: &Sandbox, name: &str, kind: KeyKind, flags: &str) -> String {
    certificates::key(sandbox, name, kind.recipe);
    certify(sandbox, name, "issuer", flags);
    format!("-cert {name}.crt -key {name}.key -cert_chain issuer.crt")
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_admits_clients_by_dns_or_uri_name() {
    for kind in KINDS {
        let sandbox = Sandbox::new();
        make_authority(&sandbox, kind);
        let allow = "--allow api.example --allow spiffe://example/billing";
        let serve = sandbox.serve_echo(&format!("--client-ca root.crt {allow}"));
        let clients = [
            ("client", "DNS:api.example", Some("api.example")),
            ("client", "URI:spiffe://example/billing", Some("spiffe://example/billing")),
            ("client", "DNS:web.example", None),
            ("client", "URI:spiffe://example/billing/reports", None),
            // A common name is not a name to allow.
            ("api.example", "DNS:web.example", None),
        ];
        for (index, (common_name, names, identity)) in clients.into_iter().enumerate() {
            let client =
                issue(&sandbox, common_name, kind, &format!("-addext subjectAltName={names}"));
            let visit = Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {client}"));
            let line = serve.access(index);
            if identity.is_some() {
                visit.assert_served();
                logged(&line, json!({"outcome": "ok", "identity": identity}));
                logged(&line, json!({"client_signature": kind.name}));
            } else {
                visit.assert_refused("access denied");
                refused(&line, "refused_name", names.split_once(':').unwrap().1);
            }
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_refuses_clients_without_a_sound_certificate() {
    for kind in KINDS {
        let (sandbox, service) = (Sandbox::new(), backend::Manual::new());
        make_authority(&sandbox, kind);
        let serve = sandbox.serve(&format!("--to {} --client-ca root.crt", service.address));
        let stranger = Chain::uniform(&sandbox, kind).openssl_flags();
        let expired = issue(&sandbox, "expired", kind, &format!("{FOR_LOCALHOST} {LONG_AGO}"));
        let server_only = issue(&sandbox, "server", kind, "-addext extendedKeyUsage=serverAuth");
        issue(&sandbox, "alone", kind, FOR_LOCALHOST);
        let clients = [
            ("", "certificate required", "sent no certificate"),
            (&stranger, "unknown ca", "no trusted CA issued"),
            ("-cert alone.crt -key alone.key", "unknown ca", "missing intermediate"),
            (&expired, "certificate expired", "expired at 2020-02-01"),
            (&server_only, "unsupported certificate", "doesn't include client authentication"),
        ];
        for (index, (client, alert, reason)) in clients.into_iter().enumerate() {
            Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {client}"))
                .assert_refused(alert);
            refused(&serve.access(index), "refused_certificate", reason);
        }
        assert!(!service.was_dialled());
    }
}

/// An ML-DSA-87 client is still writing when its chain is refused. Closing then would reset the
/// connection, and the client would see a broken pipe and not the alert.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_refused_in_the_middle_of_its_flight_hears_why() {
    let sandbox = Sandbox::new();
    make_authority(&sandbox, ML_DSA_87);
    let serve = sandbox.serve_echo("--client-ca root.crt");
    let stranger = Chain::uniform(&sandbox, ML_DSA_87).openssl_flags();
    for index in 0..10 {
        Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {stranger}"))
            .assert_refused("unknown ca");
        refused(&serve.access(index), "refused_certificate", "no trusted CA issued");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_proves_itself_to_a_server_that_asks() {
    for kind in KINDS {
        let sandbox = Sandbox::new();
        make_authority(&sandbox, kind);
        let presents = issue(&sandbox, "server", kind, FOR_LOCALHOST);
        let asks = "-Verify 2 -verify_return_error -verifyCAfile root.crt";
        let mut server = Server::start(&sandbox, &format!("{presents} {asks}"));

        issue(&sandbox, "client", kind, "-addext subjectAltName=DNS:api.example");
        concatenate(&sandbox, "client.chain", &["client.crt", "issuer.crt"]);
        let tunnel = server.tunnel(&sandbox, "--ca root.crt --cert client.chain --key client.key");
        assert!(answers_through(&tunnel));
        server.process.wait_for("Peer certificate: CN=client");
        server.process.wait_for("Verification: OK");
        logged(&tunnel.access(0), json!({"outcome": "ok", "client_signature": kind.name}));

        let stranger = Chain::uniform(&sandbox, kind).qshield_flags();
        for (client, complaint, alert) in [
            ("", "peer did not return a certificate", "CertificateRequired"),
            (&stranger, "certificate verify failed", "UnknownCA"),
        ] {
            let tunnel = server.tunnel(&sandbox, &format!("--ca root.crt {client}"));
            assert!(!answers_through(&tunnel));
            server.process.wait_for(complaint);
            let line = tunnel.access(0);
            // In TLS 1.3 the server's verdict comes after the client's handshake has ended.
            logged(&line, json!({"outcome": "peer_refused", "bytes_out": 0}));
            assert!(line["reason"].as_str().unwrap().contains(alert), "{line}");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_refuses_servers_without_a_sound_certificate() {
    for kind in KINDS {
        let sandbox = Sandbox::new();
        make_authority(&sandbox, kind);
        let stranger = Chain::uniform(&sandbox, kind).openssl_flags();
        let expired = issue(&sandbox, "expired", kind, &format!("{FOR_LOCALHOST} {LONG_AGO}"));
        let misnamed = issue(&sandbox, "other", kind, "-addext subjectAltName=DNS:other.example");
        for (presents, alert, reason) in [
            (stranger, "alert unknown ca", "no trusted CA issued"),
            (expired, "alert certificate expired", "expired at 2020-02-01"),
            (misnamed, "alert bad certificate", "isn't for localhost; its names are other.example"),
        ] {
            let mut server = Server::start(&sandbox, &presents);
            let tunnel = server.tunnel(&sandbox, "--ca root.crt");
            assert!(!answers_through(&tunnel));
            server.process.wait_for(alert);
            refused(&tunnel.access(0), "refused_certificate", reason);
        }
    }
}
