//! What an output may replace.

use std::os::unix::fs::symlink;

use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::support::Sandbox;

const REFUSAL: &str = "holds a private key or a keyring";

fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.key_pair("a", "age");
    sandbox.write("plain", "plain");
    sandbox
}

#[test]
fn no_form_of_private_key_is_replaced() {
    let sandbox = sandbox();
    let stored =
        std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("crates/crypto/tests/stored/v1");
    let stored = |name: &str| std::fs::read(stored.join(name)).unwrap();
    let pem = String::from_utf8(stored("x-wing.pem")).unwrap();
    let locked = qshield_crypto::pem::blocks(&stored("x-wing.locked.pem"))[0].contents().unwrap();
    sandbox.ok("token rotate token.keys");
    let ours = ["pem", "der", "jwk", "txt", "locked.pem", "locked.txt"]
        .map(|ending| stored(&format!("x-wing.{ending}")));
    let others = [
        stored("encryption.ring"),
        stored("encryption.ring")[..500].to_vec(),
        sandbox.bytes("token.keys"),
        locked,
        format!("\u{feff}# mine\r\n{}", pem.replace('\n', "\r\n")).into_bytes(),
        pem.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        pem.replace("PRIVATE", "OPENSSH PRIVATE").into_bytes(),
        [stored("x-wing.pub.pem"), pem.into_bytes()].concat(),
    ];
    for key in ours.into_iter().chain(others) {
        sandbox.write("out", &key);
        sandbox.fails("encrypt -r a.pub -o out plain", 1, REFUSAL);
        assert!(sandbox.bytes("out") == key);
    }

    // A report may quote anyone.
    let quoting = br#"{"banner": "-----BEGIN PRIVATE KEY----- AGE-SECRET-KEY-1"}"#.to_vec();
    let public = ["x-wing.pub.pem", "x-wing.pub.jwk", "jwks.json", "armored.age"].map(stored);
    for replaceable in public.into_iter().chain([quoting, Vec::new()]) {
        sandbox.write("out", replaceable);
        sandbox.ok("encrypt -r a.pub -o out plain");
    }
}

#[test]
fn a_key_is_looked_for_in_a_file_of_up_to_4_mib() {
    let sandbox = sandbox();
    let mut file = sandbox.bytes("a.key");
    file.resize(4 << 20, b'\n');
    sandbox.write("out", &file);
    sandbox.fails("encrypt -r a.pub -o out plain", 1, REFUSAL);
    file.push(b'\n');
    sandbox.write("out", &file);
    sandbox.ok("encrypt -r a.pub -o out plain");
}

#[test]
fn no_command_replaces_a_key_by_its_name_or_through_a_link() {
    let sandbox = sandbox();
    sandbox.key_pair("signer", "ML-DSA-44");
    sandbox.ok("encrypt -r a.pub -o file.age plain");
    sandbox.ok("key rotate ring --algorithm signing");
    sandbox.write("tree/notes.txt", "notes");
    symlink("ring", sandbox.path("link")).unwrap();
    let before = sandbox.read("ring");
    for command in [
        "encrypt -r a.pub plain -o",
        "decrypt -i a.key file.age -o",
        "sign -k signer.key plain -o",
        "scan files tree --out",
        "plan --rate 1 --html",
    ] {
        for name in ["ring", "link"] {
            sandbox.fails(&format!("{command} {name}"), 1, REFUSAL);
        }
    }
    assert_eq!(sandbox.read("ring"), before);
}

#[test]
#[ignore = "needs a file system with ACLs; run scripts/ci/system-tests"]
fn a_replaced_file_keeps_its_acl_and_so_keeps_its_group_out() {
    const NAME: &str = "system.posix_acl_access";
    let sandbox = sandbox();
    sandbox.ok("encrypt -r a.pub -o file.age plain");
    sandbox.write("out", "");
    // The owner and one named user may read, and the group and others may not.
    let user = rustix::process::getuid().as_raw();
    let entries = [
        (1u16, 6u16, u32::MAX),
        (2, 4, user),
        (4, 0, u32::MAX),
        (16, 4, u32::MAX),
        (32, 0, u32::MAX),
    ];
    let entry = |(tag, rights, id): (u16, u16, u32)| {
        [&tag.to_le_bytes()[..], &rights.to_le_bytes(), &id.to_le_bytes()].concat()
    };
    let acl = [2u32.to_le_bytes().to_vec(), entries.map(entry).concat()].concat();
    setxattr(sandbox.path("out"), NAME, &acl, XattrFlags::empty()).unwrap();

    sandbox.ok("decrypt -i a.key -o out file.age");
    let mut kept = [0; 100];
    let length = getxattr(sandbox.path("out"), NAME, &mut kept).unwrap();
    assert_eq!((&kept[..length], sandbox.read("out")), (&acl[..], "plain".to_owned()));
}
