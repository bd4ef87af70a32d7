//! Choosing the CRLs to enforce: the newest of each CA and scope, wherever it was seen.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use humantime::format_rfc3339_seconds as date;
use qshield_pki::{Certificate, CrlArchive, CrlFile, CrlId, SignedCrl, TrustStore};

use super::crl_download::CrlDownload;
use super::file_cache::Loader;
use crate::config::settings::{CrlSource, Revocation, Url};
use crate::state::readiness::CrlLapse;

#[derive(Clone, Default)]
pub(crate) struct Crls {
    by_source: HashMap<CrlSource, Vec<SignedCrl>>,
    downloads: HashMap<Url, CrlDownload>,
    issuers: HashMap<PathBuf, Vec<Certificate>>,
    /// When one turns stale, or runs out of grace.
    deadlines: Vec<SystemTime>,
    /// Also of CAs that no file has any more, lest an old file bring one back.
    newest: HashMap<CrlId, SignedCrl>,
}

impl Crls {
    pub(crate) fn in_use(&self) -> impl Iterator<Item = &SignedCrl> {
        self.by_source.values().flatten()
    }

    pub(crate) fn downloads(&self) -> impl Iterator<Item = &CrlDownload> {
        self.downloads.values()
    }

    /// Whether one file has an older CRL from a CA than a file that was read after it.
    pub(crate) fn disagree(&self, now: SystemTime) -> bool {
        self.in_use().any(|crl| {
            self.newest.get(&crl.id()).is_some_and(|newest| crl.is_older_than(newest, now))
        })
    }

    /// The first among the CRLs that these settings name.
    pub(crate) fn first_lapse(&self, settings: &Revocation) -> Option<CrlLapse> {
        let crls = settings.crl.iter().filter_map(|source| self.by_source.get(source)).flatten();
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
        let known = Vec::from_iter(roots.iter().chain(self.issuers.values().flatten()).cloned());
        for (source, held) in &mut self.by_source {
            let offered = match source {
                CrlSource::File(path) => {
                    CrlFile::load(path).and_then(|file| file.verify(&known)).ok()
                }
                CrlSource::Url(url) => self.downloads.get(url).and_then(CrlDownload::stored),
            };
            for crl in offered.unwrap_or_default() {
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
        let mut known = trust.roots().to_vec();
        for path in &settings.issuers {
            self.watched.add(path);
            let held = self.read.crls.issuers.get(path).cloned();
            let issuers = held.map_or_else(|| Certificate::load_all(path), Ok)?;
            known.extend_from_slice(&issuers);
            self.read.crls.issuers.insert(path.clone(), issuers);
        }
        let mut crls = Vec::new();
        for source in &settings.crl {
            let held = self.read.crls.by_source.get(source).cloned();
            let offered = match source {
                CrlSource::File(path) => {
                    self.watched.add(path);
                    held.map_or_else(|| CrlFile::load(path)?.verify(&known), Ok)?
                }
                CrlSource::Url(url) => {
                    let download = self.download(url, &known, settings.refresh());
                    self.downloaded(&download, held)?
                }
            };
            crls.extend(self.take_newest(source, offered)?);
        }
        crls.iter().for_each(|crl| self.watch_freshness(crl, settings.grace()));

        let trust = trust.with_crls(crls, settings.grace());
        let lacking: Vec<_> =
            trust.roots_without_crl().map(|root| root.subject().to_string()).collect();
        ensure!(
            lacking.len() < trust.roots().len(),
            "{}: no CRL is from a CA in {}, so no peer could connect; add the CRL of \"{}\"",
            first,
            trust.origin(),
            lacking.join("\" or \"")
        );
        let warning = |name| {
            format!("no CRL is from \"{name}\", so every peer under it is refused; add its CRL")
        };
        self.warnings.extend(lacking.iter().map(warning));
        Ok(trust)
    }

    /// Routes that name one URL share its download.
    fn download(&mut self, url: &Url, known: &[Certificate], interval: Duration) -> CrlDownload {
        let copy = self.home.map(|home| CrlDownload::copy_in(home, url));
        let empty = CrlDownload { url: url.clone(), copy, known: Vec::new(), interval };
        let download = self.read.crls.downloads.entry(url.clone()).or_insert(empty);
        let new = Vec::from_iter(known.iter().filter(|one| !download.known.contains(one)).cloned());
        download.known.extend(new);
        download.interval = download.interval.min(interval);
        download.clone()
    }

    /// It waits for the server only if there is no copy yet. A check always asks the server first.
    fn downloaded(
        &mut self,
        download: &CrlDownload,
        held: Option<Vec<SignedCrl>>,
    ) -> Result<Vec<SignedCrl>> {
        const NO_COPY: &str = "can't fetch a CRL, and there is no copy from before";
        if self.dry_run {
            let fetch = || CrlDownload { copy: None, ..download.clone() }.refresh_and_wait();
            return held.map_or_else(fetch, Ok).or_else(|error| {
                self.warnings.push(format!("can't fetch a CRL: {error:#}"));
                download.stored().ok_or(error).context(NO_COPY)
            });
        }
        let copy = download.copy.as_ref();
        let copy =
            copy.context("a CRL's URL needs a home for its copy; pass --home or set QSHIELD_HOME")?;
        let is_reload = self.in_use.generation > 0;
        let fetch = || {
            let fetched = if is_reload {
                download.refresh_during_reload()
            } else {
                download.refresh_and_wait()
            };
            fetched.context(NO_COPY)
        };
        // Fetching comes before watching, or the first copy would count as a change.
        if held.is_none() && !copy.exists() {
            fetch()?;
        }
        self.watched.add(copy);
        let usable = held.or_else(|| download.stored());
        usable.map_or_else(fetch, Ok)
    }

    fn take_newest(
        &mut self,
        source: &CrlSource,
        offered: Vec<SignedCrl>,
    ) -> Result<Vec<SignedCrl>> {
        if self.read.crls.newest.is_empty() {
            self.read.crls.newest.clone_from(&self.in_use.crls.newest);
        }
        let chosen = offered.into_iter().map(|crl| self.newest(crl)).collect::<Result<Vec<_>>>()?;
        self.read.crls.by_source.insert(source.clone(), chosen.clone());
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
