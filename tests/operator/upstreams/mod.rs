//! Load balancing, health checks, DNS and readiness.

mod balancing;
mod dns;
mod http;
mod readiness;
mod tcp;

use std::io;
use std::net::{SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use qshield_crypto::algorithm::ML_DSA_65;
use rustix::process::Signal;
use socket2::Socket;

use crate::support::client::tcp;
use crate::support::pki::Ca;
use crate::support::{Gateway, Sandbox, backend, echoes, eventually};

const HEALTHY: &str = "qshield_upstream_healthy";
const SELECTIONS: &str = "qshield_upstream_selections_total";

/// In a slow run, two ejected services may each get two trials. Ejecting them anew would cost six.
const MAX_TRIALS: usize = 4;

/// A service that echoes, and counts the connections that sent it something.
struct Echo {
    address: SocketAddr,
    count: Arc<AtomicUsize>,
}

/// An address whose kernel drops every new connection's packets, because its backlog is full.
struct Blackhole {
    address: SocketAddr,
    _held: (Socket, TcpStream),
}

impl Echo {
    fn new() -> Self {
        let count = Arc::<AtomicUsize>::default();
        let counted = count.clone();
        let address = backend::with(move |stream| {
            if stream.peek(&mut [0]).is_ok_and(|bytes| bytes > 0) {
                counted.fetch_add(1, Ordering::SeqCst);
            }
            let _ = io::copy(&mut &stream, &mut &stream);
        });
        Self { address, count }
    }

    /// Since the last call.
    fn take(&self) -> usize {
        self.count.swap(0, Ordering::SeqCst)
    }
}

impl Blackhole {
    fn new() -> Self {
        let (socket, address) = backend::dead();
        socket.listen(0).unwrap();
        Self { address, _held: (socket, tcp(address)) }
    }
}

impl Sandbox {
    /// With certificates for the servers of `db`, and for their client.
    fn for_replicas() -> Self {
        let sandbox = Self::new();
        let ca = Ca::new(&sandbox, "ca.crt", &ML_DSA_65);
        ca.server("db.pem", "db");
        ca.client("web.pem", "web");
        sandbox
    }

    /// It takes both links and ordinary TLS.
    fn replica(&self, listen: SocketAddr, service: &Echo) -> Gateway {
        let (ours, to) = ("--admin 0 --link --cert db.pem --client-ca ca.crt", service.address);
        self.start(&format!("serve --listen {listen} --to {to} {ours}"))
    }

    fn connect_to_replicas(&self, to: &[impl std::fmt::Display], flags: &str) -> Gateway {
        let to: String = to.iter().map(|one| format!(" --to {one}")).collect();
        self.connect(&format!("--cert web.pem --ca ca.crt --server-name db {to} {flags}"))
    }
}

impl Gateway {
    #[track_caller]
    fn wait_for_health(&self, address: SocketAddr, is_healthy: bool) {
        let series = format!("address=\"{address}\"}} {}", u8::from(is_healthy));
        eventually(&format!("{address} has the health {is_healthy}"), || {
            let page = self.admin("/metrics");
            page.lines().any(|line| line.starts_with(HEALTHY) && line.ends_with(&series))
        });
    }

    fn selections(&self, address: SocketAddr) -> u64 {
        self.metric(SELECTIONS, &format!("address=\"{address}\""))
    }

    fn reload_and_wait(&self) {
        let before = self.metric("qshield_reloads_total", "ok");
        self.signal(Signal::HUP);
        eventually("it has reloaded", || self.metric("qshield_reloads_total", "ok") > before);
    }
}

/// Makes connections one after another, none of which may fail, and gives each service's count.
#[track_caller]
fn shares<const N: usize>(client: &Gateway, services: &[Echo; N], count: usize) -> [usize; N] {
    services.iter().for_each(|service| _ = service.take());
    for _ in 0..count {
        echoes(client.address()).unwrap();
    }
    services.each_ref().map(Echo::take)
}

/// Under least-connections, a connection that is still closing can cost its server a turn.
fn is_even(shares: &[usize]) -> bool {
    let fair = shares.iter().sum::<usize>() / shares.len();
    shares.iter().all(|share| share.abs_diff(fair) <= fair / 5)
}
