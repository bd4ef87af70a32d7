//! What scans find, how much it matters, and the reports on it. Internal to qshield, with no stable
//! API; the JSON that it writes is stable.

pub mod algorithms;
mod assess;
mod finding;
mod inventory;
pub mod report;

pub use assess::{
    LEAST_MODULUS_BITS, Profile, RiskTimeline, SensitivePattern, Sites, Threshold, Years,
};
pub use finding::*;
pub use inventory::{
    Change, Endpoint, Inventory, Observation, ProbedRange, ProbedRanges, Scan, Scanned,
};
