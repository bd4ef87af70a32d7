//! Chromium loads the page of a `serve` whose local CA it has been told to trust.

use serde_json::{Value, json};

use crate::expect::{logged, refused};
use crate::peers::{Process, Report, running_as_root};
use crate::support::{Gateway, Sandbox};

const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --no-proxy-server \
    --disable-background-networking --disable-component-update --disable-sync \
    --user-data-dir=profile --dump-dom";
const ONLY_LOCALHOST: &str = "--host-resolver-rules=MAP localhost 127.0.0.1, MAP * ~NOTFOUND";
const UNTRUSTED: &str = "ERR_CERT_AUTHORITY_INVALID";

/// Stores a root as an import at chrome://certificate-manager does. That page needs a file dialog,
/// which a headless browser lacks. The last column is a protocol buffer that means "trusted".
const IMPORT_INTO_PROFILE: &str = "
import hashlib, sqlite3, ssl
der = ssl.PEM_cert_to_DER_cert(open('root.crt').read())
with sqlite3.connect('profile/Default/ServerCertificate') as store:
    row = (hashlib.sha256(der).hexdigest(), der, bytes([0x0A, 2, 0x08, 3]))
    store.execute('INSERT INTO certificates VALUES (?, ?, ?)', row)
";

fn load_page(sandbox: &Sandbox, serve: &Gateway) -> Report {
    let mut chromium = sandbox.command("chromium", FLAGS);
    chromium.env("HOME", sandbox.path("user")).arg(ONLY_LOCALHOST);
    for name in ["XDG_CONFIG_HOME", "XDG_CACHE_HOME", "XDG_DATA_HOME"] {
        chromium.env_remove(name);
    }
    if running_as_root() {
        chromium.arg("--no-sandbox");
    }
    chromium.arg(format!("https://localhost:{}/", serve.address().port()));
    Process::run(chromium)
}

#[track_caller]
fn assert_page_shows(page: &Report, serve: &Gateway, signature: &str) {
    page.assert_success()
        .assert_never_says(UNTRUSTED)
        .assert_says("<td>X25519MLKEM768 (quantum-safe)</td>")
        .assert_says(&format!("<td>{signature} ("));
    // A browser opens spare connections, so the line to judge is the first that names a group.
    let line: Value = serde_json::from_str(&serve.wait_for("\"group\":\"")).unwrap();
    logged(&line, json!({"group": "X25519MLKEM768", "signature": signature, "retried": false}));
}

#[test]
#[ignore = "needs real peers; run scripts/system-tests"]
fn chromium_loads_the_default_page_once_its_profile_trusts_the_ml_dsa_root() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve("");
    // This visit also makes the profile's certificate store.
    load_page(&sandbox, &serve).assert_says(UNTRUSTED).assert_never_says("X25519MLKEM768");
    refused(&serve.outcome("peer_refused"), "peer_refused", "doesn't accept our certificate");

    let hint = serve.wait_for("for Chromium, import ");
    let root = hint.split_once("import ").unwrap().1.split(' ').next().unwrap();
    sandbox.write("root.crt", sandbox.read(root));
    let mut import = sandbox.command("python3", "-c");
    import.arg(IMPORT_INTO_PROFILE);
    Process::run(import).assert_success();
    assert_page_shows(&load_page(&sandbox, &serve), &serve, "ML-DSA-65");
}

/// An NSS database can't always hold an ML-DSA root, so this way needs the ECDSA chain.
#[test]
#[ignore = "needs real peers; run scripts/system-tests"]
fn chromium_loads_the_page_with_the_ecdsa_root_in_its_nss_database() {
    let sandbox = Sandbox::new();
    sandbox.write("ecdsa.toml", "extends = \"hybrid\"\nsignatures = [\"ECDSA-P256\"]\n");
    let serve = sandbox.serve("--policy ecdsa.toml");

    sandbox.write("root.crt", sandbox.read("home/local-ca/ecdsa-p256.crt"));
    std::fs::create_dir_all(sandbox.path("user/.pki/nssdb")).unwrap();
    for action in ["-N --empty-password", "-A -t C,, -n qshield -i root.crt"] {
        let certutil = sandbox.command("certutil", &format!("-d sql:user/.pki/nssdb {action}"));
        Process::run(certutil).assert_success();
    }
    assert_page_shows(&load_page(&sandbox, &serve), &serve, "ECDSA-P256");
}
