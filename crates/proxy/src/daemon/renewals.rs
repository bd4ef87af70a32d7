//! The tasks that keep files in the home fresh: CRLs from URLs, and certificates from ACME. Only the
//! newest process runs them.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use qshield_acme::client::ManagedName;
use qshield_base::backoff::Backoff;
use qshield_base::text::sanitize;
use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::task::AbortOnDropHandle;
use tracing::{info, warn};

use crate::load::crl_download::{CrlDownload, next_fetch};
use crate::load::prepare::Prepared;
use crate::telemetry::metrics::Metrics;

const FIRST_RETRY: Duration = Duration::from_secs(1);
const LONGEST_RETRY: Duration = Duration::from_mins(5);
const MAX_ERROR_CHARS: usize = 1000;

#[derive(Default)]
pub(super) struct Renewals {
    crls: Tasks<CrlDownload>,
    certificates: Tasks<ManagedName>,
    wake: watch::Sender<()>,
}

/// A task for each job, which outlasts every reload that leaves its job as it is.
struct Tasks<Job>(Vec<(Job, AbortOnDropHandle<()>)>);

impl Renewals {
    pub(super) fn follow(&mut self, settings: &Prepared, metrics: &Arc<Metrics>) {
        let downloads = || settings.cache.crls.downloads();
        self.crls
            .follow(downloads(), |job| refresh_crl(job, metrics.clone(), self.wake.subscribe()));
        self.certificates.follow(settings.acme.iter(), |job| {
            let series = metrics.acme_attempts(&job.name, &job.settings.directory);
            job.keep_fresh(move |worked| series.record(worked), self.wake.subscribe())
        });
    }

    /// Has each task try now.
    pub(super) fn wake(&self) {
        self.wake.send_replace(());
    }
}

impl<Job: Clone + PartialEq> Tasks<Job> {
    fn follow<'a, Task: Future<Output = ()> + Send + 'static>(
        &mut self,
        jobs: impl Iterator<Item = &'a Job>,
        run: impl Fn(Job) -> Task,
    ) where
        Job: 'a,
    {
        let mut old = std::mem::take(&mut self.0);
        for job in jobs {
            self.0.push(match old.iter().position(|(running, _)| running == job) {
                Some(index) => old.swap_remove(index),
                None => (job.clone(), AbortOnDropHandle::new(tokio::spawn(run(job.clone())))),
            });
        }
    }
}

impl<Job> Default for Tasks<Job> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

async fn refresh_crl(job: CrlDownload, metrics: Arc<Metrics>, mut wake: watch::Receiver<()>) {
    let (job, mut last_problem) = (Arc::new(job), None);
    let mut backoff = Backoff::new(FIRST_RETRY, LONGEST_RETRY.min(job.interval).max(FIRST_RETRY));
    let series = metrics.crl_fetches(&job.url);
    loop {
        let fetched = job.clone().refresh().await;
        let problem =
            fetched.as_ref().err().map(|why| sanitize(&format!("{why:#}"), MAX_ERROR_CHARS));
        let next = fetched.ok().and_then(|crls| next_fetch(&crls, job.interval, SystemTime::now()));
        match &problem {
            _ if problem == last_problem => {}
            Some(problem) => warn!("can't refresh a CRL, so the last good copy stays: {problem}"),
            None => info!("{}: the CRL can be fetched again", job.url),
        }
        series.record(problem.is_none());
        last_problem = problem;
        let delay = next.inspect(|_| backoff.reset()).unwrap_or_else(|| backoff.next_delay());
        let _ = timeout(delay, wake.changed()).await;
    }
}
