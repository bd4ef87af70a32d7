//! The running listeners, and switching them to new settings.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::accept::AcceptLoop;
use super::redirect_listener::{Listeners, RedirectListener};
use crate::config::address::ListenAddress;
use crate::intercept::ruleset::Ruleset;
use crate::io::handshake_limiter::HandshakeLimiter;
use crate::io::listen::ListenSocket;
use crate::link;
use crate::link::pool_supply::PoolOwner;
use crate::node::Standing;
use crate::state::service::Service;
use crate::telemetry::access_line::{Line, Record, Traffic};
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::metrics::{ListenerMetrics, Metrics};
use crate::telemetry::outcome::{CloseReason, Outcome};
use crate::upstream::link_pool::LinkPools;

pub(crate) struct Gateway {
    shared: Arc<GatewayContext>,
    listeners: Vec<RunningListener>,
    redirects: Vec<RedirectListener>,
    /// Listeners that were removed and may still have connections.
    retired: Vec<watch::Sender<ListenerState>>,
}

/// What every connection shares.
pub(crate) struct GatewayContext {
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) access_log: AccessLog,
    pub(crate) stopping: watch::Sender<bool>,
    /// Present on a node of a fleet.
    pub(crate) standing: Mutex<Option<Standing>>,
    /// Connections check themselves one at a time, so that a reload doesn't stall traffic.
    pub(crate) recheck_turn: Semaphore,
    pub(crate) handshakes: HandshakeLimiter,
    /// Held from before the firewall's rules change until the listeners have followed them.
    pub(crate) switching: tokio::sync::Mutex<()>,
}

/// A listener's settings now. Each connection holds one receiver of this, and nothing else does,
/// so the channel is also the register of live connections.
#[derive(Clone)]
pub(crate) struct ListenerState {
    pub(crate) service: Arc<Service>,
    pub(crate) metrics: Arc<ListenerMetrics>,
    pub(crate) link_pools: LinkPools,
    pub(crate) since: Instant,
    /// When and why every connection must close, once the listener has.
    pub(crate) closing: Option<(Instant, &'static str)>,
}

pub(crate) struct Sockets {
    /// One for each service.
    listeners: Vec<Arc<ListenSocket>>,
    redirects: Vec<Arc<ListenSocket>>,
}

struct RunningListener {
    socket: Arc<ListenSocket>,
    current: watch::Sender<ListenerState>,
    /// The same settings again, as the register of the links that the listener has dialled.
    links: watch::Sender<ListenerState>,
    /// Absent behind a door.
    accept_loop: Option<AcceptLoop>,
}

impl GatewayContext {
    pub(crate) fn new(access_log: AccessLog) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        Arc::new(Self {
            metrics,
            access_log,
            stopping: watch::Sender::new(false),
            standing: Mutex::default(),
            recheck_turn: Semaphore::new(1),
            handshakes: HandshakeLimiter::new(),
            switching: tokio::sync::Mutex::default(),
        })
    }

    /// Counts and logs a connection that has ended.
    pub(crate) fn record(
        &self,
        metrics: &ListenerMetrics,
        record: &Record,
        traffic: Option<Traffic<'_>>,
        ending: Option<&CloseReason>,
    ) {
        let outcome = ending.map_or(Outcome::Ok, |ending| ending.outcome);
        metrics.ended(outcome, traffic.map(|traffic| traffic.bytes).unwrap_or_default());
        let never_worked = traffic.is_none() || outcome == Outcome::PeerRefused;
        if let Some(suppressed) =
            self.access_log.admit(&metrics.label, record.peer, ending.filter(|_| never_worked))
        {
            self.access_log
                .write(|| Line::new(&metrics.label, record, traffic, ending, suppressed));
        }
    }
}

impl Gateway {
    pub(crate) fn new(shared: Arc<GatewayContext>) -> Self {
        Self { shared, listeners: Vec::new(), redirects: Vec::new(), retired: Vec::new() }
    }

