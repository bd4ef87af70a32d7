use std::fs::File;
use std::path::{Path, PathBuf};
use std::thread;

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use indicatif::{ProgressBar, ProgressStyle};
use parking_lot::Mutex;
use qshield_base::text::printable;
use qshield_crypto::Error;
use qshield_crypto::age::{self, Rewrapped};
use serde_json::json;
use walkdir::{DirEntry, WalkDir};

use super::encrypt::{Identities, Recipients};
use crate::support::output::Output;
use crate::support::streams::{self, Streams};

/// Each file waits for the disk several times, so more workers than cores still help.
const WORKERS: usize = 8;

#[derive(Args)]
pub(crate) struct Rewrap {
    #[command(flatten)]
    identities: Identities,
    #[command(flatten)]
    recipients: Recipients,
    /// Count the files that would move, and change nothing
    #[arg(long, requires = "paths")]
    dry_run: bool,
    /// Rewrap a file even if it would end with fewer recipients than it has
    #[arg(long)]
    allow_fewer: bool,
    /// Files and folders [default: standard input to standard output]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    output: Output,
}

#[derive(Default)]
struct Counts {
    moved: u64,
    already_safe: u64,
    not_age: u64,
    links: u64,
    failed: u64,
}

impl Rewrap {
    pub(crate) fn execute(self) -> Result<()> {
        let (is_filter, streams) =
            (self.paths.iter().all(|path| streams::is_standard(path)), Streams::standard());
        if is_filter {
            streams.check_apart(self.identities.files().chain(&self.recipients.recipient))?;
            ensure!(
                !self.dry_run && !streams.writes_to_terminal(),
                "name the files or folders to rewrap"
            );
        }
        let (keys, recipients) =
            (self.identities.load()?, self.recipients.load(&self.identities.unlock)?);
        let rewrap = age::Rewrap::new(&keys, &recipients).allow_fewer_recipients(self.allow_fewer);
        if is_filter {
            let input = streams::open(&streams.input)?;
            return streams
                .write(|output| explained(rewrap.stream(input, output)).context("standard input"));
        } else if !keys.iter().any(|key| recipients.contains(key.public_key())) {
            eprintln!(
                "warning: no key given with `-i` opens the new files, so nothing shows that anyone has one"
            );
        }
        self.report(&self.visit_all(&rewrap)?)
    }

    fn visit_all(&self, rewrap: &age::Rewrap<'_>) -> Result<Counts> {
        let style = ProgressStyle::with_template("{wide_bar} {pos}/{len} files, {eta} left")?;
        let progress = ProgressBar::no_length().with_style(style);
        if !progress.is_hidden() {
            progress.set_length(self.files().count() as u64);
        }
        let (files, counts) = (Mutex::new(self.files()), Mutex::new(Counts::default()));
        let next = || files.lock().next();
        let work = || {
            while let Some(file) = next() {
                let outcome = file.map_err(Into::into).and_then(|file| self.visit(&file, rewrap));
                if let Err(error) = &outcome {
                    progress.suspend(|| eprintln!("error: {}", printable(&format!("{error:#}"))));
                }
                counts.lock().count(&outcome);
                progress.inc(1);
            }
        };
        thread::scope(|scope| (0..WORKERS).for_each(|_| drop(scope.spawn(work))));
        progress.finish_and_clear();
        Ok(counts.into_inner())
    }

    /// Sorting reads each folder before any of its files is replaced.
    fn files(&self) -> impl Iterator<Item = walkdir::Result<DirEntry>> {
        let all = self.paths.iter().flat_map(|path| WalkDir::new(path).sort_by_file_name());
        all.filter(|found| !found.as_ref().is_ok_and(is_folder))
    }

    /// Gives nothing for a link, which could lead out of the tree. One that was named is followed.
    fn visit(&self, entry: &DirEntry, rewrap: &age::Rewrap<'_>) -> Result<Option<Rewrapped>> {
        let path = entry.path();
        let outcome = if entry.depth() > 0 && entry.path_is_symlink() {
            return self.check_link(path, rewrap).map(|()| None);
        } else if !path.is_file() {
            Ok(Rewrapped::NotAge)
        } else if self.dry_run {
            File::open(path).map_err(Error::from).and_then(|file| rewrap.preview(file))
        } else {
            rewrap.file(path)
        };
        explained(outcome).map(Some).with_context(|| path.display().to_string())
    }

    /// Fails if a link leads out of the named paths to a file that still needs rewrapping.
    fn check_link(&self, link: &Path, rewrap: &age::Rewrap<'_>) -> Result<()> {
        let Ok(target) = link.canonicalize() else { return Ok(()) };
        if self
            .paths
            .iter()
            .any(|path| path.canonicalize().is_ok_and(|named| target.starts_with(named)))
        {
            return Ok(());
        }
        let needs_rewrapping = |entry: &DirEntry| {
            entry.file_type().is_file()
                && File::open(entry.path()).is_ok_and(|file| {
                    !matches!(rewrap.preview(file), Ok(Rewrapped::AlreadySafe | Rewrapped::NotAge))
                })
        };
        match WalkDir::new(&target)
            .same_file_system(true)
            .into_iter()
            .flatten()
            .find(needs_rewrapping)
        {
            Some(entry) => bail!(
                "{}: links aren't followed, and {} isn't under the new keys; name {} too",
                link.display(),
                entry.path().display(),
                target.display()
            ),
            None => Ok(()),
        }
    }

    fn report(&self, counts: &Counts) -> Result<()> {
        self.output.print_fields(json!({
            "dry_run": self.dry_run,
            "rewrapped": counts.moved,
            "already_safe": counts.already_safe,
            "not_age": counts.not_age,
            "links_not_followed": counts.links,
            "failed": counts.failed,
        }))?;
        ensure!(
            counts.failed == 0,
            "{} failed, and stay as they were; fix the causes above, and run this again",
            counts.failed
        );
        Ok(())
    }
}

fn is_folder(entry: &DirEntry) -> bool {
    entry.file_type().is_dir() || (entry.depth() == 0 && entry.path().is_dir())
}

fn explained<T>(outcome: Result<T, Error>) -> Result<T> {
    match outcome {
        Err(error @ Error::FewerRecipients(_)) => bail!("{error} with `--allow-fewer`"),
        Err(error @ Error::NoMatchingKey(_)) => {
            bail!(
                "{error}; add a key that opens it with `-i`, even if that is one of the `-r` keys"
            )
        }
        other => Ok(other?),
    }
}

impl Counts {
    fn count(&mut self, outcome: &Result<Option<Rewrapped>>) {
        *match outcome {
            Ok(Some(Rewrapped::Moved)) => &mut self.moved,
            Ok(Some(Rewrapped::AlreadySafe)) => &mut self.already_safe,
            Ok(Some(_)) => &mut self.not_age,
            Ok(None) => &mut self.links,
            Err(_) => &mut self.failed,
        } += 1;
    }
}
