//! A fleet's types, and the decisions about it. Nothing here does I/O. Internal to qshield, with no
//! stable API.

pub mod api;
pub mod base64;
pub mod clock;
pub mod evidence;
pub mod flow;
pub mod intercept;
pub mod keys;
pub mod member;
pub mod mesh;
pub mod names;
pub mod node;
pub mod revision;
pub mod rollout;
pub mod rules;
pub mod token;

use aws_lc_rs::digest::{SHA256, digest};
pub use names::{Address, label, labels};
pub use token::Token;

pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    hex::encode(digest(&SHA256, bytes.as_ref()))
}
