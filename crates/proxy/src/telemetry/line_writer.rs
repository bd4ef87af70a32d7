//! Writing lines so that one that a full disk cuts short doesn't spoil the next.

use std::fs::File;
use std::io::{self, ErrorKind, Seek, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

pub(super) struct LineWriter {
    out: Box<dyn Write + Send>,
    /// The same as `out`, if we opened it, and so know that it appends.
    file: Option<Arc<File>>,
    is_mid_line: bool,
}

impl LineWriter {
    pub(super) fn stderr() -> Self {
        Self { out: Box::new(io::stderr()), file: None, is_mid_line: false }
    }

    /// Without the standard library's buffer, which would hide how much was written.
    pub(super) fn stdout() -> io::Result<Self> {
        let out = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        Ok(Self { out: Box::new(out), file: None, is_mid_line: false })
    }

    pub(super) fn append_to(path: &Path) -> io::Result<Self> {
        let file = Arc::new(File::options().append(true).create(true).mode(0o640).open(path)?);
        // A crash may have left part of a line. A pipe or a device has a length of 0.
        let last = file.metadata()?.len().checked_sub(1).and_then(|offset| {
            let mut byte = [0];
            File::open(path).ok()?.read_exact_at(&mut byte, offset).ok().map(|()| byte)
        });
        let is_mid_line = last.is_some_and(|byte| byte != *b"\n");
        Ok(Self { out: Box::new(file.clone()), file: Some(file), is_mid_line })
    }

    /// `line` ends with a newline.
    pub(super) fn write_line(&mut self, line: &[u8]) -> io::Result<()> {
        if self.is_mid_line {
            self.out.write_all(b"\n")?;
            self.is_mid_line = false;
        }
        let mut written = 0;
        while written < line.len() {
            let error = match self.out.write(&line[written..]) {
                Ok(count @ 1..) => {
                    written += count;
                    continue;
                }
                Ok(0) => ErrorKind::WriteZero.into(),
                Err(error) if error.kind() == ErrorKind::Interrupted => continue,
                Err(error) => error,
            };
            self.is_mid_line = written > 0 && self.take_back(written as u64).is_none();
            return Err(error);
        }
        Ok(())
    }

    /// Removes our last bytes from the file, unless another process has written after them.
    fn take_back(&self, count: u64) -> Option<()> {
        let mut file = self.file.as_deref()?;
        let length = file.metadata().ok()?.len();
        let end = file.stream_position().ok().filter(|end| *end == length)?;
        file.set_len(end.checked_sub(count)?).ok()
    }
}
