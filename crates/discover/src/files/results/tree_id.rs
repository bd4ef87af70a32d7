//! Telling one unnamed tree of files from another, wherever each is checked out.

use std::fmt;
use std::path::Path;

use aws_lc_rs::digest::{Context, SHA256};

use crate::files::platform::bytes_of;

/// A sum of hashes, since files are read in no fixed order.
#[derive(Default)]
pub(in crate::files) struct TreeId(u64);

impl TreeId {
    /// `mark` is whatever tells this file from another at the same relative path.
    pub(in crate::files) fn add(&mut self, path: &Path, mark: &[u8]) {
        let mut hash = Context::new(&SHA256);
        [&*bytes_of(path), b"\0", mark].into_iter().for_each(|part| hash.update(part));
        let start = hash.finish().as_ref().first_chunk().copied().unwrap_or_default();
        self.0 = self.0.wrapping_add(u64::from_be_bytes(start));
    }
}

impl fmt::Display for TreeId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}
