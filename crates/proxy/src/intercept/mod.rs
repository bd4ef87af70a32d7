//! A sidecar's nftables rules, which take traffic from unchanged programs.
//!
//! Each intercepted address is a listener of its own, so that it is checked, drained and counted as
//! any other. Only the sockets that the rules redirect to are shared.

mod firewall;
mod listeners;
mod pod;
pub(crate) mod reconciler;
pub(crate) mod ruleset;

pub use firewall::remove;
pub use pod::install_pod_rules;
pub use ruleset::Ruleset;
