//! Helpers that only this test binary uses, and the shared ones from `tests/support`.

#[path = "../../support/mod.rs"]
mod shared;

pub mod client;
pub mod http;
pub mod pki;
pub mod signer;

pub use shared::*;
