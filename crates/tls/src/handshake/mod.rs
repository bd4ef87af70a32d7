//! Both ends of a handshake.

pub mod acme;
mod ca_names;
pub(crate) mod client;
pub(crate) mod credentials;
pub(crate) mod flight;
pub(crate) mod hello;
pub(crate) mod peek;
pub(crate) mod server;
pub(crate) mod server_memory;
#[cfg(test)]
mod tests;
pub(crate) mod tickets;
pub(crate) mod verifier;
