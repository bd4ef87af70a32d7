//! Helpers that only this test binary uses, and the shared ones from `tests/support`.

#[path = "../../support/mod.rs"]
mod shared;

pub mod ca;
pub mod expect;
pub mod http_listener;
pub mod replicas;

pub use shared::*;
