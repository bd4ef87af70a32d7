//! Keys and certificates in the forms that OpenSSL writes, each served to `s_client`.

use serde_json::json;

use crate::peers::Report;
use crate::peers::certificates::{
    self, Chain, ED25519, FOR_LOCALHOST, KeyKind, ML_DSA_44, ML_DSA_65, ML_DSA_87, P256, P384,
    P521, RSA, certify, concatenate,
};
use crate::peers::openssl::{self, Visit};
use crate::support::expect::serve_wont_start;
use crate::support::{Sandbox, logged};

const LEAF: &str = "--cert leaf.crt --key leaf.key";

fn sandbox_with_root() -> Sandbox {
    let sandbox = Sandbox::new();
    certificates::root(&sandbox, "root", P256);
    sandbox
}

/// Makes `leaf.key` by `recipe`, and its certificate.
fn make_leaf(sandbox: &Sandbox, recipe: &str) {
    certificates::key(sandbox, "leaf", recipe);
    certify(sandbox, "leaf", "root", FOR_LOCALHOST);
}

/// `s_client` verifies a signature by this kind of key from a `serve` that is given these files.
#[track_caller]
fn assert_serves(sandbox: &Sandbox, files: &str, kind: KeyKind, root: &str) -> Report {
    let serve = sandbox.serve_echo(files);
    let visit = Visit::to(sandbox, &serve, &format!("-CAfile {root} -sigalgs {}", kind.scheme));
    visit.assert_served().assert_says(&format!("Peer signature type: {}", kind.scheme));
    logged(&serve.access(0), json!({"outcome": "ok", "signature": kind.name}));
    visit.0
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ml_dsa_keys_serve_as_seed_expanded_or_both() {
    let sandbox = sandbox_with_root();
    for kind in [ML_DSA_44, ML_DSA_65, ML_DSA_87] {
        make_leaf(&sandbox, kind.recipe);
        let sizes = ["bare-seed", "seed-only", "bare-priv", "priv-only", "seed-priv", "oqskeypair"]
            .map(|form| {
                let as_form = format!("-provparam ml-dsa.output_formats={form}");
                openssl::run(&sandbox, &format!("pkey -in leaf.key -out form.key {as_form}"));
                assert_serves(&sandbox, "--cert leaf.crt --key form.key", kind, "root.crt");
                sandbox.read("form.key").len()
            });
        assert!(
            sizes.is_sorted_by(|a, b| a <= b) && sizes[0] < sizes[5],
            "OpenSSL didn't write those forms: {sizes:?}"
        );
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn rsa_keys_serve_as_pkcs1_or_pkcs8_in_both_versions() {
    let sandbox = sandbox_with_root();
    make_leaf(&sandbox, RSA.recipe);
    for (flag, label) in [("-traditional", "BEGIN RSA PRIVATE KEY"), ("", "BEGIN PRIVATE KEY")] {
        openssl::run(&sandbox, &format!("pkey -in leaf.key -out form.key {flag}"));
        assert!(sandbox.read("form.key").contains(label));
        let files = "--cert leaf.crt --key form.key";
        let serve = sandbox.serve_echo(&format!("--policy compatible {files}"));
        let clients = [
            ("TLSv1.3", "rsa_pss_rsae_sha256"),
            ("TLSv1.3", "rsa_pss_rsae_sha384"),
            ("TLSv1.3", "rsa_pss_rsae_sha512"),
            ("TLSv1.2", "rsa_pss_rsae_sha256"),
            ("TLSv1.2", "rsa_pkcs1_sha256"),
            ("TLSv1.2", "rsa_pkcs1_sha384"),
            ("TLSv1.2", "rsa_pkcs1_sha512"),
        ];
        for (index, (version, scheme)) in clients.into_iter().enumerate() {
            let flags = format!("-CAfile root.crt -max_protocol {version} -sigalgs {scheme}");
            Visit::to(&sandbox, &serve, &flags)
                .assert_served()
                .assert_says(&format!("Peer signature type: {scheme}"));
            let line = serve.access(index);
            logged(&line, json!({"outcome": "ok", "signature": "RSA", "version": version}));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn ecdsa_keys_serve_as_sec1_or_pkcs8() {
    let sandbox = sandbox_with_root();
    for (kind, curve) in [(P256, "prime256v1"), (P384, "secp384r1"), (P521, "secp521r1")] {
        openssl::run(&sandbox, &format!("ecparam -genkey -name {curve} -out leaf.key"));
        let sec1 = sandbox.read("leaf.key");
        assert!(sec1.contains("BEGIN EC PARAMETERS") && sec1.contains("BEGIN EC PRIVATE KEY"));
        certify(&sandbox, "leaf", "root", FOR_LOCALHOST);
        assert_serves(&sandbox, LEAF, kind, "root.crt");

        openssl::run(&sandbox, "pkcs8 -topk8 -nocrypt -in leaf.key -out pkcs8.key");
        assert_serves(&sandbox, "--cert leaf.crt --key pkcs8.key", kind, "root.crt");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn every_kind_of_key_serves_as_pem_or_der() {
    let sandbox = sandbox_with_root();
    for kind in [ML_DSA_65, P256, ED25519, RSA] {
        make_leaf(&sandbox, kind.recipe);
        assert_serves(&sandbox, LEAF, kind, "root.crt");
        openssl::run(&sandbox, "x509 -in leaf.crt -outform DER -out leaf.der");
        for convert in ["pkey", "pkcs8 -topk8 -nocrypt"] {
            openssl::run(&sandbox, &format!("{convert} -in leaf.key -outform DER -out key.der"));
            assert_serves(&sandbox, "--cert leaf.der --key key.der", kind, "root.crt");
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn however_the_pem_is_laid_out_the_chain_goes_leaf_first_without_its_root() {
    let sandbox = Sandbox::new();
    let chain = Chain::new(&sandbox, "leaf", [ML_DSA_65; 3], FOR_LOCALHOST);
    for name in ["chain", "key"] {
        let text = sandbox.read(&format!("leaf.{name}"));
        sandbox.write(&format!("crlf.{name}"), text.replace('\n', "\r\n"));
    }
    openssl::run(&sandbox, "x509 -in leaf.crt -text -out described.crt");
    concatenate(&sandbox, "described.chain", &["described.crt", "leaf-issuer.crt"]);
    let export = "-in leaf.chain -inkey leaf.key -passout pass:secret";
    openssl::run(&sandbox, &format!("pkcs12 -export {export} -out leaf.p12"));
    openssl::run(&sandbox, "pkcs12 -in leaf.p12 -passin pass:secret -noenc -out bags.pem");
    concatenate(&sandbox, "key-first.pem", &["leaf.key", "leaf.chain"]);
    concatenate(&sandbox, "reversed.chain", &["leaf-root.crt", "leaf-issuer.crt", "leaf.crt"]);

    for files in [
        "--cert crlf.chain --key crlf.key",
        "--cert described.chain --key leaf.key",
        "--cert bags.pem",
        "--cert key-first.pem",
        "--cert reversed.chain --key leaf.key",
    ] {
        let report = assert_serves(&sandbox, files, ML_DSA_65, &chain.root_file());
        let sent = report.output.lines().filter_map(|line| Some(line.split_once(" s:CN=")?.1));
        assert_eq!(sent.collect::<Vec<_>>(), ["leaf", "leaf-issuer"], "{files}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn encrypted_keys_and_pkcs12_serve_with_their_passphrase() {
    let sandbox = sandbox_with_root();
    sandbox.write("phrase", "\u{feff}sécret\r\nnot this line\r\n");
    sandbox.write("wrong", "secret\n");
    for (kind, pkcs12_form) in
        [(ML_DSA_65, ""), (RSA, "-keypbe PBE-SHA1-3DES -certpbe PBE-SHA1-3DES -macalg sha1")]
    {
        make_leaf(&sandbox, kind.recipe);
        openssl::run(&sandbox, "pkey -in leaf.key -out locked.key -aes256 -passout pass:sécret");
        let export =
            format!("pkcs12 -export -in leaf.crt -inkey leaf.key -certfile root.crt {pkcs12_form}");
        openssl::run(&sandbox, &format!("{export} -out leaf.p12 -passout pass:sécret"));
        openssl::run(&sandbox, &format!("{export} -out open.p12 -passout pass:"));
        for files in [
            "--cert leaf.crt --key locked.key",
            "--cert leaf.p12",
            "--cert leaf.crt --key leaf.p12",
        ] {
            assert_serves(&sandbox, &format!("{files} --passphrase-file phrase"), kind, "root.crt");
            serve_wont_start(&sandbox, files, &["the key is encrypted; give `--passphrase-file`"]);
            serve_wont_start(
                &sandbox,
                &format!("{files} --passphrase-file wrong"),
                &["the passphrase is wrong"],
            );
        }
        assert_serves(&sandbox, "--cert open.p12", kind, "root.crt");

        let described = sandbox.json("inspect leaf.p12 --passphrase-file phrase");
        let kinds =
            Vec::from_iter(described["items"].as_array().unwrap().iter().map(|item| &item["kind"]));
        assert_eq!(kinds, ["certificate", "CA certificate", "private key"]);
        assert_eq!(sandbox.json("inspect open.p12")["items"], described["items"]);
        sandbox.fails("inspect leaf.p12", 1, "use `--passphrase-file`");
    }
    let listeners = "[[serve]]\nlisten = 1\ncert = 'leaf.p12'\n[[connect]]\nlisten = 2\nto = 3\nca = 'root.crt'\ncert = 'leaf.p12'\n";
    sandbox.write("q.toml", listeners);
    sandbox.ok("run q.toml --check --passphrase-file phrase");
    sandbox.write(
        "q.toml",
        format!(
            "passphrase_file = 'wrong'\n{}",
            listeners.replace("p12'", "p12'\npassphrase_file = 'phrase'")
        ),
    );
    sandbox.ok("run q.toml --check");

    for convert in ["pkey -aes256 -traditional", "pkcs8 -topk8 -v2 camellia256"] {
        openssl::run(
            &sandbox,
            &format!("{convert} -in leaf.key -out locked.key -passout pass:sécret"),
        );
        let files = "--cert leaf.crt --key locked.key --passphrase-file phrase";
        serve_wont_start(&sandbox, files, &["locked.key: the key is", "`openssl pkey -aes256"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_weak_or_unsupported_key_is_named_at_start() {
    let sandbox = sandbox_with_root();
    for recipe in ["RSA -pkeyopt bits:2047", "ED448", "EC -pkeyopt group:secp256k1"] {
        make_leaf(&sandbox, recipe);
        serve_wont_start(&sandbox, LEAF, &["leaf.key: ", "unsupported kind", "RSA of 2048"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_chain_serves_up_to_what_tls_carries_and_is_named_at_start_beyond() {
    let sandbox = Sandbox::new();
    certificates::root(&sandbox, "ca0", ML_DSA_87);
    let mut issuers = Vec::new();
    let mut extend_to = |depth: usize| {
        for level in issuers.len()..depth {
            let (name, issuer) = (format!("ca{}", level + 1), format!("ca{level}"));
            certificates::intermediate(&sandbox, &name, ML_DSA_87, &issuer);
            issuers.push(format!("{name}.crt"));
        }
        certificates::key(&sandbox, "leaf", ML_DSA_87.recipe);
        certify(&sandbox, "leaf", &format!("ca{depth}"), FOR_LOCALHOST);
        concatenate(&sandbox, "long.chain", &[&["leaf.crt".to_owned()], &issuers[..]].concat());
    };
    // An ML-DSA-87 certificate is about 7.3 KiB, so eight fit in 64 KiB and nine don't.
    let files = "--cert long.chain --key leaf.key";
    extend_to(7);
    assert_serves(&sandbox, files, ML_DSA_87, "ca0.crt");
    extend_to(8);
    serve_wont_start(&sandbox, files, &["long.chain: the chain is", "TLS carries at most"]);
}
