//! A client and a simulator for QKD key managers, which speak ETSI GS QKD 014. Internal to qshield,
//! with no stable API.

mod answer;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod ids;
mod ledger;
mod manager;
pub mod simulator;
mod url;
mod wire;

pub use ids::{KeyId, SaeId};
pub use manager::{Error, Manager, ManagerSettings};
pub use url::ManagerUrl;
pub use wire::Status;

pub type Key = zeroize::Zeroizing<[u8; 32]>;

/// The size of a [`Key`], as the standard counts.
pub const KEY_BITS: u64 = 256;
