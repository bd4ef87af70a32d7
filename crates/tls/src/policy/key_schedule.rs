//! TLS 1.3's cipher suites, with rustls's own HKDF over aws-lc's HMAC.
//!
//! aws-lc's HKDF extracts and keys its HMAC again for every secret that it derives. rustls's keys it
//! once, which takes a quarter off the key schedule.

use aws_lc_rs::hmac;
use rustls::crypto::aws_lc_rs::cipher_suite as stock;
use rustls::crypto::hmac::{Hmac, Key, Tag};
use rustls::crypto::tls13::{Hkdf, HkdfUsingHmac};
use rustls::{CipherSuiteCommon, SupportedCipherSuite, Tls13CipherSuite};

static SHA256: HkdfUsingHmac<'_> = HkdfUsingHmac(&AwsLcHmac(&hmac::HMAC_SHA256));
static SHA384: HkdfUsingHmac<'_> = HkdfUsingHmac(&AwsLcHmac(&hmac::HMAC_SHA384));

pub(super) static AES_256_GCM: SupportedCipherSuite =
    SupportedCipherSuite::Tls13(&with_hkdf(&stock::TLS13_AES_256_GCM_SHA384, &SHA384));
pub(super) static AES_128_GCM: SupportedCipherSuite =
    SupportedCipherSuite::Tls13(&with_hkdf(&stock::TLS13_AES_128_GCM_SHA256, &SHA256));
pub(super) static CHACHA20_POLY1305: SupportedCipherSuite =
    SupportedCipherSuite::Tls13(&with_hkdf(&stock::TLS13_CHACHA20_POLY1305_SHA256, &SHA256));

struct AwsLcHmac(&'static hmac::Algorithm);

struct AwsLcKey(hmac::Key);

/// It runs at compile time.
const fn with_hkdf(
    suite: &SupportedCipherSuite,
    hkdf_provider: &'static dyn Hkdf,
) -> Tls13CipherSuite {
    let SupportedCipherSuite::Tls13(suite) = suite else { panic!("not a TLS 1.3 suite") };
    Tls13CipherSuite { common: CipherSuiteCommon { ..suite.common }, hkdf_provider, ..**suite }
}

impl Hmac for AwsLcHmac {
    fn with_key(&self, key: &[u8]) -> Box<dyn Key> {
        Box::new(AwsLcKey(hmac::Key::new(*self.0, key)))
    }

    fn hash_output_len(&self) -> usize {
        self.0.tag_len()
    }
}

impl Key for AwsLcKey {
    fn sign_concat(&self, first: &[u8], middle: &[&[u8]], last: &[u8]) -> Tag {
        let mut context = hmac::Context::with_key(&self.0);
        [first].iter().chain(middle).chain([&last]).for_each(|part| context.update(part));
        Tag::new(context.sign().as_ref())
    }

    fn tag_len(&self) -> usize {
        self.0.algorithm().tag_len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_suite_derives_what_the_stock_one_does() {
        for (ours, stock) in [
            (AES_256_GCM, stock::TLS13_AES_256_GCM_SHA384),
            (AES_128_GCM, stock::TLS13_AES_128_GCM_SHA256),
            (CHACHA20_POLY1305, stock::TLS13_CHACHA20_POLY1305_SHA256),
        ] {
            let [ours, stock] = [ours, stock].map(|suite| {
                let (hkdf, mut derived) = (suite.tls13().unwrap().hkdf_provider, [0; 100]);
                let expander = hkdf.extract_from_secret(Some(b"salt"), b"secret");
                expander.expand_slice(&[b"one", b"two"], &mut derived).unwrap();
                (suite.suite(), derived)
            });
            assert_eq!(ours, stock);
        }
    }
}
