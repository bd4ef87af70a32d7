use std::{fmt, io};

use crate::{Algorithm, KeyId};

/// Why an operation failed. No message holds a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes are in none of the encodings of a key, for the reason given.
    #[error("{0}")]
    NotAKey(String),
    /// The private key is unsound, or of a kind that isn't offered.
    #[error(
        "the private key is damaged or of an unsupported kind; use X-Wing, ML-KEM, ML-DSA, SLH-DSA, \
         a composite, X25519, ECDSA (P-256, P-384, P-521), Ed25519, or RSA of 2048 to 8192 bits"
    )]
    BadPrivateKey,
    /// The public key is unsound.
    #[error("the {0} public key is damaged; get it again from its owner")]
    BadPublicKey(&'static Algorithm),
    /// The key is sound, and not for this job.
    #[error("this takes {expected}, and was given {found}")]
    #[non_exhaustive]
    WrongKeyType {
        /// What would do, in words.
        expected: &'static str,
        /// What was given, in words.
        found: String,
    },
    /// The key is encrypted, and no passphrase was given.
    #[error("the key is encrypted; give its passphrase")]
    NeedsPassphrase,
    /// An encrypted key didn't open.
    #[error("the passphrase is wrong (spaces at its ends count), or the key is damaged")]
    WrongPassphrase,
    /// The algorithm can't do what was asked, or its Cargo feature is off.
    #[error("this operation isn't available for {0} keys")]
    Unsupported(&'static Algorithm),
    /// An argument is out of bounds or the request would weaken something, for the reason given.
    #[error("{0}")]
    Refused(String),
    /// A ciphertext or a sealed message didn't open.
    #[error("it doesn't open: the key or the context is wrong, or it was changed or cut short")]
    Undecryptable,
    /// A file is encrypted to none of the keys given.
    #[error("it is encrypted to none of these keys; {0}")]
    NoMatchingKey(String),
    /// A file has this many recipients, and rewrapping would leave it fewer.
    #[error("it has {0} recipients, and some would lose it; give one for each, or allow fewer")]
    FewerRecipients(usize),
    /// An encrypted file or a keyring isn't what it should be, for the reason given.
    #[error("{0}")]
    Damaged(String),
    /// An encrypted file ends early, or is damaged at its end.
    #[error("it is cut short, or damaged at its end; copy it again")]
    Truncated,
    /// The keyring has no key with this id.
    #[error(
        "it is from a keyring's key {0}, which isn't here; get that key, or a newer copy of the ring"
    )]
    UnknownKey(KeyId),
    /// The keyring's key with this id is retired.
    #[error("key {0} is retired; reinstate it to use it again")]
    RetiredKey(KeyId),
    /// A signature isn't accepted.
    #[error(transparent)]
    Signature(#[from] SignatureError),
    /// A token isn't accepted.
    #[cfg(feature = "jwt")]
    #[error(transparent)]
    Token(#[from] TokenError),
    /// Reading or writing failed.
    #[error(transparent)]
    Io(io::Error),
    /// The cryptographic library reported a failure.
    #[error("the cryptographic library failed")]
    Failed,
}

/// An error of ours that has passed through a reader comes back as itself.
impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        error.downcast().unwrap_or_else(Self::Io)
    }
}

/// Why a signature isn't accepted.
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum SignatureError {
    /// The key didn't sign this message.
    #[error("the signature doesn't verify")]
    Invalid,
    /// This half of a composite is wrong or missing while the other holds, as it would be if
    /// someone had broken the other's algorithm.
    #[error("the composite signature's {0} half is wrong or missing, though the other verifies")]
    BadHalf(Half),
    /// The algorithm is only recognised, or takes no context.
    #[error("{0} is an unsupported algorithm")]
    Unsupported(&'static Algorithm),
}

/// One of the two parts of a composite signature.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Half {
    /// ML-DSA.
    PostQuantum,
    /// ECDSA or Ed25519.
    Classical,
}

impl fmt::Display for Half {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::PostQuantum => "post-quantum",
            Self::Classical => "classical",
        })
    }
}

/// Why a token isn't accepted. No message quotes the token.
#[cfg(feature = "jwt")]
#[derive(Clone, Copy, Debug, Eq, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TokenError {
    /// It isn't a JWT that can be checked, for the reason given.
    #[error("the token is malformed: {0}")]
    Malformed(&'static str),
    /// Its header names an algorithm that isn't the key's.
    #[error("the token's algorithm isn't that of its key")]
    WrongAlgorithm,
    /// It names a key that isn't in the set, and none that is there signed it.
    #[error("none of these keys signed the token; if the issuer has rotated, get its keys again")]
    UnknownKey,
    /// It was changed, or another key signed it.
    #[error("the token's signature doesn't verify")]
    BadSignature,
    /// Its time has passed.
    #[error("the token has expired; get a new one")]
    Expired,
    /// Its `nbf` is still to come.
    #[error("the token isn't valid yet; check both clocks")]
    NotYetValid,
    /// Its `iss` is another, or missing.
    #[error("the token is from another issuer")]
    WrongIssuer,
    /// Its `aud` is another, or missing.
    #[error("the token is for another audience")]
    WrongAudience,
}
