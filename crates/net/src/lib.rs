//! Network plumbing that several crates share. Internal to qshield, with no stable API.

pub mod accept;
pub mod address;
pub mod framed;
pub mod http1;
mod process;
#[cfg(target_os = "linux")]
pub mod systemd;

pub use process::prepare_process;

pub type BoxError = Box<dyn std::error::Error + Send + Sync>;
