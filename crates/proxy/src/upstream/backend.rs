//! What is known of an upstream's addresses. It outlasts reloads, for as long as they are listed.

use std::fmt;
use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;
use qshield_net::address::UpstreamAddress;
use qshield_tls::Client;
use tokio::sync::{Notify, Semaphore, watch};
use tokio_util::sync::CancellationToken;

use super::health::Health;
use super::http_pool::Pool;
use super::link_pool::LinkPool;
use super::resolver::Answer;

/// Each costs PostgreSQL a process, and comes from someone who has proved nothing.
const MAX_CLEARTEXT_CANCELS: usize = 8;

/// The addresses of one entry in a route's `to`.
pub(crate) struct BackendSet {
    pub(crate) address: UpstreamAddress,
    is_linked: bool,
    pub(super) created: Instant,
    pub(crate) members: watch::Sender<Members>,
    /// Told when an address has failed, since others may have replaced it.
    pub(crate) may_be_stale: Notify,
    /// Cancelled once it is no longer listed, or its listener has closed and emptied.
    pub(crate) retired: CancellationToken,
}

#[derive(Clone, Default)]
pub(crate) struct Members {
    pub(crate) backends: Arc<[Arc<Backend>]>,
    /// Of a name's latest lookup.
    pub(crate) lookup_error: Option<String>,
    pub(super) looked_up: Option<Instant>,
}

/// One address of an upstream.
pub(crate) struct Backend {
    /// As `to` has it.
    pub(crate) upstream: Arc<str>,
    /// Never a name.
    pub(crate) address: UpstreamAddress,
    /// The same address, if it came from a name.
    pub(crate) resolved: Option<SocketAddr>,
    health: Mutex<Health>,
    /// What `health` says, for reading without its lock.
    is_healthy: AtomicBool,
    /// Told when it turns healthy, unhealthy or unreachable.
    pub(crate) changes: watch::Sender<()>,
    /// A readiness check has found it down, so no traffic may come to show that it is back.
    pub(crate) is_trial_wanted: AtomicBool,
    /// Connections, or on an HTTP route requests.
    pub(crate) active: AtomicUsize,
    pub(crate) selections: AtomicU64,
    pub(crate) ejections: AtomicU64,
    pub(super) last_turn: AtomicU64,
    pub(crate) http: Pool,
    pub(crate) links: Option<Arc<LinkPool>>,
    pub(crate) cleartext_cancels: Semaphore,
    pub(super) stalled_at: Mutex<Option<Instant>>,
    /// The usual one, and the one that asks for HTTP/2.
    clients: [Mutex<Option<OwnClient>>; 2],
    pub(crate) retired: CancellationToken,
}

/// The settings' TLS client, and one address's copy of it.
type OwnClient = (Weak<Client>, Arc<Client>);

impl BackendSet {
    pub(super) fn new(address: &UpstreamAddress, is_linked: bool) -> Arc<Self> {
        let (members, may_be_stale, retired) = Default::default();
        let (address, created) = (address.clone(), Instant::now());
        let set = Self { address, is_linked, created, members, may_be_stale, retired };
        if !matches!(set.address, UpstreamAddress::Named(..)) {
            let backends = [set.backend(None)].into();
            set.members.send_replace(Members { backends, ..Members::default() });
        }
        Arc::new(set)
    }

    pub(crate) fn backends(&self) -> Arc<[Arc<Backend>]> {
        self.members.borrow().backends.clone()
    }

    /// Takes a name's addresses, and gives those that are new. The others keep their places, so that
    /// failover stays with one address although DNS rotates them.
    pub(crate) fn update(&self, answer: &Answer, port: u16) -> Vec<Arc<Backend>> {
        let mut found = answer.addresses.clone();
        found.iter_mut().for_each(|address| address.set_port(port));
        let is_found = |one: &Arc<Backend>| one.resolved.is_some_and(|own| found.contains(&own));
        let (mut backends, gone): (Vec<_>, Vec<_>) =
            self.backends().iter().cloned().partition(is_found);
        let kept = backends.len();
        for address in found {
            if !backends.iter().any(|one| one.resolved == Some(address)) {
                backends.push(self.backend(Some(address)));
            }
        }
        let new = backends[kept..].to_vec();
        let (lookup_error, looked_up) = (answer.error.clone(), Some(Instant::now()));
        self.members.send_replace(Members { backends: backends.into(), lookup_error, looked_up });
        gone.iter().for_each(|backend| backend.retired.cancel());
        new
    }

