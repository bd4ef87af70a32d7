//! The running listeners, and switching them to new settings.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result};
use tokio::sync::{Semaphore, watch};
use tokio::time::Instant;

use super::accept::Accepting;
use super::redirect_listener::{Door, Listeners};
use crate::config::address::ListenAddress;
use crate::intercept::ruleset::Ruleset;
use crate::io::handshake_limiter::Crowd;
use crate::io::listen::Bound;
use crate::link;
use crate::link::pool_supply::Home;
use crate::node::Standing;
use crate::state::service::Service;
use crate::telemetry::access_line::{Line, Record, Traffic};
use crate::telemetry::access_log::AccessLog;
use crate::telemetry::metrics::{ListenerMetrics, Metrics};
use crate::telemetry::outcome::{Ending, Outcome};
use crate::upstream::link_pool::Lanes;

pub(crate) struct Gateway {
    shared: Arc<Shared>,
    listeners: Vec<Running>,
    doors: Vec<Door>,
    /// Listeners that were removed and may still have connections.
    retired: Vec<watch::Sender<Current>>,
}

/// What every connection shares.
pub(crate) struct Shared {
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) access_log: AccessLog,
    pub(crate) stopping: watch::Sender<bool>,
    /// Present on a node of a fleet.
    pub(crate) standing: Mutex<Option<Standing>>,
    /// Connections check themselves one at a time, so that a reload doesn't stall traffic.
    pub(crate) recheck_turn: Semaphore,
    pub(crate) crowd: Crowd,
    /// Held from before the firewall's rules change until the listeners have followed them.
    pub(crate) switching: tokio::sync::Mutex<()>,
}

/// A listener's settings now. Each connection holds one receiver of this, and nothing else does,
/// so the channel is also the register of live connections.
#[derive(Clone)]
pub(crate) struct Current {
    pub(crate) service: Arc<Service>,
    pub(crate) metrics: Arc<ListenerMetrics>,
    pub(crate) lanes: Lanes,
    pub(crate) since: Instant,
    /// When and why every connection must close, once the listener has.
    pub(crate) closing: Option<(Instant, &'static str)>,
}

pub(crate) struct Sockets {
    /// One for each service.
    listeners: Vec<Arc<Bound>>,
    doors: Vec<Arc<Bound>>,
}

struct Running {
    socket: Arc<Bound>,
    current: watch::Sender<Current>,
    /// The same settings again, as the register of the links that the listener has dialled.
    links: watch::Sender<Current>,
    /// Absent behind a door.
    accepting: Option<Accepting>,
}

impl Shared {
    pub(crate) fn new(access_log: AccessLog) -> Arc<Self> {
        let metrics = Arc::new(Metrics::new());
        Arc::new(Self {
            metrics,
            access_log,
            stopping: watch::Sender::new(false),
            standing: Mutex::default(),
            recheck_turn: Semaphore::new(1),
            crowd: Crowd::new(),
            switching: tokio::sync::Mutex::default(),
        })
    }

    /// Counts and logs a connection that has ended.
    pub(crate) fn record(
        &self,
        metrics: &ListenerMetrics,
        record: &Record,
        traffic: Option<Traffic<'_>>,
        ending: Option<&Ending>,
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
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, listeners: Vec::new(), doors: Vec::new(), retired: Vec::new() }
    }

    /// Opens the sockets that these services lack, and changes nothing else. Their clients wait in
    /// the kernel's backlog.
    pub(crate) fn bind(
        &self,
        services: &[Arc<Service>],
        ruleset: Option<&Ruleset>,
    ) -> Result<Sockets> {
        let doors = self.bind_doors(ruleset)?;
        Ok(Sockets { listeners: self.bind_listeners(services, &doors)?, doors })
    }

    /// Switches to these services, which can't fail. Gives the address of each that is new.
    pub(crate) async fn apply(
        &mut self,
        services: &[Arc<Service>],
        Sockets { listeners: sockets, doors }: Sockets,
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
            let old_lanes = old.as_ref().map(|old| old.current.borrow().lanes.clone());
            let (lanes, new_lanes) = old_lanes.unwrap_or_default().carry_over(service);
            let (service, since) = (service.clone(), Instant::now());
            let current = Current { service, metrics, lanes, since, closing: None };
            let running = match old {
                Some(old) => {
                    old.links.send_replace(current.clone());
                    old.current.send_replace(current);
                    old
                }
                None => {
                    opened.push((socket.address.clone(), current.service.clone()));
                    Running::start(socket, current, &self.shared)
                }
            };
            for lane in new_lanes {
                let (current, listener) = (running.links.subscribe(), running.current.clone());
                tokio::spawn(link::pool_supply::keep(Home {
                    lane,
                    current,
                    listener,
                    shared: self.shared.clone(),
                }));
            }
            self.listeners.push(running);
        }

