//! Key encapsulation: agreeing on a secret with the holder of a private key.

mod hpke;
#[cfg(feature = "hqc")]
#[doc(hidden)]
pub mod hqc;
#[cfg(feature = "hqc")]
mod hqc_hybrid;
mod ml_kem;
mod secret;
mod x25519;
mod x_wing;

use std::fmt;
use std::sync::Arc;

use pkcs8::der::Decode;
use pkcs8::der::asn1::OctetStringRef;
use zeroize::Zeroizing;

use crate::algorithm::{self, Algorithm};
use crate::{Error, asn1};

pub use secret::{Ciphertext, SharedSecret};

/// A private key that decapsulates secrets and opens messages. It never prints its secret, and
/// wipes it when its last clone is dropped.
///
/// ```
/// use qshield_crypto::KemKey;
///
/// let key = KemKey::generate()?;
/// let (ciphertext, secret) = key.public_key().encapsulate()?;
/// assert_eq!(key.decapsulate(&ciphertext)?, secret);
/// # Ok::<(), qshield_crypto::Error>(())
/// ```
#[derive(Clone)]
pub struct KemKey {
    public_key: KemPublicKey,
    private: Arc<Private>,
}

struct Private {
    /// The seed, or an ML-KEM key that came without one.
    stored: Zeroizing<Vec<u8>>,
    expanded: Box<dyn Decapsulate>,
}

/// A public key that encapsulates secrets and seals messages.
#[derive(Clone, Eq, PartialEq)]
pub struct KemPublicKey {
    kem: &'static Kem,
    bytes: Arc<[u8]>,
}

/// One algorithm's operations. Their callers check lengths.
struct Kem {
    algorithm: &'static Algorithm,
    suite: hpke::Suite,
    seed_len: usize,
    expand: fn(seed: &[u8]) -> Option<Expanded>,
    is_sound: fn(public_key: &[u8]) -> bool,
    encapsulate: fn(public_key: &[u8]) -> Option<Encapsulated>,
}

/// A private key ready for use, and its public key.
type Expanded = (Box<dyn Decapsulate>, Vec<u8>);

/// A ciphertext and its secret.
type Encapsulated = (Vec<u8>, SharedSecret);

trait Decapsulate: Send + Sync {
    fn decapsulate(&self, ciphertext: &[u8]) -> Option<SharedSecret>;
}

static KEMS: &[&Kem] = &[
    &x_wing::KEM,
    &ml_kem::KEM_512,
    &ml_kem::KEM_768,
    &ml_kem::KEM_1024,
    #[cfg(feature = "hqc")]
    &hqc_hybrid::KEM,
    &x25519::KEM,
];

impl KemKey {
    /// Makes a key of the default algorithm: X-Wing, a hybrid of ML-KEM-768 and X25519.
    pub fn generate() -> Result<Self, Error> {
        Self::generate_for(&algorithm::X_WING)
    }

    /// Makes a key of one of the [algorithms](Self::algorithms).
    pub fn generate_for(algorithm: &'static Algorithm) -> Result<Self, Error> {
        let kem = Kem::of(algorithm)?;
        Self::from_seed(kem, crate::random(kem.seed_len)?).ok_or(Error::Failed)
    }

