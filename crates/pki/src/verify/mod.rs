//! Verifying a chain, and checking it against CRLs.

mod ca_signatures;
mod cache;
pub(crate) mod crl_archive;
mod crl_download;
pub(crate) mod examine;
mod name_constraints;
pub(crate) mod peer_chain;
mod policies;
pub(crate) mod revocation;
pub(crate) mod trust_store;
mod webpki_input;
