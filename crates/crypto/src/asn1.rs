//! Writing PKCS#8 and SubjectPublicKeyInfo.

use pkcs8::der::Encode;
use pkcs8::der::asn1::{AnyRef, BitStringRef, OctetStringRef};
use pkcs8::spki::SubjectPublicKeyInfoRef;
use pkcs8::{AlgorithmIdentifierRef, ObjectIdentifier, PrivateKeyInfoRef};
use zeroize::Zeroizing;

use crate::Error;
use crate::algorithm::{self, Algorithm};

/// Stands for every ECDSA key, with the curve as its parameter.
pub(crate) const EC_PUBLIC_KEY: ObjectIdentifier =
    ObjectIdentifier::new_unwrap("1.2.840.10045.2.1");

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
