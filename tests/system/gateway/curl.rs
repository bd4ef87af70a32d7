//! curl as the client, of `serve` and of `connect`.

use std::process::Command;

use serde_json::json;

use crate::peers::{Process, Report, bin_folder};
use crate::support::expect::refused;
use crate::support::{Gateway, Sandbox, backend, logged};

/// Long enough to fill every buffer on the way several times.
const BODY_LINES: usize = 200_000;

fn body() -> String {
    (0..BODY_LINES).map(|number| format!("line {number}\n")).collect()
}

/// Answers any request with [`body`].
/// Keeps the user's proxy settings and `.curlrc` out of it.
fn run_isolated(mut command: Command) -> Report {
    command.env_clear().env("PATH", bin_folder()).env("HOME", "/nonexistent");
    Process::run(command)
}

/// Saves the response as `fetched`.
fn fetch(sandbox: &Sandbox, flags: &str) -> Report {
    let arguments = format!("--verbose --silent --show-error --fail --output fetched {flags}");
    run_isolated(sandbox.command(bin_folder().join("curl"), &arguments))
}

fn fetch_over_tls(sandbox: &Sandbox, serve: &Gateway, flags: &str) -> Report {
    let url = format!("https://localhost:{}/", serve.address().port());
    fetch(sandbox, &format!("--ipv4 --cacert home/local-ca/ca.crt {flags} {url}"))
}

#[track_caller]
fn assert_body_arrived(sandbox: &Sandbox) {
    assert!(sandbox.read("fetched") == body(), "the body changed on the way");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn curl_fetches_from_a_web_server_behind_serve() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve(&format!("--to {} --alpn http/1.1", backend::http(body())));
    fetch_over_tls(&sandbox, &serve, "")
        .assert_success()
        .assert_says("/ X25519MLKEM768 /")
        .assert_says("ALPN: server accepted http/1.1");
    assert_body_arrived(&sandbox);
    let line = serve.access(0);
    logged(&line, json!({"outcome": "ok", "group": "X25519MLKEM768", "sni": "localhost"}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_classical_curl_is_refused_by_default_and_served_under_compatible() {
    let (sandbox, web) = (Sandbox::new(), backend::http(body()));
    let classical = "--curves X25519 --sigalgs ecdsa_secp256r1_sha256:rsa_pss_rsae_sha256";

    let serve = sandbox.serve(&format!("--to {web}"));
    fetch_over_tls(&sandbox, &serve, classical).assert_failure().assert_says("handshake failure");
    refused(&serve.access(0), "refused_policy", "offered X25519; policy compatible would admit it");

    let serve = sandbox.serve(&format!("--to {web} --policy compatible"));
    fetch_over_tls(&sandbox, &serve, classical).assert_success();
    assert_body_arrived(&sandbox);
    let line = serve.access(0);
    logged(&line, json!({"outcome": "ok", "group": "X25519", "signature": "ECDSA-P256"}));
    logged(&line, json!({"status": "classical", "authentication": "classical"}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_cleartext_curl_is_carried_by_connect_and_serve() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve(&format!("--to {} --policy post-quantum", backend::http(body())));
    let tunnel = sandbox.connect(&format!("--to {} --policy post-quantum", serve.address()));
    fetch(&sandbox, &format!("http://{}/", tunnel.address())).assert_success();
    assert_body_arrived(&sandbox);
    for line in [serve.access(0), tunnel.access(0)] {
        logged(&line, json!({"outcome": "ok", "group": "X25519MLKEM768"}));
        logged(&line, json!({"authentication": "quantum-safe"}));
    }
}
