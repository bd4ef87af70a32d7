//! PKCS#8 and SubjectPublicKeyInfo.

use pkcs8::der::asn1::{AnyRef, BitStringRef, OctetStringRef};
use pkcs8::der::{Decode, Encode};
use pkcs8::spki::SubjectPublicKeyInfoRef;
use pkcs8::{
    AlgorithmIdentifierRef, EncryptedPrivateKeyInfoRef, ObjectIdentifier, PrivateKeyInfoRef,
};
use zeroize::Zeroizing;

use super::passphrase;
use crate::algorithm::{self, Algorithm};
use crate::{Error, KemKey, Key, SigningKey};

/// Stands for every ECDSA key, with the curve as its parameter.
const EC_PUBLIC_KEY: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");

pub(crate) fn read(der: &[u8], passphrase: Option<&str>) -> Result<Key, Error> {
    if let Ok(info) = SubjectPublicKeyInfoRef::from_der(der) {
        read_public(der, &info)
    } else if let Ok(info) = EncryptedPrivateKeyInfoRef::from_der(der) {
        read_private(passphrase::decrypt(&info, passphrase)?.as_bytes())
    } else if AnyRef::from_der(der).is_ok() {
        read_private(der)
    } else {
        let why = "not a key in PEM, DER, JWK or age's form, or one that is cut short; \
                   text must be saved as ASCII or UTF-8";
        Err(Error::NotAKey(why.to_owned()))
    }
}

fn read_public(der: &[u8], info: &SubjectPublicKeyInfoRef<'_>) -> Result<Key, Error> {
    let oid = match info.algorithm.oids() {
        Ok((EC_PUBLIC_KEY, Some(curve))) => curve,
        _ => info.algorithm.oid,
    };
    let unknown = || Error::NotAKey(format!("the key's algorithm, OID {oid}, is unknown"));
    let algorithm = algorithm::by_oid(&oid.to_string()).ok_or_else(unknown)?;
    let bytes = info.subject_public_key.raw_bytes();
    let key = Key::from_public_parts(algorithm, bytes)?;
    // One key has one encoding, and so one id.
    (write_public(algorithm, bytes)? == der).then_some(key).ok_or(Error::BadPublicKey(algorithm))
}

fn read_private(der: &[u8]) -> Result<Key, Error> {
    let info = PrivateKeyInfoRef::from_der(der).ok();
    let oid = info.as_ref().map(|info| info.algorithm.oid.to_string());
    match (info, oid.and_then(|oid| algorithm::by_oid(&oid))) {
        (Some(info), Some(kem)) if KemKey::algorithms().any(|one| one == kem) => {
            let key = KemKey::from_field(kem, info.private_key.as_bytes())?;
            let agrees = info
                .public_key
                .is_none_or(|stated| stated.raw_bytes() == key.public_key().as_bytes());
            agrees.then_some(Key::Kem(key)).ok_or(Error::BadPrivateKey)
        }
        _ => SigningKey::from_der(der).map(Key::Signing),
    }
}

pub(crate) fn write(key: &Key) -> Result<Zeroizing<Vec<u8>>, Error> {
    match key {
        Key::Kem(key) => write_private(key.algorithm(), &key.field()?),
        Key::Signing(key) => key.to_pkcs8(),
        public => write_public(public.algorithm(), public.public_parts().1).map(Zeroizing::new),
    }
}

/// For an algorithm whose identifier has no parameters.
pub(crate) fn write_private(
    algorithm: &'static Algorithm,
    field: &[u8],
) -> Result<Zeroizing<Vec<u8>>, Error> {
    let identifier = AlgorithmIdentifierRef { oid: oid_of(algorithm)?, parameters: None };
    let encoded = OctetStringRef::new(field)
        .and_then(|field| PrivateKeyInfoRef::new(identifier, field).to_der());
    encoded.map(Zeroizing::new).map_err(|_| Error::Failed)
}

pub(crate) fn octet_string(bytes: &[u8]) -> Result<Zeroizing<Vec<u8>>, Error> {
    let encoded = OctetStringRef::new(bytes).and_then(|string| string.to_der());
    encoded.map(Zeroizing::new).map_err(|_| Error::Failed)
}

pub(crate) fn write_public(algorithm: &'static Algorithm, bytes: &[u8]) -> Result<Vec<u8>, Error> {
    let oid = oid_of(algorithm)?;
    let identifier = match algorithm.name().starts_with("ECDSA") {
        true => AlgorithmIdentifierRef { oid: EC_PUBLIC_KEY, parameters: Some((&oid).into()) },
        false => AlgorithmIdentifierRef {
            oid,
            parameters: (*algorithm == algorithm::RSA).then_some(AnyRef::NULL),
        },
    };
    let info =
        |subject_public_key| SubjectPublicKeyInfoRef { algorithm: identifier, subject_public_key };
    BitStringRef::from_bytes(bytes).and_then(|bits| info(bits).to_der()).map_err(|_| Error::Failed)
}

fn oid_of(algorithm: &'static Algorithm) -> Result<ObjectIdentifier, Error> {
    algorithm.oid().and_then(|oid| oid.parse().ok()).ok_or(Error::Unsupported(algorithm))
}
