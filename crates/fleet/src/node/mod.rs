//! What a node and its control plane tell each other.

pub mod messages;
pub mod usage;
