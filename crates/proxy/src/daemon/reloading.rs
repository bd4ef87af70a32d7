//! Switching a running gateway to new settings, from its files or its fleet.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::Result;
use qshield_net::address::ListenAddress;
use tokio::task::spawn_blocking;
use tokio::time::sleep;
use tracing::{error, info, warn};

use super::Daemon;
use crate::hints;
use crate::load::prepare::Prepared;
use crate::load::reload::{self, Schedule};
use crate::load::watched::Watched;
use crate::node::{ConfigUpdate, FleetConfig, Store};
use crate::state::service::Service;
use crate::tracker::Tracker;
use crate::upgrade::messages::Order;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

impl Daemon {
    /// Nothing is stored that can't be enforced, and nothing is enforced that isn't stored.
    pub(super) async fn apply_update(&mut self, update: ConfigUpdate) {
        let ConfigUpdate { fleet_config, snapshot, store, reply } = update;
        let applied = self.enforce(fleet_config, Some(store)).await;
        if applied.is_ok() {
            self.old_processes.tell(&Order::Enforce { node: snapshot }).await;
            self.old_processes.settle().await;
        }
        let _ = reply.send(applied);
    }

    /// Gives the dials that began under the settings before.
    pub(super) async fn enforce(
        &mut self,
        fleet_config: FleetConfig,
        store: Option<Store>,
    ) -> Result<Vec<Tracker>> {
        let (home, last_good) = (self.home.clone(), self.last_good.clone());
        let prepared = spawn_blocking(move || {
            let cache = last_good.cache.clone();
            reload::prepare_again(&last_good, home.as_deref(), cache, Some(fleet_config))
        });
        let earlier = self.last_good.services.iter().filter_map(|service| service.fleet.as_ref());
        let dials = earlier.map(|fleet| fleet.dials.clone()).collect();
        self.adopt(prepared.await?, store).await.map(|()| dials)
    }

    pub(super) async fn reload(&mut self) -> Result<()> {
        let (prepared, files) = self.read_files().await?;
        // The next look finds all the files.
        let Some(prepared) = prepared else {
            self.schedule = Schedule::after_refusal(files, SystemTime::now());
            return Ok(());
        };

        let applied = self.adopt(prepared, None).await;
        self.shared.metrics.reloaded(applied.is_ok());
        let Err(error) = applied else {
            self.applied_files = files.digest();
            self.old_processes.tell(&Order::Reload { files: self.applied_files.clone() }).await;
            info!("reloaded");
            self.refusal = None;
            self.schedule = Schedule::after_success(files, self.last_good.renew_at);
            return Ok(());
        };
        let mut refusal = format!("{error:#}");
        if let Err(error) = self.renew_if_due().await {
            refusal += &format!("; renewal failed too: {error:#}");
        }
        if self.refusal.as_ref() != Some(&refusal) || *self.schedule.files() != files {
            error!("reload refused, so the last good settings stay: {refusal}");
        }
        self.refusal = Some(refusal);
        self.schedule = Schedule::after_refusal(files, SystemTime::now());
        Ok(())
    }

    /// Gives no settings if a swap in mid-read may have mixed old files with new.
    pub(super) async fn read_files(&mut self) -> Result<(Option<Result<Prepared>>, Watched)> {
        let (source, home, last_good) =
            (self.source.clone(), self.home.clone(), self.last_good.clone());
        let read = move || {
            let (prepared, files) =
                source.load(home.as_deref(), &last_good.cache, last_good.fleet.clone());
            ((files.again() == files).then_some(prepared), files)
        };
        Ok(spawn_blocking(read).await?)
    }

    /// A broken file mustn't let the local CA's certificates run out, or hold up a revocation.
    pub(super) async fn renew_if_due(&mut self) -> Result<()> {
        let (home, last_good) = (self.home.clone(), self.last_good.clone());
        match spawn_blocking(move || reload::renew(&last_good, home.as_deref(), SystemTime::now()))
            .await?
        {
            Some(prepared) => self.adopt(prepared, None).await,
            None => Ok(()),
        }
    }

    pub(super) async fn adopt(
        &mut self,
        prepared: Result<Prepared>,
        store: Option<Store>,
    ) -> Result<()> {
        let mut prepared = prepared?;
        if self.gateway.is_draining() {
            if let Some(store) = store {
                spawn_blocking(store).await??;
            }
            self.gateway.follow(&prepared.services);
            self.last_good = Arc::new(prepared);
            return Ok(());
        }
        if prepared.settings.process != self.process {
            let note = "workers, max_memory, admin, access_log and shutdown_timeout change only with a restart or SIGUSR2, and initial_window with a restart";
            prepared.warnings.push(note.to_owned());
        }
        let opened = self.switch_to(&prepared, store).await?;
        let previous = std::mem::replace(&mut self.last_good, Arc::new(prepared));
        self.announce(&previous.warnings, opened);
        Ok(())
    }

    /// Every step that can fail comes before any client meets the new settings. Sockets come first,
    /// so that nothing is redirected to a closed port.
    pub(super) async fn switch_to(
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

    pub(super) fn announce(
        &mut self,
        old_warnings: &[String],
        opened: Vec<(ListenAddress, Arc<Service>)>,
    ) {
        self.updates.describe(&self.last_good.description);
        self.renewals.follow(&self.last_good, &self.shared.metrics);
        self.shared.metrics.hold_crls(self.last_good.cache.crls.in_use(), SystemTime::now());
        let old_warnings = HashSet::<&String>::from_iter(old_warnings);
        for warning in self.last_good.warnings.iter().filter(|new| !old_warnings.contains(new)) {
            warn!("{warning}");
        }
        let services = self.last_good.services.iter().map(Arc::as_ptr);
        let listeners: HashMap<_, _> = services.zip(&self.last_good.settings.listeners).collect();
        for (address, service) in opened {
            let listener = listeners.get(&Arc::as_ptr(&service));
            // Hints are for a first start, and running curl for them would hold up a handover.
            let home = self.home.as_deref().filter(|_| self.generation == 0);
            if let Some((home, listener)) = home.zip(listener) {
                for hint in hints::for_listener(home, &address, listener, &service) {
                    info!("{hint}");
                }
            }
            info!("listening on {address} ({})", service.describe().join("; "));
        }
    }
}

pub(super) async fn due(schedule: &mut Schedule) -> Result<()> {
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
