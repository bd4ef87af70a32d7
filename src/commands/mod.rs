//! One module for each command or group of commands.

#[cfg(target_os = "linux")]
pub(crate) mod bench;
#[cfg(target_os = "linux")]
pub(crate) mod control;
#[cfg(target_os = "linux")]
pub(crate) mod gateway;
#[cfg(target_os = "linux")]
pub(crate) mod kubernetes;
pub(crate) mod library;
pub(crate) mod manuals;
pub(crate) mod pki;
pub(crate) mod plan;
pub(crate) mod policy;
#[cfg(target_os = "linux")]
pub(crate) mod qkd;
pub(crate) mod scan;
pub(crate) mod token;
