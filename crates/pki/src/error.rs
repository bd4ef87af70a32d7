use std::fmt::Display;
use std::path::Path;

use qshield_base::files::FileError;

/// A failure to read or make a certificate or key. It never quotes a key.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{0}")]
    Key(#[from] qshield_crypto::Error),
    /// From a PKCS#11 module, or about its URI.
    #[error("{0}")]
    Token(String),
    #[error("can't encode the certificate: {0}")]
    Encoding(String),
    #[error(
        "found no system root certificates; install your system's CA bundle, or name a CA file"
    )]
    NoSystemRoots,
}

impl Error {
    pub(crate) fn file(path: &Path, problem: impl Display) -> Self {
        FileError::new(path, problem).into()
    }
}

impl From<x509_cert::der::Error> for Error {
    fn from(error: x509_cert::der::Error) -> Self {
        Self::Encoding(error.to_string())
    }
}

impl From<x509_cert::builder::Error> for Error {
    fn from(error: x509_cert::builder::Error) -> Self {
        Self::Encoding(error.to_string())
    }
}
