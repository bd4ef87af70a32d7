//! The life of the process: start, reload, stop.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use qshield_pki::LocalCa;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until};
use tracing::{error, info, warn};

use crate::access_log::AccessLog;
use crate::gateway::{Gateway, Shared};
use crate::listener::Bound;
use crate::prepare::Prepared;
use crate::reload::{Loaded, Schedule, Source};
use crate::settings::{Process, Settings};
use crate::watched::Watched;
use crate::{ListenAddress, admin};

const LOOK_INTERVAL: Duration = Duration::from_millis(250);
/// The time that connections get to write their log lines once they are told to close.
const LAST_LINES: Duration = Duration::from_millis(500);

struct Daemon {
    source: Source,
    home: Option<PathBuf>,
    process: Process,
    shared: Arc<Shared>,
    gateway: Gateway,
    last_good: Settings,
    /// What was last said, so that each reload and retry doesn't say it again.
    warnings: Vec<String>,
    refusal: Option<String>,
}

/// Runs a gateway until SIGTERM or SIGINT.
pub fn run(source: Source, home: Option<PathBuf>) -> Result<()> {
    let (loaded, files) = source.load(home.as_deref());
    let Loaded { settings, prepared } = loaded?;
    let process = settings.process.clone();
    let (access_log, _flush_at_exit) = AccessLog::open(process.access_log.as_ref())?;
    raise_descriptor_limit();
    qshield_crypto::seed_random()?;

    let runtime = runtime(process.workers).context("can't start the worker threads")?;
    let shared = Shared::new(access_log);
    let gateway = Gateway::new(shared.clone());
    let daemon = Daemon {
        source,
        home,
        process,
        shared,
        gateway,
        last_good: settings,
        warnings: Vec::new(),
        refusal: None,
    };
    let result = runtime.block_on(daemon.run(prepared, files));
    runtime.shutdown_timeout(LAST_LINES);
    result
}

impl Daemon {
    async fn run(mut self, prepared: Prepared, files: Watched) -> Result<()> {
        let mut hangup = signal(SignalKind::hangup())?;
        let mut stop = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        if let Some(address) = &self.process.admin {
            let socket = Bound::bind(address, false)?;
            info!("health and metrics on {}", socket.address);
            tokio::spawn(admin::serve(socket, self.shared.clone()));
        }
        let mut schedule = Schedule::after_success(files, prepared.renew_at);
        self.apply(prepared).await?;

        loop {
            let asked = tokio::select! {
                () = either(&mut stop) => break,
                _ = hangup.recv() => true,
                due = due(&mut schedule) => due.map(|()| false)?,
            };
            if asked {
                self.shared.access_log.reopen();
                self.refusal = None;
            }
            self.reload(&mut schedule).await?;
        }

        let timeout = self.process.shutdown_timeout();
        info!(
            "stopping; open connections have {}, or signal again",
            humantime::format_duration(timeout)
        );
        let deadline = Instant::now() + timeout;
        self.gateway.stop(deadline).await;
        tokio::select! {
            () = self.gateway.emptied() => {}
            () = sleep_until(deadline) => {}
            () = either(&mut stop) => self.gateway.stop(Instant::now()).await,
        }
        let _ = tokio::time::timeout(LAST_LINES, self.gateway.emptied()).await;
        Ok(())
    }

    async fn reload(&mut self, schedule: &mut Schedule) -> Result<()> {
        let (loaded, files) = self.load(self.source.clone()).await?;
        let applied = match loaded {
            // A swap in mid-read may have mixed old files with new. The next look finds them all.
            _ if files.again() != files => {
                schedule.refused(files, SystemTime::now());
                return Ok(());
            }
            Ok(loaded) => self.adopt(loaded).await,
            Err(error) => Err(error),
        };
        self.shared.metrics.reloaded(applied.is_ok());
        match applied {
            Ok(renew_at) => {
                info!("reloaded");
                self.refusal = None;
                *schedule = Schedule::after_success(files, renew_at);
            }
            Err(error) => {
                let refusal = format!("{error:#}");
                if self.refusal.as_ref() != Some(&refusal) || *schedule.files() != files {
                    error!("reload refused, so the last good settings stay: {refusal}");
                }
                self.refusal = Some(refusal);
                schedule.refused(files, SystemTime::now());
                self.renew_last_good(schedule).await?;
            }
        }
        Ok(())
    }

