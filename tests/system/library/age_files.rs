//! Files passed between us and Go's age.

use crate::peers::{Process, bin_folder};
use crate::support::Sandbox;

#[track_caller]
fn go(sandbox: &Sandbox, program: &str, arguments: &str) -> String {
    Process::run(sandbox.command(bin_folder().join(program), arguments))
        .assert_success()
        .output
        .clone()
}

#[track_caller]
fn assert_came_back(sandbox: &Sandbox) {
    assert!(sandbox.bytes("back") == sandbox.bytes("plain"));
    std::fs::remove_file(sandbox.path("back")).unwrap();
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_reads_the_others_keys_and_files() {
    let sandbox = Sandbox::new();
    sandbox.ok("key generate --algorithm age --out ours.key");
    go(&sandbox, "age-keygen", "-pq -o theirs.key");
    for key in ["ours.key", "theirs.key"] {
        let recipient = sandbox.ok(&format!("key public {key}"));
        assert_eq!(recipient.trim(), go(&sandbox, "age-keygen", &format!("-y {key}")).trim());
        for (length, armor) in [(1, "-a"), (65_536, ""), (65_537, "-a"), (200_000, "")] {
            sandbox.write("plain", Vec::from_iter((0..length).map(|index| (index % 251) as u8)));
            sandbox.ok(&format!("encrypt {armor} -r {recipient} -o file plain"));
            go(&sandbox, "age", &format!("-d -i {key} -o back file"));
            assert_came_back(&sandbox);
            go(&sandbox, "age", &format!("{armor} -r {recipient} -o file plain"));
            sandbox.ok(&format!("decrypt -i {key} -o back file"));
            assert_came_back(&sandbox);
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn its_classical_files_are_rewrapped_and_it_reads_them_with_the_new_key_alone() {
    let sandbox = Sandbox::new();
    go(&sandbox, "age-keygen", "-o old.key");
    go(&sandbox, "age-keygen", "-pq -o new.key");
    sandbox.write("plain", "a backup");
    go(&sandbox, "age", "-e -i old.key -o binary plain");
    go(&sandbox, "age", "-e -i old.key -a -o text plain");
    assert_eq!(sandbox.json("rewrap -i old.key -r new.key binary text")["rewrapped"], 2);
    for file in ["binary", "text"] {
        go(&sandbox, "age", &format!("-d -i new.key -o back {file}"));
        assert_came_back(&sandbox);
        Process::run(sandbox.command(bin_folder().join("age"), &format!("-d -i old.key {file}")))
            .assert_failure()
            .assert_says("no identity matched");
    }
}
