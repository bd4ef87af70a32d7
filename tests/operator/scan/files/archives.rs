//! Archives and container images, and their limits.

use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::json;

use super::USES_RSA;
use crate::scan::{assert_has, assert_mentions, rows};
use crate::support::{Sandbox, assert_says};

/// Names go in as they are, which the builder's own methods would refuse.
pub(super) fn tar<N: AsRef<str>>(files: &[(N, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(Vec::new());
    for (name, bytes) in files {
        let (mut header, name) = (tar::Header::new_gnu(), name.as_ref().as_bytes());
        header.as_old_mut().name[..name.len()].copy_from_slice(name);
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        archive.append(&header, *bytes).unwrap();
    }
    archive.into_inner().unwrap()
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn key(sandbox: &Sandbox, algorithm: &str) -> Vec<u8> {
    sandbox.ok(&format!("key generate --algorithm {algorithm}")).into_bytes()
}

/// Writes the image as `docker save` does, and as an OCI layout, in a folder and in an archive.
pub(super) fn write_images(
    sandbox: &Sandbox,
    layers: &[Vec<u8>],
    environment: &str,
) -> [&'static str; 3] {
    let name = |number: usize| format!("{number:x}").repeat(64);
    let config = json!({ "config": { "Env": [environment] } }).to_string();
    let paths = Vec::from_iter((1..=layers.len()).map(|number| name(number) + "/layer.tar"));
    let list = json!([{ "Config": name(15) + ".json", "RepoTags": ["app:1"], "Layers": paths }]);
    // In reverse, since only the manifest gives their order.
    let mut saved = Vec::from_iter(paths.into_iter().zip(layers.iter().cloned()).rev());
    saved.extend([
        (name(15) + ".json", config.clone().into()),
        ("manifest.json".into(), list.to_string().into()),
    ]);

    let blob =
        |number, kind| json!({ "mediaType": kind, "digest": format!("sha256:{}", name(number)) });
    let listed = Vec::from_iter((1..=layers.len()).map(|number| blob(number, "layer.v1.tar+gzip")));
    let manifest = json!({ "config": blob(15, "config.v1+json"), "layers": listed }).to_string();
    let blobs = (1..)
        .zip(layers.iter().map(|layer| gzip(layer)))
        .chain([(14, manifest.into()), (15, config.into())]);
    let mut layout = Vec::from_iter(
        blobs.map(|(number, bytes)| (format!("blobs/sha256/{}", name(number)), bytes)),
    );
    layout.push(("oci-layout".into(), b"{}".into()));
    layout.iter().for_each(|(path, bytes)| sandbox.write(&format!("layout/{path}"), bytes));
    for (file, all) in [("saved.tar", saved), ("oci.tar", layout)] {
        sandbox
            .write(file, tar(&Vec::from_iter(all.iter().map(|(name, bytes)| (name, &bytes[..])))));
    }
    ["saved.tar", "oci.tar", "layout"]
}

pub(super) fn sorted_rows(sandbox: &Sandbox, file: &str, fields: &[&str]) -> Vec<String> {
    let found = rows(&sandbox.json(&format!("scan files {file}"))["findings"], fields);
    let mut found =
        Vec::from_iter(found.iter().map(|row| row.replacen(&format!("{file}/"), "", 1)));
    found.sort();
    found
}

#[test]
fn an_image_shows_what_a_container_sees_and_the_keys_that_a_later_layer_deleted() {
    let sandbox = Sandbox::new();
    let (key, code) = (key(&sandbox, "ML-DSA-44"), USES_RSA.as_bytes());
    let layers = [
        tar(&[
            ("./a/key", &key[..]),
            ("b/c/key", &key),
            ("d/key", &key),
            ("e/key", &key),
            ("kept", &key),
            ("old.py", code),
        ]),
        vec![0; 1024],
        tar(&[
            ("a/.wh.key", &b""[..]),
            (".wh.b", b""),
            ("d/.wh..wh..opq", b""),
            ("d/new.py", code),
            ("e/key", b"x"),
            (".wh.old.py", b""),
        ]),
    ];
    for image in write_images(&sandbox, &layers, "A=1") {
        let removed = |path| format!("{path} moderate 1 (111111111111) layer 3 (333333333333)");
        assert_eq!(
            sorted_rows(&sandbox, image, &["path", "risk", "layer", "removed_in"]),
            [
                removed("a/key"),
                removed("b/c/key"),
                removed("d/key"),
                "d/new.py moderate 3 (333333333333) null".to_owned(),
                removed("e/key"),
                "kept none 1 (111111111111) null".to_owned(),
            ],
            "{image}"
        );
    }
    assert_says(&sandbox.ok("scan files saved.tar"), "a/key:1 (layer 1)");
    assert_says(&sandbox.ok("scan files saved.tar --format sarif"), "\"uri\": \"saved.tar\"");
    std::fs::remove_file(sandbox.path(&format!("layout/blobs/sha256/{}", "3".repeat(64)))).unwrap();
    assert_mentions(&sandbox.json("scan files layout"), "the archive lacks it");
}

/// `a.py`, which uses RSA, and hard links to it.
fn tar_with_hard_links(names: impl IntoIterator<Item = String>) -> Vec<u8> {
    let mut archive = tar::Builder::new(tar(&[("a.py", USES_RSA.as_bytes())])[..1024].to_vec());
    for name in names {
        let mut header = tar::Header::new_gnu();
        header.set_entry_type(tar::EntryType::Link);
        header.set_size(0);
        archive.append_link(&mut header, name, "./a.py").unwrap();
    }
    archive.into_inner().unwrap()
}

#[test]
fn a_layer_has_50_000_hard_links_to_files_with_findings() {
    let sandbox = Sandbox::new();
    let layer = tar_with_hard_links((0..50_001).map(|number| format!("{number}.py")));
    let [image, ..] = write_images(&sandbox, &[layer], "A=1");
    assert_eq!(sandbox.json(&format!("scan files {image}"))["left_out"], 1);
}

#[test]
fn a_file_in_an_image_lasts_as_long_as_one_of_its_hard_links() {
    let sandbox = Sandbox::new();
    let first = tar_with_hard_links(["b.py", "c.py", "d.py"].map(String::from));
    for (deleted, left) in [("b", &["a.py"][..]), ("ab", &["c.py"]), ("abcd", &[])] {
        let whiteouts =
            Vec::from_iter(deleted.chars().map(|one| (format!(".wh.{one}.py"), &b""[..])));
        let [image, ..] = write_images(&sandbox, &[first.clone(), tar(&whiteouts)], "A=1");
        assert_eq!(sorted_rows(&sandbox, image, &["path"]), left);
    }
}

#[test]
fn installed_packages_are_judged_and_their_code_is_only_searched_for_private_keys() {
    let sandbox = Sandbox::new();
    let status = "Package: libssl3\nStatus: install ok installed\nSource: openssl\nVersion: 3.0.19-1~deb12u1\n\n\
        Package: libssl1.1\nStatus: deinstall ok config-files\nVersion: 1.1.1n-0\n\n\
        Package: openssh-server\nStatus: install ok installed\nVersion: 1:10.0p1-7\n";
    let layer = tar(&[
        ("var/lib/dpkg/status", status.as_bytes()),
        ("lib/apk/db/installed", b"C:a\nP:libssl3\nV:3.3.2-r0\n"),
        ("usr/share/a.py", USES_RSA.as_bytes()),
        ("app/node_modules/jose/package.json", br#"{"name": "jose", "version": "5.0.0"}"#),
        ("v/site-packages/a/a.py", USES_RSA.as_bytes()),
        ("v/site-packages/a/key", &key(&sandbox, "Ed25519")),
        (
            "v/site-packages/cryptography-41.0.1.dist-info/METADATA",
            b"Metadata-Version: 2.1\nName: cryptography\nVersion: 41.0.1\n",
        ),
    ]);
    let [image, ..] = write_images(&sandbox, &[layer], "A=1");
    assert_eq!(
        sorted_rows(&sandbox, image, &["evidence"]),
        ["PKCS#8", "cryptography 41.0.1", "jose 5.0.0", "libssl3 3.0.19-1", "libssl3 3.3.2-r0"]
    );
    assert_eq!(sandbox.findings_in("saved.tar --no-ignore").len(), 7);
}

#[test]
fn a_bad_archive_is_unknown_and_what_came_before_the_fault_is_kept() {
    let sandbox = Sandbox::new();
    let (key, noise) = (key(&sandbox, "Ed25519"), key(&sandbox, "ML-DSA-87"));
    let good = tar(&[("key", &key[..]), ("b", &[&b"\0"[..], &noise, &[0; 4000]].concat())]);
    let nested =
        |depth| (1..depth).fold(tar(&[("key", &key[..])]), |inner, _| tar(&[("a", &inner[..])]));
    let after_the_key = |rest: &[u8]| [gzip(&good[..1024]), rest.to_vec()].concat();
    // Each part of a gzip file is compressed by itself, so these are quick to make.
    let large = |name: &str, kind, start: &[u8], mebibytes: usize| {
        let mut header = tar::Header::new_gnu();
        header.set_path(name).unwrap();
        header.set_entry_type(kind);
        header.set_size(((mebibytes << 20) + start.len()) as u64);
        header.set_cksum();
        let parts = gzip(&vec![0; 1 << 20]).repeat(mebibytes);
        after_the_key(&[gzip(&[header.as_bytes(), start].concat()), parts].concat())
    };
    let file = tar::EntryType::Regular;
    let mut long_name = tar::Builder::new(good[..1024].to_vec());
    let mut header = tar::Header::new_gnu();
    header.set_size(0);
    long_name.append_data(&mut header, "a".repeat(4097), &b""[..]).unwrap();
    for (bytes, reason) in [
        (good[..2048].to_vec(), "cut off"),
        (good[..1024].to_vec(), "cut off"),
        (after_the_key(&gzip(&good[1024..])[..40]), "cut off"),
        (tar(&[("../../key", &key[..])]), "has `..` in it"),
        (tar(&[("key", &key[..]), ("a", &nested(10))]), "nested over 10 deep"),
        (large("zeros", file, b"", 129), "100 times its size"),
        (large("a.jar", file, b"PK\x03\x04", 193), "192 MiB at most"),
        (large("name", tar::EntryType::GNULongName, b"", 5), "header is over 4 MiB"),
        (long_name.into_inner().unwrap(), "name is over 4,096 bytes"),
    ] {
        sandbox.write("archive", bytes);
        let found = sandbox.json("scan files archive");
        assert_mentions(&found["findings"][0], "\"unknown\"");
        assert_mentions(&found["findings"], reason);
        assert_mentions(&found["findings"], "\"Ed25519\"");
        sandbox.fails("scan files archive --fail-on critical", 3, "couldn't be judged");
    }
    sandbox.write("archive", nested(10));
    assert_has(
        &sandbox.findings_in("archive")[0],
        json!({ "kind": "private-key", "archive": "archive" }),
    );
}

#[test]
fn an_image_with_too_many_layers_is_unknown() {
    let sandbox = Sandbox::new();
    let list = json!([{ "Config": "a", "Layers": vec!["b"; 2001] }]).to_string();
    sandbox.write("image", tar(&[("manifest.json", list.as_bytes())]));
    assert_mentions(&sandbox.json("scan files image"), "over 2,000 layers");

    let (name, settings) = ("1".repeat(64), "ssl_ecdh_curve X25519;\n".repeat(11));
    let list = json!([{ "Config": "a", "Layers": vec![&name; 1000] }]).to_string();
    let layer = tar(&[("a.conf", settings.as_bytes())]);
    sandbox.write("image", tar(&[("manifest.json", list.as_bytes()), (&name, &layer)]));
    assert_mentions(&sandbox.json("scan files image"), "too many for its findings");
}

#[test]
fn a_vendored_library_is_one_finding_unless_it_is_what_was_named() {
    let sandbox = Sandbox::new();
    let code = "import hashlib, rsa\nhashlib.md5()\nrsa.newkeys(1)\n";
    for name in ["third_party/old/a.py", "third_party/old/b/c.py", "own.py"] {
        sandbox.write(name, code);
    }
    let found = sandbox.findings_in("");
    assert_eq!(found.len(), 3);
    assert_has(
        &found[2],
        json!({ "path": "third_party/old", "kind": "vendored", "count": 4, "weak": true }),
    );
    assert_eq!(sandbox.findings_in("third_party/old").len(), 4);
    sandbox.ok("scan files --out known.json");
    sandbox.ok("scan files --baseline known.json --fail-on low");
    sandbox.write("third_party/old/d.py", code);
    sandbox.fails("scan files --baseline known.json --fail-on moderate", 3, "1 of 3");
}

#[test]
fn a_cas_private_key_ranks_above_a_weak_hash() {
    let sandbox = Sandbox::new();
    sandbox.ok("ca init --dir tree/ca --root-algorithm Ed25519 --algorithm Ed25519");
    sandbox.write("tree/a.py", "import hashlib\nhashlib.sha1()");
    sandbox.write("tree/other.key", key(&sandbox, "Ed25519"));
    let found = rows(&sandbox.json("scan files tree")["findings"], &["kind", "risk", "is_ca_key"]);
    assert_eq!(
        found[..3],
        ["private-key moderate true", "private-key moderate true", "code moderate null"]
    );
    assert!(found.contains(&"private-key low null".to_owned()));
}
