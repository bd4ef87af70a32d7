//! Verifying a chain, and checking it against CRLs.

pub(crate) mod crl_archive;
pub(crate) mod examine;
pub(crate) mod revocation;
pub(crate) mod trust_store;
