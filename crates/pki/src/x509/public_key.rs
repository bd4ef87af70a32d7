use std::fmt;

use aws_lc_rs::digest::{SHA256, digest};
use qshield_crypto::algorithm::{self, Algorithm, Purpose};
use qshield_crypto::{Encoding, Key, SignatureError, VerifyingKey};
use x509_cert::der::asn1::{Any, ObjectIdentifier, UintRef};
use x509_cert::der::oid::db::DB;
use x509_cert::der::oid::db::rfc5912::{self, ID_RSASSA_PSS};
use x509_cert::der::{Decode, Encode};
use x509_cert::{AlgorithmIdentifier, SubjectPublicKeyInfo};

use crate::{Error, Rejection, Signer};

/// A public key of any algorithm, known or not.
#[derive(Clone, Debug, PartialEq)]
pub struct PublicKey(pub(crate) SubjectPublicKeyInfo);

impl PublicKey {
    pub fn of(key: &VerifyingKey) -> Result<Self, Error> {
        Self::from_key(&key.clone().into())
    }

    /// `bytes` is the key as it appears in the bit string of a SubjectPublicKeyInfo.
    pub fn new(kind: &'static Algorithm, bytes: &[u8]) -> Result<Self, Error> {
        Self::from_key(&VerifyingKey::from_bytes(kind, bytes)?.into())
    }

    pub(crate) fn from_key(key: &Key) -> Result<Self, Error> {
        Ok(Self(SubjectPublicKeyInfo::from_der(&key.to_public().export(Encoding::Der)?)?))
    }

    pub fn bytes(&self) -> &[u8] {
        self.0.subject_public_key.raw_bytes()
    }

    pub fn algorithm(&self) -> Result<&'static Algorithm, Rejection> {
        known(self.oid())
    }

    /// SHA-256 of its SubjectPublicKeyInfo: the same in a key, its request and its certificate.
    pub fn fingerprint(&self) -> String {
        hex::encode(digest(&SHA256, &self.0.to_der().unwrap_or_default()))
    }

    /// Its algorithm, if qshield can verify what it signs.
    pub(crate) fn signing_algorithm(&self) -> Result<&'static Algorithm, Rejection> {
        let signs = |one: &&Algorithm| one.is_implemented() && one.purpose() == Purpose::Signature;
        let sized = self.rsa_bits().is_none_or(|bits| (2048..=8192).contains(&bits));
        let usable =
            self.algorithm().ok().filter(signs).filter(|_| sized && self.oid() != ID_RSASSA_PSS);
        usable.ok_or_else(|| Rejection::Unsupported(self.to_string()))
    }

    /// Verifies what `SigningKey::sign` makes.
    pub fn verify(&self, message: &[u8], signature: &[u8]) -> Result<(), Rejection> {
        qshield_crypto::verify(self.signing_algorithm()?, self.bytes(), message, b"", signature)
            .map_err(|error| match error {
                SignatureError::BadHalf(half) => Rejection::BadHalf(half),
                _ => Rejection::BadSignature,
            })
    }

    fn oid(&self) -> ObjectIdentifier {
        identifying_oid(self.0.algorithm.oid, self.0.algorithm.parameters.as_ref())
    }

    pub fn rsa_bits(&self) -> Option<usize> {
        self.algorithm().ok().filter(|found| **found == algorithm::RSA)?;
        let modulus = *Vec::<UintRef<'_>>::from_der(self.bytes()).ok()?.first()?;
        Some(modulus.as_bytes().len() * 8 - modulus.as_bytes().first()?.leading_zeros() as usize)
    }
}

impl fmt::Display for PublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.rsa_bits() {
            Some(bits) if self.oid() == ID_RSASSA_PSS => write!(f, "RSA-PSS-{bits}"),
            Some(bits) => write!(f, "RSA-{bits}"),
            None => f.write_str(&name_of(self.oid())),
        }
    }
}

