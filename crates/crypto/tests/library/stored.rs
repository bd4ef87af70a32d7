//! What the first version wrote, which every later one must open. The keys guard nothing.
//! Never change these files: a new format gets a new folder.

use std::path::Path;
use std::time::{Duration, SystemTime};

use qshield_crypto::jwt::{KeySet, Verifier};
use qshield_crypto::keyring::{Keyring, State};
use qshield_crypto::{KemKey, Key, VerifyingKey, age};

const MESSAGE: &[u8] = b"Written by qshield 0.1.\n";
const CONTEXT: &[u8] = b"fixture";
const PASSPHRASE: &str = "fixture";

fn read(name: &str) -> Vec<u8> {
    std::fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stored/v1").join(name)).unwrap()
}

#[test]
fn keys_open_in_every_encoding() {
    let id = |name: &str| Key::import_with_passphrase(&read(name), PASSPHRASE).unwrap().id();
    for (key, ring) in [("x-wing", "encryption.ring"), ("composite", "signing.ring")] {
        let expected = Keyring::import(&read(ring)).unwrap().entries()[1].id();
        for ending in ["pem", "der", "jwk", "locked.pem", "pub.pem", "pub.jwk"] {
            assert_eq!(id(&format!("{key}.{ending}")), expected, "{key}.{ending}");
        }
    }
    assert_eq!(
        ["x-wing.txt", "x-wing.locked.txt", "x-wing.pub.txt"].map(id),
        [id("x-wing.pem"); 3]
    );
}

#[test]
fn a_keyring_opens_what_each_of_its_keys_sealed() {
    let mut ring = Keyring::import(&read("encryption.ring")).unwrap();
    assert_eq!((ring.entries().len(), ring.entries()[0].state()), (6, State::Retired));
    ring.reinstate(ring.entries()[0].id()).unwrap();
    for entry in ring.entries() {
        let sealed = read(&format!("sealed/{}", entry.key().algorithm()));
        assert_eq!(Keyring::key_named_in(&sealed), Some(entry.id()));
        assert_eq!(ring.open(&sealed, CONTEXT).unwrap(), MESSAGE);
    }
    let key = KemKey::import(&read("x-wing.pem")).unwrap();
    assert_eq!(key.open(&read("sealed/bare"), CONTEXT).unwrap(), MESSAGE);
}

#[test]
fn a_keyring_and_its_public_copy_verify_what_each_of_its_keys_signed() {
    for ring in
        ["signing.ring", "signing.pub.ring"].map(|name| Keyring::import(&read(name)).unwrap())
    {
        assert_eq!(ring.entries().len(), 4);
        for entry in ring.entries() {
            let context = if entry.state() == State::Classical { b"" } else { CONTEXT };
            let signature = read(&format!("signatures/{}", entry.key().algorithm()));
            assert_eq!(ring.verify(MESSAGE, context, &signature).unwrap().id(), entry.id());
        }
    }
    let key = VerifyingKey::import(&read("composite.pub.pem")).unwrap();
    key.verify_with_context(MESSAGE, CONTEXT, &read("signatures/bare")).unwrap();
}

#[test]
fn encrypted_files_open() {
    let key = KemKey::import(&read("x-wing.txt")).unwrap();
    for (name, times) in [("two-chunks.age", 2800), ("armored.age", 1)] {
        let mut plain = Vec::new();
        age::decrypt([&key], &read(name)[..], &mut plain).unwrap();
        assert!(plain == MESSAGE.repeat(times));
    }
}

#[test]
fn a_token_verifies_against_its_key_set() {
    let verifier = Verifier::new(KeySet::import(&read("jwks.json")).unwrap(), "issuer", "audience");
    let then = SystemTime::UNIX_EPOCH + Duration::from_secs(1_798_000_000);
    let claims = verifier.verify_at(str::from_utf8(&read("token.jwt")).unwrap(), then).unwrap();
    assert_eq!(claims["sub"], "fixture");
}
