//! Python's `grpcio` on both sides of an HTTP listener.

use serde_json::{Value, json};

use crate::peers::python::observe;
use crate::support::ca::{CLIENT_NAME, QUICK_ROOT, presenting};
use crate::support::http_listener::HttpListener;
use crate::support::logged;

const PEER: &str = "grpc_peer.py";

fn as_a_submitter() -> Value {
    json!({
        "unary": format!("you are {CLIENT_NAME}"),
        "admin": "PERMISSION_DENIED",
        "both_ways": {"intact": 21, "code": "OK"},
        "failure": {
            "messages": ["started"], "job": "7",
            "code": "FAILED_PRECONDITION", "details": "100% of |ψ⟩ is gone",
        },
    })
}

fn strict_listener(ca_flags: &str) -> HttpListener {
    HttpListener::start(PEER, ca_flags, "post-quantum", None)
}

fn call_directly(listener: &HttpListener, flags: &str) -> Value {
    observe(&listener.sandbox, PEER, &format!("{} {flags}", listener.host()))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_calls_directly_with_an_ml_dsa_certificate_or_a_token() {
    let listener = strict_listener(QUICK_ROOT);
    let clients =
        [("certificate", presenting("client")), ("token", format!("--token {}", listener.token()))];
    for (index, (credential, flags)) in clients.into_iter().enumerate() {
        let seen = call_directly(&listener, &format!("--ca ca/root.crt {flags}"));
        assert_eq!(seen, as_a_submitter(), "with a {credential}");
        let line = listener.request(index, "/Jobs/Reverse");
        logged(&line, json!({"outcome": "ok", "http": "2", "group": "X25519MLKEM768"}));
        logged(&line, json!({"credential": credential, "downgrade": false}));
        logged(&listener.request(index, "/Admin/Name"), json!({"outcome": "forbidden"}));
    }
}

/// Its TLS knows ML-DSA and not SLH-DSA.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn under_the_default_root_a_client_trusts_the_issuing_ca() {
    let listener = strict_listener("");
    let flags = format!("--ca ca/issuing/1.crt {}", presenting("client"));
    assert_eq!(call_directly(&listener, &flags), as_a_submitter());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_cleartext_client_calls_through_connect() {
    let listener = strict_listener(QUICK_ROOT);
    let tunnel = listener.tunnel(&format!("--alpn h2 {}", presenting("client")));
    assert_eq!(observe(&listener.sandbox, PEER, &tunnel.address().to_string()), as_a_submitter());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn every_kind_of_call_without_a_token_is_unauthenticated() {
    let seen = call_directly(&strict_listener(QUICK_ROOT), "--ca ca/root.crt");
    let code = "UNAUTHENTICATED";
    logged(&seen, json!({"unary": code, "both_ways": {"intact": 0, "code": code}}));
    logged(&seen["failure"], json!({"messages": [], "code": code}));
}
