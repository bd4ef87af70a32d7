//! Joins the algorithm table to rustls's implementations.

mod kem;
mod qkd_mixing;
mod x25519_hqc;

use std::sync::{Arc, LazyLock};

use qshield_crypto::KemKey;
use qshield_crypto::algorithm::Algorithm;
use rustls::SupportedProtocolVersion;
use rustls::crypto::aws_lc_rs;
use rustls::crypto::{CryptoProvider, SupportedKxGroup};

use self::kem::KemGroup;
use self::qkd_mixing::QkdMixing;
use self::x25519_hqc::X25519Hqc3;
use crate::session::group_of;
use crate::{Policy, Version};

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

/// For libraries that make their own TLS connections, which would otherwise lead with X25519.
pub fn prefer_hybrid_in_libraries() {
    let mut provider = aws_lc_rs::default_provider();
    let is_hybrid = |group: &&dyn SupportedKxGroup| {
        group_of(group.name()).is_some_and(Algorithm::is_quantum_safe)
    };
    provider.kx_groups.sort_by_key(|group| !is_hybrid(group));
    // It fails only if this has run before.
    let _ = provider.install_default();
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

fn implementation(group: &Algorithm) -> Option<&'static QkdMixing> {
    static KEMS: LazyLock<Vec<KemGroup>> = LazyLock::new(|| {
        KemKey::algorithms().filter(|kem| !kem.tls_codes().is_empty()).map(KemGroup).collect()
    });
    // The first match wins, so the library's KEM is used only where there is no other.
    static ALL: LazyLock<Vec<QkdMixing>> = LazyLock::new(|| {
        let native = aws_lc_rs::ALL_KX_GROUPS.iter().copied().chain([&X25519Hqc3 as _]);
        native.chain(KEMS.iter().map(|kem| kem as _)).map(QkdMixing).collect()
    });
    ALL.iter().find(|one| group_of(one.name()) == Some(group))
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
    use qshield_crypto::algorithm::{self, Purpose};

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
