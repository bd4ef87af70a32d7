//! What a client offered, and what a policy makes of it.

use qshield_base::distinct;
use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use rustls::SignatureAlgorithm;
use serde::{Deserialize, Serialize};

use crate::{Policy, Suite, Version, list};

/// Real clients list a few dozen at most; a hostile one could list thousands.
const MAX_NAMES: usize = 64;

/// A private code among the signature schemes, by which a node tells the fleet's public listeners
/// that its offer changes with their policy. It names no algorithm, and grants nothing.
pub(crate) const FOLLOWS_FLEET: u16 = 0xfe4f;

/// A private code, as a cipher suite or a signature scheme, that marks the hellos of `scan hosts`.
/// Servers ignore a code that they don't know.
pub const PROBE_MARK: u16 = 0xff51;

/// The contents of a client's hello, as code points.
#[derive(Clone, Debug, Default, Deserialize, Eq, Hash, PartialEq, Serialize)]
pub struct Offer {
    pub(crate) server_name: Option<Box<str>>,
    pub(crate) versions: Vec<u16>,
    pub(crate) groups: Vec<u16>,
    pub(crate) schemes: Vec<u16>,
    pub(crate) suites: Vec<u16>,
}

/// The version and group that a policy picks for an offer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Choice {
    pub(crate) version: Version,
    pub(crate) group: &'static Algorithm,
}

impl Offer {
    /// In lower case.
    pub fn server_name(&self) -> Option<&str> {
        self.server_name.as_deref()
    }

    pub fn version_names(&self) -> Vec<String> {
        names(&self.versions, |code| {
            ["SSLv3", "TLSv1.0", "TLSv1.1", "TLSv1.2", "TLSv1.3"]
                .get(usize::from(code.checked_sub(0x0300)?))
                .copied()
        })
    }

    pub fn group_names(&self) -> Vec<String> {
        names(&self.groups, |code| Some(algorithm::by_tls_code(Purpose::KeyExchange, code)?.name()))
    }

    pub fn signature_names(&self) -> Vec<String> {
        names(&self.schemes, |code| Some(algorithm::by_tls_code(Purpose::Signature, code)?.name()))
    }

    pub fn follows_fleet(&self) -> bool {
        self.schemes.contains(&FOLLOWS_FLEET)
    }

    /// The same offer without what no policy could choose, so that it is small, and alike at each visit.
    pub fn essence(&self) -> Self {
        let known = |codes: &[u16], is_known: &dyn Fn(u16) -> bool| {
            let mut codes: Vec<u16> =
                codes.iter().copied().filter(|code| is_known(*code)).collect();
            codes.sort_unstable();
            codes.dedup();
            codes
        };
        Self {
            server_name: self.server_name.clone(),
            versions: known(&self.versions, &|code| (0x0300..=0x0304).contains(&code)),
            groups: known(&self.groups, &|code| {
                algorithm::by_tls_code(Purpose::KeyExchange, code).is_some()
            }),
            schemes: known(&self.schemes, &|code| {
                algorithm::by_tls_code(Purpose::Signature, code).is_some() || code == FOLLOWS_FLEET
            }),
            suites: known(&self.suites, &|code| Suite::by_code(code).is_some()),
        }
    }

    /// Whether a server with this policy and these keys would shake hands. The error says what is missing.
    pub fn check(&self, policy: &Policy, keys: &[&'static Algorithm]) -> Result<(), String> {
        let Choice { version, .. } = self.choose(policy)?;
        if keys.iter().any(|key| self.can_verify(key, policy, version)) {
            return Ok(());
        }
        Err(format!(
            "leaves certificates of {}, and the client offered {}",
            list(keys),
            list(self.signature_names())
        ))
    }

    /// The built-in policies that would take this hello, given a certificate to match.
    pub fn admitted_by(&self) -> Vec<String> {
        let policies = Policy::built_in().into_iter();
        policies.filter(|policy| self.choose(policy).is_ok()).map(|policy| policy.name).collect()
    }

    /// Goes by the groups that the client supports, not the shares that it sent: a retry is better
    /// than a weaker group. The error says what is missing.
    pub(crate) fn choose(&self, policy: &Policy) -> Result<Choice, String> {
        let version = [Version::Tls13, Version::Tls12]
            .into_iter()
            .find(|version| {
                *version >= policy.min_version && self.versions.contains(&version.code())
            })
            .ok_or_else(|| {
                let offered = list(self.version_names());
                format!("needs {}, and the client offered {offered}", policy.min_version)
            })?;
        let usable = |group: &Algorithm| version == Version::Tls13 || !group.is_quantum_safe();
        let group = policy
            .key_exchange
            .iter()
            .find(|group| usable(group) && offers(&self.groups, group))
            .ok_or_else(|| {
                let (needed, offered) = (list(&policy.key_exchange), list(self.group_names()));
                format!("needs a key exchange among {needed}, and the client offered {offered}")
            })?;
        if self.shared_suites(policy, version).next().is_none() {
            let needed = policy.cipher_suites().filter(|suite| suite.version() == version);
            let needed = list(needed.map(Suite::name));
            return Err(format!(
                "needs a cipher suite among {needed}, and the client offered none of them"
            ));
        }
        if !policy.signatures.iter().any(|key| self.can_verify(key, policy, version)) {
            let (needed, offered) = (policy.signature_names(), list(self.signature_names()));
            return Err(format!(
                "needs a signature among {needed}, and the client offered {offered}"
            ));
        }
        Ok(Choice { version, group })
    }

    /// Whether a server with this kind of key could prove itself to the client.
    pub(crate) fn can_verify(&self, key: &Algorithm, policy: &Policy, version: Version) -> bool {
        // TLS 1.3 keeps RSA's PKCS#1 schemes for certificates alone.
        let signs = |code: &u16| version == Version::Tls12 || code & 0xff != 0x01;
        let kind = tls12_kind(key);
        key.tls_codes().iter().any(|code| signs(code) && self.schemes.contains(code))
            && self
                .shared_suites(policy, version)
                .any(|suite| suite.implementation.usable_for_signature_algorithm(kind))
    }

    fn shared_suites(
        &self,
        policy: &Policy,
        version: Version,
    ) -> impl Iterator<Item = &'static Suite> {
        policy
            .cipher_suites()
            .filter(move |suite| suite.version() == version && self.suites.contains(&suite.code()))
    }
}

