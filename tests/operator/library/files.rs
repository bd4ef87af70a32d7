use std::io::Write;
use std::process::Stdio;

use super::pattern;
use crate::support::Sandbox;

/// With keys `a`, and `plain` encrypted to it as `file.age`.
fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.key_pair("a", "age");
    sandbox.write("plain", pattern(400_000));
    sandbox.ok(&format!("encrypt -r {} -o file.age plain", sandbox.read("a.pub")));
    sandbox
}

#[test]
fn each_recipient_decrypts_a_file_or_a_pipe() {
    let sandbox = sandbox();
    sandbox.key_pair("b", "X-Wing");
    sandbox.ok("key rotate ring --algorithm encryption");
    sandbox.ok("encrypt -r a.pub -r b.pub -r ring -o all.age plain");
    sandbox.ok("key rotate ring --algorithm ML-KEM-1024");
    for key in ["a.key", "b.key", "ring"] {
        sandbox.ok(&format!("decrypt -i {key} -o back all.age"));
        assert!(sandbox.bytes("back") == sandbox.bytes("plain") && sandbox.mode("back") == 0o600);
    }
    assert!(
        sandbox.pipeline("plain", &["encrypt -a -r b.pub", "decrypt -i a.key -i b.key"])
            == sandbox.bytes("plain")
    );
}

#[test]
fn a_classical_recipient_is_refused_alone_or_mixed_in() {
    let sandbox = sandbox();
    let classical = age::x25519::Identity::generate().to_public().to_string();
    sandbox.write("team", format!("# the team\n{}{classical}\n", sandbox.read("a.pub")));
    for recipients in [format!("a.pub -r {classical}"), classical, "team".to_owned()] {
        sandbox.fails(&format!("encrypt -r {recipients} -o out plain"), 1, "is classical (X25519)");
    }
    assert!(!sandbox.path("out").exists());
}

#[test]
fn a_failed_decrypt_names_the_cause_and_leaves_no_file() {
    let sandbox = sandbox();
    sandbox.key_pair("b", "age");
    sandbox.key_pair("signer", "signing");
    sandbox.key_pair("bare", "ML-KEM-768");
    let mut file = sandbox.bytes("file.age");
    sandbox.write("cut.age", &file[..300_000]);
    file[200_000] ^= 1;
    sandbox.write("damaged.age", file);
    sandbox.write("out/kept", "kept");
    for (arguments, cause) in [
        ("a.key cut.age", "cut.age: it is cut short"),
        ("a.key damaged.age", "damaged after 196608 good bytes"),
        ("a.key plain", "isn't an age file"),
        ("b.key file.age", "none of these keys; its recipients are 1 X-Wing and 0 X25519"),
        ("a.pub file.age", "a.pub: this takes a private key for decrypting"),
        ("signer.key file.age", "was given a private key for signing"),
        ("bare.key file.age", "takes an X-Wing key"),
        ("file.age a.key", "an encrypted file, not a key"),
    ] {
        for out in ["new", "kept"] {
            sandbox.fails(&format!("decrypt -o out/{out} -i {arguments}"), 1, cause);
        }
    }
    assert_eq!(
        (sandbox.names_in("out"), sandbox.read("out/kept")),
        (vec!["kept".to_owned()], "kept".to_owned())
    );
}

#[test]
fn a_killed_decrypt_leaves_no_file() {
    let sandbox = sandbox();
    std::fs::create_dir(sandbox.path("out")).unwrap();
    let mut child =
        sandbox.qshield("decrypt -i a.key -o out/plain").stdin(Stdio::piped()).spawn().unwrap();
    // More than a pipe holds, so some is decrypted by the time that this returns.
    child.stdin.as_mut().unwrap().write_all(&sandbox.bytes("file.age")[..390_000]).unwrap();
    child.kill().unwrap();
    child.wait().unwrap();
    assert_eq!(sandbox.names_in("out"), [""; 0]);
}

#[test]
fn the_output_never_replaces_what_is_read() {
    let sandbox = sandbox();
    for command in ["decrypt -i a.key -o ./a.key file.age", "encrypt -r a.pub -o plain plain"] {
        sandbox.fails(command, 1, "would be lost");
    }
    sandbox.fails("decrypt -i -", 1, "only one thing can come from standard input");
    sandbox.fails("encrypt -r a.pub -o /dev/full plain", 1, "can't write /dev/full: No space");

    sandbox.write("log", "earlier\n");
    sandbox.pipeline("file.age", &["decrypt -i a.key -o /dev/stdout >> log"]);
    assert!(sandbox.bytes("log") == [b"earlier\n", &sandbox.bytes("plain")[..]].concat());
}
