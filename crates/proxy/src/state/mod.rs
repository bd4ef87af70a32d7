//! What connections run on: each listener's loaded settings, and the checks against them.

pub(crate) mod context;
pub(crate) mod listener;
pub(crate) mod mesh;
pub(crate) mod readiness;
pub(crate) mod recheck;
pub(crate) mod service;
