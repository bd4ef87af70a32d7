//! Hosts, links and suites, and what one connection costs them.

pub(crate) mod calibration;
pub(crate) mod connection;
pub(crate) mod host;
pub(crate) mod latency;
pub(crate) mod network;
pub(crate) mod primitive;
pub(crate) mod scenario;
pub(crate) mod suite;
pub(crate) mod wire;
