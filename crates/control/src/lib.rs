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

use std::sync::{Mutex, MutexGuard, PoisonError};

use aws_lc_rs::digest::{SHA256, digest};
pub use client::{Client, Rejected, Unreachable};
pub use names::{Address, label, labels};
pub use token::Token;

/// One task's panic mustn't take every other connection with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}

/// Another party's text, made fit for a log and a database.
fn plain(text: &str, max_chars: usize) -> String {
    text.chars()
        .take(max_chars)
        .map(|letter| if letter.is_control() { '?' } else { letter })
        .collect()
}
