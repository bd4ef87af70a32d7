//! Replacing a running gateway's binary with SIGUSR2.

mod failures;
mod old_processes;
mod protocols;
mod sockets;
mod supervisors;

use crate::support::backend;

/// A file with one listener in front of a service that echoes. `top` and `rest` add keys to the file
/// and to the listener.
fn echo_config(top: &str, rest: &str) -> String {
    format!("admin = 0\n{top}\n[[serve]]\nlisten = 0\nto = '{}'\n{rest}", backend::echo())
}
