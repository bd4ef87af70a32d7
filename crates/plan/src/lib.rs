//! The capacity model: how many connections a second some hosts and links can carry, and what runs
//! out first. Internal to qshield, with no stable API.

mod allocation;
mod calibration;
mod comparison;
mod connection;
mod file;
mod host;
mod html;
mod latency;
mod network;
mod plan;
mod planning;
mod primitive;
mod proportional;
mod scenario;
mod solver;
mod suite;
mod tables;
#[cfg(test)]
mod tests;
pub mod value;
mod wire;

pub use allocation::Method;
pub use calibration::{Calibration, RoleCost};
pub use comparison::Comparison;
pub use plan::Plan;
pub use planning::Options;
pub use primitive::{Operation, Primitive};
pub use scenario::Scenario;
pub use solver::Objective;
pub use suite::Suite;
pub use tables::PlanTable;
