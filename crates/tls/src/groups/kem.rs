//! A TLS group for any of the library's KEMs. The shares are its public key and its ciphertext.

use qshield_crypto::{Algorithm, KemKey, KemPublicKey};
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved, ProtocolVersion};

const BAD_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

#[derive(Debug)]
pub(crate) struct KemGroup(pub(crate) &'static Algorithm);

struct Started(KemKey);

impl SupportedKxGroup for KemGroup {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let key = KemKey::generate_for(self.0).map_err(|_| Error::FailedToGetRandomBytes)?;
        Ok(Box::new(Started(key)))
    }

    fn start_and_complete(&self, client_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let key = KemPublicKey::from_bytes(self.0, client_share);
        let (ciphertext, secret) = key.and_then(|key| key.encapsulate()).map_err(|_| BAD_SHARE)?;
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: ciphertext.as_bytes().to_vec(),
            secret: secret.expose()[..].into(),
        })
    }

    fn name(&self) -> NamedGroup {
        self.0.tls_codes()[0].into()
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl ActiveKeyExchange for Started {
    fn complete(self: Box<Self>, server_share: &[u8]) -> Result<SharedSecret, Error> {
        let secret = self.0.decapsulate(&server_share.to_vec().into()).map_err(|_| BAD_SHARE)?;
        Ok(secret.expose()[..].into())
    }

    fn pub_key(&self) -> &[u8] {
        self.0.public_key().as_bytes()
    }

    fn group(&self) -> NamedGroup {
        KemGroup(self.0.algorithm()).name()
    }
}
