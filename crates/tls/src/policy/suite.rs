//! Cipher suites.

use rustls::SupportedCipherSuite;
use rustls::crypto::aws_lc_rs::cipher_suite as suites;

use super::key_schedule;
use crate::Version;

/// A cipher suite.
#[derive(Debug, PartialEq)]
pub struct Suite {
    name: &'static str,
    pub(crate) implementation: &'static SupportedCipherSuite,
}

pub(crate) static AES_256_GCM: Suite =
    Suite { name: "TLS_AES_256_GCM_SHA384", implementation: &key_schedule::AES_256_GCM };

pub(crate) static TLS13_SUITES: [&Suite; 3] = [
    &AES_256_GCM,
    &Suite { name: "TLS_AES_128_GCM_SHA256", implementation: &key_schedule::AES_128_GCM },
    &Suite {
        name: "TLS_CHACHA20_POLY1305_SHA256",
        implementation: &key_schedule::CHACHA20_POLY1305,
    },
];

macro_rules! named_alike {
    ($($name:ident),*) => { [$(&Suite { name: stringify!($name), implementation: &suites::$name }),*] };
}

pub(crate) static TLS12_SUITES: [&Suite; 6] = named_alike![
    TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
    TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
    TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
    TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
    TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
    TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256
];

impl Suite {
    /// Its name in IANA's registry.
    pub fn name(&self) -> &'static str {
        self.name
    }

    pub(crate) fn by_code(code: u16) -> Option<&'static Self> {
        TLS13_SUITES.into_iter().chain(TLS12_SUITES).find(|suite| suite.code() == code)
    }

    pub(crate) fn code(&self) -> u16 {
        self.implementation.suite().into()
    }

    pub(crate) fn version(&self) -> Version {
        if self.implementation.tls13().is_some() { Version::Tls13 } else { Version::Tls12 }
    }

    /// Whether a TLS 1.2 suite has this TLS 1.3 suite's cipher and hash.
    pub(crate) fn same_cipher(&self, tls12: &Self) -> bool {
        tls12.name.ends_with(self.name.trim_start_matches("TLS"))
    }
}
