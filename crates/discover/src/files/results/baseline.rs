//! Telling new findings from those that an earlier scan had.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use qshield_findings::{BaselineState, FileFinding, Finding, Found, Kind, Scan};

/// Where and what each finding was, by its fingerprint.
pub struct Baseline(HashMap<String, (PathBuf, String)>);

impl Baseline {
    pub fn load(path: &Path) -> Result<Self> {
        let scan = Scan::load(path)?;
        let files = scan.findings.iter().filter_map(Finding::file);
        let known =
            files.map(|one| (one.fingerprint.clone(), (one.path.clone().into(), identity_of(one))));
        let known: HashMap<_, _> = known.collect();
        ensure!(
            scan.files.is_some() || !known.is_empty(),
            "{0} isn't a scan of files; make one with `qshield scan files --out {0}`",
            path.display()
        );
        Ok(Self(known))
    }

    /// `roots` are the files and folders that were scanned.
    pub fn mark(mut self, scan: &mut Scan, roots: &[PathBuf]) {
        let mut unmatched = Vec::new();
        for finding in &mut scan.findings {
            let Found::File(file) = &mut finding.found else { continue };
            file.baseline = Some(BaselineState::Known);
            if self.0.remove(&file.fingerprint).is_none() {
                unmatched.push(file);
            }
        }
        // One that has gone from a place and come up in another has moved with its code.
        let mut gone = HashMap::<String, usize>::new();
        let working_folder = std::env::current_dir().unwrap_or_default();
        let roots = Vec::from_iter(roots.iter().map(|root| working_folder.join(root)));
        for (path, what) in self.0.into_values() {
            if roots.iter().any(|root| working_folder.join(&path).starts_with(root)) {
                *gone.entry(what).or_default() += 1;
            }
        }
        for file in unmatched {
            // Nothing says that a key elsewhere is the same key.
            let can_move = matches!(file.kind, Kind::Code | Kind::Setting | Kind::Dependency);
            match gone.get_mut(&identity_of(file)) {
                Some(count @ 1..) if can_move => *count -= 1,
                _ => file.baseline = Some(BaselineState::New),
            }
        }
    }
}

/// For the findings of one file, in its order. Stored baselines rest on this staying as it is.
pub(in crate::files) fn fingerprint(place: &[u8], findings: &mut [FileFinding]) {
    let mut alike = HashMap::<String, usize>::new();
    for file in findings {
        let what = identity_of(file);
        // A key in git's history is another finding than the one that replaced it.
        let scope = file.scope.as_ref().or(file.commit.as_ref());
        let identity = format!("\0{what}\0{}", scope.map_or("", String::as_str));
        let ordinal = alike.entry(identity.clone()).or_default();
        *ordinal += 1;
        let parts = [place, identity.as_bytes(), &(*ordinal as u64).to_be_bytes()];
        file.fingerprint = hex::encode(&digest(&SHA256, &parts.concat()).as_ref()[..16]);
    }
}

/// What it is, wherever it is. A key that has shrunk is another finding.
fn identity_of(file: &FileFinding) -> String {
    let algorithm = file.sized_algorithm().unwrap_or_default();
    let strength = if file.weak { "weak" } else { file.status.name() };
    [file.kind.name(), &algorithm, strength, &file.evidence].join("\0")
}
