//! The CA, certificates and revocation.

pub mod ca;
mod crl_urls;
mod inspect;
mod renewal;
mod revocation;
