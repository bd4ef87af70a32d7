//! Archives, programs and repositories that real tools made.

use serde_json::{Value, json};

use crate::peers::{Process, bin_folder};
use crate::support::expect::scanned;
use crate::support::{Sandbox, logged};

fn shell(sandbox: &Sandbox, script: &str) {
    sandbox.write("script.sh", script);
    let mut command = sandbox.command("bash", "-e script.sh");
    command.env("GIT_CONFIG_GLOBAL", "/dev/null");
    Process::run(command).assert_success();
}

fn findings(sandbox: &Sandbox, arguments: &str) -> Vec<Value> {
    serde_json::from_value(scanned(sandbox, &format!("scan files {arguments}"))["findings"].take())
        .unwrap()
}

fn rows(all: &[Value], fields: &[&str]) -> Vec<String> {
    let row = |one: &Value| {
        Vec::from_iter(fields.iter().map(|field| one[field].to_string().replace('"', ""))).join(" ")
    };
    let mut rows = Vec::from_iter(all.iter().map(row));
    rows.sort();
    rows
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn keys_and_classes_are_found_in_what_jar_dpkg_tar_and_python_pack() {
    let sandbox = Sandbox::new();
    sandbox.ok("key generate --algorithm Ed25519 --out key");
    sandbox.write(
        "A.java",
        r#"class A { long n = 1L << 40; String message = "RSA failed";
           Object f() throws Exception { java.security.MessageDigest.getInstance("MD5");
             return (java.security.interfaces.ECPublicKey) java.security.KeyFactory.getInstance("ML-KEM"); } }"#,
    );
    shell(
        &sandbox,
        r#"javac A.java; mkdir -p out WEB-INF/lib deb/DEBIAN deb/opt
        jar cf WEB-INF/lib/bcprov-jdk18on-1.70.jar A.class; jar cf out/a.war WEB-INF key; jar cf out/own.jar A.class
        (echo '#!/bin/sh'; cat out/own.jar) > out/runnable.jar
        python3 -m zipfile -c out/a.whl key; tar czf out/a.tgz out/a.whl; gzip -c key > out/key.gz
        cp key deb/opt; printf 'Package: a\nVersion: 1\nArchitecture: all\nMaintainer: a\nDescription: a\n' > deb/DEBIAN/control
        chmod 755 deb/DEBIAN; for kind in xz zstd; do dpkg-deb -Z$kind -b deb out/$kind.deb; done
        mkdir long; cp key long/$(printf 'k%.0s' {1..120}); truncate -s 1M long/sparse; tar --sparse --format=pax -cf out/pax.tar long/k*
        tar --sparse --format=gnu -cf sparse.tar long/sparse key"#,
    );
    let long = format!("out/pax.tar/long/{} private-key Ed25519", "k".repeat(120));
    let mut expected = vec![
        "out/a.tgz/out/a.whl/key private-key Ed25519",
        "out/a.war/WEB-INF/lib/bcprov-jdk18on-1.70.jar dependency null",
        "out/a.war/WEB-INF/lib/bcprov-jdk18on-1.70.jar vendored null",
        "out/a.war/key private-key Ed25519",
        "out/a.whl/key private-key Ed25519",
        "out/key.gz private-key Ed25519",
        "out/xz.deb/data.tar.xz/opt/key private-key Ed25519",
        "out/zstd.deb/data.tar.zst/opt/key private-key Ed25519",
        &long,
    ];
    let classes = ["own", "runnable"].map(|jar| {
        ["EC", "MD5", "ML-KEM"].map(|name| format!("out/{jar}.jar/A.class code {name}"))
    });
    expected.extend(classes.iter().flatten().map(String::as_str));
    expected.sort_unstable();
    assert_eq!(rows(&findings(&sandbox, "out"), &["path", "kind", "algorithm"]), expected);
    assert_eq!(
        rows(&findings(&sandbox, "sparse.tar"), &["path"]),
        ["sparse.tar/key", "sparse.tar/long/sparse"]
    );
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_systems_ca_bundle_and_its_folder_are_one_finding() {
    let sandbox = Sandbox::new();
    shell(
        &sandbox,
        "mkdir -p t/roots; cp /usr/share/ca-certificates/mozilla/*.crt t/roots; awk 1 t/roots/* > t/bundle",
    );
    let found = findings(&sandbox, "t");
    assert_eq!(rows(&found, &["path", "kind"]), ["t/bundle trust-store"]);
    assert!(found[0]["notes"].to_string().contains("also in t/roots"));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn curl_is_judged_through_libcurl_by_the_openssl_beside_it() {
    let (sandbox, peers) = (Sandbox::new(), bin_folder().join(".."));
    let files = ["bin/curl", "lib/libcurl.so.4", "lib/libssl.so.3"]
        .map(|name| peers.join(name).display().to_string());
    shell(&sandbox, &format!("mkdir t; cp {} t", files.join(" ")));
    let found = findings(&sandbox, "t");
    assert_eq!(
        rows(&found, &["path", "status"]),
        ["t/curl quantum-safe", "t/libssl.so.3 quantum-safe"]
    );
    std::fs::remove_file(sandbox.path("t/libssl.so.3")).unwrap();
    assert_eq!(rows(&findings(&sandbox, "t"), &["path", "status"]), ["t/curl unknown"]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_c_program_that_pins_its_groups_by_number_isnt_called_safe() {
    let sandbox = Sandbox::new();
    let source = "#include <openssl/ssl.h>
        int main(void) {
            SSL_CTX *context = SSL_CTX_new(TLS_client_method());
            SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION);
        #if PINS
            int groups[] = {NID_X25519, NID_X9_62_prime256v1};
            SSL_CTX_set1_groups(context, groups, 2);
        #endif
            return SSL_connect(SSL_new(context));
        }";
    sandbox.write("client.c", source);
    let peers = bin_folder().join("..");
    let script = format!(
        "mkdir all && cp -L {0}/lib/libssl.so.3 all
        for pins in 0 1; do for level in 0 2 s; do
            cc -O$level -DPINS=$pins -I{0}/include client.c {0}/lib/libssl.so.3 \\
                -Wl,-rpath-link,{0}/lib -o all/pins$pins-$level
        done; done",
        peers.display()
    );
    shell(&sandbox, &script);
    assert_eq!(
        rows(&findings(&sandbox, "all"), &["path", "status"]),
        [
            "all/libssl.so.3 quantum-safe",
            "all/pins0-0 quantum-safe",
            "all/pins0-2 quantum-safe",
            "all/pins0-s quantum-safe",
            "all/pins1-0 unknown",
            "all/pins1-2 unknown",
            "all/pins1-s unknown",
        ]
    );
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn gits_history_gives_each_key_that_the_files_no_longer_have_once() {
    let sandbox = Sandbox::new();
    for name in ["gone", "moved", "replaced", "new", "branch", "fixture"] {
        sandbox.ok(&format!("key generate --algorithm ML-DSA-44 --out {name}"));
    }
    shell(
        &sandbox,
        r#"git init -q -b main repo; cd repo; git config user.name a; git config user.email a@example.test
        save() { git add -A; git commit -qm "$1"; }
        cp ../moved ../replaced ../fixture .; cp ../gone 'a b.env'; save one; git rev-parse --short=12 HEAD | tr -d '\n' > ../first
        echo more >> 'a b.env'; git mv moved here; cp ../new replaced; save two
        git checkout -qb side; tar czf keys.tgz -C .. branch; save three; git checkout -q main
        git rm -q 'a b.env' fixture; echo fixture > .qshieldignore; save four
        git clone -q --depth 1 file://$PWD ../shallow"#,
    );
    assert_eq!(findings(&sandbox, "repo").len(), 2);
    let found = findings(&sandbox, "repo --git-history");
    assert_eq!(
        rows(&found, &["path", "risk"]),
        [
            "repo/a b.env moderate",
            "repo/here none",
            "repo/keys.tgz/branch moderate",
            "repo/replaced moderate",
            "repo/replaced none"
        ]
    );
    logged(&found[0], json!({ "path": "repo/a b.env", "commit": sandbox.read("first") }));
    sandbox.fails("scan files shallow --git-history --fail-on critical", 3, "couldn't be judged");
    sandbox.fails("scan files first --git-history", 1, "a folder in a repository");
}

#[test]
#[ignore = "needs a user namespace; run scripts/ci/system-tests"]
fn a_blob_that_cant_be_opened_cant_pass_and_hides_no_other() {
    let sandbox = Sandbox::new();
    shell(
        &sandbox,
        "mkdir -p image/blobs/sha256; cd image; echo {} > oci-layout; cd blobs/sha256
        for digit in 1 2 3; do echo 'ssl_protocols TLSv1.2;' > $(printf $digit%.0s {1..64}); done; chmod 0 2*",
    );
    // Root can't open it either, from a namespace that doesn't map its owner.
    let mut scan = sandbox.command("unshare", "--user");
    scan.args([env!("CARGO_BIN_EXE_qshield"), "scan", "files", "image"]);
    scan.args(["--fail-on", "critical", "--allow-unknown"]);
    let report = Process::run(scan);
    report.assert_failure().assert_says("unreadable can't pass").assert_says("1 unreadable");
    report.assert_says("2 moderate, 1 unknown");
}
