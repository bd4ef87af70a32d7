//! curl through an HTTP listener, over both versions of HTTP.

use std::fs::File;
use std::path::Path;
use std::process::Stdio;

use serde_json::{Value, json};

use crate::peers::{Process, Report, bin_folder, openssl};
use crate::support::ca::{CLASSICAL, CLIENT_NAME, QUICK_ROOT, presenting};
use crate::support::expect::refused;
use crate::support::http_listener::HttpListener;
use crate::support::logged;

/// As the log names it, and curl's flag.
const VERSIONS: [(&str, &str); 2] = [("1.1", "--http1.1"), ("2", "--http2")];
/// More than every buffer and window on the way.
const LARGE: usize = 32 << 20;
const DEBIAN_CURL: &str = "/usr/bin/curl";

fn strict_listener(ca_flags: &str) -> HttpListener {
    HttpListener::start("web_service.py", ca_flags, "post-quantum", None)
}

/// Saves the answer's body as `answer`. Its input is the file `large`, if there is one.
fn run(program: &Path, listener: &HttpListener, path: &str, flags: &str) -> Report {
    let sandbox = &listener.sandbox;
    let arguments = format!(
        "--disable --verbose --silent --show-error --ipv4 --cacert ca/root.crt --output answer \
         {flags} https://{}{path}",
        listener.host()
    );
    sandbox.write("answer", "");
    let mut command = sandbox.command(program, &arguments);
    command.env_clear();
    let input = File::open(sandbox.path("large")).map_or(Stdio::null(), Stdio::from);
    Process::spawn_with_input(command, input).finish()
}

fn curl(listener: &HttpListener, path: &str, flags: &str) -> Report {
    run(&bin_folder().join("curl"), listener, path, flags)
}

fn answer(listener: &HttpListener) -> Value {
    listener.sandbox.read_json("answer")
}

fn sha256(listener: &HttpListener, file: &str) -> String {
    openssl::run(&listener.sandbox, &format!("dgst -sha256 -r {file}"))[..64].to_owned()
}

