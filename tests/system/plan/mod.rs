//! The planner and the benchmarks.

mod handshake_bytes;
mod predictions;