        self.switch_doors(doors).await;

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

    fn bind_doors(&self, ruleset: Option<&Ruleset>) -> Result<Vec<Arc<Bound>>> {
        let bind = |address| match self.doors.iter().find(|old| old.socket.address == address) {
            Some(old) => Ok(old.socket.clone()),
            None => Bound::bind(&address, true).map(Arc::new),
        };
        let doors = ruleset.into_iter().flat_map(Ruleset::doors).map(ListenAddress::Tcp);
        doors
            .map(bind)
            .collect::<Result<_>>()
            .context("a host has one sidecar, which takes CAP_NET_ADMIN and its own ports")
    }

    fn bind_listeners(
        &self,
        services: &[Arc<Service>],
        doors: &[Arc<Bound>],
    ) -> Result<Vec<Arc<Bound>>> {
        let mut sockets: Vec<Arc<Bound>> = Vec::new();
        for service in services {
            let is_free = |old: &&Running| {
                old.intercepted().is_none()
                    && !sockets.iter().any(|one| Arc::ptr_eq(one, &old.socket))
            };
            let mut unclaimed = self.listeners.iter().filter(is_free);
            let bound = match service.intercepts {
                Some(_) => doors.iter().find(|door| door.address == service.listen),
                None => unclaimed
                    .find(|old| old.current.borrow().service.listen == service.listen)
                    .map(|old| &old.socket),
            };
            sockets.push(match bound {
                Some(socket) => socket.clone(),
                None => Arc::new(Bound::bind(
                    &service.listen,
                    shares_port_with_ipv4(service, services),
                )?),
            });
        }
        Ok(sockets)
    }

    async fn switch_doors(&mut self, sockets: Vec<Arc<Bound>>) {
        let mut previous = std::mem::take(&mut self.doors);
        for socket in sockets {
            let behind = self.listeners.iter().filter(|one| Arc::ptr_eq(&one.socket, &socket));
            let behind: Listeners =
                behind.filter_map(|one| Some((one.intercepted()?, one.current.clone()))).collect();
            self.doors.push(
                match previous.iter().position(|old| Arc::ptr_eq(&old.socket, &socket)) {
                    Some(index) => {
                        previous[index].lead_to(behind);
                        previous.swap_remove(index)
                    }
                    None => Door::open(socket, behind, &self.shared),
                },
            );
        }
        for door in previous {
            door.close().await;
        }
    }

    pub(crate) fn listens_on(&self, address: &ListenAddress) -> bool {
        let doors = self.doors.iter().map(|door| &door.socket);
        self.listeners.iter().map(|one| &one.socket).chain(doors).any(|one| one.address == *address)
    }

    /// Stops listening, and gives connections until `deadline`. A second call may shorten it.
    pub(crate) async fn stop(&mut self, deadline: Instant) {
        self.shared.stopping.send_replace(true);
        self.switch_doors(Vec::new()).await;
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

impl Running {
    fn start(socket: Arc<Bound>, current: Current, shared: &Arc<Shared>) -> Self {
        let has_own_socket = current.service.intercepts.is_none();
        let (links, current) = (watch::Sender::new(current.clone()), watch::Sender::new(current));
        let accepting = has_own_socket
            .then(|| Accepting::for_listener(socket.clone(), current.clone(), shared.clone()));
        Self { socket, current, links, accepting }
    }

    fn intercepted(&self) -> Option<SocketAddr> {
        self.current.borrow().service.intercepted()
    }

    async fn stop_accepting(self) -> [watch::Sender<Current>; 2] {
        if let Some(accepting) = self.accepting {
            accepting.stop().await;
        }
        [self.current, self.links]
    }
}

fn close_by(current: &watch::Sender<Current>, deadline: Instant, why: &'static str) {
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
