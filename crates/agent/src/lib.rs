//! A node's agent, and the client of the control API. Internal to qshield, with no stable API.

mod client;
mod dialler;
mod home;
pub mod node;
mod token_file;

pub use client::{Client, Rejected, Unreachable, wait_for_startup};
pub use token_file::read_token;
