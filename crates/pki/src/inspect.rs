//! Finding out what a file holds.

use std::path::Path;

use p12_keystore::Pkcs12Archive;
use pkcs8::PrivateKeyInfoRef;
use qshield_base::files;
use qshield_crypto::algorithm::Purpose;
use qshield_crypto::{KemKey, Key, SigningKey};
use x509_cert::der::Decode;
use x509_cert::der::asn1::Any;
use x509_cert::der::oid::db::rfc5912::ID_RSASSA_PSS;

use crate::key::file::{find_key, is_pkcs12, open_pkcs12};
use crate::verify::revocation;
use crate::x509::public_key::{identifying_oid, known, name_of};
use crate::x509::{pem, request};
use crate::{Certificate, Crl, Error, PassphraseSource, PublicKey, Request};

/// Everything in a file. It holds nothing secret.
#[derive(Debug, Default)]
pub struct Contents {
    pub certificates: Vec<Certificate>,
    pub requests: Vec<Request>,
    pub crls: Vec<Crl>,
    pub public_keys: Vec<PublicKey>,
    /// The public half of a private key that qshield can use.
    pub private_key: Option<PublicKey>,
    /// The algorithm of a private key that it can't, or nothing if the key is encrypted.
    pub unread_key: Option<Option<String>>,
}

type Fits = fn(label: &str) -> bool;
type Read = fn(&mut Contents, &[u8]) -> Result<(), String>;

const KINDS: [(Fits, Read); 5] = [
    (
        |label| pem::CERTIFICATES.contains(&label),
        |found, bytes| Certificate::parse_all(bytes).map(|all| found.certificates = all),
    ),
    (
        |label| request::LABELS.contains(&label),
        |found, bytes| Request::parse_all(bytes).map(|all| found.requests = all),
    ),
    (
        |label| label == pem::CRL,
        |found, bytes| {
            pem::decode(bytes, &[pem::CRL], "CRL", Crl::from_der).map(|all| found.crls = all)
        },
    ),
    (
        |label| label == pem::PUBLIC_KEY,
        |found, bytes| {
            let parse = |der: Vec<u8>| Decode::from_der(&der).map(PublicKey);
            pem::decode(bytes, &[pem::PUBLIC_KEY], "public key", parse)
                .map(|all| found.public_keys = all)
        },
    ),
    (|label| label.ends_with(pem::PRIVATE_KEY), Contents::read_private_key),
];

impl Contents {
    /// Only a PKCS#12 file needs the passphrase, since its certificates are encrypted too.
    pub fn load(path: &Path, passphrase: &PassphraseSource) -> Result<Self, Error> {
        let bytes = files::read(path, revocation::MAX_FILE_BYTES)?;
        let found = match is_pkcs12(&bytes) {
            true => open_pkcs12(&bytes, &|| passphrase.get(&path.display().to_string()))
                .and_then(Self::of_pkcs12),
            false => Self::parse(&bytes),
        };
        found.map_err(|problem| Error::file(path, problem))
    }

    fn of_pkcs12(archive: Pkcs12Archive) -> Result<Self, String> {
        let mut found = Self::default();
        for bag in &archive.certs {
            found.certificates.extend(Certificate::parse_all(bag.cert.as_der())?);
        }
        match &archive.keys[..] {
            [] => Ok(found),
            [bag] => found.read_private_key(bag.key.as_der()).map(|()| found),
            keys => {
                Err(format!("{} private keys in it; export one key with its chain", keys.len()))
            }
        }
    }

    fn parse(bytes: &[u8]) -> Result<Self, String> {
        let (mut found, labels) = (Self::default(), pem::labels(bytes));
        let present: Vec<_> =
            KINDS.iter().filter(|(fits, _)| labels.iter().any(|one| fits(one))).collect();
        for (_, read) in &present {
            read(&mut found, bytes)?;
        }
        if !present.is_empty() || KINDS.iter().any(|(_, read)| read(&mut found, bytes).is_ok()) {
            Ok(found)
        } else if PrivateKeyInfoRef::try_from(bytes).is_ok() {
            found.read_private_key(bytes).map(|()| found)
        } else {
            Err("not a certificate, key, request or CRL in PEM (saved as ASCII or UTF-8) or DER, \
                nor PKCS#12, or one that is damaged"
                .to_owned())
        }
    }

    fn read_private_key(&mut self, bytes: &[u8]) -> Result<(), String> {
        let (der, is_encrypted) = find_key(bytes)?;
        let oid = PrivateKeyInfoRef::try_from(&der[..]).ok().map(|info| {
            identifying_oid(info.algorithm.oid, info.algorithm.parameters.map(Any::from).as_ref())
        });
        let signs = |oid| {
            oid != ID_RSASSA_PSS
                && known(oid)
                    .is_ok_and(|one| one.is_implemented() && one.purpose() == Purpose::Signature)
        };
        let is_kem = oid
            .and_then(|oid| known(oid).ok())
            .is_some_and(|one| KemKey::algorithms().any(|kem| kem == one));
        if is_encrypted || (!is_kem && oid.is_some_and(|oid| !signs(oid))) {
            self.unread_key = Some(oid.map(name_of));
        } else {
            let key =
                if is_kem { Key::import(&der) } else { SigningKey::from_der(&der).map(Key::from) };
            let key = key.map_err(|error| error.to_string())?;
            self.private_key = Some(PublicKey::from_key(&key).map_err(|error| error.to_string())?);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::LazyLock;
    use std::time::{Duration, SystemTime};

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use qshield_crypto::algorithm::MLDSA44_ECDSA_P256;

    use super::*;
    use crate::x509::signed;
    use crate::{Authority, Examination, Expectations, Serial, Usage};

    /// A root, and as DER a leaf's certificate, a CRL and a key.
    static SAMPLES: LazyLock<(Certificate, [Vec<u8>; 3])> = LazyLock::new(|| {
        let validity = SystemTime::now()..SystemTime::now() + Duration::from_hours(1);
        let root = Authority::root(&MLDSA44_ECDSA_P256, "Root", validity.clone()).unwrap();
        let leaf = root.issue(&["a".parse().unwrap()], Usage::Client, validity.clone()).unwrap();
        let revoked =
            BTreeMap::from([(Serial::new(&[1]), (validity.start, "superseded".parse().ok()))]);
        let crl = Crl::sign(root.certificate(), root.credential().key(), &revoked, validity, None)
            .unwrap();
        let key = find_key(leaf.to_pem().unwrap().as_bytes()).unwrap().0.to_vec();
        (root.certificate().clone(), [leaf.leaf().der().to_vec(), crl.der, key])
    });

    fn verifies(der: &[u8]) -> bool {
        let Ok(found) = Contents::parse(der) else { return false };
        let roots = Some(vec![SAMPLES.0.clone()]);
        let expected = Expectations { roots, crls: Vec::new(), usage: None, at: SystemTime::now() };
        let examined = Examination::of(found.certificates, &expected);
        (!examined.path.is_empty() && examined.problems.is_empty())
            || found
                .crls
                .iter()
                .any(|crl| signed::verify(&crl.der, &SAMPLES.0.public_key()).is_ok())
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn no_flipped_bit_verifies_or_panics(kind in 0..3usize, at: prop::sample::Index, early: bool, bit in 0..8u8) {
            let mut der = SAMPLES.1[kind].clone();
            prop_assert_eq!(verifies(&der), kind < 2);
            // Most of the bytes are key and signature, and most of the structure comes first.
            let at = at.index(if early { der.len().min(200) } else { der.len() });
            der[at] ^= 1u8 << bit;
            prop_assert!(!verifies(&der));
        }
    }
}
