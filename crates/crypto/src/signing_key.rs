use std::fmt;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    self, EcdsaKeyPair, EcdsaSigningAlgorithm, Ed25519KeyPair, KeyPair, PqdsaKeyPair,
    PqdsaSigningAlgorithm, RsaEncoding, RsaKeyPair,
};
use pkcs8::der::Encode;
use pkcs8::der::asn1::OctetStringRef;
use pkcs8::{AlgorithmIdentifierRef, PrivateKeyInfoRef};
use zeroize::Zeroizing;

use crate::algorithm::{self, Algorithm};
use crate::composite::{self, Composite};
use crate::slh_dsa;

/// A private key that signs. It never prints its secret.
pub struct SigningKey {
    pub(crate) algorithm: &'static Algorithm,
    pub(crate) pair: Pair,
}

pub(crate) enum Pair {
    MlDsa(PqdsaKeyPair),
    SlhDsa(slh_dsa::Key),
    Composite(Box<composite::Key>),
    Ecdsa(EcdsaKeyPair),
    Ed25519(Ed25519KeyPair),
    Rsa(RsaKeyPair),
}

/// Why a key couldn't be made, read or used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    /// The bytes are not a sound key of a supported kind.
    #[error(
        "the private key is damaged or of an unsupported kind; use ML-DSA, SLH-DSA, a composite, \
         ECDSA (P-256, P-384, P-521), Ed25519, or RSA of 2048 to 8192 bits"
    )]
    Unreadable,
    /// An encrypted key didn't open.
    #[error("the passphrase is wrong (spaces at its ends count), or the key is damaged")]
    WrongPassphrase,
    /// The algorithm can't do what was asked.
    #[error("this operation isn't available for {0} keys")]
    Unsupported(&'static Algorithm),
    /// The cryptographic library reported a failure.
    #[error("the cryptographic library failed")]
    Failed,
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
    /// Makes a new key of any implemented signature algorithm but RSA.
    pub fn generate(algorithm: &'static Algorithm) -> Result<Self, KeyError> {
        let pair = if let Some(set) = slh_dsa::Set::of(algorithm) {
            Ok(Pair::SlhDsa(slh_dsa::Key::generate(set)?))
        } else if let Some(kind) = Composite::of(algorithm) {
            Ok(Pair::Composite(composite::Key::generate(kind)?.into()))
        } else if let Some(set) = ml_dsa_set(algorithm) {
            PqdsaKeyPair::generate(set).map(Pair::MlDsa)
        } else if let Some(curve) = ecdsa_curve(algorithm) {
            EcdsaKeyPair::generate(curve).map(Pair::Ecdsa)
        } else if *algorithm == algorithm::ED25519 {
            Ed25519KeyPair::generate().map(Pair::Ed25519)
        } else {
            return Err(KeyError::Unsupported(algorithm));
        };
        Ok(Self { algorithm, pair: pair.map_err(|_| KeyError::Failed)? })
    }

    /// Reads an unencrypted key: PKCS#8 (for ML-DSA the seed, the expanded key or both), SEC1 or
    /// PKCS#1.
    pub fn from_der(der: &[u8]) -> Result<Self, KeyError> {
        if let Ok(info) = PrivateKeyInfoRef::try_from(der)
            && let Some(algorithm) = algorithm::by_oid(&info.algorithm.oid.to_string())
        {
            let bytes = info.private_key.as_bytes();
            let read = |pair: Option<Pair>| {
                Ok(Self { algorithm, pair: pair.ok_or(KeyError::Unreadable)? })
            };
            if let Some(set) = slh_dsa::Set::of(algorithm) {
                return read(slh_dsa::Key::from_bytes(set, bytes).map(Pair::SlhDsa));
            } else if let Some(kind) = Composite::of(algorithm) {
                return read(
                    composite::Key::from_bytes(kind, bytes).map(|key| Pair::Composite(key.into())),
                );
            }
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
            .ok_or(KeyError::Unreadable)?;
        Ok(Self { algorithm, pair })
    }

    /// The key as unencrypted PKCS#8; an ML-DSA key as its seed.
    pub fn to_pkcs8(&self) -> Result<Zeroizing<Vec<u8>>, KeyError> {
        let document = match &self.pair {
            Pair::SlhDsa(key) => return self.wrap(key.private_key()),
            Pair::Composite(key) => return self.wrap(&key.private_key),
            Pair::MlDsa(pair) => pair.to_pkcs8v1(),
            Pair::Ecdsa(pair) => pair.to_pkcs8v1(),
            Pair::Ed25519(pair) => pair.to_pkcs8v1(),
            Pair::Rsa(_) => return Err(KeyError::Unsupported(self.algorithm)),
        };
        Ok(Zeroizing::new(document.map_err(|_| KeyError::Failed)?.as_ref().to_vec()))
    }

    fn wrap(&self, private_key: &[u8]) -> Result<Zeroizing<Vec<u8>>, KeyError> {
        let encode = || {
            let oid = self.algorithm.oid()?.parse().ok()?;
            let identifier = AlgorithmIdentifierRef { oid, parameters: None };
            PrivateKeyInfoRef::new(identifier, OctetStringRef::new(private_key).ok()?).to_der().ok()
        };
        encode().map(Zeroizing::new).ok_or(KeyError::Failed)
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.algorithm
    }

    /// The public key, as it stands in the bit string of a SubjectPublicKeyInfo.
    pub fn public_key(&self) -> &[u8] {
        match &self.pair {
            Pair::MlDsa(pair) => pair.public_key().as_ref(),
            Pair::SlhDsa(key) => key.public_key(),
            Pair::Composite(key) => &key.public_key,
            Pair::Ecdsa(pair) => pair.public_key().as_ref(),
            Pair::Ed25519(pair) => pair.public_key().as_ref(),
            Pair::Rsa(pair) => pair.public_key().as_ref(),
        }
    }

    /// Signs a message. ECDSA uses the hash that matches its curve, and RSA uses PSS with SHA-256.
    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        self.sign_padded(&signature::RSA_PSS_SHA256, message)
    }

    /// Signs under a context string of up to 255 bytes. Classical algorithms take only an empty one.
    pub fn sign_with_context(&self, message: &[u8], context: &[u8]) -> Result<Vec<u8>, KeyError> {
        match &self.pair {
            Pair::MlDsa(pair) => {
                let mut signature = vec![0; pair.algorithm().signature_len()];
                let signed = pair.sign_with_context(message, context, &mut signature);
                signed.map(|_| signature).map_err(|_| KeyError::Failed)
            }
            Pair::SlhDsa(key) => key.sign(message, context),
            Pair::Composite(key) => key.sign(message, context),
            _ if context.is_empty() => self.sign(message),
            _ => Err(KeyError::Unsupported(self.algorithm)),
        }
    }

    /// Signs a message under one of the algorithm's [TLS schemes](Algorithm::tls_codes).
    pub fn sign_tls(&self, scheme: u16, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        if !self.algorithm.tls_codes().contains(&scheme) {
            return Err(KeyError::Unsupported(self.algorithm));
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
    ) -> Result<Vec<u8>, KeyError> {
        let random = SystemRandom::new();
        match &self.pair {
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
        .map_err(|_| KeyError::Failed)
    }
}

pub(crate) fn ml_dsa_set(algorithm: &Algorithm) -> Option<&'static PqdsaSigningAlgorithm> {
    ML_DSA.iter().find_map(|(row, set)| (*row == algorithm).then_some(*set))
}

pub(crate) fn ecdsa_curve(algorithm: &Algorithm) -> Option<&'static EcdsaSigningAlgorithm> {
    ECDSA.iter().find_map(|(row, curve)| (*row == algorithm).then_some(*curve))
}

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.algorithm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::Purpose;
    use crate::verify;

    #[test]
    fn every_algorithm_signs_verifies_and_survives_pkcs8() {
        let signs = |one: &&Algorithm| one.purpose() == Purpose::Signature && one.is_implemented();
        for algorithm in algorithm::all().filter(signs).filter(|one| **one != algorithm::RSA) {
            let key = SigningKey::generate(algorithm).unwrap();
            let again = SigningKey::from_der(&key.to_pkcs8().unwrap()).unwrap();
            assert_eq!((again.algorithm(), again.public_key()), (algorithm, key.public_key()));
            assert_eq!(format!("{key:?}"), format!("SigningKey({algorithm})"));

            let context: &[u8] = if algorithm.is_quantum_safe() { b"context" } else { b"" };
            let signature = again.sign_with_context(b"message", context).unwrap();
            assert!(Some(signature.len()) <= algorithm.output_len());
            let holds = |message: &[u8], context: &[u8]| {
                verify(algorithm, key.public_key(), message, context, &signature).is_ok()
            };
            assert!(holds(b"message", context), "{algorithm}");
            assert!(!holds(b"massage", context) && !holds(b"message", b"other"), "{algorithm}");
        }
    }

    #[test]
    fn a_damaged_slh_dsa_key_is_refused() {
        let mut der =
            SigningKey::generate(&algorithm::SLH_DSA_SHA2_128F).unwrap().to_pkcs8().unwrap();
        let first_seed = der.len() - 64;
        der[first_seed] ^= 1;
        assert!(matches!(SigningKey::from_der(&der), Err(KeyError::Unreadable)));
    }

    #[test]
    fn a_key_refuses_another_algorithms_scheme() {
        let key = SigningKey::generate(&algorithm::ECDSA_P256).unwrap();
        assert!(matches!(key.sign_tls(0x0905, b"message"), Err(KeyError::Unsupported(_))));
    }
}