    /// A broken file mustn't let the local CA's certificates run out.
    async fn renew_last_good(&mut self, schedule: &mut Schedule) -> Result<()> {
        if schedule.needs_renewal(SystemTime::now())
            && let (Ok(loaded), _) =
                self.load(Source::Flags(Box::new(self.last_good.clone()))).await?
            && let Ok(renew_at) = self.adopt(loaded).await
        {
            schedule.renewed(renew_at);
        }
        Ok(())
    }

    async fn load(&self, source: Source) -> Result<(Result<Loaded>, Watched)> {
        let home = self.home.clone();
        Ok(spawn_blocking(move || source.load(home.as_deref())).await?)
    }

    /// Gives the time of the next renewal.
    async fn adopt(
        &mut self,
        Loaded { settings, mut prepared }: Loaded,
    ) -> Result<Option<SystemTime>> {
        if settings.process != self.process {
            let note = "workers, admin, access_log and shutdown_timeout change only with a restart";
            prepared.warnings.push(note.to_owned());
        }
        let renew_at = prepared.renew_at;
        self.apply(prepared).await?;
        self.last_good = settings;
        Ok(renew_at)
    }

    async fn apply(&mut self, prepared: Prepared) -> Result<()> {
        let opened = self.gateway.apply(&prepared.services).await?;
        for warning in prepared.warnings.iter().filter(|new| !self.warnings.contains(new)) {
            warn!("{warning}");
        }
        self.warnings = prepared.warnings;
        for (address, service) in opened {
            if let Some(home) = self.home.as_deref().filter(|_| service.uses_local_ca) {
                info!("{}", how_to_trust(home, &address));
            }
            let routes: Vec<String> = service.routes.iter().map(|route| route.describe()).collect();
            info!("listening on {address} ({})", routes.join("; "));
        }
        Ok(())
    }
}

async fn due(schedule: &mut Schedule) -> Result<()> {
    loop {
        sleep(LOOK_INTERVAL).await;
        // A file system can hang, and the workers mustn't.
        let files = schedule.files().clone();
        if schedule.is_due(spawn_blocking(move || files.again()).await?, SystemTime::now()) {
            return Ok(());
        }
    }
}

async fn either([first, second]: &mut [Signal; 2]) {
    tokio::select! {
        _ = first.recv() => {}
        _ = second.recv() => {}
    }
}

fn runtime(workers: Option<usize>) -> std::io::Result<Runtime> {
    let workers =
        workers.unwrap_or_else(|| std::thread::available_parallelism().map_or(1, usize::from));
    if workers == 1 {
        Builder::new_current_thread().enable_all().build()
    } else {
        Builder::new_multi_thread().worker_threads(workers).enable_all().build()
    }
}

/// Each connection takes two descriptors, and the usual soft limit is 1,024.
fn raise_descriptor_limit() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }) {
        warn!("can't raise the limit on open files: {error}");
    }
}

fn how_to_trust(home: &Path, address: &ListenAddress) -> String {
    let bundle = LocalCa::bundle_path(home).to_string_lossy().into_owned();
    let bundle = shlex::try_quote(&bundle).unwrap_or_default();
    let example = match address {
        ListenAddress::Tcp(address) => {
            format!("curl --cacert {bundle} https://localhost:{}/", address.port())
        }
        ListenAddress::Unix(_) => format!("qshield connect --ca {bundle}"),
    };
    format!(
        "no certificate was given, so the local CA made them; a client trusts it like this: {example}"
    )
}
