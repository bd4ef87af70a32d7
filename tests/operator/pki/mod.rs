//! The CA, certificates and revocation.

pub mod ca;
mod inspect;
mod revocation;
