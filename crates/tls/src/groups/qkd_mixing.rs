//! Groups that add a QKD key to their shared secret.
//!
//! The key follows the group's own secret into TLS's key schedule, as one more part of a hybrid. It
//! changes nothing on the wire, so ends with different keys fail to read each other's handshake.

use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, ProtocolVersion};

use crate::context::HandshakeContext;

/// Takes the key from the handshake's context, and is the plain group if there is none.
#[derive(Debug)]
pub(crate) struct QkdMixing(pub(crate) &'static dyn SupportedKxGroup);

/// Doesn't offer a hybrid's classical half alone, which rustls would complete without the key.
struct Started(Box<dyn ActiveKeyExchange>);

fn mix(secret: SharedSecret) -> SharedSecret {
    match HandshakeContext::with(|context| context.qkd_key.take()).flatten() {
        Some(key) => [secret.secret_bytes(), &key[..]].concat().into(),
        None => secret,
    }
}

impl SupportedKxGroup for QkdMixing {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        Ok(Box::new(Started(self.0.start()?)))
    }

    fn start_and_complete(&self, client_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let completed = self.0.start_and_complete(client_share)?;
        Ok(CompletedKeyExchange { secret: mix(completed.secret), ..completed })
    }

    fn name(&self) -> NamedGroup {
        self.0.name()
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl ActiveKeyExchange for Started {
    fn complete(self: Box<Self>, server_share: &[u8]) -> Result<SharedSecret, Error> {
        self.0.complete(server_share).map(mix)
    }

    fn pub_key(&self) -> &[u8] {
        self.0.pub_key()
    }

    fn group(&self) -> NamedGroup {
        self.0.group()
    }
}
