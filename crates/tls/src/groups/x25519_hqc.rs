//! X25519HQC3, the key exchange to fall back on if lattices break.
//!
//! X25519 comes first in both shares and in the secret, with no lengths between, as in the other
//! hybrids of HQC. TLS's key schedule binds the result to both shares.

use qshield_crypto::algorithm::X25519HQC3;
use qshield_crypto::hqc;
use rustls::crypto::aws_lc_rs::kx_group::X25519;
use rustls::crypto::{ActiveKeyExchange, CompletedKeyExchange, SharedSecret, SupportedKxGroup};
use rustls::{Error, NamedGroup, PeerMisbehaved, ProtocolVersion};

const X25519_LEN: usize = 32;
const BAD_SHARE: Error = Error::PeerMisbehaved(PeerMisbehaved::InvalidKeyShare);

#[derive(Debug)]
pub(crate) struct X25519Hqc3;

struct Started {
    x25519: Box<dyn ActiveKeyExchange>,
    hqc: hqc::PrivateKey,
    share: Vec<u8>,
}

impl SupportedKxGroup for X25519Hqc3 {
    fn start(&self) -> Result<Box<dyn ActiveKeyExchange>, Error> {
        let hqc = hqc::PrivateKey::generate().map_err(|_| Error::FailedToGetRandomBytes)?;
        let x25519 = X25519.start()?;
        let share = [x25519.pub_key(), hqc.public_key()].concat();
        Ok(Box::new(Started { x25519, hqc, share }))
    }

    fn start_and_complete(&self, client_share: &[u8]) -> Result<CompletedKeyExchange, Error> {
        let (point, public_key) = client_share.split_at_checked(X25519_LEN).ok_or(BAD_SHARE)?;
        let classical = X25519.start_and_complete(point)?;
        let (ciphertext, secret) = hqc::encapsulate(public_key).map_err(|_| BAD_SHARE)?;
        Ok(CompletedKeyExchange {
            group: self.name(),
            pub_key: [classical.pub_key, ciphertext].concat(),
            secret: [classical.secret.secret_bytes(), &secret].concat().into(),
        })
    }

    fn name(&self) -> NamedGroup {
        X25519HQC3.tls_codes()[0].into()
    }

    fn usable_for_version(&self, version: ProtocolVersion) -> bool {
        version == ProtocolVersion::TLSv1_3
    }
}

impl ActiveKeyExchange for Started {
    fn complete(self: Box<Self>, server_share: &[u8]) -> Result<SharedSecret, Error> {
        let (point, ciphertext) = server_share.split_at_checked(X25519_LEN).ok_or(BAD_SHARE)?;
        let classical = self.x25519.complete(point)?;
        let secret = self.hqc.decapsulate(ciphertext).ok_or(BAD_SHARE)?;
        Ok([classical.secret_bytes(), &secret].concat().into())
    }

    fn pub_key(&self) -> &[u8] {
        &self.share
    }

    fn group(&self) -> NamedGroup {
        X25519Hqc3.name()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// Whether both ends get one secret, when `meddle` may change the share that `end` sends.
    fn agree(end: usize, meddle: impl Fn(&mut Vec<u8>)) -> Result<bool, Error> {
        let sent = |by: usize, mut share: Vec<u8>| {
            if by == end {
                meddle(&mut share);
            }
            share
        };
        let client = X25519Hqc3.start()?;
        let server = X25519Hqc3.start_and_complete(&sent(0, client.pub_key().to_vec()))?;
        let secret = client.complete(&sent(1, server.pub_key))?;
        Ok(secret.secret_bytes().len() == 64
            && secret.secret_bytes() == server.secret.secret_bytes())
    }

    #[test]
    fn a_share_of_the_wrong_length_or_with_a_weak_point_is_refused() {
        for end in 0..2 {
            assert_eq!(agree(end, |_| {}), Ok(true));
            assert!(agree(end, |share| share.push(0)).is_err());
            assert!(agree(end, |share| share.truncate(share.len() - 1)).is_err());
            assert!(agree(end, |share| share.truncate(31)).is_err());
            assert!(agree(end, |share| share[..X25519_LEN].fill(0)).is_err());
            assert_eq!(agree(end, |share| share[X25519_LEN..].fill(0xff)), Ok(false));
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 64, ..Default::default() })]

        #[test]
        fn both_halves_reach_the_secret(end in 0..2usize, in_x25519: bool, at: prop::sample::Index) {
            let flip = |share: &mut Vec<u8>| {
                let at = at.index(if in_x25519 { X25519_LEN } else { share.len() });
                share[at] ^= 1;
            };
            prop_assert_eq!(agree(end, flip), Ok(false));
        }
    }
}
