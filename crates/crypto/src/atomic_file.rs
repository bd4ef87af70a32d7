//! Replacing a file whole or not at all.

use std::io::{self, ErrorKind};
use std::os::unix::fs::OpenOptionsExt as _;
use std::path::Path;

use atomic_write_file::AtomicWriteFile;
use atomic_write_file::unix::OpenOptionsExt as _;

/// The draft's name is 8 bytes longer, and would otherwise fail only when all is written.
const MAX_NAME_BYTES: usize = 247;

/// A new file is private. An old one keeps its owner, mode and ACL, and a link is followed.
pub(crate) fn open(path: &Path) -> io::Result<AtomicWriteFile> {
    let is_there = path.symlink_metadata().is_ok();
    let target = if is_there { path.canonicalize()? } else { path.to_owned() };
    if target.file_name().is_some_and(|name| name.len() > MAX_NAME_BYTES) {
        let why = format!("its name is past the limit of {MAX_NAME_BYTES} bytes");
        return Err(io::Error::new(ErrorKind::InvalidFilename, why));
    }
    let opened =
        AtomicWriteFile::options().read(true).mode(0o600).preserve_owner(true).open(&target);
    let draft = opened.map_err(|error| match error.kind() {
        ErrorKind::PermissionDenied if is_there => {
            let why = format!(
                "{error}; to replace it, you must own it and be able to write to its folder"
            );
            io::Error::new(error.kind(), why)
        }
        _ => error,
    })?;
    #[cfg(target_os = "linux")]
    if is_there {
        copy_acl(&target, draft.as_file())?;
    }
    Ok(draft)
}

/// With an ACL, the mode's group bits are its mask. Copied alone, they would let the whole group in.
#[cfg(target_os = "linux")]
fn copy_acl(from: &Path, to: &std::fs::File) -> io::Result<()> {
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
    use rustix::io::Errno;

    const NAME: &str = "system.posix_acl_access";
    let mut acl = vec![0; 64 << 10];
    let copied = match getxattr(from, NAME, &mut acl[..]) {
        Ok(length) => return Ok(fsetxattr(to, NAME, &acl[..length], XattrFlags::empty())?),
        // The new file may have inherited one from its folder.
        Err(Errno::NODATA) => fremovexattr(to, NAME),
        Err(error) => Err(error),
    };
    match copied {
        Err(Errno::NODATA | Errno::NOTSUP) => Ok(()),
        other => Ok(other?),
    }
}
