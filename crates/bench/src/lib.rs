//! Measuring what post-quantum algorithms cost on this machine. Internal to qshield, with no
//! stable API.

pub mod calibrate;
mod chain;
mod energy;
mod gateway;
pub mod handshake;
mod html;
mod load;
mod machine;
mod operations;
pub mod paths;
pub mod primitives;
mod report;
mod stats;
pub mod timing;
mod unapproved;

pub use chain::Chain;
pub use load::{LoadSpec, MAX_CONCURRENCY, MAX_COUNT};
pub use machine::pin;
pub use operations::Subject;
pub use report::Report;
