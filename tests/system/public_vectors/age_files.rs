//! The conformance vectors of age.

use std::fs::{File, read};

use aws_lc_rs::digest::{SHA256, digest};
use qshield_crypto::{Error, KemKey, age};

use super::data;
use crate::support::Sandbox;

fn inflated(bytes: &[u8]) -> Vec<u8> {
    let sandbox = Sandbox::new();
    sandbox.write("deflated", bytes);
    let mut python = sandbox.command("python3", "-c");
    python
        .arg("import sys, zlib; sys.stdout.buffer.write(zlib.decompress(sys.stdin.buffer.read()))");
    python.stdin(File::open(sandbox.path("deflated")).unwrap()).output().unwrap().stdout
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_file_gets_its_verdict() {
    let files = data::files("age", "");
    assert_eq!(files.len(), 28);
    for path in files {
        let bytes = read(&path).unwrap();
        let end = bytes.windows(2).position(|pair| pair == b"\n\n").unwrap();
        let (fields, file) = (str::from_utf8(&bytes[..end]).unwrap(), &bytes[end + 2..]);
        let field = |name| {
            fields.lines().filter_map(move |line| line.strip_prefix(name)?.strip_prefix(": "))
        };
        let file =
            if field("compressed").next().is_some() { inflated(file) } else { file.to_vec() };
        let keys: Vec<_> =
            field("identity").map(|key| KemKey::import(key.as_bytes()).unwrap()).collect();
        let mut plain = Vec::new();
        let verdict = match age::decrypt(&keys, &file[..], &mut plain) {
            Ok(()) if field("payload").eq([hex::encode(digest(&SHA256, &plain))]) => "success",
            Err(Error::NoMatchingKey(_)) => "no match",
            Err(Error::Damaged(why)) if why.starts_with("its header") => "header failure",
            other => panic!("{}: {other:?}", path.display()),
        };
        assert_eq!(Some(verdict), field("expect").next(), "{}", path.display());
    }
}