    /// Opens the sockets that these services lack, and changes nothing else. Their clients wait in
    /// the kernel's backlog.
    pub(crate) fn bind(
        &self,
        services: &[Arc<Service>],
        ruleset: Option<&Ruleset>,
    ) -> Result<Sockets> {
        let redirects = self.bind_redirects(ruleset)?;
        Ok(Sockets { listeners: self.bind_listeners(services, &redirects)?, redirects })
    }

    /// Switches to these services, which can't fail. Gives the address of each that is new.
    pub(crate) async fn apply(
        &mut self,
        services: &[Arc<Service>],
        Sockets { listeners: sockets, redirects }: Sockets,
    ) -> Vec<(ListenAddress, Arc<Service>)> {
        let mut previous = std::mem::take(&mut self.listeners);
        let mut opened = Vec::new();
        for (socket, service) in sockets.into_iter().zip(services) {
            if let Err(error) = socket.set_options(&service.limits) {
                tracing::warn!("can't set keepalive or mss on {}: {error}", socket.address);
            }
            let label = service.label.clone().unwrap_or_else(|| socket.address.to_string());
            let tally = service.fleet.as_ref().map(|fleet| fleet.tally.all.clone());
            let metrics = Arc::new(self.shared.metrics.listener(label.into(), tally));
            let old = previous.iter().position(|old| {
                Arc::ptr_eq(&old.socket, &socket) && old.intercepted() == service.intercepted()
            });
            let old = old.map(|index| previous.swap_remove(index));
            let old_pools = old.as_ref().map(|old| old.current.borrow().link_pools.clone());
            let (link_pools, new_pools) = old_pools.unwrap_or_default().carry_over(service);
            let (service, since) = (service.clone(), Instant::now());
            let current = ListenerState { service, metrics, link_pools, since, closing: None };
            let running = match old {
                Some(old) => {
                    old.links.send_replace(current.clone());
                    old.current.send_replace(current);
                    old
                }
                None => {
                    opened.push((socket.address.clone(), current.service.clone()));
                    RunningListener::start(socket, current, &self.shared)
                }
            };
            for pool in new_pools {
                let (current, listener) = (running.links.subscribe(), running.current.clone());
                tokio::spawn(link::pool_supply::maintain_pool(PoolOwner {
                    pool,
                    current,
                    listener,
                    shared: self.shared.clone(),
                }));
            }
            self.listeners.push(running);
        }

        self.switch_redirects(redirects).await;

        self.retired.retain(|current| !current.is_closed());
        for removed in previous {
            match removed.intercepted() {
                Some(address) => tracing::info!("no longer intercepting {address}"),
                None => tracing::info!("no longer listening on {}", removed.socket.address),
            }
            let deadline = Instant::now() + removed.current.borrow().service.drain();
            for register in removed.stop_accepting().await {
                close_by(&register, deadline, "its listener was removed");
                self.retired.push(register);
            }
        }
        let certificates = self.listeners.iter().zip(services).flat_map(|(listener, service)| {
            let label = listener.current.borrow().metrics.label.clone();
            service.credentials().map(move |credential| (label.clone(), credential))
        });
        self.shared.metrics.applied(certificates);
        opened
    }

    fn bind_redirects(&self, ruleset: Option<&Ruleset>) -> Result<Vec<Arc<ListenSocket>>> {
        let bind = |address| match self.redirects.iter().find(|old| old.socket.address == address) {
            Some(old) => Ok(old.socket.clone()),
            None => ListenSocket::bind(&address, true).map(Arc::new),
        };
        let redirects = ruleset.into_iter().flat_map(Ruleset::redirects).map(ListenAddress::Tcp);
        redirects
            .map(bind)
            .collect::<Result<_>>()
            .context("a host has one sidecar, which takes CAP_NET_ADMIN and its own ports")
    }

