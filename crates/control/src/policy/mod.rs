//! Changing the fleet's policies: preview, apply and rollback.

pub(crate) mod apply;
pub(crate) mod change;
mod pod_peers;
pub(crate) mod preview;
pub(crate) mod rollback;
