use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::time::{Duration, SystemTime};

use age::armor::{ArmoredWriter, Format};
use age::secrecy::ExposeSecret;
use age::x25519::Identity;
use qshield_crypto::KemKey;
use serde_json::json;

use super::pattern;
use crate::support::{Sandbox, logged};

const REWRAP: &str = "rewrap -i old.key -r new.pub";

/// With a classical `old.key`, and post-quantum keys `new`.
fn sandbox() -> (Sandbox, Identity) {
    let (sandbox, old) = (Sandbox::new(), Identity::generate());
    sandbox.write("old.key", old.to_string().expose_secret());
    sandbox.key_pair("new", "age");
    (sandbox, old)
}

fn classical(readers: &[&Identity], plain: &[u8], format: Format) -> Vec<u8> {
    let recipients: Vec<_> = readers.iter().map(|reader| reader.to_public()).collect();
    let encryptor = age::Encryptor::with_recipients(recipients.iter().map(|one| one as _)).unwrap();
    let mut writer =
        encryptor.wrap_output(ArmoredWriter::wrap_output(Vec::new(), format).unwrap()).unwrap();
    writer.write_all(plain).unwrap();
    writer.finish().unwrap().finish().unwrap()
}

fn opened(sandbox: &Sandbox, key: &str, file: &str) -> Option<Vec<u8>> {
    let (key, mut plain) = (KemKey::import(&sandbox.bytes(key)).unwrap(), Vec::new());
    qshield_crypto::age::decrypt([&key], &sandbox.bytes(file)[..], &mut plain).ok().map(|()| plain)
}

#[test]
fn a_tree_moves_and_what_needs_no_change_is_untouched() {
    let (sandbox, old) = sandbox();
    let (plain, then) = (pattern(70_000), SystemTime::UNIX_EPOCH + Duration::from_hours(9999));
    sandbox.write("tree/a/binary", classical(&[&old], &plain, Format::Binary));
    sandbox.write("tree/a/b/text.age", classical(&[&old], &plain, Format::AsciiArmor));
    sandbox.write("outside.age", classical(&[&old], &plain, Format::Binary));
    sandbox.write("tree/notes.age", "not encrypted");
    sandbox.ok("encrypt -r new.pub -o tree/safe.age new.pub");
    symlink(sandbox.path("new.pub"), sandbox.path("tree/link")).unwrap();
    symlink(sandbox.path("tree"), sandbox.path("tree/loop")).unwrap();
    let binary = std::fs::File::open(sandbox.path("tree/a/binary")).unwrap();
    binary
        .set_modified(then)
        .and_then(|()| binary.set_permissions(PermissionsExt::from_mode(0o440)))
        .unwrap();
    let untouched =
        || ["tree/safe.age", "tree/notes.age", "outside.age"].map(|name| sandbox.bytes(name));
    let before = untouched();

    let counts = |dry_run: bool, moved: u8| json!({ "schema": 1, "dry_run": dry_run, "rewrapped": moved, "already_safe": 3 - moved, "not_age": 1, "links_not_followed": 2, "failed": 0 });
    assert_eq!(sandbox.json(&format!("{REWRAP} -i new.key tree --dry-run")), counts(true, 2));
    assert_eq!(sandbox.json(&format!("{REWRAP} -i new.key tree")), counts(false, 2));
    assert_eq!(sandbox.json("rewrap -i new.key -r new.pub tree"), counts(false, 0));
    for file in ["tree/a/binary", "tree/a/b/text.age"] {
        assert!(
            opened(&sandbox, "new.key", file).unwrap() == plain
                && opened(&sandbox, "old.key", file).is_none()
        );
    }
    assert!(
        sandbox.read("tree/a/b/text.age").starts_with("-----BEGIN AGE") && untouched() == before
    );
    let modified = sandbox.path("tree/a/binary").metadata().unwrap().modified().unwrap();
    assert_eq!((sandbox.mode("tree/a/binary"), modified), (0o440, then));
    assert!(sandbox.pipeline("outside.age", &[REWRAP, "decrypt -i new.key"]) == plain);
}

#[test]
fn a_file_that_cannot_move_is_named_and_kept_while_the_rest_go_on() {
    let (sandbox, old) = sandbox();
    let (stranger, good) =
        (Identity::generate(), classical(&[&old], &pattern(70_000), Format::Binary));
    sandbox.write("tree/cut", &good[..69_000]);
    sandbox.write("tree/good", &good);
    sandbox.write("tree/linked", &good);
    std::fs::hard_link(sandbox.path("tree/linked"), sandbox.path("other name")).unwrap();
    sandbox.write("tree/shared", classical(&[&old, &stranger], b"", Format::Binary));
    sandbox.write("tree/theirs", classical(&[&stranger], b"", Format::Binary));
    let kept =
        || ["cut", "linked", "shared", "theirs"].map(|name| sandbox.bytes(&format!("tree/{name}")));
    let (before, done) = (kept(), sandbox.run(&format!("{REWRAP} tree absent")));
    for cause in [
        "no key given with `-i` opens the new files",
        "tree/cut: it is cut short",
        "tree/linked: it has other hard links",
        "tree/shared: it has 2 recipients, and some would lose it; give one for each, or allow fewer with `--allow-fewer`",
        "tree/theirs: it is encrypted to none of these keys",
        "absent: No such file",
        "5 failed",
    ] {
        assert!(done.code == 1 && done.stderr.contains(cause), "no {cause:?} in {done:?}");
    }
    assert!(kept() == before && sandbox.names_in("tree").len() == 5);
    assert!(opened(&sandbox, "new.key", "tree/good").is_some());
    assert_eq!(sandbox.json(&format!("{REWRAP} tree/shared --allow-fewer"))["rewrapped"], 1);
}