    fn backend(&self, resolved: Option<SocketAddr>) -> Arc<Backend> {
        Arc::new(Backend {
            upstream: self.address.to_string().into(),
            address: resolved.map_or_else(|| self.address.clone(), UpstreamAddress::Ip),
            resolved,
            health: Mutex::default(),
            is_healthy: AtomicBool::new(true),
            changes: watch::Sender::default(),
            is_trial_wanted: AtomicBool::default(),
            active: AtomicUsize::default(),
            selections: AtomicU64::default(),
            ejections: AtomicU64::default(),
            last_turn: AtomicU64::default(),
            http: Pool::default(),
            links: self.is_linked.then(Arc::default),
            cleartext_cancels: Semaphore::new(MAX_CLEARTEXT_CANCELS),
            stalled_at: Mutex::default(),
            clients: Default::default(),
            retired: self.retired.child_token(),
        })
    }
}

impl Members {
    /// Whether it is a name whose first lookup hasn't ended.
    pub(super) fn is_pending(&self) -> bool {
        self.backends.is_empty() && self.lookup_error.is_none()
    }
}

impl Backend {
    pub(crate) fn health<T>(&self, read: impl FnOnce(&Health) -> T) -> T {
        read(&self.health.lock())
    }

    pub(crate) fn is_healthy(&self) -> bool {
        self.is_healthy.load(Ordering::Relaxed)
    }

    pub(crate) fn report(&self, change: impl FnOnce(&mut Health)) {
        let summary = |health: &Health| (health.why_unhealthy().is_none(), health.is_unreachable());
        let mut health = self.health.lock();
        let before = summary(&health);
        change(&mut health);
        let after = summary(&health);
        if before != after {
            self.is_healthy.store(after.0, Ordering::Relaxed);
            drop(health);
            self.ejections.fetch_add((before.0 && !after.0).into(), Ordering::Relaxed);
            self.changes.send_replace(());
        }
    }

    /// One server can't resume another's sessions, so each address keeps its own tickets. They outlast
    /// a reload where they can.
    pub(super) fn own_client(&self, shared: &Arc<Client>, is_http2: bool) -> Arc<Client> {
        let mut held = self.clients[usize::from(is_http2)].lock();
        let earlier = held.take_if(|(source, _)| source.as_ptr() != Arc::as_ptr(shared));
        let earlier = earlier.as_ref().map(|(_, client)| &**client);
        let copy = || (Arc::downgrade(shared), Arc::new(shared.for_one_server(earlier)));
        held.get_or_insert_with(copy).1.clone()
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.resolved {
            Some(address) => write!(f, "{} ({address})", self.upstream),
            None => f.write_str(&self.upstream),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn an_address_keeps_its_state_and_place_for_as_long_as_it_is_in_the_answer(
            answers in prop::collection::vec(prop::collection::vec(0..6u8, 1..8), 1..9),
        ) {
            let set = BackendSet::new(&"db:80".parse().unwrap(), false);
            for mut hosts in answers {
                let at = |host: &u8, port| SocketAddr::from(([10, 0, 0, *host], port));
                let addresses = hosts.iter().map(|host| at(host, 0)).collect();
                let before = set.backends();
                let new = set.update(&Answer { addresses, error: None }, 80);
                let kept = before.iter().filter(|one| !one.retired.is_cancelled());
                let after = set.backends();
                prop_assert!(kept.chain(&new).map(Arc::as_ptr).eq(after.iter().map(Arc::as_ptr)));
                prop_assert!(new.iter().all(|one| before.iter().all(|old| old.address != one.address)));

                let mut listed = Vec::from_iter(after.iter().filter_map(|one| one.resolved));
                listed.sort();
                hosts.sort();
                hosts.dedup();
                prop_assert_eq!(listed, Vec::from_iter(hosts.iter().map(|host| at(host, 80))));
            }
        }
    }
}
