//! Each finding's risk, its verdicts under agencies' guidance, and what to do about it.

mod advice;
mod commands;
mod profile_advice;
mod profiles;
mod risk;
mod sites;
mod weakness;

pub use profiles::Profile;
pub use risk::{RiskTimeline, Threshold, Years};
pub use sites::{SensitivePattern, Sites};
pub use weakness::LEAST_MODULUS_BITS;
