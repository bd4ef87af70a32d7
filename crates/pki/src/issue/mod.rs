//! Keys with their certificates, and signing with them.

pub(crate) mod authority;
pub(crate) mod certified_key;

pub(crate) mod request;
