//! ACME (RFC 8555): a client for gateways, and a server for the CA. Internal to qshield, with no
//! stable API.

pub mod client;
mod protocol;
pub mod server;

pub use protocol::{ChallengeKind, HTTP_PATH};
