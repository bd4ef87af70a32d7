//! Noticing that the files behind the settings have changed.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// The files that were read, each as it stood just before.
///
/// Paths are looked up afresh each time, so a swap of any symlink on the way shows, however often
/// it is repeated. A watch on the inode would be left behind by the first.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Watched(BTreeMap<PathBuf, Option<Stamp>>);

#[derive(Clone, Debug, PartialEq)]
struct Stamp {
    file: (u64, u64),
    length: u64,
    changed: (i64, i64),
}

impl Watched {
    /// Call this before reading the file.
    pub(crate) fn add(&mut self, path: &Path) {
        self.0.entry(path.to_owned()).or_insert_with(|| stamp(path));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Lets two processes tell whether they read the same versions of the same files.
    pub(crate) fn digest(&self) -> String {
        let line = |(path, stamp): (&PathBuf, &Option<Stamp>)| {
            let stamp = stamp.as_ref().map(|one| (one.file, one.length, one.changed));
            format!("{} {stamp:?}\n", path.display())
        };
        qshield_fleet::sha256(String::from_iter(self.0.iter().map(line)))
    }

    /// The same files as they stand now.
    pub(crate) fn again(&self) -> Self {
        Self(self.0.keys().map(|path| (path.clone(), stamp(path))).collect())
    }
}

fn stamp(path: &Path) -> Option<Stamp> {
    let metadata = path.metadata().ok()?;
    Some(Stamp {
        file: (metadata.dev(), metadata.ino()),
        length: metadata.len(),
        changed: (metadata.ctime(), metadata.ctime_nsec()),
    })
}
