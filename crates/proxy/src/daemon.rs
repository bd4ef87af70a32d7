//! Starting, reloading and stopping a gateway.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use qshield_net::address::ListenAddress;
use qshield_net::prepare_process;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tracing::{error, info, warn};

use crate::config::settings::{InitialWindow, Process};
use crate::hints;
use crate::intercept::reconciler::FirewallReconciler;
use crate::io::inherited;
use crate::io::listen::ListenSocket;
use crate::load::file_cache::FileCache;
use crate::load::prepare::Prepared;
use crate::load::reload::{self, Schedule, Source};
use crate::load::watched::Watched;
use crate::load::window_advice;
use crate::node::{Agent, ConfigUpdate, Store, UpdateReceiver};
use crate::server::admin;
use crate::server::gateway::Gateway;
use crate::state::context::GatewayContext;
use crate::state::service::Service;
use crate::telemetry::access_log::AccessLog;

const POLL_INTERVAL: Duration = Duration::from_millis(250);
/// The time that connections get to write their log lines once they are told to close.
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(500);

struct Daemon {
    source: Source,
    home: Option<PathBuf>,
    process: Process,
    shared: Arc<GatewayContext>,
    gateway: Gateway,
    firewall: FirewallReconciler,
    updates: UpdateReceiver,
    last_good: Arc<Prepared>,
    /// What was last said, so that each retry doesn't say it again.
    refusal: Option<String>,
}

/// Runs a gateway until SIGTERM or SIGINT. With an agent it is a node of a fleet.
pub fn run(source: Source, home: Option<PathBuf>, agent: Option<Agent>) -> Result<()> {
    inherited::warn_of_unusable();
    let runtime = prepare_process(source.settings(agent.is_some())?.process.workers)?;
    let result = runtime.block_on(run_in_place(source, home, agent));
    runtime.shutdown_timeout(LOG_FLUSH_TIMEOUT);
    result
}

/// As [`run`], on the caller's threads.
pub async fn run_in_place(
    source: Source,
    home: Option<PathBuf>,
    agent: Option<Agent>,
) -> Result<()> {
    let process = source.settings(agent.is_some())?.process;
    let (access_log, _flush_at_exit) = AccessLog::open(process.access_log.as_ref())?;
    let (shared, joined) = (GatewayContext::new(access_log), agent.is_some());
    let mut updates = UpdateReceiver::start(agent, &shared);

    let load = |fleet| source.load(home.as_deref(), &FileCache::default(), fleet);
    let (prepared, files, first_update) = if joined {
        loop {
            let ConfigUpdate { fleet_config, store, reply } = updates.next_update().await?;
            let (prepared, files) = load(Some(fleet_config));
            match prepared.and_then(|prepared| store().map(|()| prepared)) {
                Ok(prepared) => break (prepared, files, Some(reply)),
                Err(error) => drop(reply.send(Err(error))),
            }
        }
    } else {
        let (prepared, files) = load(None);
        (prepared?, files, None)
    };

    let (gateway, last_good) = (Gateway::new(shared.clone()), Arc::new(prepared));
    let mut daemon = Daemon {
        source,
        home,
        process,
        shared,
        gateway,
        firewall: FirewallReconciler::default(),
        updates,
        last_good,
        refusal: None,
    };
    let hangup = signal(SignalKind::hangup())?;
    let stop = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
    let _hook = window_advice::hook(daemon.process.initial_window, &daemon.last_good.services);
    daemon.open().await?;
    if let Some(reply) = first_update {
        let _ = reply.send(Ok(Vec::new()));
    }
    daemon.run(files, hangup, stop).await
}

impl Daemon {
    async fn open(&mut self) -> Result<()> {
        if let Some(address) = &self.process.admin {
            let socket = ListenSocket::bind(address, false)?;
            info!("health and metrics on {}", socket.address);
            tokio::spawn(admin::serve(socket, self.shared.clone()));
        }
        let opened = self.switch_to(&self.last_good.clone(), None).await?;
        for address in inherited::addresses().filter(|one| self.process.admin.as_ref() != Some(one))
        {
            if !self.gateway.listens_on(address) {
                warn!(
                    "no listener has the inherited socket {address}, so its clients hang; give `listen` that address"
                );
            } else if self.process.initial_window == InitialWindow::Auto {
                warn!(
                    "initial_window can't work on the inherited socket {address}; set initcwnd on the route"
                );
            }
        }
        self.announce(&[], opened);
        Ok(())
    }

    async fn run(
        mut self,
        files: Watched,
        mut hangup: Signal,
        mut stop: [Signal; 2],
    ) -> Result<()> {
        let mut schedule = Schedule::after_success(files, self.last_good.renew_at);
        loop {
            let asked = tokio::select! {
                () = either(&mut stop) => break,
                _ = hangup.recv() => true,
                due = due(&mut schedule) => due.map(|()| false)?,
                update = self.updates.next_update() => {
                    self.apply_update(update?).await?;
                    continue;
                }
            };
            if asked {
                self.shared.access_log.reopen();
                self.refusal = None;
            }
            schedule = self.reload(&schedule).await?;
        }

        let time_limit = self.process.shutdown_timeout();
        info!(
            "stopping; open connections have {}, or signal again",
            humantime::format_duration(time_limit)
        );
        let deadline = Instant::now() + time_limit;
        self.firewall.release().await;
        self.gateway.stop(deadline).await;
        tokio::select! {
            () = self.gateway.emptied() => {}
            () = sleep_until(deadline) => {}
            () = either(&mut stop) => self.gateway.stop(Instant::now()).await,
        }
        let _ = timeout(LOG_FLUSH_TIMEOUT, async {
            tokio::join!(self.gateway.emptied(), self.updates.finish())
        })
        .await;
        Ok(())
    }

