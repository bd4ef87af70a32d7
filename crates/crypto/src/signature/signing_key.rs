use std::fmt;
use std::sync::Arc;

use aws_lc_rs::encoding::{AsDer, AsRawBytes, Pkcs8V1Der};
use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    self, EcdsaKeyPair, EcdsaSigningAlgorithm, Ed25519KeyPair, KeyPair, PqdsaKeyPair,
    PqdsaSigningAlgorithm, RsaEncoding, RsaKeyPair,
};
use pkcs8::PrivateKeyInfoRef;
use pkcs8::der::Decode;
use pkcs8::der::asn1::OctetStringRef;
use zeroize::Zeroizing;

use super::composite::{self, Composite};
use super::{VerifyingKey, slh_dsa};
use crate::algorithm::{self, Algorithm};
use crate::{Error, asn1};

/// A private key that signs. It never prints its secret, and wipes it when its last clone is
/// dropped.
///
/// ```
/// let key = qshield_crypto::SigningKey::generate()?;
/// let signature = key.sign_with_context(b"version 2.1", b"releases")?;
/// key.public_key().verify_with_context(b"version 2.1", b"releases", &signature)?;
/// assert!(key.public_key().verify(b"version 2.1", &signature).is_err());
/// # Ok::<(), qshield_crypto::Error>(())
/// ```
#[derive(Clone)]
pub struct SigningKey {
    public_key: VerifyingKey,
    pair: Arc<Pair>,
}

pub(super) enum Pair {
    MlDsa(PqdsaKeyPair),
    SlhDsa(slh_dsa::Key),
    Composite(composite::Key),
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    Rsa(RsaKeyPair),
}

static ML_DSA: [(&Algorithm, &PqdsaSigningAlgorithm); 3] = [
    (&algorithm::ML_DSA_44, &signature::ML_DSA_44_SIGNING),
    (&algorithm::ML_DSA_65, &signature::ML_DSA_65_SIGNING),
    (&algorithm::ML_DSA_87, &signature::ML_DSA_87_SIGNING),
];

static ECDSA: [(&Algorithm, &EcdsaSigningAlgorithm); 3] = [
    (&algorithm::ECDSA_P256, &signature::ECDSA_P256_SHA256_ASN1_SIGNING),
    (&algorithm::ECDSA_P384, &signature::ECDSA_P384_SHA384_ASN1_SIGNING),
    (&algorithm::ECDSA_P521, &signature::ECDSA_P521_SHA512_ASN1_SIGNING),
];

impl SigningKey {
    /// Makes a key of the default algorithm: a composite of ML-DSA-65 and Ed25519.
    pub fn generate() -> Result<Self, Error> {
        Self::generate_for(&algorithm::MLDSA65_ED25519)
    }

    /// Makes a key of one of the [algorithms](Self::algorithms).
    pub fn generate_for(algorithm: &'static Algorithm) -> Result<Self, Error> {
        let pair = if let Some(set) = slh_dsa::Set::of(algorithm) {
            Ok(Pair::SlhDsa(slh_dsa::Key::generate(set)?))
        } else if let Some(kind) = Composite::of(algorithm) {
            Ok(Pair::Composite(composite::Key::generate(kind)?))
        } else if let Some(set) = ml_dsa_set(algorithm) {
            PqdsaKeyPair::generate(set).map(Pair::MlDsa)
        } else if let Some(curve) = ecdsa_curve(algorithm) {
            EcdsaKeyPair::generate(curve).map(Pair::Ecdsa)
        } else if *algorithm == algorithm::ED25519 {
            Ed25519KeyPair::generate().map(Pair::Ed25519)
        } else {
            return Err(Error::Unsupported(algorithm));
        };
        Ok(Self::new(algorithm, pair.map_err(|_| Error::Failed)?))
    }

