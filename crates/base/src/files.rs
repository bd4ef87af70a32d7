//! Reading and writing files so that a crash or a second process does no harm.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Write};
use std::path::Path;

use qshield_crypto::platform::{self, create_private, create_public};
use tempfile::{NamedTempFile, PersistError};
use zeroize::Zeroizing;

use crate::text::decode;

/// Makes a new file, which is private or public.
type Create = fn(&Path) -> io::Result<File>;

/// What is wrong with a file, after its path.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct FileError(pub(crate) String);

impl FileError {
    pub fn new(path: &Path, problem: impl Display) -> Self {
        Self(format!("{}: {problem}", path.display()))
    }
}

/// Reads UTF-8, or UTF-16 with a byte order mark. `limit` is in bytes, and a whole number of MiB.
pub fn read_text(path: &Path, limit: u64) -> Result<Zeroizing<String>, FileError> {
    text_of(File::open(path), path, limit)
}

/// The same, where `-` is standard input.
pub fn read_text_or_stdin(path: &Path, limit: u64) -> Result<Zeroizing<String>, FileError> {
    text_of(open_or_stdin(path), path, limit)
}

/// `-` is standard input.
pub fn open_or_stdin(path: &Path) -> io::Result<File> {
    if path == "-" { same_file::Handle::stdin()?.as_file().try_clone() } else { File::open(path) }
}

/// A pipe or a terminal shows its size only as it is read, and has 0 here.
pub fn stated_size(file: &File) -> u64 {
    file.metadata().map_or(0, |found| found.len())
}

fn text_of(
    file: io::Result<File>,
    path: &Path,
    limit: u64,
) -> Result<Zeroizing<String>, FileError> {
    let text = decode(&read_at_most(file, path, limit)?).map(|text| text.into_owned().into());
    text.ok_or_else(|| FileError::new(path, "can't read it as text; save it as UTF-8"))
}

/// Refuses an empty file, and one past `limit`, which is in whole MiB.
pub fn read(path: &Path, limit: u64) -> Result<Zeroizing<Vec<u8>>, FileError> {
    let bytes = read_at_most(File::open(path), path, limit)?;
    if bytes.is_empty() {
        return Err(FileError::new(path, "the file is empty"));
    }
    Ok(bytes)
}

fn read_at_most(
    file: io::Result<File>,
    path: &Path,
    limit: u64,
) -> Result<Zeroizing<Vec<u8>>, FileError> {
    let mut bytes = Zeroizing::new(Vec::with_capacity(64 << 10));
    let size = file.and_then(|file| match stated_size(&file) {
        size if size > limit => Ok(size),
        _ => Ok(file.take(limit + 1).read_to_end(&mut bytes)? as u64),
    });
    if size.map_err(|error| unreadable(path, &error))? > limit {
        let problem = format!(
            "larger than {} MiB, the limit for such a file; check that it is the right one",
            limit >> 20
        );
        return Err(FileError::new(path, problem));
    }
    Ok(bytes)
}

pub fn unreadable(path: &Path, error: &io::Error) -> FileError {
    FileError::new(path, format_args!("can't read it: {error}"))
}

/// Waits for the folder's lock, which lasts as long as what this gives.
pub fn lock(folder: &Path) -> Result<File, FileError> {
    platform::lock_folder(folder, platform::LOCK_TIMEOUT)
        .map_err(|error| FileError::new(folder, format_args!("can't open and lock it: {error}")))?
        .ok_or_else(|| {
            FileError::new(folder, "another process keeps it locked; end that, or try later")
        })
}

pub fn make_folder(folder: &Path) -> Result<(), FileError> {
    platform::create_private_folder(folder).map_err(|error| {
        FileError::new(folder, format_args!("can't make this folder: {error}; choose another"))
    })
}

pub fn make_and_lock(folder: &Path) -> Result<File, FileError> {
    make_folder(folder)?;
    lock(folder)
}

/// Says whether the folder has a `format` file, and fails if that is from a newer version.
pub fn check_format(folder: &Path, version: u32) -> Result<bool, FileError> {
    let path = folder.join("format");
    match fs::read_to_string(&path) {
        Ok(found) if found.trim() == version.to_string() => Ok(true),
        Ok(found) if found.trim().parse().is_ok_and(|found: u32| found > version) => {
            Err(FileError::new(&path, "a newer qshield made this folder; upgrade, or use another"))
        }
        Ok(_) => Err(FileError::new(
            &path,
            format!(
                "it is damaged; restore it, or if the folder is otherwise whole, write {version} in it"
            ),
        )),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(false),
        Err(error) => Err(unreadable(&path, &error)),
    }
}

