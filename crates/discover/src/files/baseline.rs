//! Telling new findings from those that an earlier scan had.

use std::collections::HashMap;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use aws_lc_rs::digest::{SHA256, digest};
use qshield_findings::{Finding, Kind, Scan, Standing};

/// Where and what each finding was, by its fingerprint.
pub struct Baseline(HashMap<String, (PathBuf, String)>);

impl Baseline {
    pub fn load(path: &Path) -> Result<Self> {
        let scan = Scan::load(path)?;
        let known = scan.findings.iter().filter_map(|one| {
            let file = one.file.as_ref()?;
            Some((file.fingerprint.clone(), (file.path.clone().into(), nature(one))))
        });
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
            let Some(file) = &mut finding.file else { continue };
            file.baseline = Some(Standing::Known);
            if self.0.remove(&file.fingerprint).is_none() {
                unmatched.push(finding);
            }
        }
        // One that has gone from a place and come up in another has moved with its code.
        let mut gone = HashMap::<String, usize>::new();
        let working_folder = std::env::current_dir().unwrap_or_default();
        let roots = Vec::from_iter(roots.iter().map(|root| working_folder.join(root)));
        for (path, nature) in self.0.into_values() {
            if roots.iter().any(|root| working_folder.join(&path).starts_with(root)) {
                *gone.entry(nature).or_default() += 1;
            }
        }
        for finding in unmatched {
            match (gone.get_mut(&nature(finding)), &mut finding.file) {
                // Nothing says that a key elsewhere is the same key.
                (Some(count @ 1..), Some(file))
                    if matches!(file.kind, Kind::Code | Kind::Setting | Kind::Dependency) =>
                {
                    *count -= 1
                }
                (_, Some(file)) => file.baseline = Some(Standing::New),
                (_, None) => {}
            }
        }
    }
}

/// For the findings of one file, in its order. Stored baselines rest on this staying as it is.
pub(super) fn fingerprint(path: &Path, findings: &mut [Finding]) {
    let mut alike = HashMap::<String, usize>::new();
    for finding in findings {
        let nature = nature(finding);
        let Some(file) = &mut finding.file else { continue };
        let identity = format!("\0{nature}\0{}", file.scope.as_deref().unwrap_or_default());
        let ordinal = alike.entry(identity.clone()).or_default();
        *ordinal += 1;
        let parts =
            [path.as_os_str().as_bytes(), identity.as_bytes(), &(*ordinal as u64).to_be_bytes()];
        file.fingerprint = hex::encode(&digest(&SHA256, &parts.concat()).as_ref()[..16]);
    }
}

/// What it is, wherever it is. A key that has shrunk is another finding.
fn nature(finding: &Finding) -> String {
    let Some(file) = &finding.file else { return String::new() };
    let algorithm = file.sized_algorithm().unwrap_or_default();
    let strength = if file.weak { "weak" } else { finding.status.name() };
    [file.kind.name(), &algorithm, strength, &file.evidence].join("\0")
}
