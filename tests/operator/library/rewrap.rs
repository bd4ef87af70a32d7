use std::io::Write;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Stdio;
use std::time::{Duration, SystemTime};

use age::armor::{ArmoredWriter, Format};
use age::secrecy::ExposeSecret;
use age::x25519::Identity;
use qshield_crypto::KemKey;
use serde_json::json;

use super::pattern;
use crate::support::Sandbox;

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
    symlink(sandbox.path("outside.age"), sandbox.path("tree/link")).unwrap();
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
    assert_eq!(sandbox.json(&format!("{REWRAP} tree --dry-run")), counts(true, 2));
    assert_eq!(sandbox.json(&format!("{REWRAP} -i new.key tree")), counts(false, 2));
    assert_eq!(sandbox.json(&format!("{REWRAP} tree")), counts(false, 0));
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
        let mut child = sandbox
            .qshield(&format!("{REWRAP} tree"))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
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