pub fn mark_format(folder: &Path, version: u32) -> Result<(), FileError> {
    if check_format(folder, version)? {
        return Ok(());
    }
    write_public(&folder.join("format"), &format!("{version}\n"))
}

/// Removes a file if it is there, and syncs its folder.
pub fn remove(path: &Path) -> Result<(), FileError> {
    match fs::remove_file(path).and_then(|()| platform::sync_folder(folder_of(path))) {
        Err(error) if error.kind() != ErrorKind::NotFound => {
            Err(FileError::new(path, format_args!("can't remove it: {error}")))
        }
        _ => Ok(()),
    }
}

pub fn folder_of(path: &Path) -> &Path {
    path.parent().filter(|folder| *folder != Path::new("")).unwrap_or(Path::new("."))
}

/// Writes a file that only its owner can read: whole or not at all, and never over another.
pub fn write_secret(path: &Path, contents: &(impl AsRef<[u8]> + ?Sized)) -> Result<(), FileError> {
    write(path, contents, create_private, |file| file.persist_noclobber(path))
}

/// Replaces a file that only its owner can read, whole or not at all.
pub fn replace_secret(
    path: &Path,
    contents: &(impl AsRef<[u8]> + ?Sized),
) -> Result<(), FileError> {
    write(path, contents, create_private, |file| file.persist(path))
}

/// Writes a world-readable file, whole or not at all, and never over another.
pub fn write_new(path: &Path, text: &str) -> Result<(), FileError> {
    write(path, text, create_public, |file| file.persist_noclobber(path))
}

/// Writes or replaces a world-readable file, whole or not at all.
pub fn write_public(path: &Path, text: &str) -> Result<(), FileError> {
    write(path, text, create_public, |file| file.persist(path))
}

/// A new secret and a public file that goes with it, on the disk but not yet under their names. So a
/// full disk leaves neither.
pub struct StagedPair<'a> {
    secret: (&'a Path, NamedTempFile),
    public: (&'a Path, NamedTempFile),
}

impl<'a> StagedPair<'a> {
    pub fn new(secret: (&'a Path, &str), public: (&'a Path, &str)) -> Result<Self, FileError> {
        let public = (public.0, stage(public.0, public.1.as_bytes(), create_public)?);
        Ok(Self {
            secret: (secret.0, stage(secret.0, secret.1.as_bytes(), create_private)?),
            public,
        })
    }

    /// As [`write_secret`] and then [`write_public`]. The secret stays only if both succeed.
    pub fn commit(self) -> Result<(), FileError> {
        let Self { secret: (secret_path, secret), public: (public_path, public) } = self;
        secret.persist_noclobber(secret_path).map_err(|why| unwritable(secret_path, &why.error))?;
        public.persist(public_path).map_err(|why| {
            let _ = fs::remove_file(secret_path);
            unwritable(public_path, &why.error)
        })?;
        [secret_path, public_path].into_iter().try_for_each(sync_folder_of)
    }
}

fn write(
    path: &Path,
    contents: impl AsRef<[u8]>,
    create: Create,
    persist: impl FnOnce(NamedTempFile) -> Result<File, PersistError>,
) -> Result<(), FileError> {
    persist(stage(path, contents.as_ref(), create)?).map_err(|why| unwritable(path, &why.error))?;
    sync_folder_of(path)
}

fn stage(path: &Path, contents: &[u8], create: Create) -> Result<NamedTempFile, FileError> {
    let staged = tempfile::Builder::new().make_in(folder_of(path), create).and_then(|mut file| {
        file.as_file_mut().write_all(contents)?;

        file.as_file().sync_all().map(|()| file)
    });
    staged.map_err(|error| unwritable(path, &error))
}

fn sync_folder_of(path: &Path) -> Result<(), FileError> {
    platform::sync_folder(folder_of(path)).map_err(|error| unwritable(path, &error))
}

fn unwritable(path: &Path, error: &io::Error) -> FileError {
    FileError::new(path, format_args!("can't write it: {error}"))
}
