//! A gateway gets its certificates from Pebble, Let's Encrypt's test CA.

use std::net::TcpStream;

use serde_json::json;

use super::with_test_names;
use crate::peers::certificates::{Chain, P256};
use crate::peers::{Process, openssl};
use crate::support::ca::{QUICK_ROOT, issue};
use crate::support::{Sandbox, assert_says, backend, echoes, eventually, logged};

const FLAGS: &str = "--acme https://localhost:14000/dir --acme-ca ECDSA-P256-root.crt";

/// Its root is new at each start, and goes to `pebble.crt`.
fn start_pebble(sandbox: &Sandbox, lifetime_seconds: u32) -> Process {
    if !sandbox.path("ECDSA-P256.key").exists() {
        Chain::uniform(sandbox, P256);
    }
    let settings = json!({ "pebble": {
        "listenAddress": "127.0.0.1:14000", "managementListenAddress": "127.0.0.1:15000",
        "certificate": "ECDSA-P256.chain", "privateKey": "ECDSA-P256.key", "httpPort": 80, "tlsPort": 443,
        "certificateValidityPeriod": lifetime_seconds,
        "profiles": { "default": { "description": "short", "validityPeriod": lifetime_seconds } },
    }});
    sandbox.write("pebble.json", settings.to_string());
    let mut command = sandbox.command("pebble", "-config pebble.json");
    // It still rejects one good nonce in twenty.
    command.env("PEBBLE_VA_NOSLEEP", "1").env("PEBBLE_AUTHZREUSE", "0");
    let pebble = Process::spawn(command);
    eventually("Pebble listens", || {
        [14000, 15000].iter().all(|port| TcpStream::connect(("127.0.0.1", *port)).is_ok())
    });
    let root = "--silent --fail --noproxy * --cacert ECDSA-P256-root.crt --output pebble.crt https://localhost:15000/roots/0";
    Process::run(sandbox.command("curl", root)).assert_success();
    pebble
}

/// The digest of the leaf, if OpenSSL verifies the chain under Pebble's root.
fn served(sandbox: &Sandbox, name: &str) -> Option<String> {
    let arguments = format!(
        "s_client -connect 127.0.0.1:443 -servername {name} -verify_hostname {name} -verify_return_error -CAfile pebble.crt"
    );
    let report = Process::run(openssl::command(sandbox, &arguments));
    report.output.split("-----").nth(2).filter(|_| report.succeeded).map(str::to_owned)
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn tls_alpn_gets_and_renews_a_certificate_from_a_validator_that_the_policy_would_refuse() {
    with_test_names(|| {
        let sandbox = Sandbox::new();
        let _pebble = start_pebble(&sandbox, 9);
        sandbox.ok(&format!("ca init --dir ca {QUICK_ROOT}"));
        issue(&sandbox, "own", "--name app.test");
        let own = "--cert own.crt --key own.key";
        let gateway = sandbox.start(&format!(
            "serve --listen 443 --to {} --name app.test {FLAGS} {own}",
            backend::echo()
        ));

        let mut seen = Vec::new();
        eventually("it has served two certificates", || {
            seen.extend(served(&sandbox, "app.test"));
            seen.dedup();
            seen.len() == 2
        });
        gateway.assert_outcome("acme_challenge", "answered tls-alpn-01 for app.test");
        // The public chain comes first, and a client that names the private CA gets that one's.
        let connect = sandbox.connect("--to app.test:443 --ca ca/root.crt");
        echoes(connect.address()).unwrap();
        logged(&connect.access(0), json!({"signature": "ML-DSA-65"}));
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn http_gets_one_for_each_route_beside_a_redirect_and_again_from_a_ca_that_forgot_the_account() {
    with_test_names(|| {
        let sandbox = Sandbox::new();
        let pebble = start_pebble(&sandbox, 3600);
        let route = |name: &str| {
            format!("[[serve.route]]\nsni = '{name}'\nto = '{}'\n", backend::http("hello".into()))
        };
        let settings = "[[serve]]\nlisten = 443\nprotocol = 'http'\nredirect_from = 80\nacme_http = 80\n\
             acme = 'https://localhost:14000/dir'\nacme_ca = 'ECDSA-P256-root.crt'\nacme_email = 'ops@example.com'\n";
        sandbox.write("q.toml", [settings, &route("app.test"), &route("api.test")].concat());
        let gateway = sandbox.start("run q.toml");
        for name in ["app.test", "api.test"] {
            eventually("it is served", || served(&sandbox, name).is_some());
        }
        let ask = |path: &str| {
            let arguments = format!("--silent --include --noproxy * http://app.test{path}");
            Process::run(sandbox.command("curl", &arguments)).output
        };
        assert_says(&ask("/a"), "location: https://app.test/a");
        assert_says(&ask("/.well-known/acme-challenge/old"), "404 Not Found");

        drop((pebble, gateway));
        let _pebble = start_pebble(&sandbox, 3600);
        sandbox
            .write("q.toml", [settings, "acme_algorithm = 'P-384'\n", &route("app.test")].concat());
        let gateway = sandbox.start("run q.toml");
        gateway.wait_for("the CA no longer knows our account");
        eventually("it is served", || served(&sandbox, "app.test").is_some());
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_that_poses_as_a_validator_reaches_the_challenge_and_nothing_else() {
    with_test_names(|| {
        let (sandbox, service) = (Sandbox::new(), backend::Manual::new());
        let pebble = start_pebble(&sandbox, 3600);
        let gateway = sandbox.start(&format!(
            "serve --listen 443 --to {} --name app.test --alpn h2 {FLAGS}",
            service.address
        ));
        gateway.wait_for("reloaded");
        drop(pebble);
        let visit = |flags: &str| {
            let arguments =
                format!("s_client -connect 127.0.0.1:443 -groups X25519:P-256 -ign_eof {flags}");
            let mut client = Process::spawn(openssl::command(&sandbox, &arguments));
            client.type_line(openssl::PROBE);
            client.finish()
        };
        visit("-servername app.test -alpn acme-tls/1").assert_says("alert no application protocol");

        // As another gateway with this home would, in the middle of an order.
        let mut folders =
            sandbox.path("home/acme").read_dir().unwrap().map(|entry| entry.unwrap().path());
        let challenge =
            folders.find(|path| path.is_dir()).unwrap().join("names/app.test/challenge");
        std::fs::write(challenge, "token.thumbprint").unwrap();
        for flags in ["-alpn acme-tls/1", "-alpn acme-tls/1 -tls1_2", "-alpn h2,acme-tls/1"] {
            visit(&format!("-servername app.test {flags}"))
                .assert_says("ALPN protocol: acme-tls/1");
        }
        for flags in [
            "-servername app.test",
            "-servername app.test -alpn h2",
            "-servername api.test -alpn acme-tls/1",
        ] {
            visit(flags).assert_says("alert handshake failure");
        }
        gateway.wait_for_nth(2, "\"outcome\":\"refused_policy\"");
        assert!(!service.was_dialled());
    });
}
