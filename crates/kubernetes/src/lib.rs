//! What talks to a Kubernetes API server. Internal to qshield, with no stable API.

mod client;
mod cluster;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod inject;
pub mod names;
pub mod policies;
pub mod probes;
mod protect;
pub mod scan;
mod workload;

pub use client::connect;
pub use cluster::{Cluster, EnrolledPod, KeysSecret, KnownPod};
pub use inject::Injector;
pub use protect::Migration;
pub use workload::Workload;
