//! Keeping an output from replacing a private key.

use std::fs;
use std::io::{self, Read};
use std::path::Path;

use pkcs8::EncryptedPrivateKeyInfoRef;
use pkcs8::der::asn1::AnyRef;
use pkcs8::der::{Decode, Tag, Tagged};
use serde_json::Value;
use zeroize::Zeroizing;

use crate::Error;
use crate::key::encoding::{MAX_BYTES, text_of};

/// Java's two key stores, and an age file under a passphrase, which is how age locks an identity.
const FILE_STARTS: [&[u8]; 3] =
    [b"\xfe\xed\xfe\xed", b"\xce\xce\xce\xce", b"age-encryption.org/v1\n-> scrypt "];
/// The last is that age file again, in armor.
const LINE_STARTS: [&str; 4] = [
    "AGE-SECRET-KEY-",
    "AGE-PLUGIN-",
    "PuTTY-User-Key-File-",
    "YWdlLWVuY3J5cHRpb24ub3JnL3YxCi0+IHNjcnlwdC",
];

/// Fails if `path` leads to a file that holds a private key or a keyring, of any program's.
pub fn check_holds_no_key(path: &Path) -> Result<(), Error> {
    let could_be_a_key =
        |found: fs::Metadata| found.is_file() && (1..=MAX_BYTES as u64).contains(&found.len());
    if !fs::metadata(path).is_ok_and(could_be_a_key) {
        return Ok(());
    }
    let mut bytes = Zeroizing::new(Vec::with_capacity(MAX_BYTES));
    let read =
        fs::File::open(path).and_then(|file| file.take(MAX_BYTES as u64).read_to_end(&mut bytes));
    read.map_err(|error| {
        io::Error::new(error.kind(), format!("can't check that it holds no key: {error}"))
    })?;
    if !holds_a_key(&bytes) {
        return Ok(());
    }
    Err(Error::Refused(
        "it holds a private key or a keyring, which is never overwritten; move it away, or choose another name"
            .to_owned(),
    ))
}

/// A report may quote untrusted text, so a mark counts only where a key's own file has it.
fn holds_a_key(bytes: &[u8]) -> bool {
    FILE_STARTS.iter().any(|start| bytes.starts_with(start))
        || is_der_key(bytes)
        || has_key_line(bytes)
        || text_of(bytes).is_some_and(is_json_key)
}

/// PKCS#8, PKCS#1, SEC1 and PKCS#12 each start with a version, which no public object does.
fn is_der_key(bytes: &[u8]) -> bool {
    let is_version = |field: &AnyRef<'_>| field.tag() == Tag::Integer && field.value().len() == 1;
    Vec::<AnyRef<'_>>::from_der(bytes).is_ok_and(|fields| fields.first().is_some_and(is_version))
        || EncryptedPrivateKeyInfoRef::try_from(bytes).is_ok()
}

fn has_key_line(bytes: &[u8]) -> bool {
    // Keeping only ASCII also finds a key that was saved with a BOM, or as UTF-16.
    let mut text = Zeroizing::new(String::with_capacity(bytes.len()));
    text.extend(bytes.iter().filter(|byte| (1..128).contains(*byte)).copied().map(char::from));
    text.split(['\r', '\n']).map(str::trim_start).any(|line| {
        (line.starts_with("-----") && line.contains("PRIVATE KEY"))
            || LINE_STARTS.iter().any(|start| line.starts_with(start))
    })
}

fn is_json_key(text: &str) -> bool {
    let Ok(top) = serde_json::from_str::<Value>(text) else {
        // A damaged keyring may still be repaired.
        return text.starts_with('{') && text.contains("\"qshield_keyring\":");
    };
    let has = |object: &Value, field: &str| object.get(field).is_some();
    let is_private_jwk =
        |key: &Value| has(key, "kty") && ["priv", "d", "k"].iter().any(|field| has(key, field));
    let is_token_keys = has(&top, "version") && has(&top, "current") && has(&top, "next");
    has(&top, "qshield_keyring")
        || has(&top, "private_key")
        || is_token_keys
        || top["keys"].as_array().into_iter().flatten().chain([&top]).any(is_private_jwk)
}
