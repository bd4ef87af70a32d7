use std::fmt;

/// The first 8 bytes of the SHA-256 of a key's SubjectPublicKeyInfo. It prints in hexadecimal.
#[derive(Clone, Copy, Eq, Hash, PartialEq)]
pub struct KeyId(pub(crate) [u8; 8]);

impl fmt::Display for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", u64::from_be_bytes(self.0))
    }
}

impl fmt::Debug for KeyId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "KeyId({self})")
    }
}
