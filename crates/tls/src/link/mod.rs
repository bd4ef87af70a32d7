//! The TLS under a link: one socket, and a chain of sessions on it. `docs/design/link-protocol.md` specifies it.

mod inbox;
mod stream;
mod succession;

pub use stream::LinkStream;
pub use succession::{Binding, RekeyError, Successor};

pub(crate) const ALPN: &str = "qshield-link/1";