/// Writes the file `large`, and gives its hash.
fn make_large_file(listener: &HttpListener) -> String {
    openssl::run(&listener.sandbox, &format!("rand -out large {LARGE}"));
    sha256(listener, "large")
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_service_learns_who_called_by_certificate_or_token() {
    let listener = strict_listener("");
    let forged = "--header X-Qshield-Roles:admin --header X-Qshield-Tenant:globex";
    let token = format!("--oauth2-bearer {}", listener.token());
    for (version, flag) in VERSIONS {
        for (credential, proof) in [("certificate", &presenting("client")), ("token", &token)] {
            let path = format!("/v1/acme/{credential}/{version}");
            curl(&listener, &path, &format!("{flag} {proof} {forged}"))
                .assert_success()
                .assert_says(&format!("< HTTP/{version} 200"));
            let told = answer(&listener);
            logged(&told, json!({"x-qshield-identity": CLIENT_NAME, "x-qshield-tenant": "acme"}));
            logged(
                &told,
                json!({"x-qshield-roles": "submitter", "x-qshield-authentication": "quantum-safe"}),
            );
            assert_eq!(told.get("authorization"), None);
            let line = listener.request(0, &path);
            logged(&line, json!({"outcome": "ok", "http": version, "credential": credential}));
            logged(&line, json!({"group": "X25519MLKEM768", "downgrade": false}));
        }
        curl(&listener, "/v1/acme/jobs", flag).assert_says(&format!("< HTTP/{version} 401"));
        logged(&answer(&listener), json!({"error": "unauthenticated"}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_token_that_curl_fetches_over_mutual_tls_works() {
    let listener = strict_listener(QUICK_ROOT);
    for (version, flag) in VERSIONS {
        let login = format!("{flag} --request POST {}", presenting("client"));
        curl(&listener, "/.qshield/token", &login).assert_success();
        let token = answer(&listener)["access_token"].as_str().unwrap().to_owned();
        curl(&listener, "/v1/acme/jobs", &format!("{flag} --oauth2-bearer {token}"))
            .assert_says(&format!("< HTTP/{version} 200"));
        assert!(!listener.gateway.log().contains(&token));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_large_upload_arrives_whole_with_or_without_a_length() {
    let listener = strict_listener(QUICK_ROOT);
    let hash = make_large_file(&listener);
    for (version, flag) in VERSIONS {
        for (source, length) in [("large", json!(LARGE.to_string())), ("-", Value::Null)] {
            let path = format!("/v1/acme/{source}/{version}");
            curl(
                &listener,
                &path,
                &format!("{flag} {} --upload-file {source}", presenting("client")),
            )
            .assert_success();
            let told = answer(&listener);
            assert_eq!((&told["sha256"], &told["content-length"]), (&json!(hash), &length));
            let line = listener.request(0, &path);
            logged(&line, json!({"outcome": "ok", "http": version, "bytes_in": LARGE}));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_large_download_arrives_whole() {
    let listener = strict_listener(QUICK_ROOT);
    let (hash, path) = (make_large_file(&listener), "/v1/acme/download");
    for (index, (version, flag)) in VERSIONS.into_iter().enumerate() {
        curl(&listener, path, &format!("{flag} {}", presenting("client"))).assert_success();
        assert_eq!(sha256(&listener, "answer"), hash, "over HTTP/{version}");
        let line = listener.request(index, path);
        logged(&line, json!({"outcome": "ok", "http": version, "bytes_out": LARGE}));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn expect_100_continue_is_answered_only_if_the_request_is_allowed() {
    let listener = strict_listener(QUICK_ROOT);
    let hash = make_large_file(&listener);
    for (version, flag) in VERSIONS {
        let upload = format!(
            "{flag} {} --upload-file large --header Expect:100-continue --expect100-timeout 600 \
             --write-out sent=%{{size_upload}};",
            presenting("client")
        );
        let go_on = format!("< HTTP/{version} 100");
        curl(&listener, "/v1/acme/file", &upload).assert_success().assert_says(&go_on);
        logged(&answer(&listener), json!({"sha256": hash}));
        curl(&listener, "/v1/globex/file", &upload)
            .assert_says(&format!("< HTTP/{version} 403"))
            .assert_never_says(&go_on)
            .assert_says("sent=0;");
    }
}

/// Closing on a client that is still sending resets the connection, which can lose the answer.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_refusal_during_a_large_upload_is_still_read() {
    let listener = strict_listener(QUICK_ROOT);
    make_large_file(&listener);
    for (version, flag) in VERSIONS {
        for source in ["large", "-"].repeat(5) {
            let upload =
                format!("{flag} {} --header Expect: --upload-file {source}", presenting("client"));
            curl(&listener, "/v1/globex/file", &upload)
                .assert_success()
                .assert_says(&format!("< HTTP/{version} 403"));
            logged(&answer(&listener), json!({"error": "forbidden"}));
        }
    }
}

/// The service's close fails the gateway's next write, with the answer already there to be read.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_services_own_refusal_during_a_large_upload_is_passed_on() {
    let listener = strict_listener(QUICK_ROOT);
    make_large_file(&listener);
    for (version, flag) in VERSIONS.repeat(25) {
        let upload =
            format!("{flag} {} --header Expect: --upload-file large", presenting("client"));
        curl(&listener, "/v1/acme/too-large", &upload)
            .assert_says(&format!("< HTTP/{version} 413"));
    }
}

fn debian_curl(listener: &HttpListener, path: &str, flags: &str) -> Report {
    let version = Process::run(listener.sandbox.command(DEBIAN_CURL, "--version"));
    let is_old = version.output.contains("OpenSSL/3.0.");
    assert!(is_old, "{DEBIAN_CURL} must be on OpenSSL 3.0; run this on Debian 12 or Ubuntu 24.04");
    run(Path::new(DEBIAN_CURL), listener, path, &format!("{} {flags}", presenting("client")))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_old_curl_gets_in_only_by_a_legacy_rule_and_is_logged_as_a_downgrade() {
    let open = "/v1/acme/status";
    let listener = HttpListener::start("web_service.py", CLASSICAL, "compatible", Some(open));
    for (index, (version, flag)) in VERSIONS.into_iter().enumerate() {
        debian_curl(&listener, open, flag).assert_success();
        logged(&answer(&listener), json!({"x-qshield-authentication": "classical"}));
        let line = listener.request(index, open);
        logged(&line, json!({"outcome": "ok", "http": version, "identity": CLIENT_NAME}));
        logged(
            &line,
            json!({"group": "X25519", "client_signature": "ECDSA-P256", "downgrade": true}),
        );

        debian_curl(&listener, "/v1/acme/jobs", flag).assert_says(&format!("< HTTP/{version} 403"));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_legacy_rule_does_not_let_an_old_curl_past_the_default_policy() {
    let open = "/v1/acme/status";
    let listener = HttpListener::start("web_service.py", CLASSICAL, "hybrid", Some(open));
    debian_curl(&listener, open, "").assert_failure().assert_says("handshake failure");
    refused(&listener.gateway.access(0), "refused_policy", "policy compatible would admit it");
}
