//! Reading one file or image layout on disk.

use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use super::walk::Selection;
use crate::files::Files;
use crate::files::contents::Contents;
use crate::files::platform::open_at_once;
use crate::files::reader::{Entry, Reader};
use crate::files::scope::Scope;

/// How a file came to be read.
#[derive(Clone, Copy, Eq, PartialEq)]
pub(in crate::files) enum FileOrigin {
    Named,
    Walked,
    /// By git. Its source and dependencies are skipped.
    Ignored,
}

impl Files<'_> {
    pub(in crate::files) fn read_file(
        &self,
        path: &Path,
        origin: FileOrigin,
        selection: &Selection,
    ) {
        let read = || -> io::Result<_> {
            // Opening a device can have side effects.
            if !path.metadata()?.is_file() {
                return Ok(None);
            }
            let file = open_at_once(path)?;
            let (reader, entry) = self.begin(path, file.metadata()?.len(), origin, selection);
            let entry = Entry { on_disk: Some(&file), ..entry };
            Ok(Some((entry.size, reader.read(entry, &mut BufReader::new(&file))?)))
        };
        match read() {
            Ok(Some((size, contents))) => self.record_file(path, size, origin, contents),
            Ok(None) => {
                self.results().tree.skipped.special += 1;
                if origin == FileOrigin::Named {
                    let reason = "only plain files are read; copy it to one";
                    self.record_unread(path, "pipe, socket or device", reason);
                }
            }
            Err(error) => {
                self.results().tree.skipped.unreadable += 1;
                self.record_unread(path, "unreadable file", &format!("it can't be read: {error}"));
            }
        }
    }

    /// `files` are the plain files under the folder.
    pub(in crate::files) fn read_layout(
        &self,
        folder: &Path,
        files: &[PathBuf],
        origin: FileOrigin,
        selection: &Selection,
    ) {
        let sized = Vec::from_iter(files.iter().filter_map(|path| {
            let size = path.metadata().map_or(0, |about| about.len());
            Some((path.strip_prefix(folder).ok()?.to_owned(), size))
        }));
        let size = sized.iter().map(|(_, size)| size).sum();
        let (reader, entry) = self.begin(folder, size, origin, selection);
        self.record_file(folder, size, origin, reader.read_layout(entry, &sized));
    }

    fn begin<'a>(
        &self,
        name: &'a Path,
        size: u64,
        origin: FileOrigin,
        selection: &Selection,
    ) -> (Reader<'_>, Entry<'a>) {
        let scope = match origin {
            FileOrigin::Ignored => Scope::of_ignored(&self.shown(name)),
            FileOrigin::Named | FileOrigin::Walked => Scope::Own,
        };
        let reader = Reader { reads_all: selection.reads_ignored, ..self.reader(size) };
        (reader, Entry { name, size, scope, depth: 0, is_layer: false, on_disk: None })
    }

    fn record_file(&self, path: &Path, size: u64, origin: FileOrigin, mut contents: Contents) {
        let (shown, is_ignored) = (self.shown(path), origin == FileOrigin::Ignored);
        if is_ignored {
            (contents.counts.read, contents.counts.ignored) = (0, 1);
        }
        let mut results = self.results();
        if let Some(bytes) = &contents.key_bytes {
            results.id.add(&shown, bytes);
        } else if !is_ignored && size > 0 && !contents.is_scan_output {
            results.id.add(&shown, &size.to_be_bytes());
        }
        // An archive's programs use its own libraries, and a program on disk those beside it.
        let programs = contents.programs.extract_if(.., |one| one.path == *"").collect();
        results.waiting.insert(&shown, Contents { programs, ..Contents::default() });
        drop(results);
        contents.judge_programs();
        self.record_at(&shown, contents, Some(&shown));
    }
}
