//! The control plane, the node's agent, and the client of the API. Internal to qshield, with no
//! stable API.

mod channel;
mod client;
mod clock;
pub mod evidence;
mod flow;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod names;
pub mod node;
pub mod plane;
mod revision;
mod rules;
mod token;
mod wire;

use aws_lc_rs::digest::{SHA256, digest};

pub use client::{Client, Rejected, Unreachable};
pub use names::{Address, label, labels};
pub use token::Token;

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}
