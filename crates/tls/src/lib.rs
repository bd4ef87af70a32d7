//! Policies, and TLS streams that enforce them. Internal to qshield, with no stable API.

mod context;
mod error;
mod groups;
mod handshake;
mod link;
mod offload;
mod policy;
mod references;
mod session;
mod stream;

pub use context::QkdKey;
pub use error::{Error, Failure, RevokedPeer, SetupError};
pub use groups::{exchange_keys, prefer_hybrid_in_libraries};
pub use handshake::acme;
pub use handshake::client::{Client, ClientSettings};
pub use handshake::hello::Hello;
pub use handshake::peek::{connect_unverified, peek_at_answer, peek_at_chain};
pub use handshake::server::{ClientAuth, Server, ServerSettings};
pub use handshake::verifier::Verifier;
pub use link::{Binding, LinkStream, RekeyError, Successor};
pub use policy::allow::{AllowedName, matches_dns};
pub use policy::file::group_named;
pub use policy::offer::{Offer, PROBE_MARK};
pub use policy::suite::Suite;
pub use policy::{Policy, PolicySource, Version};
pub use rustls::pki_types::ServerName;
pub use session::{Peer, Session};
pub use stream::TlsStream;

/// Reads a name to ask a server for.
pub fn server_name(text: &str) -> Result<ServerName<'static>, String> {
    ServerName::try_from(text.to_owned())
        .map_err(|_| format!("{text:?} isn't a DNS name (without a port) or an IP address"))
}

/// Joins names for a message.
fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}
