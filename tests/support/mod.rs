//! Runs the real binary in a folder of its own. Shared by both test binaries, each of which uses a
//! part.
#![allow(dead_code)]

pub mod backend;
mod fleet;
mod gateway;
pub mod hosts;
mod namespace;
pub mod qkd;
pub mod relay;
mod sandbox;
pub mod stored_fleet;

use std::time::{Duration, Instant};

#[allow(unused_imports)]
pub use fleet::{Fleet, Load, Pair, Tokens, echoes};
pub use gateway::Gateway;
#[allow(unused_imports)]
pub use namespace::in_own_network;
#[allow(unused_imports)]
pub use sandbox::{Finished, Sandbox};
use serde_json::Value;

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

/// One field of each item in a JSON list.
pub fn column(list: &Value, field: &str) -> Value {
    list.as_array().unwrap().iter().map(|item| item[field].clone()).collect()
}
