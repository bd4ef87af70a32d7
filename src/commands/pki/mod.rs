//! The commands for certificates and the CA.

pub(crate) mod ca;
pub(crate) mod cert;
pub(crate) mod describe;
pub(crate) mod inspect;
