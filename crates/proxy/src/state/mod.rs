//! What connections run on: each listener's loaded settings, and the checks against them.

pub(crate) mod service;
