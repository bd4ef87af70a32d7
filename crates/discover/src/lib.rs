//! The scanners, which find what a quantum computer would break. Internal to qshield, with no stable
//! API.

mod compression;
pub mod files;
pub mod hosts;
pub mod logs;
#[cfg_attr(not(target_os = "linux"), expect(dead_code, reason = "parts are only for live capture"))]
pub mod passive;
mod pattern;
mod wire;