    /// The algorithms that keys can be made for, the classical ones last. RSA keys are only read.
    pub fn algorithms() -> impl Iterator<Item = &'static Algorithm> + Clone {
        algorithm::all().filter(|one| VerifyingKey::offers(one) && **one != algorithm::RSA)
    }

    /// Reads an unencrypted key: PKCS#8 (for ML-DSA the seed, the expanded key or both), SEC1 or
    /// PKCS#1.
    #[doc(hidden)]
    pub fn from_der(der: &[u8]) -> Result<Self, Error> {
        if let Ok(info) = PrivateKeyInfoRef::try_from(der)
            && let Some(algorithm) = algorithm::by_oid(&info.algorithm.oid.to_string())
            && algorithm.is_quantum_safe()
            && ml_dsa_set(algorithm).is_none()
        {
            return Self::from_seed(algorithm, info.private_key.as_bytes());
        }
        if let Some(key) = Self::from_draft_ml_dsa(der) {
            return Ok(key);
        }
        let ml_dsa = ML_DSA.iter().filter_map(|(row, set)| {
            Some((*row, Pair::MlDsa(PqdsaKeyPair::from_pkcs8(set, der).ok()?)))
        });
        let ecdsa = ECDSA.iter().filter_map(|(row, curve)| {
            Some((*row, Pair::Ecdsa(EcdsaKeyPair::from_private_key_der(curve, der).ok()?)))
        });
        let (algorithm, pair) = ml_dsa
            .chain(ecdsa)
            .next()
            .or_else(|| {
                Some((&algorithm::ED25519, Pair::Ed25519(Ed25519KeyPair::from_pkcs8(der).ok()?)))
            })
            .or_else(|| {
                let pair = RsaKeyPair::from_pkcs8(der).or_else(|_| RsaKeyPair::from_der(der));
                Some((&algorithm::RSA, Pair::Rsa(pair.ok()?)))
            })
            .ok_or(Error::BadPrivateKey)?;
        Ok(Self::new(algorithm, pair))
    }

    /// Before RFC 9881, libraries wrote a bare seed, a bare expanded key, or that and the public key.
    fn from_draft_ml_dsa(der: &[u8]) -> Option<Self> {
        let info = PrivateKeyInfoRef::try_from(der).ok()?;
        let algorithm = algorithm::by_oid(&info.algorithm.oid.to_string())?;
        let (set, field) = (ml_dsa_set(algorithm)?, info.private_key.as_bytes());
        let with_public_key = |pair: &[u8]| {
            let (private, public) =
                pair.split_at(pair.len().checked_sub(algorithm.public_key_len()?)?);
            PqdsaKeyPair::from_raw_private_key(set, private)
                .ok()
                .filter(|key| key.public_key().as_ref() == public)
        };
        let pair = PqdsaKeyPair::from_seed(set, field)
            .or_else(|_| PqdsaKeyPair::from_raw_private_key(set, field))
            .ok()
            .or_else(|| with_public_key(field))
            .or_else(|| with_public_key(<&OctetStringRef>::from_der(field).ok()?.as_bytes()))?;
        let key = Self::new(algorithm, Pair::MlDsa(pair));
        // The parts of an expanded key may disagree.
        key.public_key.verify(b"", &key.sign(b"").ok()?).is_ok().then_some(key)
    }

    /// Reads what [`Self::seed`] gives.
    pub(crate) fn from_seed(algorithm: &'static Algorithm, seed: &[u8]) -> Result<Self, Error> {
        let pair = if let Some(set) = slh_dsa::Set::of(algorithm) {
            slh_dsa::Key::from_bytes(set, seed).map(Pair::SlhDsa)
        } else if let Some(kind) = Composite::of(algorithm) {
            composite::Key::from_bytes(kind, seed).map(Pair::Composite)
        } else {
            let pair =
                ml_dsa_set(algorithm).and_then(|set| PqdsaKeyPair::from_seed(set, seed).ok());
            pair.map(Pair::MlDsa)
        };
        Ok(Self::new(algorithm, pair.ok_or(Error::BadPrivateKey)?))
    }

    pub(super) fn new(algorithm: &'static Algorithm, pair: Pair) -> Self {
        let bytes = match &pair {
            Pair::MlDsa(pair) => pair.public_key().as_ref(),
            Pair::SlhDsa(key) => key.public_key(),
            Pair::Composite(key) => &key.public_key,
            Pair::Ecdsa(pair) => pair.public_key().as_ref(),
            Pair::Ed25519(pair) => pair.public_key().as_ref(),
            Pair::Rsa(pair) => pair.public_key().as_ref(),
        };
        Self { public_key: VerifyingKey { algorithm, bytes: bytes.into() }, pair: Arc::new(pair) }
    }

    /// A quantum-safe key's shortest form, unless it came without its seed.
    pub(crate) fn seed(&self) -> Option<Zeroizing<Vec<u8>>> {
        Some(Zeroizing::new(match &*self.pair {
            Pair::MlDsa(pair) => pair.seed().ok()?.as_ref().to_vec(),
            Pair::SlhDsa(key) => key.private_key().to_vec(),
            Pair::Composite(key) => key.private_key.to_vec(),
            _ => return None,
        }))
    }

    pub(crate) fn to_pkcs8(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        let copy = |document: aws_lc_rs::pkcs8::Document| document.as_ref().to_vec();
        let bytes = match &*self.pair {
            Pair::SlhDsa(key) => return asn1::write_private(self.algorithm(), key.private_key()),
            Pair::Composite(key) => return asn1::write_private(self.algorithm(), &key.private_key),
            Pair::MlDsa(pair) if pair.seed().is_err() => return self.seedless_pkcs8(pair),
            Pair::MlDsa(pair) => pair.to_pkcs8v1().map(copy),
            Pair::Ecdsa(pair) => pair.to_pkcs8v1().map(copy),
            Pair::Ed25519(pair) => pair.to_pkcs8v1().map(copy),
            Pair::Rsa(pair) => pair.as_der().map(|der: Pkcs8V1Der<'_>| der.as_ref().to_vec()),
        };
        bytes.map(Zeroizing::new).map_err(|_| Error::Failed)
    }

    /// aws-lc writes only seeds.
    fn seedless_pkcs8(&self, pair: &PqdsaKeyPair) -> Result<Zeroizing<Vec<u8>>, Error> {
        let expanded = pair.private_key().as_raw_bytes().map_err(|_| Error::Failed)?;
        asn1::write_private(self.algorithm(), &asn1::octet_string(expanded.as_ref())?)
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.public_key.algorithm
    }

    /// The half to hand out.
    pub fn public_key(&self) -> &VerifyingKey {
        &self.public_key
    }

    /// Signs a message. ECDSA uses the hash that matches its curve, and RSA uses PSS with SHA-256.
    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, Error> {
        self.sign_padded(&signature::RSA_PSS_SHA256, message)
    }

    /// Signs under a context string of up to 255 bytes. Classical algorithms take only an empty one.
    pub fn sign_with_context(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, Error> {
        if context.len() > 255 {
            return Err(Error::Refused("a signature's context is at most 255 bytes".to_owned()));
        }
        match &*self.pair {
            Pair::MlDsa(pair) => {
                let mut signature = vec![0; pair.algorithm().signature_len()];
                let signed = pair.sign_with_context(message, context, &mut signature);
                signed.map(|_| signature).map_err(|_| Error::Failed)
            }
            Pair::SlhDsa(key) => key.sign(message, context),
            Pair::Composite(key) => key.sign(message, context),
            _ if context.is_empty() => self.sign(message),
            _ => Err(Error::Refused(format!("{} takes no context", self.algorithm()))),
        }
    }

    /// Signs a message under one of the algorithm's [TLS schemes](Algorithm::tls_codes).
    #[doc(hidden)]
    pub fn sign_tls(&self, scheme: u16, message: &[u8]) -> Result<Vec<u8>, Error> {
        if !self.algorithm().tls_codes().contains(&scheme) {
            return Err(Error::Unsupported(self.algorithm()));
        }
        match scheme {
            0x0805 => self.sign_padded(&signature::RSA_PSS_SHA384, message),
            0x0806 => self.sign_padded(&signature::RSA_PSS_SHA512, message),
            0x0401 => self.sign_padded(&signature::RSA_PKCS1_SHA256, message),
            0x0501 => self.sign_padded(&signature::RSA_PKCS1_SHA384, message),
            0x0601 => self.sign_padded(&signature::RSA_PKCS1_SHA512, message),
            _ => self.sign(message),
        }
    }

    fn sign_padded(
        &self,
        rsa_padding: &'static dyn RsaEncoding,
        message: &[u8],
    ) -> Result<Vec<u8>, Error> {
        let random = SystemRandom::new();
        match &*self.pair {
            Pair::MlDsa(_) | Pair::SlhDsa(_) | Pair::Composite(_) => {
                return self.sign_with_context(message, b"");
            }
            Pair::Ecdsa(pair) => pair.sign(&random, message).map(|done| done.as_ref().to_vec()),
            Pair::Ed25519(pair) => pair.try_sign(message).map(|done| done.as_ref().to_vec()),
            Pair::Rsa(pair) => {
                let mut signature = vec![0; pair.public_modulus_len()];
                pair.sign(rsa_padding, &random, message, &mut signature).map(|()| signature)
            }
        }
        .map_err(|_| Error::Failed)
    }
}

pub(super) fn ml_dsa_set(algorithm: &Algorithm) -> Option<&'static PqdsaSigningAlgorithm> {
    ML_DSA.iter().find_map(|(row, set)| (*row == algorithm).then_some(*set))
}

