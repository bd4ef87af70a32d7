//! PKCS#12 files and Java's key stores.

use p12_keystore::{Pkcs12Archive, Pkcs12Limits};
use qshield_findings::Kind;

use super::der::{self, LOCKED, STILL_LOCKED};
use crate::files::detection::{Detection, MAX_IN_A_FILE};
use crate::pattern::Pattern;

/// Rounds of key derivation for one file: over that of five keys at OWASP's 600,000 each.
const MAX_KDF_COST: u64 = 4_000_000;

/// Version 3 and then PKCS#7 data, with lengths in any form.
static PKCS12: Pattern = Pattern::new(
    r"(?s)\A\x30.{1,5}\x02\x01\x03\x30.{1,5}\x06\x09\x2a\x86\x48\x86\xf7\x0d\x01\x07\x01",
);
static JAVA_CERTIFICATE: Pattern = Pattern::new(r"(?s)\x00\x05X\.509.{4}");

pub(super) fn is_pkcs12(bytes: &[u8]) -> bool {
    PKCS12.is_match(bytes)
}

pub(super) fn pkcs12(bytes: &[u8], passphrase: Option<&str>) -> Vec<Detection> {
    let limits = Pkcs12Limits::default().max_kdf_cost(MAX_KDF_COST).allow_scrypt(false);
    let open = |passphrase| Pkcs12Archive::from_pkcs12_with_limits(bytes, passphrase, &limits).ok();
    let Some(archive) = passphrase.into_iter().chain([""]).find_map(open) else {
        let reason = if passphrase.is_some() { STILL_LOCKED } else { LOCKED };
        return vec![Detection::unknown(Kind::PrivateKey, "PKCS#12", reason)];
    };
    let keys = archive.keys.iter().map(|bag| Detection {
        evidence: "PKCS#12".to_owned(),
        ..inside(Kind::PrivateKey, bag.key.as_der(), "PKCS#12")
    });
    let certificates =
        archive.certs.iter().map(|bag| inside(Kind::Certificate, bag.cert.as_der(), "PKCS#12"));
    keys.chain(certificates).collect()
}

/// JKS or JCEKS.
pub(super) fn is_java_key_store(bytes: &[u8]) -> bool {
    bytes.starts_with(b"\xfe\xed\xfe\xed\0\0\0") || bytes.starts_with(b"\xce\xce\xce\xce\0\0\0")
}

/// Its certificates are in the clear, and each private key has one.
pub(super) fn java_key_store(bytes: &[u8]) -> impl Iterator<Item = Detection> {
    let starts = JAVA_CERTIFICATE.find_iter(bytes).take(MAX_IN_A_FILE + 1);
    starts.map(|found| inside(Kind::Certificate, &bytes[found.end()..], "Java key store"))
}

fn inside(kind: Kind, der: &[u8], format: &str) -> Detection {
    der::read_one(der).unwrap_or_else(|| Detection::unknown(kind, format, "it can't be decoded"))
}
