//! The input and output of commands that work in pipes. `-` is the standard one.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use qshield_base::files;
use qshield_crypto::age::OutputFile;
use qshield_crypto::platform::is_plain_file;
use same_file::Handle;

#[derive(Args)]
pub(crate) struct Streams {
    /// The file to write, whole or not at all
    #[arg(short, long, visible_alias = "output", value_name = "FILE", default_value = "-")]
    out: PathBuf,
    /// The file to read
    #[arg(value_name = "FILE", default_value = "-")]
    pub(crate) input: PathBuf,
}

/// Puts the output's name on its errors, which would otherwise read as the input's.
struct Named<'a, W>(W, &'a str);

impl Streams {
    pub(crate) fn standard() -> Self {
        Self { out: "-".into(), input: "-".into() }
    }

    /// Refuses an output that would replace the input or a key, and two readers of one pipe.
    pub(crate) fn check_apart<'a>(
        &'a self,
        keys: impl IntoIterator<Item = &'a PathBuf>,
    ) -> Result<()> {
        let sources: Vec<_> = keys.into_iter().chain([&self.input]).map(PathBuf::as_path).collect();
        check_one_reader(&sources)?;
        let identity = |path: &Path| match is_standard(path) {
            true => if_plain(Handle::stdin()),
            false => plain_file_at(path),
        };
        let out = match self.is_standard_output() {
            true => if_plain(Handle::stdout()),
            false => plain_file_at(&self.out),
        };
        ensure!(
            out.is_none() || sources.into_iter().all(|source| identity(source) != out),
            "the output is a file that this command reads, which would be lost; choose another"
        );
        Ok(())
    }

    pub(crate) fn writes_to_terminal(&self) -> bool {
        self.is_standard_output() && io::stdout().is_terminal()
    }

    /// Under another name it may be a file that the shell is adding to, which mustn't be replaced.
    fn is_standard_output(&self) -> bool {
        is_standard(&self.out)
            || plain_file_at(&self.out)
                .is_some_and(|named| Some(named) == if_plain(Handle::stdout()))
    }

    /// A file appears only if `work` succeeds.
    pub(crate) fn write(&self, work: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        if self.is_standard_output() {
            // Rust's own handle would search every chunk for line ends.
            let output = Handle::stdout()?.as_file().try_clone()?;
            return work(&mut Named(output, "standard output"));
        }
        let name = self.out.display().to_string();
        let unwritable = || format!("can't write {name}");
        let mut file = OutputFile::create(&self.out).with_context(unwritable)?;
        work(&mut Named(&mut file, &name))?;
        file.commit().with_context(unwritable)
    }
}

/// Opening a named pipe would wait for its other end.
fn plain_file_at(path: &Path) -> Option<Handle> {
    path.is_file().then(|| if_plain(Handle::from_path(path)))?
}

/// Two handles are equal if they are the same file.
fn if_plain(handle: io::Result<Handle>) -> Option<Handle> {
    handle.ok().filter(|handle| is_plain_file(handle.as_file()))
}

pub(crate) fn check_one_reader(sources: &[&Path]) -> Result<()> {
    let readers = sources.iter().filter(|path| is_standard(path)).count();
    ensure!(readers < 2, "only one thing can come from standard input; name a file for the other");
    Ok(())
}

pub(crate) fn open(path: &Path) -> Result<File> {
    files::open_or_stdin(path).with_context(|| format!("{}: can't read it", name(path)))
}

/// `advice` is for one past the limit.
pub(crate) fn read_all(path: &Path, limit: u64, advice: &str) -> Result<Vec<u8>> {
    let file = open(path)?;
    let stated = files::stated_size(&file);
    let mut bytes = Vec::new();
    if stated <= limit {
        bytes.try_reserve_exact((stated as usize).max(64 << 10))?;
        file.take(limit + 1)
            .read_to_end(&mut bytes)
            .with_context(|| format!("{}: can't read it", name(path)))?;
    }
    let fits = stated.max(bytes.len() as u64) <= limit;
    ensure!(fits, "{}: larger than {} MiB, the limit; {advice}", name(path), limit >> 20);
    Ok(bytes)
}

pub(crate) fn name(path: &Path) -> String {
    if is_standard(path) { "standard input".to_owned() } else { path.display().to_string() }
}

pub(crate) fn is_standard(path: &Path) -> bool {
    path == Path::new("-")
}

impl<W: Write> Write for Named<'_, W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let named = |error: io::Error| {
            io::Error::new(error.kind(), format!("can't write {}: {error}", self.1))
        };
        self.0.write(bytes).map_err(named)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}
