//! Measuring what post-quantum algorithms cost on this machine. Internal to qshield, with no
//! stable API.

pub mod calibrate;
pub mod handshake;
mod harness;
mod machine;
mod operations;
pub mod paths;
pub mod primitives;
mod report;
mod stats;
pub mod timing;

pub use harness::chain::Chain;
pub use harness::load::{LoadSpec, MAX_CONCURRENCY, MAX_COUNT};
pub use machine::pin;
pub use operations::Subject;
pub use report::Report;
