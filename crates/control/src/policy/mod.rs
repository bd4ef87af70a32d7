//! Changing the fleet's policies: preview, apply and rollback.

pub(crate) mod apply;
mod pod_peers;
pub(crate) mod preview;
pub(crate) mod rollback;
