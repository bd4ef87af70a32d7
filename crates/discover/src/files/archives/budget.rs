//! The limits on what one file may unpack to.

use std::cell::Cell;
use std::io::{self, Read};

/// Real archives stay under 20, counting every level of nesting.
const MAX_RATIO: u64 = 100;
const LEAST_BYTES: u64 = 128 << 20;
/// A zip's index is at its end, so one inside another archive is read into memory.
const MAX_HELD_BYTES: u64 = 192 << 20;

pub(super) const TOO_LARGE: &str =
    "it unpacks to over 128 MiB and 100 times its size, so the rest wasn't read";

pub(in crate::files) struct Budget {
    /// Nothing once it is overspent.
    left: Cell<Option<u64>>,
    held: Cell<u64>,
}

/// Charges what is read through it.
pub(super) struct Metered<'a, R>(pub(super) R, pub(super) &'a Budget);

impl Budget {
    pub(in crate::files) fn for_size(bytes: u64) -> Self {
        let left = bytes.saturating_mul(MAX_RATIO).max(LEAST_BYTES);
        Self { left: Some(left).into(), held: 0.into() }
    }

    pub(super) fn charge(&self, bytes: u64) -> io::Result<()> {
        self.left.update(|left| left?.checked_sub(bytes));
        if self.is_spent() { Err(io::Error::other(TOO_LARGE)) } else { Ok(()) }
    }

    pub(super) fn is_spent(&self) -> bool {
        self.left.get().is_none()
    }

    /// `size` is what the stream is expected to have.
    pub(super) fn with_all_of(
        &self,
        stream: &mut dyn Read,
        size: u64,
        work: impl FnOnce(&[u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let (before, room) = (self.held.get(), MAX_HELD_BYTES - self.held.get());
        let mut bytes = Vec::new();
        if size <= room {
            bytes.reserve_exact(size as usize);
            stream.take(room + 1).read_to_end(&mut bytes)?;
        }
        if size.max(bytes.len() as u64) > room {
            let problem = "a zip inside another archive can be 192 MiB at most; scan it by itself";
            return Err(io::Error::new(io::ErrorKind::FileTooLarge, problem));
        }
        self.held.set(before + bytes.len() as u64);
        let result = work(&bytes);
        self.held.set(before);
        result
    }
}

impl<R: Read> Read for Metered<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.charge(count as u64).map(|()| count)
    }
}
