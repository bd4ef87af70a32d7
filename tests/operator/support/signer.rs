//! A client's key, which can also sign as someone would who had broken half of a composite.

use std::sync::Arc;

use qshield_pki::CertifiedKey;
use rustls::sign::{Signer, SigningKey, SingleCertAndKey};
use rustls::{SignatureAlgorithm, SignatureScheme};

use crate::support::Sandbox;

/// The tests forge only composites that start with ML-DSA-65.
const FIRST_HALF: usize = 3309;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Forgery {
    None,
    BadPostQuantum,
    BadClassical,
    NoPostQuantum,
    NoClassical,
    /// Sends the classical half alone, under that algorithm's own TLS scheme.
    ClaimsClassical,
    BothBad,
}

#[derive(Clone, Debug)]
pub struct Identity(pub CertifiedKey, Forgery);

impl Identity {
    /// `name` is one file with a key and its chain, or the prefix of two.
    pub fn load(sandbox: &Sandbox, name: &str, forgery: Forgery) -> Self {
        let file = |suffix: &str| {
            sandbox.path(&if name.ends_with(".pem") || name.ends_with(".key") {
                name.to_owned()
            } else {
                format!("{name}.{suffix}")
            })
        };
        Self(CertifiedKey::load(&file("crt"), &file("key")).unwrap(), forgery)
    }

    pub fn signature(&self, message: &[u8]) -> Vec<u8> {
        let good = self.0.key().sign(message).unwrap();
        let bad = || self.0.key().sign(b"another message").unwrap();
        match self.1 {
            Forgery::None => good,
            Forgery::BadPostQuantum => [&bad()[..FIRST_HALF], &good[FIRST_HALF..]].concat(),
            Forgery::BadClassical => [&good[..FIRST_HALF], &bad()[FIRST_HALF..]].concat(),
            Forgery::NoPostQuantum | Forgery::ClaimsClassical => good[FIRST_HALF..].to_vec(),
            Forgery::NoClassical => good[..FIRST_HALF].to_vec(),
            Forgery::BothBad => bad(),
        }
    }

    pub fn for_rustls(self) -> Arc<SingleCertAndKey> {
        let chain = self.0.chain().iter().map(|certificate| certificate.der().clone()).collect();
        Arc::new(rustls::sign::CertifiedKey::new(chain, Arc::new(self)).into())
    }
}

impl SigningKey for Identity {
    /// It signs whether or not the server offered the scheme.
    fn choose_scheme(&self, _offered: &[SignatureScheme]) -> Option<Box<dyn Signer>> {
        Some(Box::new(self.clone()))
    }

    fn algorithm(&self) -> SignatureAlgorithm {
        SignatureAlgorithm::ECDSA
    }
}

impl Signer for Identity {
    fn sign(&self, message: &[u8]) -> Result<Vec<u8>, rustls::Error> {
        Ok(self.signature(message))
    }

    fn scheme(&self) -> SignatureScheme {
        match self.1 {
            Forgery::ClaimsClassical => SignatureScheme::ECDSA_NISTP256_SHA256,
            _ => self.0.key().algorithm().tls_codes()[0].into(),
        }
    }
}
