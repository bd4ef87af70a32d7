//! A gateway's process: starting, serving, handing over to a new binary, and stopping.

mod draining;
mod newest_process;
mod reloading;
mod renewals;
mod serving;
mod signals;
mod starting;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use qshield_net::prepare_process;
use qshield_sys::WindowHook;
use tokio::task::JoinHandle;
use tracing_appender::non_blocking::WorkerGuard;

use self::renewals::Renewals;
use self::signals::Signals;
use crate::config::settings::Process;
use crate::intercept::reconciler::FirewallReconciler;
use crate::io::inherited;
use crate::io::listen::ListenSocket;
use crate::load::prepare::Prepared;
use crate::load::reload::{Schedule, Source};
use crate::node::{Agent, UpdateReceiver, UsageCounters};
use crate::server::admin;
use crate::server::gateway::Gateway;
use crate::state::context::GatewayContext;
use crate::upgrade::launch;
use crate::upgrade::old_processes::OldProcesses;

/// The time that connections get to write their log lines once they are told to close.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

struct Daemon {
    source: Source,
    home: Option<PathBuf>,
    process: Process,
    /// What an upgrade starts.
    program: Option<PathBuf>,
    /// How many upgrades led to this process.
    generation: u32,
    shared: Arc<GatewayContext>,
    gateway: Gateway,
    admin: Option<AdminPort>,
    firewall: FirewallReconciler,
    window_hook: Option<WindowHook>,
    updates: UpdateReceiver,
    old_processes: OldProcesses,
    last_good: Arc<Prepared>,
    /// The digest of the files that `last_good` was read from.
    applied_files: String,
    schedule: Schedule,
    renewals: Renewals,
    /// What was last said, so that each retry doesn't say it again.
    refusal: Option<String>,
    _flush_log_at_exit: Option<WorkerGuard>,
}

/// It stops accepting when this is dropped.
struct AdminPort {
    socket: Arc<ListenSocket>,
    task: Option<JoinHandle<()>>,
}

/// Runs a gateway until SIGTERM or SIGINT, or until an upgrade has replaced it and its connections
/// have ended. With an agent it is a node of a fleet.
pub fn run(source: Source, home: Option<PathBuf>, agent: Option<Agent>) -> Result<()> {
    inherited::warn_of_unusable();
    let runtime = prepare_process(source.settings(agent.is_some())?.process.workers)?;
    let result = runtime.block_on(run_as(launch::own_path(), source, home, agent));
    runtime.shutdown_timeout(LOG_FLUSH_TIMEOUT);
    result
}

/// As [`run`], on the caller's threads, and with no upgrades.
pub async fn run_in_place(
    source: Source,
    home: Option<PathBuf>,
    agent: Option<Agent>,
) -> Result<()> {
    run_as(None, source, home, agent).await
}

async fn run_as(
    program: Option<PathBuf>,
    source: Source,
    home: Option<PathBuf>,
    agent: Option<Agent>,
) -> Result<()> {
    let mut signals = Signals::install()?;
    let mut daemon = tokio::select! {
        started = Box::pin(Daemon::start(program, source, home, agent)) => started?,
        () = signals.stopped() => return Ok(()),
    };
    match daemon.serve(&mut signals).await? {
        Some(newest) => daemon.drain(newest, signals).await,
        None => Ok(()),
    }
}

impl Daemon {
    /// Present on a node of a fleet.
    fn usage(&self) -> Option<Arc<UsageCounters>> {
        self.last_good.fleet.as_ref().map(|fleet| fleet.usage.clone())
    }
}

impl AdminPort {
    fn serve(&mut self, shared: &Arc<GatewayContext>) {
        self.task.get_or_insert_with(|| {
            tracing::info!("health and metrics on {}", self.socket.address);
            tokio::spawn(admin::serve(self.socket.clone(), shared.clone()))
        });
    }
}

impl Drop for AdminPort {
    fn drop(&mut self) {
        self.task.iter().for_each(JoinHandle::abort);
    }
}
