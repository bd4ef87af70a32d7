//! Finding what a quantum computer would break, and ranking it. Internal to qshield, with no stable
//! API; the JSON that it writes is stable.

mod advice;
mod changes;
pub mod files;
mod finding;
mod gateway_commands;
pub mod hosts;
mod in_file;
mod inventory;
pub mod logs;
mod names;
pub mod passive;
mod profiles;
pub mod report;
mod risk;
mod sites;
mod wire;

pub use changes::Change;
pub use finding::{Finding, Risk, Source, Status};

pub use inventory::{Inventory, Scan};
pub use profiles::{Outcome, Profile};
pub use risk::{Horizon, Threshold, Years};
pub use sites::{Pattern, Sites};
