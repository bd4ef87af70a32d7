//! Crypto libraries that a package manager knows of.

pub(super) mod installed;
pub(super) mod lock_files;
