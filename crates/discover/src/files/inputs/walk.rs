//! Choosing the files to read, and counting those that can't be.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use ignore::{DirEntry, WalkBuilder, WalkState};
use parking_lot::Mutex;

use super::disk::FileOrigin;
use crate::files::archives::is_layout;
use crate::files::{Files, keyed_hash};

const OWN_IGNORE_FILE: &str = ".qshieldignore";
const BLOCKED: &str =
    "a folder whose ignore file is a pipe or a device isn't read; give --no-ignore";
/// What the kernel shows here isn't stored, and a read of some of it takes it away or never ends.
const KERNEL_FOLDERS: [&str; 3] = ["/proc", "/sys", "/dev"];

#[derive(Default)]
pub struct Selection {
    pub reads_ignored: bool,
    /// As lines of a .gitignore in each folder that was named.
    pub excluded: Vec<String>,
}

impl Files<'_> {
    pub fn read(&self, paths: &[PathBuf], selection: &Selection) -> Result<()> {
        for path in paths {
            path.metadata().with_context(|| format!("can't open {}", path.display()))?;
        }
        let roots = Vec::from_iter(paths.iter().filter_map(|path| path.canonicalize().ok()));
        self.results().roots.extend(paths.iter().map(|path| self.shown(path)));
        for path in paths {
            if path.is_dir() {
                // The walker reads `-` as standard input.
                self.read_folder(&self.working_folder.join(path), &roots, selection)?;
            } else {
                self.read_file(path, FileOrigin::Named, selection);
            }
        }
        Ok(())
    }

    /// The walker doesn't say what it leaves out, so one walk learns what git keeps and another reads.
    fn read_folder(&self, folder: &Path, roots: &[PathBuf], selection: &Selection) -> Result<()> {
        let kept = Mutex::new(HashSet::new());
        if !selection.reads_ignored {
            walk(folder, selection, true, |entry| {
                let Ok(entry) = entry else { return };
                if let Some(error) = entry.error() {
                    let warning = format!("a line of an ignore file is left out: {error}");
                    self.results().inventory.warn(warning);
                }
                let hash = keyed_hash(entry.path());
                kept.lock().insert(hash);
            })?;
        }
        let kept = kept.into_inner();
        let origin_of = |path: &Path| {
            let is_kept = selection.reads_ignored || kept.contains(&keyed_hash(path));
            if is_kept { FileOrigin::Walked } else { FileOrigin::Ignored }
        };
        // An image's blobs are read together, once they are all known.
        let layouts = Mutex::new(BTreeMap::<PathBuf, Vec<PathBuf>>::new());
        let blocked = walk(folder, selection, false, |entry| match entry {
            Ok(entry) => match layout_of(&entry) {
                Some(layout) => layouts.lock().entry(layout).or_default().push(entry.into_path()),
                None => self.visit(&entry, origin_of(entry.path()), roots, selection),
            },
            Err(error) => self.record_error(&error, folder),
        })?;
        for (layout, blobs) in layouts.into_inner() {
            self.read_layout(&layout, &blobs, origin_of(&layout), selection);
        }
        for file in blocked {
            self.results().tree.skipped.unreadable += 1;
            self.warn_of(&file, BLOCKED);
            self.record_unread(file.parent().unwrap_or(folder), "folder", BLOCKED);
        }
        Ok(())
    }

    fn visit(
        &self,
        entry: &DirEntry,
        origin: FileOrigin,
        roots: &[PathBuf],
        selection: &Selection,
    ) {
        let Some(kind) = entry.file_type().filter(|kind| !kind.is_dir()) else { return };
        if !kind.is_symlink() {
            return self.read_file(entry.path(), origin, selection);
        }
        let is_stored =
            |target: &PathBuf| !KERNEL_FOLDERS.iter().any(|one| target.starts_with(one));
        match entry.path().canonicalize().ok().filter(is_stored) {
            Some(target) if target.is_file() => self.read_file(entry.path(), origin, selection),
            target => {
                self.results().tree.skipped.links += 1;
                let is_elsewhere =
                    |one: PathBuf| one.is_dir() && !roots.iter().any(|root| one.starts_with(root));
                if origin != FileOrigin::Ignored && target.is_some_and(is_elsewhere) {
                    let reason = "it leads to a folder outside the scan; name that folder too";
                    self.record_unread(entry.path(), "link", reason);
                }
            }
        }
    }

    fn record_error(&self, error: &ignore::Error, folder: &Path) {
        let Some(cause) = error.io_error() else {
            return self.results().inventory.warn(error.to_string());
        };
        let path = if let ignore::Error::WithPath { path, .. } = error { path } else { folder };
        self.results().tree.skipped.unreadable += 1;
        self.record_unread(path, "folder", &format!("it can't be read: {cause}"));
    }
}

