//! Loading settings, and deciding when to load them again.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};

use super::deadline::Deadline;
use super::file_cache::{FileCache, Loader};
use super::fleet_config::FleetConfig;
use super::prepare::Prepared;
use super::watched::Watched;
use crate::config::file;
use crate::config::settings::{AccessLogTarget, Settings};

/// A refused reload may have failed for a passing cause, such as a port still in use.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// Where settings come from. Either way, the files that they name are read at each reload.
#[derive(Clone)]
pub enum Source {
    Flags(Box<Settings>),
    /// With the passphrase file from the command line, if any.
    File(PathBuf, Option<PathBuf>),
}

/// What `run --check` found in settings that would work.
pub struct Checked {
    /// Each route's listening address and description.
    pub routes: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

/// Reads and checks everything that a start would, but binds nothing and writes nothing.
pub fn check(source: &Source, home: Option<&Path>, fleet: Option<FleetConfig>) -> Result<Checked> {
    let nothing = FileCache::default();
    let prepared = source.read(Loader::new(home, true, FileCache::default(), &nothing), fleet).0?;
    if let Some(AccessLogTarget::File(log)) = &prepared.settings.process.access_log {
        let has_folder = log.with_file_name(".").is_dir();
        ensure!(has_folder, "{}: the access log's folder doesn't exist; make it", log.display());
    }
    let routes = prepared.services.iter().flat_map(|service| {
        service.describe().into_iter().map(|route| (service.listen.to_string(), route))
    });
    Ok(Checked { routes: routes.collect(), warnings: prepared.warnings })
}

/// Prepares the same settings from the same materials, with new certificates from the local CA and
/// any newer CRLs, token keys or ACME certificates. Gives nothing if none is called for.
pub(crate) fn renew(
    last_good: &Prepared,
    home: Option<&Path>,
    now: SystemTime,
) -> Option<Result<Prepared>> {
    let mut cache = last_good.cache.clone();
    let is_due = cache.catch_up() || last_good.renew_at.is_due(now);
    is_due.then(|| prepare_again(last_good, home, cache, last_good.fleet.clone()))
}

/// Reads no file that `cache` holds, so a broken one holds nothing up.
pub(crate) fn prepare_again(
    last_good: &Prepared,
    home: Option<&Path>,
    cache: FileCache,
    fleet: Option<FleetConfig>,
) -> Result<Prepared> {
    let source = Source::Flags(Box::new(last_good.settings.clone()));
    source.read(Loader::new(home, false, cache, &last_good.cache), fleet).0
}

impl Source {
    /// Also gives the files that were read, whether or not they would do.
    pub(crate) fn load(
        &self,
        home: Option<&Path>,
        in_use: &FileCache,
        fleet: Option<FleetConfig>,
    ) -> (Result<Prepared>, Watched) {
        self.read(Loader::new(home, false, in_use.next_generation(), in_use), fleet)
    }

    pub fn settings(&self, joined: bool) -> Result<Settings> {
        match self {
            Self::Flags(settings) => Ok((**settings).clone()),
            Self::File(path, passphrase_file) => {
                let mut settings = file::read(path, joined)?;
                let in_file = settings.process.passphrase_file.take();
                settings.process.passphrase_file = passphrase_file.clone().or(in_file);
                Ok(settings)
            }
        }
    }

    fn read(
        &self,
        mut loader: Loader<'_>,
        fleet: Option<FleetConfig>,
    ) -> (Result<Prepared>, Watched) {
        if let Self::File(path, _) = self {
            loader.watched.add(path);
        }
        let settings = self.settings(fleet.is_some());
        loader.fleet = fleet;
        loader.passphrase_file =
            settings.as_ref().ok().and_then(|one| one.process.passphrase_file.clone());
        (settings.and_then(|settings| loader.prepare(settings)), loader.watched)
    }
}

/// Says when a reload is due.
pub(crate) struct Schedule {
    /// The files as they were at the last attempt.
    loaded: Watched,
    /// The files as they were at the last look.
    seen: Watched,
    /// When to reload even if nothing changes.
    deadline: Deadline,
}

impl Schedule {
    pub(crate) fn after_success(files: Watched, deadline: Deadline) -> Self {
        Self { seen: files.clone(), loaded: files, deadline }
    }

    pub(crate) fn after_refusal(files: Watched, now: SystemTime) -> Self {
        Self::after_success(files, Deadline { set_at: now, due_at: Some(now + RETRY_AFTER) })
    }

    pub(crate) fn files(&self) -> &Watched {
        &self.loaded
    }

    pub(crate) fn last_seen(&self) -> &Watched {
        &self.seen
    }

    /// Waits for files to stand still between two looks: a file cut short in mid-write can be
    /// valid, and laxer than the whole.
    pub(crate) fn is_due(&mut self, files: Watched, now: SystemTime) -> bool {
        let settled = files == self.seen;
        self.seen = files;
        settled && (self.seen != self.loaded || self.deadline.is_due(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reload_is_due_once_a_change_has_settled() {
        let folder = tempfile::tempdir().unwrap();
        let (path, now) = (folder.path().join("file"), SystemTime::now());
        let mut files = Watched::default();
        files.add(&path);
        let mut schedule =
            Schedule::after_success(files.clone(), Deadline { set_at: now, due_at: None });
        assert!(!schedule.is_due(files.again(), now));
        for text in ["half", "half and the rest"] {
            std::fs::write(&path, text).unwrap();
            assert!(!schedule.is_due(files.again(), now));
        }
        assert!(schedule.is_due(files.again(), now));
    }

    #[test]
    fn renewal_needs_none_of_the_operators_files() {
        let folder = tempfile::tempdir().unwrap();
        let (home, config, policy) =
            (Some(folder.path()), folder.path().join("q.toml"), folder.path().join("p.toml"));
        std::fs::write(&config, "[[serve]]\nlisten = 0\npolicy = 'p.toml'").unwrap();
        std::fs::write(&policy, "extends = 'cnsa2'").unwrap();
        let first =
            Source::File(config.clone(), None).load(home, &FileCache::default(), None).0.unwrap();
        [config, policy].iter().for_each(|path| std::fs::remove_file(path).unwrap());

        assert!(renew(&first, home, SystemTime::now()).is_none());
        let renewed = renew(&first, home, first.renew_at.due_at.unwrap()).unwrap().unwrap();
        let leaf =
            |prepared: &Prepared| prepared.services[0].credentials().next().unwrap().leaf().clone();
        assert!(leaf(&renewed) != leaf(&first) && leaf(&renewed).issuer() == leaf(&first).issuer());
        assert!(renewed.renew_at.due_at > first.renew_at.due_at);
    }

    #[test]
    fn renewals_and_retries_come_due_with_no_change() {
        let (now, day) = (SystemTime::now(), Duration::from_secs(86_400));
        let mut schedule = Schedule::after_success(
            Watched::default(),
            Deadline { set_at: now, due_at: Some(now + day) },
        );
        assert!(!schedule.is_due(Watched::default(), now));
        assert!(schedule.is_due(Watched::default(), now + day));
        schedule = Schedule::after_refusal(Watched::default(), now + day);
        assert!(!schedule.is_due(Watched::default(), now + day));
        assert!(schedule.is_due(Watched::default(), now + day + RETRY_AFTER));
        assert!(schedule.is_due(Watched::default(), now), "the clock went back");
    }
}
