//! Upgrading the binary without closing a connection.
//!
//! The old process starts the new one with a socket pair as its standard input, and hands over its
//! sockets on that. Afterwards the newest process holds one such channel to each old process, so any
//! of those can exit first. `messages` has the protocol.

pub(crate) mod channel;
pub(crate) mod launch;
pub(crate) mod messages;
pub(crate) mod old_processes;
pub(crate) mod successor;
pub(crate) mod takeover;
