//! The keys, settings, code and dependencies in a tree of files.

mod baseline;
mod cluster;
mod content;
mod detection;
mod keys;
mod lock_files;
mod pkcs11;
mod rules;
mod settings;
mod source;
mod suppression;
#[cfg(test)]
mod tests;
mod tree_id;
mod unread;
mod walk;

use std::path::{Path, PathBuf};

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use qshield_findings::{Finding, Found, Inventory, Kind, TreeSummary};

use detection::{Detection, Detections, MAX_IN_A_FILE};
use suppression::Suppressions;
use tree_id::TreeId;

pub use baseline::Baseline;
pub use content::FileOrigin;
pub use pkcs11::TokenLogin;
pub use rules::Rules;
pub use walk::Selection;

pub struct Files<'a> {
    rules: &'a Rules,
    /// Tried on PKCS#12 files and encrypted keys.
    passphrase: Option<&'a str>,
    time: Timestamp,
    working_folder: PathBuf,
    results: Mutex<Results>,
}

#[derive(Default)]
struct Results {
    inventory: Inventory,
    tree: TreeSummary,
    id: TreeId,
}

impl<'a> Files<'a> {
    pub fn new(rules: &'a Rules, name: Option<String>, passphrase: Option<&'a str>) -> Self {
        let results =
            Results { tree: TreeSummary { name, ..TreeSummary::default() }, ..Results::default() };
        Self {
            rules,
            passphrase,
            time: Timestamp::now(),
            working_folder: std::env::current_dir().unwrap_or_default(),
            results: Mutex::new(results),
        }
    }

    /// Loads the module, which is a program, and lists what its tokens can do and hold.
    pub fn read_module(&self, module: &Path, login: &TokenLogin<'_>) -> Result<()> {
        let mut found = Detections::default();
        pkcs11::read(module, login, &mut found)?;
        // Two hosts have the same module, and other keys on its tokens.
        self.results().id.add(module, self.time.to_string().as_bytes());
        self.record(module, b"", found);
        Ok(())
    }

    pub fn finish(self) -> Inventory {
        let Results { mut inventory, tree, id } = self.results.into_inner();
        if tree.name.is_none() {
            inventory.set_tree_id(&id.to_string());
        }
        inventory.tree = Some(tree);
        inventory
    }

    fn results(&self) -> MutexGuard<'_, Results> {
        self.results.lock()
    }

    /// One spelling for each file, so that a baseline fits however its folder was named.
    fn shown(&self, path: &Path) -> PathBuf {
        let whole: PathBuf = self.working_folder.join(path).components().collect();
        let is_at_the_root = self.working_folder.parent().is_none();
        match whole.strip_prefix(&self.working_folder) {
            Ok(inside) if !is_at_the_root && inside != "" => inside.to_owned(),
            _ => whole,
        }
    }

    fn warn_of(&self, path: &Path, problem: impl std::fmt::Display) {
        self.results().inventory.warn(format!("{}: {problem}", self.shown(path).display()));
    }

    /// `what` names the kind of file.
    fn record_unread(&self, path: &Path, what: &str, reason: &str) {
        let mut found = Detections::default();
        found.push(Detection::unknown(Kind::Unread, what, reason));
        self.record(path, b"", found);
    }

    fn record(&self, path: &Path, text: &[u8], found: Detections) {
        if !found.kept.is_empty() {
            self.record_as(&self.shown(path), text, found, false);
        }
    }

    fn record_as(&self, path: &Path, text: &[u8], found: Detections, is_in_cluster: bool) {
        let Detections { mut kept, left_out } = found;
        if left_out > 0 {
            let warning =
                format!("{}: only its first {MAX_IN_A_FILE} findings are kept", path.display());
            self.results().inventory.warn(warning);
        }
        kept.sort_by_key(|one| one.offset);
        let suppressions = Suppressions::in_text(text);
        let (shown, mut lines) = (path.to_string_lossy(), Lines::of(text));
        let mut findings: Vec<_> = kept
            .into_iter()
            .map(|one| {
                let line = one.offset.map(|offset| lines.at(offset));
                one.into_finding(&shown, line)
            })
            .collect();
        let seen = findings.len();
        findings.retain(|one| !suppressions.cover(one));
        baseline::fingerprint(path, &mut findings);

        let mut results = self.results();
        results.tree.suppressed += (seen - findings.len()) as u64;
        results.inventory.left_out += left_out;
        let seen = Some(self.time);
        for mut file in findings {
            file.scan_name.clone_from(&results.tree.name);
            file.is_in_cluster = is_in_cluster;
            let found = Found::File(file.into());
            results.inventory.add(Finding {
                found,
                first_seen: seen,
                last_seen: seen,
                ..Finding::default()
            });
        }
    }
}

/// Turns offsets that don't go backwards into line numbers.
struct Lines<'a> {
    text: &'a [u8],
    offset: usize,
    line: usize,
}

impl<'a> Lines<'a> {
    fn of(text: &'a [u8]) -> Self {
        Self { text, offset: 0, line: 1 }
    }

    fn at(&mut self, offset: usize) -> usize {
        let passed = self.text.get(self.offset..offset).unwrap_or_default();
        self.line += passed.iter().filter(|byte| **byte == b'\n').count();
        self.offset += passed.len();
        self.line
    }
}

/// `endings` has spaces between them.
fn has_ending(path: &Path, endings: &str) -> bool {
    path.extension().is_some_and(|own| endings.split(' ').any(|one| own.eq_ignore_ascii_case(one)))
}
