//! Keys on PKCS#11 tokens.

use std::fs;

use rustix::process::Signal;

use crate::peers::Process;
use crate::peers::certificates::{self, ED25519, KeyKind, ML_DSA_65, P256, P384, RSA};
use crate::peers::openssl::{self, PROBE, Server, Visit, answers_through};
use crate::peers::token::{PIN, SOFTHSM, Token};
use crate::support::ca::{CLASSICAL, fails};
use crate::support::{Fleet, Gateway, Load, Sandbox, backend, eventually};

const TRUST: &str = "-CAfile ca/root.crt";

/// Certifies the token's key `name` for localhost, and serves with it.
fn serve_with(sandbox: &Sandbox, token: &Token, name: &str, flags: &str) -> Gateway {
    sandbox.ok(&format!(
        "ca issue --dir ca --name localhost --usage both --out {name} --key {} {flags}",
        token.uri(name)
    ));
    sandbox.serve_echo(&format!("--cert {name}.crt --key {}", token.uri(name)))
}

fn assert_signs_as(sandbox: &Sandbox, server: &Gateway, kind: KeyKind) {
    let visit = Visit::to(sandbox, server, &format!("{TRUST} -sigalgs {}", kind.scheme));
    visit.assert_served().assert_says(&format!("Peer signature type: {}", kind.scheme));
}

