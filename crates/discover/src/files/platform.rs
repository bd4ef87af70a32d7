//! Paths as Linux writes them, so that findings, fingerprints and patterns are the same on every system.

use std::path::Path;

#[cfg(unix)]
pub(super) use unix::*;
#[cfg(windows)]
pub(super) use windows::*;

/// For a finding or a warning.
pub(super) fn text_of(path: &Path) -> String {
    String::from_utf8_lossy(&bytes_of(path)).into_owned()
}

#[cfg(unix)]
mod unix {
    use std::borrow::Cow;
    use std::ffi::OsStr;
    use std::fs::File;
    use std::io;
    use std::os::unix::ffi::OsStrExt;
    use std::os::unix::fs::OpenOptionsExt;
    use std::path::{Path, PathBuf};

    /// For a name in an archive or in git.
    pub(in crate::files) fn path_of(name: &[u8]) -> PathBuf {
        OsStr::from_bytes(name).into()
    }

    pub(in crate::files) fn bytes_of(path: &Path) -> Cow<'_, [u8]> {
        path.as_os_str().as_bytes().into()
    }

    /// A pipe that has just taken a file's place would hold up a plain open.
    pub(in crate::files) fn open_at_once(path: &Path) -> io::Result<File> {
        File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path)
    }
}

#[cfg(windows)]
mod windows {
    use std::borrow::Cow;
    use std::fs::File;
    use std::io;
    use std::path::{Path, PathBuf};

    /// As in Cygwin and WSL, a character from here on stands for a byte that a path can't hold as it is.
    const STAND_INS: u32 = 0xf000;

    /// For a name in an archive or in git. There `\` is no separator, and `C:` no drive.
    pub(in crate::files) fn path_of(name: &[u8]) -> PathBuf {
        let stand_in = |byte: &u8| char::from_u32(STAND_INS + u32::from(*byte)).unwrap_or('?');
        let part = |part: &[u8]| {
            let mut text = String::new();
            for chunk in part.utf8_chunks() {
                text += &chunk.valid().replace('\\', "\u{f05c}");
                text.extend(chunk.invalid().iter().map(stand_in));
            }
            if text.get(1..2) == Some(":") {
                text.replace_range(1..2, "\u{f03a}");
            }
            text
        };
        name.split(|byte| *byte == b'/').filter(|part| !part.is_empty()).map(part).collect()
    }

    pub(in crate::files) fn bytes_of(path: &Path) -> Cow<'_, [u8]> {
        let mut bytes = Vec::new();
        for letter in path.to_string_lossy().chars() {
            match letter {
                '\\' => bytes.push(b'/'),
                '\u{f03a}' | '\u{f05c}' | '\u{f080}'..='\u{f0ff}' => bytes.push(letter as u8),
                _ => bytes.extend(letter.encode_utf8(&mut [0; 4]).bytes()),
            }
        }
        bytes.into()
    }

    pub(in crate::files) fn open_at_once(path: &Path) -> io::Result<File> {
        File::open(path)
    }
}
