//! Calls that no safe wrapper offers. Internal to qshield, with no stable API.

mod heap;
#[cfg(target_os = "linux")]
mod linux;
mod pkcs11;

pub use heap::{CountingAllocator, heap_bytes};
#[cfg(target_os = "linux")]
pub use linux::*;
pub use pkcs11::pkcs11_mechanisms;