fn assert_no_key_is_in(sandbox: &Sandbox, folders: &str) {
    Process::run(sandbox.command("grep", &format!("-rl PRIVATE.KEY {folders}")))
        .assert_failure()
        .assert_never_says("/");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_ca_and_gateways_work_with_every_key_on_kryoptic() {
    let mut sandbox = Sandbox::new();
    let token = Token::kryoptic(&mut sandbox);
    sandbox.ok(&format!(
        "ca init --dir ca --root-key {} --key {}",
        token.uri("root"),
        token.uri("issuing")
    ));
    for kind in [ML_DSA_65, ED25519] {
        assert_signs_as(
            &sandbox,
            &serve_with(&sandbox, &token, kind.name, &format!("--algorithm {}", kind.name)),
            kind,
        );
    }
    sandbox.ok("ca roll --dir ca");
    sandbox.ok("ca renew --dir ca ML-DSA-65.crt");
    sandbox.ok("ca revoke --dir ca --cert Ed25519.crt");
    let verify = |name: &str| {
        let arguments = format!(
            "verify -x509_strict {TRUST} -crl_check_all -CRLfile ca/crl.pem -untrusted {name}.crt {name}.crt"
        );
        Process::run(openssl::command(&sandbox, &arguments))
    };
    verify("ML-DSA-65").assert_success();
    verify("Ed25519").assert_failure().assert_says("certificate revoked");

    certificates::root(&sandbox, "peer", P256);
    certificates::key(&sandbox, "server", P256.recipe);
    certificates::certify(&sandbox, "server", "peer", certificates::FOR_LOCALHOST);
    let server = Server::start(
        &sandbox,
        &format!("-cert server.crt -key server.key -Verify 2 -verify_return_error {TRUST}"),
    );
    assert!(answers_through(&server.tunnel(
        &sandbox,
        &format!("--ca peer.crt --cert ML-DSA-65.crt --key {}", token.uri("ML-DSA-65"))
    )));

    sandbox
        .ok(&format!("key generate --algorithm ML-DSA-87 --out {}", token.uri("for-another-ca")));
    sandbox.write(
        "a.csr",
        sandbox.ok(&format!("cert request --name a.example --key {}", token.uri("for-another-ca"))),
    );
    assert!(openssl::run(&sandbox, "req -in a.csr -verify -noout -text").contains("DNS:a.example"));
    token.assert_keeps(&sandbox, 6);
    assert_no_key_is_in(&sandbox, "ca");
    assert!(!sandbox.path("ML-DSA-65.key").exists());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_fleet_rolls_out_and_rotates_with_its_keys_on_kryoptic() {
    let mut sandbox = Sandbox::new();
    let token = Token::kryoptic(&mut sandbox);
    let fleet = Fleet::with(sandbox, &format!("--pkcs11 {}", token.uri("")));
    let server = fleet.replica(
        &fleet.invite("db --replicas"),
        &format!("serve --listen 0 --public --to {}", backend::echo()),
    );
    let client = fleet.replica(
        &fleet.invite("app --replicas"),
        &format!("connect --listen 0 --server-name db --to {}", server.address()),
    );
    let load = Load::on(&[client.address()]);
    assert_eq!(fleet.json("apply cnsa2 --timeout 30s")["confirmed"], 2);
    fleet.sandbox.ok(&format!("key generate --algorithm ML-DSA-87 --out {}", token.uri("root")));
    fleet.sandbox.write("root.key", token.uri("root"));
    fleet.json(&format!("add-root --root-key {}", token.uri("root")));
    assert_eq!(fleet.rotate(""), 2);
    load.go_on_for(10);
    load.finish();

    let flags = format!(
        "s_client -connect {} -verify_return_error -verify_hostname db -groups MLKEM1024 -CAfile home/control/keys/node-ca.crt",
        server.address()
    );
    Visit::by(Process::spawn(openssl::command(&fleet.sandbox, &flags)))
        .assert_served()
        .assert_says("mldsa87");
    fleet.json("evidence --out e.json");
    fleet.json("evidence --verify e.json");
    // Twelve for each generation, and the root key.
    token.assert_keeps(&fleet.sandbox, 25);
    assert_no_key_is_in(&fleet.sandbox, "home");
    assert!(fleet.sandbox.read("home/control/keys/gen2-seal.key").starts_with("pkcs11:"));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn softhsm_does_the_classical_cases_and_each_mistake_is_named() {
    let mut sandbox = Sandbox::new();
    let token = Token::softhsm(&mut sandbox);
    let init =
        format!("ca init --dir ca --root-key {} --key {}", token.uri("root"), token.uri("issuing"));
    fails(&sandbox, &init, &["object=root: the token doesn't support this algorithm"]);
    sandbox.ok(&format!("{init} {CLASSICAL}"));
    for kind in [P256, P384, ED25519] {
        assert_signs_as(
            &sandbox,
            &serve_with(&sandbox, &token, kind.name, &format!("--algorithm {}", kind.name)),
            kind,
        );
    }
    token.as_user(&sandbox, "--keypairgen --key-type rsa:2048 --label rsa --id 07");
    let server = serve_with(&sandbox, &token, "rsa", "");
    assert_signs_as(&sandbox, &server, RSA);
    // With no public key on the token, the certificate has it.
    token.as_user(&sandbox, "--delete-object --type pubkey --id 07");
    let by_id = token.uri("rsa").replace("object=rsa", "id=%07;type=private");
    let server = sandbox.serve_echo(&format!("--policy compatible --cert rsa.crt --key {by_id}"));
    for scheme in ["rsa_pkcs1_sha256", "rsa_pkcs1_sha384", "rsa_pss_rsae_sha512"] {
        Visit::to(
            &sandbox,
            &server,
            &format!("{TRUST} -tls1_2 -sigalgs {scheme}:ecdsa_secp256r1_sha256"),
        )
        .assert_served();
    }

    let good = token.uri(P256.name);
    sandbox.write("wrong-pin", "0815");
    token.as_user(&sandbox, "--keypairgen --key-type EC:prime256v1 --label card --always-auth");
    for (key, cause) in [
        (good.replace(SOFTHSM, "/no/such.so"), "can't load the PKCS#11 module /no/such.so"),
        (good.replace(SOFTHSM, "/bin/sh"), "can't load the PKCS#11 module /bin/sh"),
        (good.replace("token=hsm", "token=other"), "no such token, only \"hsm\""),
        (token.uri("absent"), "object=absent: the token has no such key"),
        (token.uri(""), "several keys match"),
        (token.uri("card"), "the key wants its PIN for every signature"),
        (token.uri(P384.name), "doesn't match the certificate"),
        (good.split('&').next().unwrap().to_owned(), "the token takes a PIN"),
        (good.replace("/pin", "/wrong-pin"), "the token refused the PIN"),
    ] {
        let said = sandbox
            .fails(&format!("serve --listen 0 --cert ECDSA-P256.crt --key {key}"), 1, cause)
            .stderr;
        assert!(!said.contains("0815"), "{said}");
    }
    let said = sandbox
        .fails(&format!("serve --key {good}&pin-value={PIN}"), 2, "others can see `pin-value`")
        .stderr;
    assert!(!said.contains(PIN), "{said}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_token_that_hangs_holds_up_no_traffic_and_a_wrong_pin_is_tried_once() {
    let mut sandbox = Sandbox::new();
    let token = Token::softhsm(&mut sandbox).slowed(&mut sandbox);
    sandbox.ok(&format!("ca init --dir ca {CLASSICAL}"));
    sandbox.ok(&format!(
        "ca issue --dir ca --name localhost --usage server --out web --key {}",
        token.uri("web")
    ));
    sandbox.ok("ca issue --dir ca --name localhost --usage server --out file");
    let listener = |name: &str, key: &str| {
        format!(
            "[[serve]]\nlisten = 0\nto = '{}'\ncert = '{name}.crt'\nkey = '{key}'\nhandshake_timeout = '1m'\n",
            backend::echo()
        )
    };
    let in_file = format!("workers = 1\n{}", listener("file", "file.key"));
    sandbox.write("q.toml", &in_file);
    let gateway = sandbox.start("run q.toml");
    let calls = |what| sandbox.read("token-calls").matches(what).count();

    let logins = calls("login");
    sandbox.write("pin", "0815");
    sandbox.write("q.toml", in_file + &listener("web", &token.uri("web")));
    for attempt in 0..3 {
        gateway.signal(Signal::HUP);
        gateway.wait_for_nth(attempt, "the token refused the PIN");
    }
    assert_eq!(calls("login"), logins + 1);
    sandbox.write("pin", PIN);
    gateway.signal(Signal::HUP);

    let mut established = openssl::client(&sandbox, gateway.listener(1), TRUST);
    established.type_line("before");
    established.wait_for("before");
    sandbox.write("token-stalls", "");
    let waiting = [(); 3].map(|()| openssl::client(&sandbox, gateway.listener(1), TRUST));
    eventually("each waits for its signature", || calls("stalled") >= 3);
    let flood = sandbox
        .connect(&format!("--to {} --ca ca/root.crt --handshake-timeout 1m", gateway.listener(1)));
    let _up_to_65 = [(); 62].map(|()| std::net::TcpStream::connect(flood.address()).unwrap());
    gateway.assert_outcome("over_limit", "waiting for the PKCS#11 token");
    eventually("the others wait too", || calls("stalled") == 64);
    established.type_line(PROBE);
    established.wait_for(PROBE);
    Visit::to(&sandbox, &gateway, TRUST).assert_served();
    fs::remove_file(sandbox.path("token-stalls")).unwrap();
    for client in waiting {
        Visit::by(client).assert_served();
    }
    assert!(!gateway.log().contains("0815"));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_remote_token_that_goes_away_is_reported_and_found_again() {
    let mut sandbox = Sandbox::new();
    let local = Token::softhsm(&mut sandbox);
    let socket = sandbox.path("hsm.socket");
    sandbox
        .environment
        .push(("P11_KIT_SERVER_ADDRESS", format!("unix:path={}", socket.display()).into()));
    let start_hsm = || {
        let mut command = sandbox.command(
            "setsid",
            &format!(
                "p11-kit server --foreground --provider {SOFTHSM} --name {} pkcs11:token=hsm",
                socket.display()
            ),
        );
        command.env("XDG_RUNTIME_DIR", sandbox.path(""));
        let _ = fs::remove_file(&socket);
        let server = Process::spawn(command);
        eventually("it listens", || std::os::unix::net::UnixStream::connect(&socket).is_ok());
        server
    };
    // It has a process for each client.
    let stop =
        |server: Process| rustix::process::kill_process_group(server.pid(), Signal::KILL).unwrap();
    let (hsm, token) = (
        start_hsm(),
        local.through(format!(
            "/usr/lib/{}-linux-gnu/pkcs11/p11-kit-client.so",
            std::env::consts::ARCH
        )),
    );
    sandbox.ok(&format!("ca init --dir ca {CLASSICAL}"));
    let gateway = serve_with(&sandbox, &token, "web", "");
    let is_served = || Visit::to(&sandbox, &gateway, TRUST).was_echoed();
    let is_up = || gateway.metric("qshield_pkcs11_up", "object=web") == 1;
    assert!(is_served() && is_up());

    stop(hsm);
    eventually("a handshake fails", || !is_served());
    gateway.assert_outcome("signing_failed", "pkcs11:token=hsm;object=web");
    assert!(!is_up());
    gateway.signal(Signal::HUP);
    gateway.wait_for_metric("qshield_reloads_total", "outcome=\"ok\"", 1);

    let hsm = start_hsm();
    eventually("it is served again", is_served);
    assert!(is_up());
    stop(hsm);
}