/// The OCI image layout that has this file as `blobs/ALGORITHM/DIGEST`.
fn layout_of(entry: &DirEntry) -> Option<PathBuf> {
    let blobs = entry.path().ancestors().nth(2).filter(|folder| folder.ends_with("blobs"))?;
    let is_blob = entry.depth() >= 3 && entry.file_type()?.is_file();
    blobs.parent().filter(|layout| is_blob && is_layout(layout)).map(Path::to_owned)
}

/// For paths within the folder, which need not exist: whether `--exclude` or its `.qshieldignore` has them.
pub(in crate::files) fn is_left_out(
    folder: &Path,
    selection: &Selection,
) -> Result<impl Fn(&Path) -> bool> {
    let (excluded, file) = (exclusions(folder, &selection.excluded)?, folder.join(OWN_IGNORE_FILE));
    let ignored = (!selection.reads_ignored && file.is_file()).then(|| Gitignore::new(file).0);
    Ok(move |path: &Path| {
        // The matcher panics on a path with a root, which only a forged repository has.
        let mut lists = ignored.iter().chain([&excluded]).filter(|_| !path.has_root());
        lists.any(|list| list.matched_path_or_any_parents(path, false).is_ignore())
    })
}

/// Gives the ignore files whose folders couldn't be entered.
fn walk(
    root: &Path,
    selection: &Selection,
    uses_gitignore: bool,
    visit: impl Fn(Result<DirEntry, ignore::Error>) + Sync,
) -> Result<Vec<PathBuf>> {
    let excluded = exclusions(root, &selection.excluded)?;
    let uses_ignore_files = !selection.reads_ignored;
    let blocked = Arc::new(Mutex::new(Vec::new()));
    let can_enter = {
        let blocked = blocked.clone();
        move |folder: &Path| {
            let special = uses_ignore_files.then(|| special_ignore_file(folder)).flatten();
            special.map(|file| blocked.lock().push(file)).is_none()
        }
    };
    ensure!(can_enter(root), "{}: {BLOCKED}", root.display());
    let is_in_repository = root.ancestors().any(|folder| folder.join(".git").exists());
    let mut walker = WalkBuilder::new(root);
    walker.standard_filters(false).git_ignore(uses_gitignore).git_exclude(uses_gitignore);
    walker.require_git(is_in_repository).parents(uses_ignore_files && is_in_repository);
    if uses_ignore_files {
        walker.add_custom_ignore_filename(OWN_IGNORE_FILE);
    }
    walker.filter_entry(move |entry| {
        let is_folder = entry.file_type().is_some_and(|kind| kind.is_dir());
        entry.file_name() != ".git"
            && !KERNEL_FOLDERS.iter().any(|folder| entry.path() == *folder)
            && !excluded.matched(entry.path(), is_folder).is_ignore()
            && (!is_folder || can_enter(entry.path()))
    });
    walker.build_parallel().run(|| {
        Box::new(|entry| {
            visit(entry);
            WalkState::Continue
        })
    });
    Ok(std::mem::take(&mut blocked.lock()))
}

/// The walker would wait on a pipe, and read a device without end.
fn special_ignore_file(folder: &Path) -> Option<PathBuf> {
    let is_special =
        |file: &PathBuf| file.metadata().is_ok_and(|one| !one.is_file() && !one.is_dir());
    [".gitignore", OWN_IGNORE_FILE].map(|name| folder.join(name)).into_iter().find(is_special)
}

fn exclusions(root: &Path, patterns: &[String]) -> Result<Gitignore> {
    let mut builder = GitignoreBuilder::new(root);
    for pattern in patterns {
        let pattern =
            pattern.strip_prefix('.').filter(|rest| rest.starts_with('/')).unwrap_or(pattern);
        builder.add_line(None, pattern).context("write --exclude as a line of a .gitignore")?;
    }
    Ok(builder.build()?)
}
