//! Windows, where a private file has an ACL that names only its owner, and inherits nothing.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind, Write};
use std::ops::{Deref, DerefMut};
use std::os::windows::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use tempfile::NamedTempFile;
use windows_permissions::constants::SeObjectType::SE_FILE_OBJECT;
use windows_permissions::constants::{AccessRights, SecurityInformation};
use windows_permissions::utilities::current_process_sid;
use windows_permissions::wrappers::{
    ConvertSecurityDescriptorToStringSecurityDescriptor, GetSecurityInfo, SetSecurityInfo,
};
use windows_permissions::{LocalBox, SecurityDescriptor};

use super::Stamp;

const FILE_SHARE_DELETE: u32 = 4;
/// Without it, a folder can't be opened.
const FILE_FLAG_BACKUP_SEMANTICS: u32 = 0x0200_0000;
/// Windows can't lock a folder itself.
const LOCK_FILE: &str = ".qshield.lock";

/// A file that takes the place of another at its `commit`.
#[derive(Debug)]
pub struct Draft {
    file: NamedTempFile,
    target: PathBuf,
}

/// A file that takes the place of `target` at its `commit`. It is private, unless it `replaces` one.
pub fn create_draft(target: &Path, replaces: bool) -> io::Result<Draft> {
    let target = std::path::absolute(target)?;
    let create = |path: &Path| match replaces {
        true => create_with(path, |file| match acl_of(&File::open(&target)?)? {
            Some(acl) => set_acl(file, &acl),
            None => Ok(()),
        }),
        false => create_private(path),
    };
    let file = tempfile::Builder::new().make_in(target.parent().unwrap_or(&target), create)?;
    Ok(Draft { file, target })
}

/// A new file that only its owner can read.
pub fn create_private(path: &Path) -> io::Result<File> {
    create_with(path, |file| make_private(file, ""))
}

/// A new file, for whoever can read its folder.
pub fn create_public(path: &Path) -> io::Result<File> {
    File::create_new(path)
}

/// With any missing folders above it. One that exists is left as it is.
pub fn create_private_folder(path: &Path) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let missing = Vec::from_iter(path.ancestors().take_while(|folder| !folder.is_dir()));
    missing.into_iter().rev().try_for_each(|folder| {
        fs::create_dir_all(folder)?;
        let mut opened = with_acl_rights().custom_flags(FILE_FLAG_BACKUP_SEMANTICS).open(folder)?;
        // Its files and folders inherit the entry.
        make_private(&mut opened, "OICI").inspect_err(|_| _ = fs::remove_dir(folder))
    })
}

/// The file to lock, for a turn at changing this folder.
pub(super) fn open_folder_lock(folder: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(false).open(folder.join(LOCK_FILE))
}

/// Windows has no call for this. NTFS journals a folder's list of names.
pub fn sync_folder(_: &Path) -> io::Result<()> {
    Ok(())
}

/// Whether it is no folder, pipe, terminal or device.
pub fn is_plain_file(file: &File) -> bool {
    winapi_util::file::typ(file).is_ok_and(|kind| kind.is_disk())
        && file.metadata().is_ok_and(|found| found.is_file())
}

/// Of an open file, now.
pub fn stamp(file: &File) -> io::Result<Stamp> {
    let found = winapi_util::file::information(file)?;
    let written = found.last_write_time().unwrap_or_default();
    let version = [found.volume_serial_number(), found.file_index(), found.file_size(), written];
    Ok(Stamp { links: found.number_of_links(), version })
}

/// The file starts with its folder's ACL. It isn't shared, so nobody can open it before `restrict` has run.
fn create_with(path: &Path, restrict: impl Fn(&mut File) -> io::Result<()>) -> io::Result<File> {
    let mut options = with_acl_rights();
    let mut file = options.write(true).create_new(true).share_mode(FILE_SHARE_DELETE).open(path)?;
    restrict(&mut file).map(|()| file).inspect_err(|_| _ = fs::remove_file(path))
}

fn with_acl_rights() -> OpenOptions {
    let rights = AccessRights::GenericRead | AccessRights::GenericWrite | AccessRights::WriteDac;
    File::options().access_mode(rights.bits()).clone()
}

/// FAT and some network drives take an ACL and don't keep it, so it is read back.
fn make_private(file: &mut File, inheritance: &str) -> io::Result<()> {
    let owner = current_process_sid()?;
    let kept = set_acl(file, &format!("D:P(A;{inheritance};FA;;;{})", *owner));
    let kept = kept.and_then(|()| acl_of(file)).map_err(|error| not_private(&error.to_string()))?;
    let kept: LocalBox<SecurityDescriptor> = kept.ok_or_else(|| not_private("no ACL"))?.parse()?;
    let is_private = kept.dacl().is_some_and(|acl| {
        let mut users =
            (0..acl.len()).map(|index| acl.get_ace(index).and_then(|entry| entry.sid()));
        // The system's own account can read any file in any case.
        users.all(|user| user.is_some_and(|user| *user == *owner || user.to_string() == "S-1-5-18"))
    });
    if is_private { Ok(()) } else { Err(not_private("others are in its ACL")) }
}

fn not_private(why: &str) -> io::Error {
    let problem = format!("this drive can't keep it from other users ({why}); use an NTFS drive");
    io::Error::new(ErrorKind::Unsupported, problem)
}

/// In SDDL. Nothing where everyone has access, as on FAT.
fn acl_of(file: &File) -> io::Result<Option<String>> {
    let part = SecurityInformation::Dacl;
    let descriptor = match GetSecurityInfo(file, SE_FILE_OBJECT, part) {
        // ERROR_INVALID_FUNCTION and ERROR_NOT_SUPPORTED.
        Err(error) if matches!(error.raw_os_error(), Some(1 | 50)) => return Ok(None),
        other => other?,
    };
    let text = ConvertSecurityDescriptorToStringSecurityDescriptor(&descriptor, part)?;
    let text = text.to_string_lossy().into_owned();
    Ok(Some(text).filter(|text| text.starts_with("D:") && !text.contains("NO_ACCESS_CONTROL")))
}

fn set_acl(file: &mut File, sddl: &str) -> io::Result<()> {
    let descriptor: LocalBox<SecurityDescriptor> = sddl.parse()?;
    let inheritance = match sddl.starts_with("D:P") {
        true => SecurityInformation::ProtectedDacl,
        false => SecurityInformation::UnprotectedDacl,
    };
    let parts = SecurityInformation::Dacl | inheritance;
    SetSecurityInfo(file, SE_FILE_OBJECT, parts, None, None, descriptor.dacl(), None)
}

impl Draft {
    /// Puts the file in its place, and waits until the disk has it.
    pub fn commit(self) -> io::Result<()> {
        self.sync_all()?;
        let mut path = self.file.into_temp_path();
        // Unlike the crate's own, this can replace a file that another process is reading.
        fs::rename(&path, self.target).map(|()| path.disable_cleanup(true))
    }
}

impl Deref for Draft {
    type Target = File;

    fn deref(&self) -> &File {
        self.file.as_file()
    }
}

impl DerefMut for Draft {
    fn deref_mut(&mut self) -> &mut File {
        self.file.as_file_mut()
    }
}

impl Write for Draft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.file.as_file_mut().write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
