//! Policies made from others, for a fleet that is on its way between them.

use std::time::Duration;

use qshield_base::distinct;
use qshield_crypto::Algorithm;
use qshield_crypto::algorithm::{SLH_DSA_SHA2_128F, X25519HQC3};

use super::suite::AES_256_GCM;
use crate::{Policy, Version};

impl Policy {
    /// Accepts all that any of them does, and prefers this one.
    pub fn bridging<'a>(&self, others: impl IntoIterator<Item = &'a Self>) -> Self {
        let others: Vec<_> = others.into_iter().filter(|other| *other != self).collect();
        let mut bridge = others.iter().fold(self.clone(), |bridge, other| Self {
            name: format!("{} or {}", bridge.name, other.name),
            key_exchange: distinct([bridge.key_exchange, other.key_exchange.clone()].concat()),
            signatures: distinct([bridge.signatures, other.signatures.clone()].concat()),
            cipher_suites: distinct([bridge.cipher_suites, other.cipher_suites.clone()].concat()),
            min_version: bridge.min_version.min(other.min_version),
            ..bridge
        });
        // Or a server would rank its own secondary above what the other policy's clients prefer.
        let is_usual =
            |group| others.iter().chain([&self]).any(|one| one.usual_groups().contains(&group));
        bridge.key_exchange.sort_by_key(|group| !is_usual(*group));
        bridge
    }

    /// Without a secondary that stands last, and so is there only for stalls.
    fn usual_groups(&self) -> &[&'static Algorithm] {
        match self.key_exchange.split_last() {
            Some((last, rest @ [_, ..])) if self.secondary_key_exchange == Some(last) => rest,
            _ => &self.key_exchange,
        }
    }

    /// For a control channel: the quantum-safe algorithms of these policies, and after them those
    /// that outlast a break of lattices. So any two such policies have something in common.
    pub fn control_channel<'a>(policies: impl IntoIterator<Item = &'a Self> + Clone) -> Self {
        let safe = |of: fn(&Self) -> &[&'static Algorithm], fallback: &'static Algorithm| {
            let all = policies.clone().into_iter().flat_map(of).copied();
            let usual = all.filter(|one| one.is_quantum_safe() && *one != fallback);
            distinct(usual.chain([fallback]))
        };
        Self {
            name: "control-channel".to_owned(),
            summary: String::new(),
            key_exchange: safe(Self::usual_groups, &X25519HQC3),
            signatures: safe(Self::signatures, &SLH_DSA_SHA2_128F),
            cipher_suites: vec![&AES_256_GCM],
            min_version: Version::Tls13,
            drain: Duration::ZERO,
            ..Self::default()
        }
    }

    pub fn without_drain(&self) -> Self {
        Self { drain: Duration::ZERO, ..self.clone() }
    }

    /// What two qshield nodes with these policies would lack, certificates aside.
    pub fn lack_in_common(&self, other: &Self) -> Option<&'static str> {
        if !self.usual_groups().iter().any(|group| other.usual_groups().contains(group)) {
            Some("key exchange")
        } else if !self.cipher_suites.iter().any(|suite| other.cipher_suites.contains(suite)) {
            Some("cipher suite")
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use qshield_crypto::algorithm::{MLKEM512, MLKEM1024, X25519MLKEM768};

    use super::*;

    #[test]
    fn a_secondary_group_never_carries_a_rollout() {
        let with = |group| Policy {
            secondary_key_exchange: Some(&MLKEM512),
            ..Policy::of_groups(vec![group, &MLKEM512])
        };
        let (old, new) = (with(&X25519MLKEM768), with(&MLKEM1024));
        assert_eq!(new.bridging([&old]).key_exchange, [&MLKEM1024, &X25519MLKEM768, &MLKEM512]);
        assert_eq!(
            Policy::control_channel([&new, &old]).key_exchange,
            [&MLKEM1024, &X25519MLKEM768, &X25519HQC3]
        );
        assert_eq!(new.lack_in_common(&old), Some("key exchange"));
    }
}
