//! Joins the algorithm table to rustls's implementations.

use std::sync::{Arc, LazyLock};

use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use rustls::crypto::aws_lc_rs::{self, cipher_suite as suites};
use rustls::crypto::{CryptoProvider, SupportedKxGroup};
use rustls::{SupportedCipherSuite, SupportedProtocolVersion};

use crate::hqc_group::X25519Hqc3;
use crate::mixing::Mixing;
use crate::ml_kem_512::MlKem512;
use crate::{Policy, Version};

/// A cipher suite.
#[derive(Debug, PartialEq)]
pub struct Suite {
    name: &'static str,
    pub(crate) implementation: &'static SupportedCipherSuite,
}

pub(crate) static AES_256_GCM: Suite =
    Suite { name: "TLS_AES_256_GCM_SHA384", implementation: &suites::TLS13_AES_256_GCM_SHA384 };

pub(crate) static TLS13_SUITES: [&Suite; 3] = [
    &AES_256_GCM,
    &Suite { name: "TLS_AES_128_GCM_SHA256", implementation: &suites::TLS13_AES_128_GCM_SHA256 },
    &Suite {
        name: "TLS_CHACHA20_POLY1305_SHA256",
        implementation: &suites::TLS13_CHACHA20_POLY1305_SHA256,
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

/// A provider with the policy's cipher suites and exactly these groups, in order.
pub(crate) fn provider(
    policy: &Policy,
    groups: &[&'static Algorithm],
    for_links: bool,
) -> Arc<CryptoProvider> {
    let chosen = |group: &&'static Algorithm| {
        let mixing = implementation(group)?;
        Some(if for_links { mixing as &dyn SupportedKxGroup } else { mixing.0 })
    };
    Arc::new(CryptoProvider {
        cipher_suites: policy.cipher_suites().map(|suite| *suite.implementation).collect(),
        kx_groups: groups.iter().filter_map(chosen).collect(),
        ..aws_lc_rs::default_provider()
    })
}

/// Both ends of one key exchange, for timing it. `step_done` is called after the client's first
/// step, the server's, and the client's last.
pub fn exchange_keys(group: &'static Algorithm, mut step_done: impl FnMut()) -> Option<()> {
    let implementation = implementation(group)?.0;
    let client = implementation.start().ok()?;
    step_done();
    let server = implementation.start_and_complete(client.pub_key()).ok()?;
    step_done();
    let secret = client.complete(&server.pub_key).ok()?;
    step_done();
    (secret.secret_bytes() == server.secret.secret_bytes()).then_some(())
}

fn implementation(group: &Algorithm) -> Option<&'static Mixing> {
    static ALL: LazyLock<Vec<Mixing>> = LazyLock::new(|| {
        let ours: [&dyn SupportedKxGroup; 2] = [&X25519Hqc3, &MlKem512];
        aws_lc_rs::ALL_KX_GROUPS.iter().copied().chain(ours).map(Mixing).collect()
    });
    ALL.iter().find(|one| group_of(one.name()) == Some(group))
}

pub(crate) fn group_of(group: rustls::NamedGroup) -> Option<&'static Algorithm> {
    algorithm::by_tls_code(Purpose::KeyExchange, group.into())
}

pub(crate) fn protocols_from(oldest: Version) -> &'static [&'static SupportedProtocolVersion] {
    static NEWEST_FIRST: [&SupportedProtocolVersion; 2] =
        [&rustls::version::TLS13, &rustls::version::TLS12];
    match oldest {
        Version::Tls12 => &NEWEST_FIRST,
        Version::Tls13 => &NEWEST_FIRST[..1],
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_usable_group_has_an_implementation_with_the_tables_sizes() {
        let usable =
            algorithm::all().filter(|one| one.is_implemented() && !one.tls_codes().is_empty());
        for group in usable.filter(|one| one.purpose() == Purpose::KeyExchange) {
            let implementation = provider(&Policy::default(), &[group], false).kx_groups[0];
            let client = implementation.start().unwrap();
            let server = implementation.start_and_complete(client.pub_key()).unwrap();
            assert_eq!(Some(client.pub_key().len()), group.public_key_len(), "{group}");
            assert_eq!(Some(server.pub_key.len()), group.output_len(), "{group}");
        }
    }
}
