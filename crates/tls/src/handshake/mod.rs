//! Both ends of a handshake.

pub(crate) mod client;
pub(crate) mod credentials;
pub(crate) mod flight;
pub(crate) mod hello;
pub(crate) mod peek;
pub(crate) mod resumption;
pub(crate) mod server;
pub(crate) mod verifier;
