//! Who is calling, and whether the settings allow each request.

pub(crate) mod caller;
pub(crate) mod config_snapshot;
pub(crate) mod connection_state;
pub(crate) mod login;
