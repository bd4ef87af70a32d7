//! Runs the real binary in a folder of its own. Shared by both test binaries, each of which uses a
//! part.
#![allow(dead_code, unused_imports)]

pub mod backend;
mod expect;
mod fleet;
mod gateway;
pub mod hosts;
pub mod large_fleet;
mod namespace;
pub mod qkd;
pub mod relay;
mod sandbox;
pub mod stored_fleet;
pub mod upgrade;

use std::time::{Duration, Instant};

pub use expect::{assert_holds, assert_reason, assert_says, column, each, items, logged, observed};
pub use fleet::{Fleet, Load, Pair, Tokens, echoes};
pub use gateway::Gateway;
pub use namespace::{in_own_network, in_own_network_with_users};
pub use sandbox::{Finished, Sandbox};

/// Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(30);

/// Polls for what gives no event to wait on.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}