pub(super) fn ecdsa_curve(algorithm: &Algorithm) -> Option<&'static EcdsaSigningAlgorithm> {
    ECDSA.iter().find_map(|(row, curve)| (*row == algorithm).then_some(*curve))
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.algorithm())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_algorithm_signs_verifies_and_survives_pkcs8() {
        for algorithm in SigningKey::algorithms() {
            let key = SigningKey::generate_for(algorithm).unwrap();
            let again = SigningKey::from_der(&key.to_pkcs8().unwrap()).unwrap();
            assert_eq!((again.algorithm(), again.public_key()), (algorithm, key.public_key()));
            assert_eq!(format!("{key:?}"), format!("SigningKey({algorithm})"));

            let context: &[u8] = if algorithm.is_quantum_safe() { b"context" } else { b"" };
            let signature = again.sign_with_context(b"message", context).unwrap();
            assert!(Some(signature.len()) <= algorithm.output_len());
            let holds = |message: &[u8], context: &[u8]| {
                key.public_key().verify_with_context(message, context, &signature).is_ok()
            };
            assert!(holds(b"message", context), "{algorithm}");
            assert!(!holds(b"massage", context) && !holds(b"message", b"other"), "{algorithm}");
        }
    }

    #[test]
    fn a_damaged_slh_dsa_key_is_refused() {
        let mut der =
            SigningKey::generate_for(&algorithm::SLH_DSA_SHA2_128F).unwrap().to_pkcs8().unwrap();
        let first_seed = der.len() - 64;
        der[first_seed] ^= 1;
        assert!(matches!(SigningKey::from_der(&der), Err(Error::BadPrivateKey)));
    }

    #[test]
    fn a_key_refuses_another_algorithms_scheme() {
        let key = SigningKey::generate_for(&algorithm::ECDSA_P256).unwrap();
        assert!(matches!(key.sign_tls(0x0905, b"message"), Err(Error::Unsupported(_))));
    }
}
