//! What the control plane does for a cluster, beside enrolling its pods.

pub(crate) mod policies;
pub(crate) mod sidecars;
