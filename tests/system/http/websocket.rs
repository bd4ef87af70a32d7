//! Python's `websockets` on both sides of an HTTP listener.

use serde_json::{Value, json};

use crate::peers::python::observe;
use crate::support::ca::{CLASSICAL, CLIENT_NAME, QUICK_ROOT, presenting};
use crate::support::http_listener::HttpListener;
use crate::support::logged;

const PEER: &str = "websocket_peer.py";
const EVENTS: &str = "/v1/acme/events";

fn whole_conversation() -> Value {
    json!({
        "greeting": CLIENT_NAME, "subprotocol": "jobs", "text": true, "large": true,
        "fragments": true, "pong": true, "close_code": 4000,
    })
}

/// Python's TLS is the system's OpenSSL, which may know nothing post-quantum.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_converses_directly_as_a_legacy_client() {
    let listener = HttpListener::start(PEER, CLASSICAL, "compatible", Some(EVENTS));
    let visit = |path: &str| {
        let arguments =
            format!("wss://{}{path} --ca ca/root.crt {}", listener.host(), presenting("client"));
        observe(&listener.sandbox, PEER, &arguments)
    };
    assert_eq!(visit(EVENTS), whole_conversation());
    logged(
        &listener.request(0, EVENTS),
        json!({"code": 101, "credential": "certificate", "downgrade": true}),
    );
    assert_eq!(visit("/v1/acme/other"), json!({"refused": 403}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_converses_through_connect_with_a_token() {
    let listener = HttpListener::start(PEER, QUICK_ROOT, "post-quantum", None);
    let (tunnel, token) = (listener.tunnel(""), format!("--token {}", listener.token()));
    let visit = |path: &str, flags: &str| {
        observe(&listener.sandbox, PEER, &format!("ws://{}{path} {flags}", tunnel.address()))
    };
    assert_eq!(visit(EVENTS, &token), whole_conversation());
    let line = listener.request(0, EVENTS);
    logged(&line, json!({"outcome": "ok", "code": 101, "credential": "token", "downgrade": false}));
    assert_eq!(visit("/v1/globex/events", &token), json!({"refused": 403}));
    assert_eq!(visit(EVENTS, ""), json!({"refused": 401}));
}
