//! The keys, settings, code, programs and dependencies in a tree of files.

mod archives;
mod contents;
mod detection;
mod inputs;
mod keys;
mod packages;
mod platform;
mod programs;
mod reader;
mod results;
mod rules;
mod scope;
mod settings;
mod source;
#[cfg(test)]
mod tests;
mod unread;

use std::collections::{BTreeMap, HashSet};
use std::hash::{BuildHasher, Hash, RandomState};
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use qshield_findings::{FileFinding, Finding, Found, Inventory, Kind, TreeSummary};

use archives::Budget;
use contents::{Contents, MAX_IN_AN_ARCHIVE, joined};
use detection::{Detections, MAX_IN_A_FILE};
use inputs::pkcs11;
use platform::{bytes_of, text_of};
use reader::Reader;
use results::tree_id::TreeId;
use results::{baseline, fold};

pub use inputs::pkcs11::TokenLogin;
pub use inputs::walk::Selection;
pub use results::baseline::Baseline;
pub use rules::Rules;

const MAX_PRIVATE_KEYS: usize = 1_000_000;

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
    /// The files and folders that the user named.
    roots: Vec<PathBuf>,
    /// Holds the programs on disk until all their libraries have been read.
    waiting: Contents,
    private_keys: HashSet<u64>,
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
        self.record_at(&self.shown(module), Contents::of(b"", found), None);
        Ok(())
    }

    pub fn finish(self) -> Inventory {
        let mut programs = std::mem::take(&mut self.results().waiting);
        programs.judge_programs();
        self.record_at(Path::new(""), programs, None);
        let Results { mut inventory, tree, id, roots, .. } = std::mem::take(&mut *self.results());
        for mut file in fold::fold(inventory.take_files(), &roots) {
            file.tree_id = tree.name.is_none().then(|| id.to_string());
            inventory.add(self.dated(file));
        }
        inventory.tree = Some(tree);
        inventory
    }

    fn results(&self) -> MutexGuard<'_, Results> {
        self.results.lock()
    }

    /// For a file of this size.
    fn reader(&self, size: u64) -> Reader<'_> {
        let Self { rules, passphrase, .. } = *self;
        Reader { rules, passphrase, reads_all: false, budget: Budget::for_size(size) }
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

    /// What is inside a folder is shown from the working folder, even if that is the folder itself.
    fn shown_within(&self, folder: &Path, inner: &Path) -> PathBuf {
        match folder == self.working_folder {
            true => self.shown(inner),
            false => joined(folder, inner),
        }
    }

    fn warn_of(&self, path: &Path, problem: impl std::fmt::Display) {
        self.results().inventory.warn(format!("{}: {problem}", text_of(&self.shown(path))));
    }

    /// `what` names the kind of file.
    fn record_unread(&self, path: &Path, what: &str, reason: &str) {
        self.record_at(&self.shown(path), Contents::unread(what, reason), None);
    }

    /// `archive` is `shown` again, if the paths of the contents lead into a file.
    fn record_at(&self, shown: &Path, contents: Contents, archive: Option<&Path>) {
        let Contents { findings, counts, left_out, .. } = contents;
        let mut by_path = BTreeMap::<PathBuf, Vec<FileFinding>>::new();
        for (inner, mut file) in findings {
            file.archive = archive.filter(|_| inner != *"").map(text_of);
            by_path.entry(self.shown_within(shown, &inner)).or_default().push(file);
        }
        by_path.iter_mut().for_each(|(path, files)| baseline::fingerprint(&bytes_of(path), files));

        let mut results = self.results();
        if left_out > 0 {
            results.inventory.warn(format!(
                "{}: only its first {MAX_IN_A_FILE} findings are kept, or {MAX_IN_AN_ARCHIVE} in an archive",
                text_of(shown)
            ));
        }
        results.tree.add(&counts);
        results.inventory.left_out += left_out;
        for (path, files) in by_path {
            for mut file in files {
                if file.kind == Kind::PrivateKey && results.private_keys.len() < MAX_PRIVATE_KEYS {
                    results.private_keys.insert(identity_of(&path, &file));
                }
                file.path = text_of(&path);
                file.scan_name.clone_from(&results.tree.name);
                results.inventory.add(self.dated(file));
            }
        }
    }

    fn dated(&self, file: FileFinding) -> Finding {
        let (found, seen) = (Found::File(file.into()), Some(self.time));
        Finding { found, first_seen: seen, last_seen: seen, ..Finding::default() }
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

/// Tells one private key from another: by the key, or else by its place and kind.
fn identity_of(path: &Path, key: &FileFinding) -> u64 {
    key.key_id.unwrap_or_else(|| keyed_hash((path, &key.algorithm, &key.evidence)))
}

/// Under a random key, so that no file can aim at a collision, and it says nothing outside this process.
fn keyed_hash(value: impl Hash) -> u64 {
    static HASHER: LazyLock<RandomState> = LazyLock::new(RandomState::new);
    HASHER.hash_one(value)
}

/// `endings` has spaces between them.
fn has_ending(path: &Path, endings: &str) -> bool {
    path.extension().is_some_and(|own| endings.split(' ').any(|one| own.eq_ignore_ascii_case(one)))
}
