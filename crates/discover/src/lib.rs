//! The scanners, which find what a quantum computer would break. Internal to qshield, with no stable
//! API.

mod compression;
pub mod files;
pub mod hosts;
pub mod logs;
pub mod passive;
mod pattern;
mod wire;
