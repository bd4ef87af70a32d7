//! The library's errors as the exceptions of `qshield.errors`.

use pyo3::{PyErr, import_exception};
use qshield_crypto::Error;
use qshield_crypto::jwt::TokenError;

import_exception!(qshield.errors, QshieldError);
import_exception!(qshield.errors, CertificateError);
import_exception!(qshield.errors, DamagedData);
import_exception!(qshield.errors, DecryptionError);
import_exception!(qshield.errors, ExpiredToken);
import_exception!(qshield.errors, InvalidKey);
import_exception!(qshield.errors, InvalidSignature);
import_exception!(qshield.errors, InvalidToken);
import_exception!(qshield.errors, NoMatchingKey);
import_exception!(qshield.errors, PassphraseError);
import_exception!(qshield.errors, Refused);
import_exception!(qshield.errors, UnsupportedAlgorithm);
import_exception!(qshield.errors, WrongKeyType);

pub(crate) fn raise(error: Error) -> PyErr {
    let text = error.to_string();
    match error {
        Error::NotAKey(_) | Error::BadPrivateKey | Error::BadPublicKey(_) => {
            InvalidKey::new_err(text)
        }
        Error::WrongKeyType { .. } => WrongKeyType::new_err(text),
        Error::NeedsPassphrase | Error::WrongPassphrase => PassphraseError::new_err(text),
        Error::Unsupported(_) => UnsupportedAlgorithm::new_err(text),
        Error::Refused(_) | Error::FewerRecipients(_) => Refused::new_err(text),
        Error::Undecryptable => DecryptionError::new_err(text),
        Error::NoMatchingKey(_) | Error::UnknownKey(_) | Error::RetiredKey(_) => {
            NoMatchingKey::new_err(text)
        }
        Error::Damaged(_) | Error::Truncated => DamagedData::new_err(text),
        Error::Signature(_) => InvalidSignature::new_err(text),
        Error::Token(TokenError::Expired) => ExpiredToken::new_err(text),
        Error::Token(_) => InvalidToken::new_err(text),
        // An exception from a caller's stream comes back as itself.
        Error::Io(error) => error.into(),
        _ => QshieldError::new_err(text),
    }
}

/// A ring's errors on verifying are all this one, so that one `except` is enough.
pub(crate) fn raise_unverified(error: Error) -> PyErr {
    match error {
        Error::WrongKeyType { .. } => raise(error),
        _ => InvalidSignature::new_err(error.to_string()),
    }
}
