use aws_lc_rs::digest::{Context, SHA256};

/// The SHA-256 of a certificate, or of a list of other fingerprints.
#[derive(Clone, Copy, Debug, Eq, Hash, PartialEq)]
pub struct Fingerprint(pub [u8; 32]);

impl Fingerprint {
    pub fn of(bytes: &[u8]) -> Self {
        Self::of_parts([bytes])
    }

    pub fn of_list(list: impl IntoIterator<Item = Self>) -> Self {
        Self::of_parts(list.into_iter().map(|one| one.0))
    }

    pub(crate) fn of_parts(parts: impl IntoIterator<Item = impl AsRef<[u8]>>) -> Self {
        let mut hash = Context::new(&SHA256);
        parts.into_iter().for_each(|part| hash.update(part.as_ref()));
        let mut bytes = [0; 32];
        bytes.copy_from_slice(hash.finish().as_ref());
        Self(bytes)
    }
}
