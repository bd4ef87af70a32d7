//! Links: many connections on one TLS connection that changes its keys in place.
//! docs/design/link-protocol.md has the protocol.

pub(crate) mod client;
pub(crate) mod dialling;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
pub(crate) mod link_config;
pub(crate) mod link_log;
pub(crate) mod notice;
pub(crate) mod pings;
pub(crate) mod pool_supply;
pub(crate) mod rekey;
pub(crate) mod rekey_scheduler;
pub(crate) mod server;
pub(crate) mod session_monitor;
pub(crate) mod transport;
