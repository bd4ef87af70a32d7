//! Private keys, wherever they are kept: in a file, under a passphrase, or on a PKCS#11 token.

pub(crate) mod file;
pub(crate) mod passphrase;
pub(crate) mod pkcs11;
pub(crate) mod signer;
pub(crate) mod storage;
