//! The file operations that differ between systems. qshield's other crates use these too; they are
//! not part of the stable API.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

use std::fs::{File, TryLockError};
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// How long to wait for a folder's lock. The process that has it may be frozen.
pub const LOCK_TIMEOUT: Duration = Duration::from_mins(1);

/// It differs once a file has been replaced or written to.
#[derive(Debug, Eq, PartialEq)]
pub struct Stamp {
    /// How many names the file has.
    pub links: u64,
    version: [u64; 4],
}

/// The lock lasts as long as the file. Gives nothing if another process keeps it past `timeout`.
pub fn lock_folder(folder: &Path, timeout: Duration) -> io::Result<Option<File>> {
    let (lock, start) = (open_folder_lock(folder)?, Instant::now());
    loop {
        match lock.try_lock() {
            Ok(()) => return Ok(Some(lock)),
            Err(TryLockError::Error(error)) => return Err(error),
            Err(_) if start.elapsed() < timeout => std::thread::sleep(Duration::from_millis(5)),
            Err(_) => return Ok(None),
        }
    }
}
