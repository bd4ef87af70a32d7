//! Choosing the CRLs to enforce: the newest of each CA and scope, wherever it was seen.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use humantime::format_rfc3339_seconds as date;
use qshield_pki::{Certificate, CrlArchive, CrlFile, CrlId, SignedCrl, TrustStore};

use super::file_cache::Loader;
use crate::config::settings::Revocation;
use crate::state::readiness::CrlLapse;

#[derive(Clone, Default)]
pub(crate) struct Crls {
    by_file: HashMap<PathBuf, Vec<SignedCrl>>,
    /// When one turns stale, or runs out of grace.
    deadlines: Vec<SystemTime>,
    /// Also of CAs that no file has any more, lest an old file bring one back.
    newest: HashMap<CrlId, SignedCrl>,
}

impl Crls {
    pub(crate) fn in_use(&self) -> impl Iterator<Item = &SignedCrl> {
        self.by_file.values().flatten()
    }

    /// Whether one file has an older CRL from a CA than a file that was read after it.
    pub(crate) fn disagree(&self, now: SystemTime) -> bool {
        self.in_use().any(|crl| {
            self.newest.get(&crl.id()).is_some_and(|newest| crl.is_older_than(newest, now))
        })
    }

    /// The first among the CRLs that these settings name.
    pub(crate) fn first_lapse(&self, settings: &Revocation) -> Option<CrlLapse> {
        let crls = settings.crl.iter().filter_map(|path| self.by_file.get(path)).flatten();
        let lapse = |one: &SignedCrl| CrlLapse {
            at: one.crl.next_update + settings.grace(),
            file: one.file.clone(),
        };
        crls.map(lapse).min()
    }

    pub(crate) fn deadlines(&self) -> impl Iterator<Item = SystemTime> {
        self.deadlines.iter().copied()
    }

    /// Takes whatever is newer from the files, passing over any that is broken. Says if there was any.
    pub(crate) fn catch_up(&mut self, roots: &[Certificate]) -> bool {
        let (mut found, now) = (false, SystemTime::now());
        for (path, held) in &mut self.by_file {
            for crl in CrlFile::load(path).and_then(|file| file.verify(roots)).unwrap_or_default() {
                let is_rival = |old: &SignedCrl| old.id() == crl.id();
                if held.iter().filter(|old| is_rival(old)).all(|old| old.is_older_than(&crl, now)) {
                    held.retain(|old| !is_rival(old));
                    held.push(crl);
                    found = true;
                }
            }
        }
        found
    }
}

impl Loader<'_> {
    pub(crate) fn add_crls(
        &mut self,
        trust: TrustStore,
        settings: &Revocation,
    ) -> Result<TrustStore> {
        let Some(first) = settings.crl.first() else { return Ok(trust) };
        let mut crls = Vec::new();
        for path in &settings.crl {
            crls.extend(self.crl_file(path, trust.roots())?);
        }
        crls.iter().for_each(|crl| self.watch_freshness(crl, settings.grace()));

        let trust = trust.with_crls(crls, settings.grace());
        let lacking: Vec<_> =
            trust.roots_without_crl().map(|root| root.subject().to_string()).collect();
        ensure!(
            lacking.len() < trust.roots().len(),
            "{}: no CRL is from a CA in {}, so no peer could connect; add the CRL of \"{}\"",
            first.display(),
            trust.origin(),
            lacking.join("\" or \"")
        );
        let warning = |name| {
            format!("no CRL is from \"{name}\", so every peer under it is refused; add its CRL")
        };
        self.warnings.extend(lacking.iter().map(warning));
        Ok(trust)
    }

    fn crl_file(&mut self, path: &Path, roots: &[Certificate]) -> Result<Vec<SignedCrl>> {
        self.watched.add(path);
        let known = self.read.crls.by_file.get(path).cloned();
        let offered = known.map_or_else(|| CrlFile::load(path)?.verify(roots), Ok)?;
        if self.read.crls.newest.is_empty() {
            self.read.crls.newest.clone_from(&self.in_use.crls.newest);
        }
        let chosen = offered.into_iter().map(|crl| self.newest(crl)).collect::<Result<Vec<_>>>()?;
        self.read.crls.by_file.insert(path.to_owned(), chosen.clone());
        Ok(chosen)
    }

    fn newest(&mut self, offered: SignedCrl) -> Result<SignedCrl> {
        let (id, archive) = (offered.id(), self.home.map(CrlArchive::in_home));
        let held = match (self.read.crls.newest.get(&id), &archive) {
            (Some(held), _) => Some(held.clone()),
            (None, Some(archive)) => archive.find(&offered)?,
            (None, None) => None,
        };
        if offered.is_from_the_future(self.now) {
            self.warnings.push(format!(
                "{}: the CRL from \"{}\" is dated in the future, at {}; check this clock and the CA's",
                offered.file.display(),
                offered.crl.issuer(),
                date(offered.crl.this_update)
            ));
        }
        let chosen = match held {
            Some(held) if offered.is_older_than(&held, self.now) => {
                self.warnings.push(format!(
                    "{}: the CRL from \"{}\" is older than one seen before, of {}, which stays in force",
                    offered.file.display(),
                    offered.crl.issuer(),
                    date(held.crl.this_update)
                ));
                held.standing_for(offered.file)
            }
            Some(held) if !held.is_older_than(&offered, self.now) => offered.succeeding(&held),
            held => {
                let offered = held.iter().fold(offered, SignedCrl::succeeding);
                let kept = archive
                    .filter(|_| !self.dry_run)
                    .map(|archive| archive.keep(&offered, self.now));
                if let Some(Err(error)) = kept {
                    self.warnings.push(format!(
                        "a restart could take an older CRL, since none can be kept: {error}"
                    ));
                }
                offered
            }
        };
        self.read.crls.newest.insert(id, chosen.clone());
        Ok(chosen)
    }

    fn watch_freshness(&mut self, SignedCrl { crl, file, .. }: &SignedCrl, grace: Duration) {
        let (due, last) = (crl.next_update, crl.next_update + grace);
        self.read.crls.deadlines.extend([due, last].into_iter().filter(|time| *time >= self.now));
        if self.now > due {
            self.warnings.push(format!(
                "{}: the CRL from \"{}\" is stale since {}, and its peers {} refused from {}; publish a new one",
                file.display(),
                crl.issuer(),
                date(due),
                if self.now > last { "are" } else { "will be" },
                date(last)
            ));
        }
    }
}
