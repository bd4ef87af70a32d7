use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use crate::Error;
use crate::platform::Draft;

/// A file that appears whole at [`commit`](Self::commit), or not at all.
///
/// On Linux's local file systems it has no name until then, so even `kill -9` leaves no part of it.
/// Elsewhere a killed process leaves a file whose name starts with a dot. A new file can be read only by its
/// owner. One that is replaced keeps its owner and permissions, and a link to it stays a link. A
/// device or a named pipe is written to directly.
#[derive(Debug)]
pub struct OutputFile(Target);

#[derive(Debug)]
enum Target {
    Draft(Draft),
    Device(File),
}

impl OutputFile {
    /// Starts a file at `path`. What is there now stays until the commit.
    ///
    /// A file that holds a private key or a keyring is [refused](Error::Refused).
    pub fn create(path: impl AsRef<Path>) -> Result<Self, Error> {
        let path = path.as_ref();
        crate::check_holds_no_key(path)?;
        Ok(Self(match fs::metadata(path).is_ok_and(|found| !found.is_file()) {
            true => Target::Device(File::options().write(true).open(path)?),
            false => Target::Draft(crate::atomic_file::open(path)?),
        }))
    }

    /// Puts the file in its place, and waits until the disk has it.
    pub fn commit(self) -> Result<(), Error> {
        match self.0 {
            Target::Draft(draft) => Ok(draft.commit()?),
            Target::Device(_) => Ok(()),
        }
    }
}

impl Write for OutputFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            Target::Draft(draft) => draft.write(bytes),
            Target::Device(device) => device.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