    fn bind_listeners(
        &self,
        services: &[Arc<Service>],
        redirects: &[Arc<ListenSocket>],
    ) -> Result<Vec<Arc<ListenSocket>>> {
        let mut sockets: Vec<Arc<ListenSocket>> = Vec::new();
        for service in services {
            let is_free = |old: &&RunningListener| {
                old.intercepted().is_none()
                    && !sockets.iter().any(|one| Arc::ptr_eq(one, &old.socket))
            };
            let mut unclaimed = self.listeners.iter().filter(is_free);
            let bound = match service.intercepts {
                Some(_) => redirects.iter().find(|redirect| redirect.address == service.listen),
                None => unclaimed
                    .find(|old| old.current.borrow().service.listen == service.listen)
                    .map(|old| &old.socket),
            };
            sockets.push(match bound {
                Some(socket) => socket.clone(),
                None => Arc::new(ListenSocket::bind(
                    &service.listen,
                    shares_port_with_ipv4(service, services),
                )?),
            });
        }
        Ok(sockets)
    }

    async fn switch_redirects(&mut self, sockets: Vec<Arc<ListenSocket>>) {
        let mut previous = std::mem::take(&mut self.redirects);
        for socket in sockets {
            let behind = self.listeners.iter().filter(|one| Arc::ptr_eq(&one.socket, &socket));
            let behind: Listeners =
                behind.filter_map(|one| Some((one.intercepted()?, one.current.clone()))).collect();
            self.redirects.push(
                match previous.iter().position(|old| Arc::ptr_eq(&old.socket, &socket)) {
                    Some(index) => {
                        previous[index].lead_to(behind);
                        previous.swap_remove(index)
                    }
                    None => RedirectListener::open(socket, behind, &self.shared),
                },
            );
        }
        for redirect in previous {
            redirect.close().await;
        }
    }

    pub(crate) fn listens_on(&self, address: &ListenAddress) -> bool {
        let redirects = self.redirects.iter().map(|redirect| &redirect.socket);
        self.listeners
            .iter()
            .map(|one| &one.socket)
            .chain(redirects)
            .any(|one| one.address == *address)
    }

    /// Stops listening, and gives connections until `deadline`. A second call may shorten it.
    pub(crate) async fn stop(&mut self, deadline: Instant) {
        self.shared.stopping.send_replace(true);
        self.switch_redirects(Vec::new()).await;
        while let Some(listener) = self.listeners.pop() {
            self.retired.extend(listener.stop_accepting().await);
        }
        for current in &self.retired {
            close_by(current, deadline, "the gateway stopped");
        }
    }

    /// After [`Self::stop`], waits until no connection is left.
    pub(crate) async fn emptied(&self) {
        for current in &self.retired {
            current.closed().await;
        }
    }
}

impl RunningListener {
    fn start(
        socket: Arc<ListenSocket>,
        current: ListenerState,
        shared: &Arc<GatewayContext>,
    ) -> Self {
        let has_own_socket = current.service.intercepts.is_none();
        let (links, current) = (watch::Sender::new(current.clone()), watch::Sender::new(current));
        let accept_loop = has_own_socket
            .then(|| AcceptLoop::for_listener(socket.clone(), current.clone(), shared.clone()));
        Self { socket, current, links, accept_loop }
    }

    fn intercepted(&self) -> Option<SocketAddr> {
        self.current.borrow().service.intercepted()
    }

    async fn stop_accepting(self) -> [watch::Sender<ListenerState>; 2] {
        if let Some(accept_loop) = self.accept_loop {
            accept_loop.stop().await;
        }
        [self.current, self.links]
    }
}

fn close_by(current: &watch::Sender<ListenerState>, deadline: Instant, why: &'static str) {
    current.send_modify(|current| {
        current.closing = current.closing.into_iter().chain([(deadline, why)]).min();
    });
}

fn shares_port_with_ipv4(service: &Service, all: &[Arc<Service>]) -> bool {
    all.iter().any(|other| match (&service.listen, &other.listen) {
        (ListenAddress::Tcp(ours), ListenAddress::Tcp(theirs)) => {
            theirs.is_ipv4() && theirs.port() == ours.port() && ours.port() != 0
        }
        _ => false,
    })
}
