//! Drives other people's programs.

pub mod certificates;
pub mod chromium;
pub mod openssh;
pub mod openssl;
pub mod postgres;
mod process;
pub mod python;
pub mod token;

use std::path::PathBuf;

pub use process::{Process, Report};

/// Holds an OpenSSL and a curl that know post-quantum algorithms.
pub fn bin_folder() -> PathBuf {
    let peers = std::env::var_os("QSHIELD_PEERS");
    PathBuf::from(peers.expect("QSHIELD_PEERS isn't set; run scripts/ci/system-tests")).join("bin")
}

pub fn running_as_root() -> bool {
    rustix::process::geteuid().is_root()
}
