//! Starting a gateway, by itself or in place of a running one.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, ensure};
use qshield_net::systemd;
use tokio::task::spawn_blocking;
use tracing::warn;

use super::{AdminPort, Daemon};
use crate::config::settings::{InitialWindow, Settings};
use crate::intercept::reconciler::FirewallReconciler;
use crate::io::listen::ListenSocket;
use crate::io::{inherited, link_state, memory, window};
use crate::load::file_cache::FileCache;
use crate::load::reload::{Schedule, Source};
use crate::load::window_advice;
use crate::node::{Agent, ConfigUpdate, UpdateReceiver};
use crate::server::gateway::Gateway;
use crate::state::context::GatewayContext;
use crate::telemetry::access_log::AccessLog;
use crate::upgrade::launch;
use crate::upgrade::messages::Order;
use crate::upgrade::old_processes::OldProcesses;
use crate::upgrade::takeover::Takeover;

impl Daemon {
    /// Returns once it accepts clients.
    pub(super) async fn start(
        program: Option<PathBuf>,
        source: Source,
        home: Option<PathBuf>,
        agent: Option<Agent>,
    ) -> Result<Self> {
        let joined = agent.is_some();
        let Settings { process, listeners, .. } = source.settings(joined)?;
        let mut takeover = if launch::is_upgrade() { Some(Takeover::begin().await?) } else { None };
        let handover = takeover.as_mut().and_then(|takeover| takeover.node.take());
        ensure!(
            takeover.is_none() || handover.is_some() == joined,
            "the home has joined or left a fleet since the gateway started; restart it instead"
        );
        let (access_log, _flush_log_at_exit) = AccessLog::open(process.access_log.as_ref())?;
        memory::enforce(process.max_memory);
        let shared = GatewayContext::new(access_log, &listeners);

        let admin = process.admin.as_ref().map(|address| {
            let handed = takeover.as_ref().and_then(|takeover| takeover.admin_socket(address));
            handed.map_or_else(|| ListenSocket::bind(address, false).map(Arc::new), Ok)
        });
        let mut admin = admin.transpose()?.map(|socket| AdminPort { socket, task: None });
        // Enrolling can take a while. In an upgrade, the old process still answers.
        if let Some(admin) = admin.as_mut().filter(|_| joined && takeover.is_none()) {
            admin.serve(&shared);
        }

        let mut updates = UpdateReceiver::start(agent, handover, &shared);
        let load = |fleet| {
            let (source, home) = (source.clone(), home.clone());
            spawn_blocking(move || source.load(home.as_deref(), &FileCache::default(), fleet))
        };
        let (prepared, files, first_update) = if joined {
            loop {
                let ConfigUpdate { fleet_config, snapshot, store, reply } =
                    updates.next_update().await?;
                let (prepared, files) = load(Some(fleet_config)).await?;
                match prepared.and_then(|prepared| store().map(|()| prepared)) {
                    Ok(prepared) => break (prepared, files, Some((snapshot, reply))),
                    Err(error) => drop(reply.send(Err(error))),
                }
            }
        } else {
            let (prepared, files) = load(None).await?;
            (prepared?, files, None)
        };

        let mut daemon = Self {
            source,
            home,
            process,
            program: takeover.as_ref().map(|takeover| takeover.program.clone()).or(program),
            generation: takeover.as_ref().map_or(0, |takeover| takeover.generation),
            gateway: Gateway::new(shared.clone()),
            shared,
            admin,
            firewall: FirewallReconciler::default(),
            window_hook: None,
            updates,
            old_processes: OldProcesses::default(),
            applied_files: files.digest(),
            schedule: Schedule::after_success(files, prepared.renew_at),
            last_good: Arc::new(prepared),
            renewals: Default::default(),
            refusal: None,
            _flush_log_at_exit,
        };
        match takeover {
            Some(takeover) => daemon.take_over(takeover).await?,
            None => daemon.open().await?,
        }
        if let Some((node, reply)) = first_update {
            daemon.old_processes.tell(&Order::Enforce { node }).await;
            let _ = reply.send(Ok(Vec::new()));
        }
        Ok(daemon)
    }

    async fn open(&mut self) -> Result<()> {
        self.window_hook =
            window_advice::hook(self.process.initial_window, &self.last_good.services);
        let opened = self.switch_to(&self.last_good.clone(), None).await?;
        self.admin.iter_mut().for_each(|admin| admin.serve(&self.shared));
        self.check_inherited_sockets();
        self.announce(&[], opened);
        systemd::ready();
        Ok(())
    }

    /// Accepts no client until all that can fail is done, so that a failure loses none.
    async fn take_over(&mut self, mut takeover: Takeover) -> Result<()> {
        let wants_hook = self.process.initial_window == InitialWindow::Auto;
        self.window_hook =
            takeover.window_hook.take().map(|link| window::adopt_hook(link, wants_hook));
        if wants_hook && self.window_hook.is_none() {
            warn!(
                "initial_window works only on sockets that were opened with it; restart the gateway"
            );
        }

        link_state::number_links_for(self.generation);
        let new = self.last_good.clone();
        self.gateway.offer(std::mem::take(&mut takeover.listeners));
        let sockets = self.gateway.bind(&new.services, new.ruleset.as_ref())?;
        self.firewall.check(new.ruleset.as_ref()).await?;
        self.firewall.apply(new.ruleset.as_ref()).await?;
        let committed = takeover.ready().await?;

        let opened = self.gateway.apply(&new.services, sockets).await;
        self.admin.iter_mut().for_each(|admin| admin.serve(&self.shared));
        self.check_inherited_sockets();
        self.announce(&[], opened);
        self.old_processes = committed.serving(self.usage()).await?;
        // The files may hold changes that only this release accepts.
        self.old_processes.tell(&Order::Reload { files: self.applied_files.clone() }).await;
        Ok(())
    }

    fn check_inherited_sockets(&self) {
        let mut addresses = inherited::addresses();
        addresses.retain(|one| self.process.admin.as_ref() != Some(one));
        for address in addresses {
            if !self.gateway.listens_on(&address) {
                warn!(
                    "no listener has the inherited socket {address}, so its clients hang; give `listen` that address"
                );
            } else if self.process.initial_window == InitialWindow::Auto {
                warn!(
                    "initial_window can't work on the inherited socket {address}; set initcwnd on the route"
                );
            }
        }
    }
}
