//! The commands that `serve` suggests at start-up, run with an old and a new curl.

use std::path::{Path, PathBuf};

use serde_json::json;

use crate::peers::{Process, Report, bin_folder};
use crate::support::{Gateway, Sandbox, in_own_network, logged};

/// Debian 12's curl has no post-quantum algorithm.
const OLD_CURL: &str = "/usr/bin";

/// Starts `serve` with the curl in this folder installed, and runs the first command that it suggests.
fn try_hint(sandbox: &Sandbox, curl: &Path, home: &str, flags: &str) -> (Gateway, Report) {
    let qshield = Path::new(env!("CARGO_BIN_EXE_qshield")).parent().unwrap();
    let path = std::env::join_paths([curl, qshield]).unwrap();
    let mut command = sandbox.qshield(flags);
    command.env("QSHIELD_HOME", sandbox.path(home)).env("PATH", &path);
    let serve = Gateway::spawn(command);
    serve.wait_for("listening on ");

    let hint = serve.wait_for("try it: ");
    let mut shell = sandbox.command("/bin/sh", "-c");
    shell.arg(format!(
        "trap '[ -z \"$!\" ] || kill $!' EXIT; {}",
        hint.split_once("try it: ").unwrap().1
    ));
    shell.env_clear().env("PATH", path).env("HOME", sandbox.path("user"));
    (serve, Process::run(shell))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_command_that_serve_prints_fetches_the_page() {
    in_own_network("", || {
        let sandbox = Sandbox::new();
        for curl in [bin_folder(), PathBuf::from(OLD_CURL)] {
            for home in ["plain", "it's got $paces"] {
                let (serve, page) = try_hint(&sandbox, &curl, home, "serve --listen 0");
                page.assert_success()
                    .assert_says("X25519MLKEM768 (quantum-safe)")
                    .assert_says("ML-DSA-65 (quantum-safe)");
                logged(&serve.access(0), json!({"outcome": "ok", "group": "X25519MLKEM768"}));
            }
        }
    });
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_hints_fit_the_policy_the_address_and_the_curl() {
    in_own_network("", || {
        let sandbox = Sandbox::new();
        sandbox.write("p384.toml", "extends = 'hybrid'\nkey_exchange = 'SecP384r1MLKEM1024'");
        sandbox.write(
            "sni.toml",
            "[[serve]]\nlisten = '127.0.0.2:0'\n[[serve.route]]\nsni = '*.a.example'",
        );
        // Whether the old curl, the new curl and Chromium can connect without `connect`.
        for (flags, old, new, chromium) in [
            ("serve --listen 0 --policy compatible", true, true, true),
            ("serve --listen 0 --policy post-quantum", false, true, true),
            ("serve --listen 0 --policy cnsa2", false, true, false),
            ("serve --listen 0 --policy p384.toml", false, true, false),
            ("serve --listen 0 --policy hqc", false, false, false),
            ("serve --listen 0 --policy lattice-free", false, false, false),
            ("run sni.toml", false, true, true),
        ] {
            for (curl, is_direct) in [(PathBuf::from(OLD_CURL), old), (bin_folder(), new)] {
                let (serve, page) = try_hint(&sandbox, &curl, "home", flags);
                page.assert_success().assert_says("Key exchange");
                let says = |text| serve.log().contains(text);
                assert_eq!(
                    (!says("qshield connect"), says("curl --cacert"), says("Chromium")),
                    (is_direct, new, chromium),
                    "{flags} with {curl:?}"
                );
            }
        }
    });
}
