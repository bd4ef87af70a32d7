//! What a fleet gives a node in place of a policy, certificates and CAs of its own.

use std::sync::Arc;

use qshield_fleet::intercept::Addresses;
use qshield_pki::{CertifiedKey, TrustStore};
use qshield_tls::Policy;

use crate::telemetry::usage::UsageCounters;

#[derive(Clone)]
pub struct FleetConfig {
    pub policy: Arc<Policy>,
    /// In order of preference.
    pub credentials: Vec<CertifiedKey>,
    pub trust: Arc<TrustStore>,
    /// What to intercept, if the node takes orders.
    pub orders: Addresses,
    /// Gives connections that no longer comply no drain.
    pub at_once: bool,
    pub usage: Arc<UsageCounters>,
}

impl FleetConfig {
    /// Whether a gateway would act the same under both.
    pub fn is_like(&self, other: &Self) -> bool {
        let chains = self.credentials.iter().map(CertifiedKey::chain);
        self.policy == other.policy
            && chains.eq(other.credentials.iter().map(CertifiedKey::chain))
            && self.trust.is_like(&other.trust)
            && self.orders == other.orders
    }

    pub(crate) fn policy_now(&self) -> Arc<Policy> {
        if self.at_once { Arc::new(self.policy.without_drain()) } else { self.policy.clone() }
    }
}
