//! The commands for keys, files and signatures.

pub(crate) mod encrypt;
pub(crate) mod key;
pub(crate) mod rewrap;
pub(crate) mod sign;
