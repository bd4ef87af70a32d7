//! Loading settings, and deciding when to load them again.

use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::Result;

use crate::config_file;
use crate::prepare::{Prepared, Preparer};
use crate::settings::Settings;
use crate::watched::Watched;

/// A refused reload may have failed for a passing cause, such as a port still in use.
const RETRY_AFTER: Duration = Duration::from_secs(5);

/// Where settings come from. Either way, the files that they name are read at each reload.
#[derive(Clone)]
pub enum Source {
    Flags(Box<Settings>),
    File(PathBuf),
}

/// What `run --check` found in settings that would work.
pub struct Checked {
    /// Each route's listening address and description.
    pub routes: Vec<(String, String)>,
    pub warnings: Vec<String>,
}

pub(crate) struct Loaded {
    pub(crate) settings: Settings,
    pub(crate) prepared: Prepared,
}

/// Reads and checks everything that a start would, but binds nothing and writes nothing.
pub fn check(source: &Source, home: Option<&Path>) -> Result<Checked> {
    let prepared = source.read(home, true, &mut Watched::default())?.prepared;
    let routes = prepared.services.iter().flat_map(|service| {
        service.routes.iter().map(|route| (service.listen.to_string(), route.describe()))
    });
    Ok(Checked { routes: routes.collect(), warnings: prepared.warnings })
}

impl Source {
    /// Also gives the files that were read, whether or not they would do.
    pub(crate) fn load(&self, home: Option<&Path>) -> (Result<Loaded>, Watched) {
        let mut watched = Watched::default();
        (self.read(home, false, &mut watched), watched)
    }

    fn read(&self, home: Option<&Path>, dry_run: bool, watched: &mut Watched) -> Result<Loaded> {
        let settings = match self {
            Self::Flags(settings) => (**settings).clone(),
            Self::File(path) => {
                watched.add(path);
                config_file::read(path)?
            }
        };
        let preparer =
            Preparer { home, dry_run, now: SystemTime::now(), watched, warnings: Vec::new() };
        Ok(Loaded { prepared: preparer.prepare(&settings)?, settings })
    }
}

/// Says when a reload is due.
pub(crate) struct Schedule {
    /// The files as they were at the last attempt.
    loaded: Watched,
    /// The files as they were at the last look.
    seen: Watched,
    renew_at: Option<SystemTime>,
    retry_at: Option<SystemTime>,
}

impl Schedule {
    pub(crate) fn after_success(files: Watched, renew_at: Option<SystemTime>) -> Self {
        Self { seen: files.clone(), loaded: files, renew_at, retry_at: None }
    }

    pub(crate) fn refused(&mut self, files: Watched, now: SystemTime) {
        *self =
            Self { retry_at: Some(now + RETRY_AFTER), ..Self::after_success(files, self.renew_at) };
    }

    pub(crate) fn renewed(&mut self, renew_at: Option<SystemTime>) {
        self.renew_at = renew_at;
    }

    pub(crate) fn files(&self) -> &Watched {
        &self.loaded
    }

    /// Waits for files to stand still between two looks: a file cut short in mid-write can be
    /// valid, and laxer than the whole.
    pub(crate) fn is_due(&mut self, files: Watched, now: SystemTime) -> bool {
        let settled = files == self.seen;
        self.seen = files;
        settled
            && (self.seen != self.loaded
                || self.retry_at.or(self.renew_at).is_some_and(|at| at <= now))
    }

    pub(crate) fn needs_renewal(&self, now: SystemTime) -> bool {
        self.renew_at.is_some_and(|at| at <= now)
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
        let mut schedule = Schedule::after_success(files.clone(), None);
        assert!(!schedule.is_due(files.again(), now));
        for text in ["half", "half and the rest"] {
            std::fs::write(&path, text).unwrap();
            assert!(!schedule.is_due(files.again(), now));
        }
        assert!(schedule.is_due(files.again(), now));
    }

    #[test]
    fn renewals_and_retries_come_due_with_no_change() {
        let (now, day) = (SystemTime::now(), Duration::from_secs(86_400));
        let mut schedule = Schedule::after_success(Watched::default(), Some(now + day));
        assert!(!schedule.is_due(Watched::default(), now));
        assert!(schedule.is_due(Watched::default(), now + day));
        schedule.refused(Watched::default(), now + day);
        assert!(!schedule.is_due(Watched::default(), now + day));
        assert!(schedule.is_due(Watched::default(), now + day + RETRY_AFTER));
    }
}