    /// The algorithms on offer, the default first. X25519 is classical, and is here for old data.
    pub fn algorithms() -> impl Iterator<Item = &'static Algorithm> + Clone {
        KEMS.iter().map(|kem| kem.algorithm)
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.public_key.algorithm()
    }

    /// The half to hand out.
    pub fn public_key(&self) -> &KemPublicKey {
        &self.public_key
    }

    /// Recovers the secret that came with a ciphertext.
    ///
    /// A ciphertext that was changed, or made for another key, usually gives another secret and no
    /// error, as the standards require. [`open`](Self::open) does notice.
    pub fn decapsulate(&self, ciphertext: &Ciphertext) -> Result<SharedSecret, Error> {
        self.decapsulate_bytes(ciphertext.as_bytes())
    }

    fn decapsulate_bytes(&self, ciphertext: &[u8]) -> Result<SharedSecret, Error> {
        let fits = Some(ciphertext.len()) == self.algorithm().output_len();
        let secret = fits.then(|| self.private.expanded.decapsulate(ciphertext));
        secret.flatten().ok_or(Error::Undecryptable)
    }

    /// Reads what [`raw`](Self::raw) gives.
    pub(crate) fn from_raw(algorithm: &'static Algorithm, raw: &[u8]) -> Result<Self, Error> {
        let (kem, stored) = (Kem::of(algorithm)?, Zeroizing::new(raw.to_vec()));
        match ml_kem::Set::of(algorithm) {
            Some(set) if raw.len() != kem.seed_len => {
                set.load_expanded(raw).map(|expanded| Self::new(kem, stored, expanded))
            }
            _ => Self::from_seed(kem, stored),
        }
        .ok_or(Error::BadPrivateKey)
    }

    /// The seed, or an ML-KEM key that came without one.
    pub(crate) fn raw(&self) -> &[u8] {
        &self.private.stored
    }

    pub(crate) fn seed(&self) -> Option<&[u8]> {
        Some(self.raw()).filter(|raw| raw.len() == self.public_key.kem.seed_len)
    }

    /// Reads the `privateKey` field of PKCS#8.
    pub(crate) fn from_field(algorithm: &'static Algorithm, field: &[u8]) -> Result<Self, Error> {
        let raw = match ml_kem::Set::of(algorithm) {
            Some(set) => set.raw_in(field),
            None if *algorithm == algorithm::X25519 => {
                <&OctetStringRef>::from_der(field).ok().map(OctetStringRef::as_bytes)
            }
            None => Some(field),
        };
        Self::from_raw(algorithm, raw.ok_or(Error::BadPrivateKey)?)
    }

    /// The `privateKey` field of PKCS#8.
    pub(crate) fn field(&self) -> Result<Zeroizing<Vec<u8>>, Error> {
        match (ml_kem::Set::of(self.algorithm()), self.seed()) {
            (Some(_), Some(seed)) => Ok([ml_kem::SEED_START, seed].concat().into()),
            (None, Some(seed)) if *self.algorithm() != algorithm::X25519 => {
                Ok(seed.to_vec().into())
            }
            _ => asn1::octet_string(self.raw()),
        }
    }

    fn from_seed(kem: &'static Kem, seed: Zeroizing<Vec<u8>>) -> Option<Self> {
        let expanded = (seed.len() == kem.seed_len).then(|| (kem.expand)(&seed))??;
        Some(Self::new(kem, seed, expanded))
    }

    fn new(kem: &'static Kem, stored: Zeroizing<Vec<u8>>, (expanded, public): Expanded) -> Self {
        let public_key = KemPublicKey { kem, bytes: public.into() };
        Self { public_key, private: Arc::new(Private { stored, expanded }) }
    }
}

impl KemPublicKey {
    /// Reads and checks a bare key, as [`as_bytes`](Self::as_bytes) gives it.
    pub fn from_bytes(algorithm: &'static Algorithm, bytes: &[u8]) -> Result<Self, Error> {
        let kem = Kem::of(algorithm)?;
        if Some(bytes.len()) != algorithm.public_key_len() || !(kem.is_sound)(bytes) {
            return Err(Error::BadPublicKey(algorithm));
        }
        Ok(Self { kem, bytes: bytes.into() })
    }

    /// The bare key, as its standard encodes it.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The key's algorithm.
    pub fn algorithm(&self) -> &'static Algorithm {
        self.kem.algorithm
    }

    /// Makes a fresh secret, and the ciphertext from which the private key recovers it.
    pub fn encapsulate(&self) -> Result<(Ciphertext, SharedSecret), Error> {
        let (ciphertext, secret) = (self.kem.encapsulate)(&self.bytes).ok_or(Error::Failed)?;
        Ok((ciphertext.into(), secret))
    }
}

impl Kem {
    fn of(algorithm: &'static Algorithm) -> Result<&'static Self, Error> {
        let found = KEMS.iter().find(|kem| kem.algorithm == algorithm);
        found.copied().ok_or(Error::Unsupported(algorithm))
    }
}

impl PartialEq for Kem {
    fn eq(&self, other: &Self) -> bool {
        self.algorithm == other.algorithm
    }
}

impl Eq for Kem {}

impl fmt::Debug for KemKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KemKey({})", self.algorithm())
    }
}

impl fmt::Debug for KemPublicKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KemPublicKey({}, {})", self.algorithm(), self.id())
    }
}
