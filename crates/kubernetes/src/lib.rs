//! What talks to a Kubernetes API server. Internal to qshield, with no stable API.

mod client;
pub mod names;
pub mod scan;

pub use client::connect;
