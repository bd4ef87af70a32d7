//! Policies, and TLS streams that obey them. Internal to qshield, with no stable API.

mod allow;
mod client;
mod credentials;
mod error;
mod flight;
mod hello;
mod hqc_group;
mod link;
mod mixing;
mod ml_kem_512;
mod notes;
mod offer;
mod offload;
mod peek;
mod policy;
mod policy_file;
mod policy_json;
mod policy_mix;
mod provider;
mod resumption;
mod server;
mod session;
mod stream;
mod verifier;

pub use allow::{AllowedName, matches_dns};
pub use client::{Client, ClientSettings};
pub use error::{Error, Failure, SetupError};
pub use hello::Hello;
pub use link::{Binding, LinkStream, RekeyError, Successor};
pub use mixing::QkdKey;
pub use offer::Offer;
pub use peek::{peek_at_answer, peek_at_chain};
pub use policy::{Policy, PolicySource, Version};
pub use policy_file::group_named;
pub use provider::{Suite, exchange_keys};
pub use rustls::pki_types::ServerName;
pub use server::{ClientAuth, Server, ServerSettings};
pub use session::{Established, Peer, Session, Transcript};
pub use stream::TlsStream;
pub use verifier::Verifier;

/// Joins names for a message.
fn list<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    if items.is_empty() { "none".to_owned() } else { items.join(", ") }
}
