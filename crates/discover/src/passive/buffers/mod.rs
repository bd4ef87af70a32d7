//! Bounded memory for streams, fragments and flows.

pub(crate) mod fragments;
pub(crate) mod generations;
