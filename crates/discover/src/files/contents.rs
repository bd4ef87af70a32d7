//! What was found in a file, or in all the files of an archive.

use std::collections::HashSet;
use std::path::{Path, PathBuf};

use qshield_findings::{FileFinding, Kind, TreeSummary};

use super::Lines;
use super::detection::{Detection, Detections};
use super::programs::{self, Program};
use super::results::suppression::Suppressions;

/// Of findings, and again of programs and of hard links.
pub(super) const MAX_IN_AN_ARCHIVE: usize = 50_000;

/// Each path is from the file that was read, and is empty for that file itself.
#[derive(Clone, Default)]
pub(super) struct Contents {
    pub(super) findings: Vec<(PathBuf, FileFinding)>,
    /// A program is judged once the libraries beside it are known.
    pub(super) programs: Vec<Program>,
    pub(super) counts: TreeSummary,
    pub(super) left_out: u64,
    /// For a layer: hashes of the paths that it replaces or deletes in the layers below.
    pub(super) hides: HashSet<u64>,
    /// For a layer: further names of the files that have findings, each with the first name.
    pub(super) hard_links: Vec<(PathBuf, PathBuf)>,
    /// For a file on disk that holds keys.
    pub(super) key_bytes: Option<Vec<u8>>,
    pub(super) is_scan_output: bool,
}

impl Contents {
    pub(super) fn of(text: &[u8], found: Detections) -> Self {
        let mut contents = Self::default();
        contents.add(text, found);
        contents
    }

    /// `what` names the kind of file.
    pub(super) fn unread(what: &str, reason: &str) -> Self {
        Detection::unknown(Kind::Unread, what, reason).into()
    }

    /// Adds what was found in the file's own text, except what a comment there turns off.
    pub(super) fn add(&mut self, text: &[u8], Detections { mut kept, left_out }: Detections) {
        self.left_out += left_out;
        if kept.is_empty() {
            return;
        }
        kept.sort_by_key(|one| one.offset);
        let (suppressions, mut lines) = (Suppressions::in_text(text), Lines::of(text));
        for one in kept {
            let line = one.offset.map(|offset| lines.at(offset));
            match one.into_finding(line) {
                finding if suppressions.cover(&finding) => self.counts.suppressed += 1,
                finding => self.findings.push((PathBuf::new(), finding)),
            }
        }
    }

    /// Takes in what was found in the file at `path`.
    pub(super) fn insert(&mut self, path: &Path, inner: Self) {
        let Self { mut findings, mut programs, counts, left_out, .. } = inner;
        self.counts.add(&counts);
        let offered = findings.len() + programs.len();
        findings.truncate(MAX_IN_AN_ARCHIVE.saturating_sub(self.findings.len()));
        programs.truncate(MAX_IN_AN_ARCHIVE.saturating_sub(self.programs.len()));
        self.left_out += left_out + (offered - findings.len() - programs.len()) as u64;
        self.findings.extend(findings.into_iter().map(|(own, one)| (joined(path, &own), one)));
        self.programs.extend(programs.into_iter().map(|mut one| {
            one.path = joined(path, &one.path);
            one
        }));
    }

    pub(super) fn add_hard_link(&mut self, name: PathBuf, first_name: PathBuf) {
        match self.hard_links.len() < MAX_IN_AN_ARCHIVE {
            true => self.hard_links.push((name, first_name)),
            false => self.left_out += 1,
        }
    }

    /// How many items it holds in memory.
    pub(super) fn size(&self) -> usize {
        self.findings.len() + self.programs.len() + self.hard_links.len()
    }

    pub(super) fn judge_programs(&mut self) {
        self.findings.extend(programs::judge(&std::mem::take(&mut self.programs)));
    }
}

impl From<Detection> for Contents {
    fn from(detection: Detection) -> Self {
        Self::of(b"", Detections { kept: vec![detection], left_out: 0 })
    }
}

impl From<Program> for Contents {
    fn from(program: Program) -> Self {
        let counts = TreeSummary { read: 1, ..TreeSummary::default() };
        Self { programs: vec![program], counts, ..Self::default() }
    }
}

/// `Path::join` would end the path with a slash if `inner` is empty.
pub(super) fn joined(outer: &Path, inner: &Path) -> PathBuf {
    outer.iter().chain(inner).collect()
}
