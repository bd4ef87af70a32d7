//! What is done with findings once they are made.

pub(super) mod baseline;
pub(super) mod fold;
pub(super) mod suppression;
pub(super) mod tree_id;
