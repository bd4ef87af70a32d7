//! The capacity model: how many connections a second some hosts and links can carry, and what runs
//! out first. Internal to qshield, with no stable API.

mod file;
mod model;
mod planning;
mod report;
mod solver;
#[cfg(test)]
mod tests;
pub mod value;

pub use model::calibration::{Calibration, RoleCost};
pub use model::primitive::{Operation, Primitive};
pub use model::scenario::Scenario;
pub use model::suite::Suite;
pub use planning::Options;
pub use planning::allocation::Method;
pub use planning::comparison::Comparison;
pub use planning::plan::Plan;
pub use report::tables::PlanTable;
pub use solver::Objective;
