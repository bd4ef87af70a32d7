//! Keys, keyrings, envelopes, age files and tokens.

use std::sync::LazyLock;

use base64ct::{Base64UrlUnpadded, Encoding as _};
use qshield_crypto::jwt::{KeySet, Verifier};
use qshield_crypto::keyring::Keyring;
use qshield_crypto::{Encoding, KemKey, Key, SigningKey, age, algorithm};

use crate::{first_line, parts};

macro_rules! stored {
    ($name:literal) => {
        include_bytes!(concat!("../../../crates/crypto/tests/stored/v1/", $name))
    };
}

static RINGS: LazyLock<[Keyring; 2]> = LazyLock::new(|| {
    [&stored!("encryption.ring")[..], stored!("signing.pub.ring")]
        .map(|ring| Keyring::import(ring).unwrap())
});
static IDENTITY: LazyLock<KemKey> =
    LazyLock::new(|| KemKey::import(stored!("x-wing.pem")).unwrap());
static ISSUER: LazyLock<(SigningKey, Verifier)> = LazyLock::new(|| {
    let key = SigningKey::generate_for(&algorithm::ML_DSA_44).unwrap();
    (key.clone(), Verifier::new(KeySet::new([key]).unwrap(), "issuer", "audience"))
});

pub fn run(input: &[u8]) {
    match first_line(input) {
        ("key", bytes) => {
            let _ = KeySet::import(bytes);
            if let Ok(key) = Key::import(bytes)
                && let Ok(written) = key.export(Encoding::Der)
            {
                assert_eq!(Key::import(&written).unwrap().id(), key.id());
            }
        }
        ("ring", bytes) => {
            if let Ok(ring) = Keyring::import(bytes) {
                let again = Keyring::import(&ring.export().unwrap()).unwrap();
                assert_eq!(again.primary().id(), ring.primary().id());
            }
        }
        ("envelope", bytes) => {
            assert!(RINGS[0].open(bytes, b"another context").is_err());
            assert!(RINGS[1].verify(b"another message", b"", bytes).is_err());
        }
        ("age", file) => drop(age::decrypt([&*IDENTITY], file, std::io::sink())),
        ("jwt", token) => assert!(ISSUER.1.verify(&String::from_utf8_lossy(token)).is_err()),
        ("claims", json) => {
            let signed = parts::<2>(json).map(Base64UrlUnpadded::encode_string).join(".");
            let signature = ISSUER.0.sign(signed.as_bytes()).unwrap();
            let _ = ISSUER
                .1
                .verify(&format!("{signed}.{}", Base64UrlUnpadded::encode_string(&signature)));
        }
        _ => {}
    }
}
