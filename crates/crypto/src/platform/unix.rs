//! Linux and macOS, where a private file has mode 0600.

use std::fs::{DirBuilder, File, Permissions};
use std::io;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt as _, PermissionsExt};
use std::path::Path;

pub use atomic_write_file::AtomicWriteFile as Draft;
use atomic_write_file::unix::OpenOptionsExt as _;

use super::Stamp;

/// A file that takes the place of `target` at its `commit`. It is private, unless it `replaces` one.
pub fn create_draft(target: &Path, replaces: bool) -> io::Result<Draft> {
    let draft = Draft::options().read(true).mode(0o600).preserve_owner(true).open(target)?;
    copy_acl(replaces.then_some(target), draft.as_file())?;
    Ok(draft)
}

/// A new file that only its owner can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    create(path, 0o600, |file| copy_acl(None, file))
}

/// A new file that anyone can read, whatever the umask.
pub fn create_public(path: &Path) -> io::Result<File> {
    create(path, 0o644, |_| Ok(()))
}

fn create(path: &Path, mode: u32, then: fn(&File) -> io::Result<()>) -> io::Result<File> {
    let file = File::options().write(true).create_new(true).mode(mode).open(path)?;
    let restricted = file.set_permissions(Permissions::from_mode(mode)).and_then(|()| then(&file));
    restricted.map(|()| file).inspect_err(|_| _ = std::fs::remove_file(path))
}

/// With any missing folders above it. One that exists is left as it is.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// The file to lock, for a turn at changing this folder.
pub(super) fn open_folder_lock(folder: &Path) -> io::Result<File> {
    File::open(folder)
}

/// Waits until the disk has the folder's list of names.
pub fn sync_folder(folder: &Path) -> io::Result<()> {
    File::open(folder)?.sync_all()
}

/// Whether it is no folder, pipe, terminal or device.
pub fn is_plain_file(file: &File) -> bool {
    file.metadata().is_ok_and(|found| found.is_file())
}

/// Of an open file, now.
pub fn stamp(file: &File) -> io::Result<Stamp> {
    let found = file.metadata()?;
    let changed = [found.ctime(), found.ctime_nsec()].map(i64::cast_unsigned);
    Ok(Stamp { links: found.nlink(), version: [found.ino(), found.len(), changed[0], changed[1]] })
}

/// With an ACL, the mode's group bits are its mask. Copied alone, they would let the whole group in.
/// By the same rule, mode 0600 turns off whatever a new file inherits.
#[cfg(target_os = "linux")]
fn copy_acl(from: Option<&Path>, to: &File) -> io::Result<()> {
    use rustix::fs::{XattrFlags, fremovexattr, fsetxattr, getxattr};
    use rustix::io::Errno;

    const NAME: &str = "system.posix_acl_access";
    let Some(from) = from else { return Ok(()) };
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

/// Here an ACL overrides the mode, so a new file must lose the one that it inherits from its folder.
#[cfg(target_os = "macos")]
fn copy_acl(from: Option<&Path>, to: &File) -> io::Result<()> {
    use std::os::unix::ffi::OsStrExt;

    let to = rustix::fs::getpath(to)?;
    let to = Path::new(std::ffi::OsStr::from_bytes(to.as_bytes()));
    let wanted = from.map(|from| exacl::getfacl(from, None)).transpose()?.unwrap_or_default();
    if exacl::getfacl(to, None)? == wanted { Ok(()) } else { exacl::setfacl(&[to], &wanted, None) }
}

/// The BSDs' ACLs are off by default.
#[cfg(not(any(target_os = "linux", target_os = "macos")))]
fn copy_acl(_: Option<&Path>, _: &File) -> io::Result<()> {
    Ok(())
}
