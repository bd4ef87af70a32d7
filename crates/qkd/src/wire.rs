//! The JSON of ETSI GS QKD 014 V1.1.1, clause 6. Sizes are in bits.

use serde::{Deserialize, Serialize};
use zeroize::Zeroizing;

use crate::KEY_BITS;

pub(crate) const API_PATH: &str = "/api/v1/keys";

/// What a key manager holds for one peer. The standard requires every field, but a key manager
/// that leaves out the optional ones here can still be used.
#[derive(Clone, Debug, Deserialize, Eq, PartialEq, Serialize)]
pub struct Status {
    #[serde(rename = "source_KME_ID")]
    pub source_kme_id: Option<String>,
    #[serde(rename = "target_KME_ID")]
    pub target_kme_id: Option<String>,
    #[serde(rename = "master_SAE_ID")]
    pub master_sae_id: Option<String>,
    #[serde(rename = "slave_SAE_ID")]
    pub slave_sae_id: Option<String>,
    pub(crate) key_size: u64,
    /// In keys of `key_size`.
    pub(crate) stored_key_count: u64,
    pub(crate) max_key_count: u64,
    pub(crate) max_key_per_request: Option<u64>,
    pub(crate) max_key_size: Option<u64>,
    pub(crate) min_key_size: Option<u64>,
    #[serde(rename = "max_SAE_ID_count")]
    pub(crate) max_sae_id_count: Option<u64>,
}

impl Status {
    /// The stock in keys of [`KEY_BITS`], whatever size the key manager counts in. None if it says
    /// that it holds 0 of at most 0, as one does that keeps no count.
    pub fn keys_in_stock(&self) -> Option<u64> {
        let is_stated = self.stored_key_count > 0 || self.max_key_count > 0;
        is_stated.then(|| self.in_our_keys(self.stored_key_count))
    }

    /// The most that it stores, counted likewise. A limit of 0 isn't stated.
    pub fn capacity(&self) -> Option<u64> {
        (self.max_key_count > 0).then(|| self.in_our_keys(self.max_key_count))
    }

    /// Whether its limits allow a key of [`KEY_BITS`].
    pub fn gives_our_size(&self) -> bool {
        let largest = self.max_key_size.filter(|size| *size > 0).unwrap_or(u64::MAX);
        (self.min_key_size.unwrap_or(0)..=largest).contains(&KEY_BITS)
    }

    fn in_our_keys(&self, count: u64) -> u64 {
        if self.key_size == 0 { count } else { count.saturating_mul(self.key_size) / KEY_BITS }
    }

    /// Whether it says that it is `qshield qkd simulate`.
    pub fn is_simulated(&self) -> bool {
        self.source_kme_id.as_ref().is_some_and(|id| id.starts_with(SIMULATED))
    }
}

#[derive(Deserialize, Serialize)]
pub(crate) struct KeyContainer {
    /// The standard's table has a capital, and its example has none.
    #[serde(alias = "Keys")]
    pub(crate) keys: Vec<NamedKey>,
}

#[derive(Deserialize, Serialize)]
pub(crate) struct NamedKey {
    #[serde(rename = "key_ID")]
    pub(crate) id: String,
    /// In base64.
    pub(crate) key: Zeroizing<String>,
}

/// How the simulator's KME IDs start.
pub(crate) const SIMULATED: &str = "qshield-simulator-";
