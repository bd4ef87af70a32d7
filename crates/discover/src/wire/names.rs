//! The names of TLS's code points.

use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use qshield_findings::algorithms::{PRE_SHARED, RSA_TRANSPORT};
use tls_parser::{TlsCipherKx, TlsCipherSuite};

pub(crate) const SSL2: u16 = 0x0002;
pub(crate) const SSL3: u16 = 0x0300;
pub(crate) const TLS12: u16 = 0x0303;
pub(crate) const TLS13: u16 = 0x0304;
const DTLS13: u16 = 0xfefc;

pub(crate) fn version(code: u16) -> String {
    match code {
        SSL2 => "SSLv2".to_owned(),
        SSL3 => "SSLv3".to_owned(),
        0x0301..=TLS13 => format!("TLSv1.{}", code - 0x0301),
        0x7f00..=0x7fff => format!("TLSv1.3-draft{}", code & 0xff),
        0xfeff | 0x0100 => "DTLSv1.0".to_owned(),
        0xfefd => "DTLSv1.2".to_owned(),
        DTLS13 => "DTLSv1.3".to_owned(),
        _ => format!("{code:#06x}"),
    }
}

/// Whether a version is known to come before TLS 1.3, and so to have no post-quantum key exchange.
pub(crate) fn is_legacy(code: u16) -> bool {
    matches!(code, SSL2 | SSL3..=TLS12 | 0xfeff | 0xfefd | 0x0100)
}

pub(crate) fn is_grease(code: u16) -> bool {
    code & 0x0f0f == 0x0a0a && code >> 8 == code & 0xff
}

pub(crate) fn group(code: u16) -> String {
    by_code(Purpose::KeyExchange, code)
}

pub(crate) fn signature_scheme(code: u16) -> String {
    match code.to_be_bytes() {
        _ if algorithm::by_tls_code(Purpose::Signature, code)
            .is_some_and(Algorithm::is_quantum_safe) =>
        {
            by_code(Purpose::Signature, code)
        }
        // Before TLS 1.3 the first byte is a hash, and says nothing of the curve.
        [1..=6, 1] | [8, 9..=11] => "RSA".to_owned(),
        [1..=6, 2] => "DSA".to_owned(),
        [1..=6, 3] | [8, 0x1a..=0x1c] => "ECDSA".to_owned(),
        _ => by_code(Purpose::Signature, code),
    }
}

fn by_code(purpose: Purpose, code: u16) -> String {
    algorithm::by_tls_code(purpose, code)
        .map_or_else(|| format!("{code:#06x}"), ToString::to_string)
}

pub(crate) fn cipher(code: u16) -> String {
    TlsCipherSuite::from_id(code)
        .map_or_else(|| format!("{code:#06x}"), |suite| suite.name.to_owned())
}

/// The kind of key exchange that a suite from before TLS 1.3 names.
pub(crate) fn exchange_of_suite(code: u16) -> Option<&'static str> {
    let suite = TlsCipherSuite::from_id(code)?;
    Some(match suite.kx {
        TlsCipherKx::Ecdhe => "ECDHE",
        TlsCipherKx::Dhe => "DHE",
        TlsCipherKx::Rsa => RSA_TRANSPORT,
        TlsCipherKx::Aecdh => "ECDHE",
        TlsCipherKx::Ecdh if suite.name.contains("anon") => "ECDHE",
        TlsCipherKx::Dh if suite.name.contains("anon") => "DHE",
        TlsCipherKx::Ecdh => "ECDH-static",
        TlsCipherKx::Dh => "DH-static",
        TlsCipherKx::Srp => "SRP",
        TlsCipherKx::Psk => PRE_SHARED,
        _ => return None,
    })
}

/// The same from a suite's name, as IANA or OpenSSL writes it.
pub(crate) fn exchange_of_suite_name(name: &str) -> Option<&'static str> {
    match TlsCipherSuite::from_name(name) {
        Some(suite) => exchange_of_suite(suite.id.0),
        None => ["ECDHE", "DHE"].into_iter().find(|kind| name.starts_with(kind)),
    }
}

pub(crate) fn alert(code: u8) -> String {
    format!("alert {code} ({})", tls_parser::TlsAlertDescription(code))
}