#[test]
fn files_follow_a_keyrings_rotation_and_outlive_the_old_key() {
    let sandbox = Sandbox::new();
    sandbox.write("plain", "a backup");
    let old = sandbox.json("key rotate ring --algorithm age")["keys"][0]["id"].clone();
    sandbox.ok("encrypt -r ring -o file plain");
    sandbox.ok("key rotate ring");
    for field in ["rewrapped", "already_safe"] {
        assert_eq!(sandbox.json("rewrap -i ring -r ring file")[field], 1);
    }
    for step in ["retire", "remove"] {
        sandbox.ok(&format!("key {step} ring {}", old.as_str().unwrap()));
    }
    assert_eq!(sandbox.ok("decrypt -i ring file"), "a backup");
}

#[test]
fn a_file_ends_under_exactly_the_recipients() {
    let sandbox = Sandbox::new();
    let names = ["a", "b", "leaked"];
    names.iter().for_each(|name| sandbox.key_pair(name, "age"));
    sandbox.write("plain", "a backup");
    let flags = |flag: &str, ending: &str, names: &str| -> String {
        names.split(' ').map(|name| format!(" {flag} {name}.{ending}")).collect()
    };
    for (before, identities, after) in [
        ("leaked", "leaked", "a"),
        ("a leaked", "a", "a"),
        ("a leaked", "a", "a b"),
        ("a leaked", "a b", "a b"),
        ("a", "a", "a b"),
    ] {
        sandbox.ok(&format!("encrypt {} -o file plain", flags("-r", "pub", before)));
        let (keys, recipients) = (flags("-i", "key", identities), flags("-r", "pub", after));
        // The second run shows that an interrupted one would go on, whichever keys it has.
        for field in ["rewrapped", "already_safe"] {
            let counts = sandbox.json(&format!("rewrap --allow-fewer {keys} {recipients} file"));
            assert_eq!(counts[field], 1, "{before} to {after}: {counts}");
        }
        let opens = |name: &&str| opened(&sandbox, &format!("{name}.key"), "file").is_some();
        assert!(names.into_iter().filter(opens).eq(after.split(' ')), "{before} to {after}");
    }
}

#[test]
fn a_file_that_cannot_be_shown_to_have_moved_is_never_counted_as_done() {
    let (sandbox, old) = sandbox();
    sandbox.key_pair("other", "age");
    sandbox.write("tree/moved-elsewhere", classical(&[&old], b"", Format::Binary));
    sandbox.ok("rewrap -i old.key -r other.pub tree/moved-elsewhere");
    sandbox.ok("encrypt -r other.pub -o tree/theirs new.pub");
    sandbox.ok("encrypt -r new.pub -o tree/unproven new.pub");
    let locked = include_bytes!("../../../crates/crypto/tests/stored/v1/x-wing.locked.txt");
    sandbox.write("tree/under-a-passphrase", locked);
    for (flags, done) in [("--dry-run", 0), ("", 0), ("-i new.key", 1)] {
        let command = format!("{REWRAP} {flags} tree --format json");
        let counts = sandbox.fails(&command, 1, "add a key that opens it with `-i`").json();
        logged(&counts, json!({"already_safe": done, "failed": 4 - done}));
    }
}

#[test]
fn kills_lose_nothing_and_the_next_run_goes_on() {
    let (sandbox, old) = sandbox();
    let (plain, files) =
        (pattern(100_000), Vec::from_iter((0..48).map(|number| format!("tree/{number:02}"))));
    let encrypted = classical(&[&old], &plain, Format::Binary);
    files.iter().for_each(|file| sandbox.write(file, &encrypted));
    let moved = || files.iter().filter(|file| sandbox.bytes(file) != encrypted).count();
    let mut partly_done = 0;
    while moved() < files.len() {
        let before = moved();
        let mut child = sandbox.spawn_quietly(&format!("{REWRAP} tree"));
        // The kill comes as soon as one more file has moved, with others under way.
        while moved() == before {
            assert!(child.try_wait().unwrap().is_none() || moved() > before);
        }
        child.kill().and_then(|()| child.wait()).unwrap();
        partly_done += usize::from(moved() < files.len());
        for file in files
            .iter()
            .filter(|file| sandbox.bytes(file) != encrypted)
            .skip(before.saturating_sub(8))
        {
            assert!(opened(&sandbox, "new.key", file).unwrap() == plain);
        }
    }
    assert!(
        partly_done > 0
            && files.iter().all(|file| opened(&sandbox, "new.key", file).unwrap() == plain)
    );
}

#[test]
fn a_link_to_a_file_that_stays_under_the_old_key_is_a_failure() {
    for target in ["outside", "outside/a.age"] {
        let (sandbox, old) = sandbox();
        sandbox.write("outside/a.age", classical(&[&old], b"plain", Format::Binary));
        sandbox.write("tree/notes", "not encrypted");
        symlink(sandbox.path(target), sandbox.path("tree/link")).unwrap();
        sandbox.fails(&format!("{REWRAP} -i new.key tree"), 1, "a.age isn't under the new keys");
        assert!(opened(&sandbox, "old.key", "outside/a.age").is_some());
        assert_eq!(sandbox.json(&format!("{REWRAP} -i new.key tree outside"))["rewrapped"], 1);
        assert_eq!(sandbox.json(&format!("{REWRAP} -i new.key tree"))["failed"], 0);
    }
}
