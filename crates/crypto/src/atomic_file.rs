//! Replacing a file whole or not at all.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::platform::{self, Draft};

/// The draft's name is 8 bytes longer, and would otherwise fail only when all is written.
const MAX_NAME_BYTES: usize = 247;

/// A new file is private. An old one keeps its owner, mode and ACL, and a link is followed.
pub(crate) fn open(path: &Path) -> io::Result<Draft> {
    let is_there = path.symlink_metadata().is_ok();
    let target = if is_there { path.canonicalize()? } else { path.to_owned() };
    if target.file_name().is_some_and(|name| name.len() > MAX_NAME_BYTES) {
        let why = format!("its name is past the limit of {MAX_NAME_BYTES} bytes");
        return Err(io::Error::new(ErrorKind::InvalidFilename, why));
    }
    platform::create_draft(&target, is_there).map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied if is_there => {
            let why = format!(
                "{error}; to replace it, you must own it and be able to write to its folder"
            );
            io::Error::new(error.kind(), why)
        }
        _ => error,
    })
}
