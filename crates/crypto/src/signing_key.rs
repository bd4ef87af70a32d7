use std::fmt;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{
    self, EcdsaKeyPair, EcdsaSigningAlgorithm, Ed25519KeyPair, KeyPair, PqdsaKeyPair,
    PqdsaSigningAlgorithm, RsaEncoding, RsaKeyPair,
};
use zeroize::Zeroizing;

use crate::algorithm::{self, Algorithm};

/// A private key that signs. It never prints its secret.
pub struct SigningKey {
    algorithm: &'static Algorithm,
    pair: Pair,
}

enum Pair {
    MlDsa(PqdsaKeyPair),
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
        "the private key is damaged or of an unsupported kind; use ML-DSA, ECDSA (P-256, P-384, \
         P-521), Ed25519, or RSA of 2048 to 8192 bits"
    )]
    Unreadable,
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
    /// Makes a new ML-DSA, ECDSA or Ed25519 key.
    pub fn generate(algorithm: &'static Algorithm) -> Result<Self, KeyError> {
        let pair = if let Some((_, set)) = ML_DSA.iter().find(|(row, _)| *row == algorithm) {
            PqdsaKeyPair::generate(set).map(Pair::MlDsa)
        } else if let Some((_, curve)) = ECDSA.iter().find(|(row, _)| *row == algorithm) {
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
            Pair::MlDsa(pair) => pair.to_pkcs8v1(),
            Pair::Ecdsa(pair) => pair.to_pkcs8v1(),
            Pair::Ed25519(pair) => pair.to_pkcs8v1(),
            Pair::Rsa(_) => return Err(KeyError::Unsupported(self.algorithm)),
        };
        Ok(Zeroizing::new(document.map_err(|_| KeyError::Failed)?.as_ref().to_vec()))
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.algorithm
    }

    /// The public key, as it stands in the bit string of a SubjectPublicKeyInfo.
    pub fn public_key(&self) -> &[u8] {
        match &self.pair {
            Pair::MlDsa(pair) => pair.public_key().as_ref(),
            Pair::Ecdsa(pair) => pair.public_key().as_ref(),
            Pair::Ed25519(pair) => pair.public_key().as_ref(),
            Pair::Rsa(pair) => pair.public_key().as_ref(),
        }
    }

    /// Signs a message. ECDSA uses the hash that matches its curve, and RSA uses PSS with SHA-256.
    pub fn sign(&self, message: &[u8]) -> Result<Vec<u8>, KeyError> {
        self.sign_padded(&signature::RSA_PSS_SHA256, message)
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
            Pair::MlDsa(pair) => {
                let mut signature = vec![0; pair.algorithm().signature_len()];
                pair.sign(message, &mut signature).map(|_| signature)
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

impl fmt::Debug for SigningKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "SigningKey({})", self.algorithm)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generated_keys_survive_pkcs8_and_have_the_tables_sizes() {
        let rows = ML_DSA.iter().map(|row| row.0).chain(ECDSA.iter().map(|row| row.0));
        for algorithm in rows.chain([&algorithm::ED25519]) {
            let key = SigningKey::generate(algorithm).unwrap();
            let again = SigningKey::from_der(&key.to_pkcs8().unwrap()).unwrap();
            assert_eq!((again.algorithm(), again.public_key()), (algorithm, key.public_key()));
            assert_eq!(Some(key.public_key().len()), algorithm.public_key_len());
            assert!(Some(key.sign(b"message").unwrap().len()) <= algorithm.output_len());
            assert_eq!(format!("{key:?}"), format!("SigningKey({algorithm})"));
        }
    }

    #[test]
    fn a_key_refuses_another_algorithms_scheme() {
        let key = SigningKey::generate(&algorithm::ECDSA_P256).unwrap();
        assert!(matches!(key.sign_tls(0x0905, b"message"), Err(KeyError::Unsupported(_))));
    }
}