/// The signature algorithm that an operator named.
pub fn algorithm_for_new_key(name: &str) -> Result<&'static Algorithm, String> {
    let choices = qshield_crypto::SigningKey::algorithms();
    // The curve's own name belongs to the key exchange.
    let found = algorithm::by_name(&format!("ECDSA-{name}")).or_else(|| algorithm::by_name(name));
    found.filter(|found| choices.clone().any(|one| one == *found)).ok_or_else(|| {
        let names = Vec::from_iter(choices.map(Algorithm::name));
        format!("unsupported algorithm for a new key; choose from {}", names.join(", "))
    })
}

/// For an elliptic curve key that is the curve's.
pub(crate) fn identifying_oid(oid: ObjectIdentifier, parameters: Option<&Any>) -> ObjectIdentifier {
    let curve = parameters.filter(|_| oid == rfc5912::ID_EC_PUBLIC_KEY);
    curve.and_then(|curve| curve.decode_as().ok()).unwrap_or(oid)
}

pub(crate) fn known(oid: ObjectIdentifier) -> Result<&'static Algorithm, Rejection> {
    algorithm::by_oid(&oid.to_string()).ok_or_else(|| Rejection::Unsupported(name_of(oid)))
}

pub(crate) fn name_of(oid: ObjectIdentifier) -> String {
    let in_table = algorithm::by_oid(&oid.to_string()).map(Algorithm::name);
    let name = (oid == ID_RSASSA_PSS).then_some("RSA-PSS").or(in_table).or(DB.by_oid(&oid));
    name.map_or_else(|| format!("OID {oid}"), str::to_owned)
}

/// What `key` writes as the algorithm of its signatures.
pub(crate) fn signature_identifier(key: &Signer) -> Result<AlgorithmIdentifier, Error> {
    if *key.algorithm() == algorithm::RSA {
        return Err(qshield_crypto::Error::Unsupported(key.algorithm()).into());
    }
    let oid = ecdsa_signature_oid(key.algorithm()).map_or_else(|| key_oid(key.algorithm()), Ok)?;
    Ok(AlgorithmIdentifier { oid, parameters: None })
}

fn key_oid(algorithm: &'static Algorithm) -> Result<ObjectIdentifier, Error> {
    let oid = algorithm.oid().and_then(|oid| oid.parse().ok());
    Ok(oid.ok_or(qshield_crypto::Error::Unsupported(algorithm))?)
}

fn ecdsa_signature_oid(algorithm: &Algorithm) -> Option<ObjectIdentifier> {
    [
        (&algorithm::ECDSA_P256, rfc5912::ECDSA_WITH_SHA_256),
        (&algorithm::ECDSA_P384, rfc5912::ECDSA_WITH_SHA_384),
        (&algorithm::ECDSA_P521, rfc5912::ECDSA_WITH_SHA_512),
    ]
    .into_iter()
    .find_map(|(curve, oid)| (curve == algorithm).then_some(oid))
}

#[cfg(test)]
mod tests {
    use x509_cert::der::asn1::BitString;

    use super::*;

    #[test]
    fn an_rsa_key_has_up_to_8192_bits() {
        let with_modulus = |modulus: &[u8]| {
            let numbers = [modulus, &[1, 0, 1]].map(|number| UintRef::new(number).unwrap());
            PublicKey(SubjectPublicKeyInfo {
                algorithm: AlgorithmIdentifier { oid: rfc5912::RSA_ENCRYPTION, parameters: None },
                subject_public_key: BitString::from_bytes(&numbers.to_vec().to_der().unwrap())
                    .unwrap(),
            })
        };
        assert_eq!(*with_modulus(&[0xff; 1024]).signing_algorithm().unwrap(), algorithm::RSA);
        let refusal = with_modulus(&[1; 1025]).signing_algorithm().unwrap_err().to_string();
        assert!(refusal.contains("8193"), "{refusal}");
    }
}