    /// Nothing is stored that can't be enforced, and nothing is enforced that isn't stored.
    async fn apply_update(
        &mut self,
        ConfigUpdate { fleet_config, store, reply }: ConfigUpdate,
    ) -> Result<()> {
        let (home, last_good) = (self.home.clone(), self.last_good.clone());
        let prepared = spawn_blocking(move || {
            let cache = last_good.cache.clone();
            reload::prepare_again(&last_good, home.as_deref(), cache, Some(fleet_config))
        });
        let earlier = self.last_good.services.iter().filter_map(|service| service.fleet.as_ref());
        let dials = earlier.map(|fleet| fleet.dials.clone()).collect();
        let _ = reply.send(self.adopt(prepared.await?, Some(store)).await.map(|()| dials));
        Ok(())
    }

    async fn reload(&mut self, schedule: &Schedule) -> Result<Schedule> {
        let (source, home, last_good) =
            (self.source.clone(), self.home.clone(), self.last_good.clone());
        let (prepared, files, is_torn) = spawn_blocking(move || {
            let (prepared, files) =
                source.load(home.as_deref(), &last_good.cache, last_good.fleet.clone());
            let is_torn = files.again() != files;
            (prepared, files, is_torn)
        })
        .await?;
        // A swap in mid-read may have mixed old files with new. The next look finds them all.
        if is_torn {
            return Ok(Schedule::after_refusal(files, SystemTime::now()));
        }

        let applied = self.adopt(prepared, None).await;
        self.shared.metrics.reloaded(applied.is_ok());
        let Err(error) = applied else {
            info!("reloaded");
            self.refusal = None;
            return Ok(Schedule::after_success(files, self.last_good.renew_at));
        };
        let mut refusal = format!("{error:#}");
        if let Err(error) = self.renew_if_due().await {
            refusal += &format!("; renewal failed too: {error:#}");
        }
        if self.refusal.as_ref() != Some(&refusal) || *schedule.files() != files {
            error!("reload refused, so the last good settings stay: {refusal}");
        }
        self.refusal = Some(refusal);
        Ok(Schedule::after_refusal(files, SystemTime::now()))
    }

    /// A broken file mustn't let the local CA's certificates run out, or hold up a revocation.
    async fn renew_if_due(&mut self) -> Result<()> {
        let (home, last_good) = (self.home.clone(), self.last_good.clone());
        match spawn_blocking(move || reload::renew(&last_good, home.as_deref(), SystemTime::now()))
            .await?
        {
            Some(prepared) => self.adopt(prepared, None).await,
            None => Ok(()),
        }
    }

    async fn adopt(&mut self, prepared: Result<Prepared>, store: Option<Store>) -> Result<()> {
        let mut prepared = prepared?;
        if prepared.settings.process != self.process {
            let note = "workers, admin, access_log, initial_window and shutdown_timeout change only with a restart";
            prepared.warnings.push(note.to_owned());
        }
        let opened = self.switch_to(&prepared, store).await?;
        let previous = std::mem::replace(&mut self.last_good, Arc::new(prepared));
        self.announce(&previous.warnings, opened);
        Ok(())
    }

    /// Every step that can fail comes before any client meets the new settings. Sockets come first,
    /// so that nothing is redirected to a closed port.
    async fn switch_to(
        &mut self,
        new: &Prepared,
        store: Option<Store>,
    ) -> Result<Vec<(ListenAddress, Arc<Service>)>> {
        let sockets = self.gateway.bind(&new.services, new.ruleset.as_ref())?;
        self.firewall.check(new.ruleset.as_ref()).await?;
        if let Some(store) = store {
            spawn_blocking(store).await??;
        }
        let _switching = self.shared.switching.lock().await;
        self.firewall.apply(new.ruleset.as_ref()).await?;
        Ok(self.gateway.apply(&new.services, sockets).await)
    }

    fn announce(&self, old_warnings: &[String], opened: Vec<(ListenAddress, Arc<Service>)>) {
        self.updates.describe(&self.last_good.description);
        self.shared.metrics.hold_crls(self.last_good.cache.crls.in_use(), SystemTime::now());
        for warning in self.last_good.warnings.iter().filter(|new| !old_warnings.contains(new)) {
            warn!("{warning}");
        }
        for (address, service) in opened {
            let mut listeners =
                self.last_good.settings.listeners.iter().zip(&self.last_good.services);
            let listener = listeners.find(|(_, other)| Arc::ptr_eq(other, &service));
            if let Some((home, (listener, _))) = self.home.as_deref().zip(listener) {
                for hint in hints::for_listener(home, &address, listener, &service) {
                    info!("{hint}");
                }
            }
            let routes: Vec<String> = service.routes.iter().map(|route| route.describe()).collect();
            info!("listening on {address} ({})", routes.join("; "));
        }
    }
}

async fn due(schedule: &mut Schedule) -> Result<()> {
    loop {
        sleep(POLL_INTERVAL).await;
        // A file system can hang, and the workers mustn't.
        let files = schedule.files().clone();
        let files =
            if files.is_empty() { files } else { spawn_blocking(move || files.again()).await? };
        if schedule.is_due(files, SystemTime::now()) {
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
