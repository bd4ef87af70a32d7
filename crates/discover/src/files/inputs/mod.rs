//! Where files come from: a disk, git, a cluster or a PKCS#11 token.

pub(super) mod cluster;
pub(super) mod disk;
pub(super) mod history;
pub(super) mod pkcs11;
pub(super) mod walk;
