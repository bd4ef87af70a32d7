//! Verifying a chain, and checking it against CRLs.

mod ca_signatures;
mod cache;
pub(crate) mod crl_archive;
pub(crate) mod examine;
pub(crate) mod peer_chain;
pub(crate) mod revocation;
pub(crate) mod trust_store;
