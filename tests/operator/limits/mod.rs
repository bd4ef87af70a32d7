//! Each limit that the docs state, passed by one. Those of links and fleets are beside their other
//! tests.

mod captures;
mod certificates;
mod files;
mod flags;
pub mod frames;
mod gateway;
mod http;
pub mod memory;
mod qkd;
mod reports;
mod scan;
mod time;

use crate::support::Sandbox;

impl Sandbox {
    /// Writes `start`, and then zeroes that take no room.
    fn write_sparse(&self, name: &str, start: &str, length: u64) {
        self.write(name, start);
        std::fs::File::options()
            .write(true)
            .open(self.path(name))
            .unwrap()
            .set_len(length)
            .unwrap();
    }
}

/// `one` that many times, each with its number in place of `#`.
pub fn numbered(count: usize, one: &str) -> String {
    (0..count).map(|number| one.replace('#', &number.to_string())).collect()
}
