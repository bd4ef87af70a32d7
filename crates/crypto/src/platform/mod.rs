//! The file operations that differ between systems. qshield's other crates use these too; they are
//! not part of the stable API.

#[cfg(unix)]
mod unix;
#[cfg(windows)]
mod windows;

#[cfg(unix)]
pub use unix::*;
#[cfg(windows)]
pub use windows::*;

/// It differs once a file has been replaced or written to.
#[derive(Debug, Eq, PartialEq)]
pub struct Stamp {
    /// How many names the file has.
    pub links: u64,
    version: [u64; 4],
}