fn offers(codes: &[u16], algorithm: &Algorithm) -> bool {
    algorithm.tls_codes().iter().any(|code| codes.contains(code))
}

fn names(codes: &[u16], name_of: impl Fn(u16) -> Option<&'static str>) -> Vec<String> {
    let is_grease = |code: u16| code & 0x0f0f == 0x0a0a && code >> 8 == code & 0xff;
    let codes = codes.iter().copied().filter(|code| !is_grease(*code)).take(MAX_NAMES);
    distinct(codes.map(|code| name_of(code).map_or_else(|| format!("0x{code:04x}"), str::to_owned)))
}

/// The kind of key, as TLS 1.2's cipher suites name it.
pub(crate) fn tls12_kind(key: &Algorithm) -> SignatureAlgorithm {
    if key.is_quantum_safe() {
        SignatureAlgorithm::Unknown(0)
    } else if *key == algorithm::RSA {
        SignatureAlgorithm::RSA
    } else if *key == algorithm::ED25519 {
        SignatureAlgorithm::ED25519
    } else {
        SignatureAlgorithm::ECDSA
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::sample::subsequence;
    use proptest::test_runner::RngSeed;

    use super::*;

    const HYBRIDS: [u16; 3] = [0x11ec, 0x11eb, 0x11ed];

    fn offer(versions: &[u16], groups: &[u16]) -> Offer {
        Offer {
            server_name: None,
            versions: versions.to_vec(),
            groups: groups.to_vec(),
            schemes: vec![0x0403, 0x0905, 0x0906],
            suites: vec![0x1301, 0x1302, 0xc02b],
        }
    }

    #[test]
    fn a_refusal_says_what_was_offered_and_who_would_take_it() {
        let classical = offer(&[0x0304], &[0x1a1a, 0x001d, 0xfe00]);
        let why = classical.choose(&Policy::default()).unwrap_err();
        assert!(why.ends_with("the client offered X25519, 0xfe00"), "{why}");
        assert_eq!(classical.admitted_by(), ["compatible"]);
        assert_eq!(offer(&[0x0304], &[0x0202]).admitted_by(), ["post-quantum", "cnsa2"]);
        assert!(offer(&[0x0302], &[0x001d]).admitted_by().is_empty());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn the_choice_is_offered_permitted_and_never_weaker_than_need_be(
            versions in subsequence(vec![0x0302u16, 0x0303, 0x0304], 0..=3),
            groups in subsequence(vec![0x11ecu16, 0x11eb, 0x11ed, 0x200, 0x201, 0x202, 0x1d, 0x17, 0x18, 0x100], 0..=10).prop_shuffle(),
        ) {
            let can_hybrid = versions.contains(&0x0304) && groups.iter().any(|code| HYBRIDS.contains(code));
            for policy in Policy::built_in() {
                match offer(&versions, &groups).choose(&policy) {
                    Ok(Choice { version, group }) => {
                        prop_assert!(offers(&groups, group) && policy.key_exchange.contains(&group));
                        prop_assert!(versions.contains(&version.code()) && version >= policy.min_version);
                        prop_assert_eq!(group.is_quantum_safe(), can_hybrid || policy.name != "compatible");
                    }
                    Err(_) => prop_assert!(!can_hybrid || ["cnsa2", "hqc", "lattice-free"].contains(&policy.name())),
                }
            }
        }
    }
}
