//! Replacing a file whole or not at all.

use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

/// The draft's name is 8 bytes longer, and would otherwise fail only when all is written.
const MAX_NAME_BYTES: usize = 247;

/// A new file is private. An old one keeps its owner and permissions, and a link is followed.
pub(crate) fn open(path: &Path) -> io::Result<AtomicWriteFile> {
    let is_there = path.symlink_metadata().is_ok();
    let target = if is_there { path.canonicalize()? } else { path.to_owned() };
    if target.file_name().is_some_and(|name| name.len() > MAX_NAME_BYTES) {
        let why = format!("its name is past the limit of {MAX_NAME_BYTES} bytes");
        return Err(io::Error::new(ErrorKind::InvalidFilename, why));
    }
    let opened =
        AtomicWriteFile::options().read(true).mode(0o600).preserve_owner(true).open(target);
    opened.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied if is_there => {
            let why =
                format!("{error}; replacing it takes its owner, with leave to write in its folder");
            io::Error::new(error.kind(), why)
        }
        _ => error,
    })
}
