//! One module for each command or group of commands.

pub(crate) mod bench;
pub(crate) mod control;
pub(crate) mod gateway;
pub(crate) mod kubernetes;
pub(crate) mod library;
pub(crate) mod manuals;
pub(crate) mod pki;
pub(crate) mod plan;
pub(crate) mod policy;
pub(crate) mod qkd;
pub(crate) mod scan;
pub(crate) mod token;
