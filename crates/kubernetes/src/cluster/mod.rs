//! The control plane's view of its cluster, and all that it asks of the API server.

mod enrolment;
#[cfg(feature = "fuzzing")]
pub(crate) mod fuzzing;
mod keys;
mod objects;
mod table;
mod watch;
mod webhook;

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow};
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::core::Selector;
use kube::{Api, Client};
use qshield_fleet::mesh::history::History;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};
use tracing::{error, info, warn};

pub use self::enrolment::EnrolledPod;
pub use self::keys::KeysSecret;
use self::objects::{PodSummary, ServiceSummary, SliceSummary, pod_resource};

use self::watch::Watched;
use crate::workload::Workload;

/// A page is held whole, and anyone can make their objects over 1 MiB each.
pub(crate) const PAGE_SIZE: u32 = 50;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Changes that come within this time reach the sidecars together.
const SHORTEST_PAUSE: Duration = Duration::from_millis(50);

pub struct Cluster {
    pub(crate) client: Client,
    pods: Watched<PodSummary>,
    services: Watched<ServiceSummary>,
    slices: Watched<SliceSummary>,
    changed: Notify,
    /// Absent until everything has been listed, so that sidecars keep their tables while it can't be.
    pub table: tokio::sync::watch::Sender<Option<Arc<History>>>,
}

pub struct KnownPod {
    pub workload: Workload,
    pub is_meshed: bool,
    /// In seconds since 1970.
    pub created: i64,
}

impl Cluster {
    pub fn new(client: Client) -> Self {
        let (pods, services, slices, changed, table) = Default::default();
        Self { client, pods, services, slices, changed, table }
    }

    /// Keeps the table up to date. `run` must differ in each process.
    pub async fn follow(&self, run: u64) {
        let client = || self.client.clone();
        tokio::join!(
            self.pods.follow(
                Api::all_with(client(), &pod_resource()),
                "pods",
                PodSummary::of,
                &self.changed
            ),
            self.services.follow(
                Api::<Service>::all(client()),
                "Services",
                ServiceSummary::of,
                &self.changed
            ),
            self.slices.follow(
                Api::<EndpointSlice>::all(client()),
                "EndpointSlices",
                SliceSummary::of,
                &self.changed
            ),
            self.publish(run),
        );
    }

    /// The pod at each address that is wanted.
    pub fn pods_at(&self, is_wanted: impl Fn(IpAddr) -> bool) -> HashMap<IpAddr, KnownPod> {
        let known = |pod: &PodSummary| KnownPod {
            workload: pod.workload.clone(),
            is_meshed: pod.identity.is_some(),
            created: pod.created,
        };
        let pods = self.pods.lock();
        let owners = pods.iter().flat_map(|pods| table::owners(pods, &is_wanted));
        owners.map(|(ip, pod)| (ip, known(pod))).collect()
    }

    /// For each identity, the SPIFFE IDs that any of its pods admits. They may end in `*`.
    pub fn allow_lists(&self) -> HashMap<Arc<str>, BTreeSet<Arc<str>>> {
        let mut lists = HashMap::<_, BTreeSet<_>>::new();
        for pod in self.pods.lock().iter().flat_map(HashMap::values) {
            if let Some(identity) = pod.identity.as_ref().filter(|_| !pod.allow.is_empty()) {
                lists.entry(identity.clone()).or_default().extend(pod.allow.iter().cloned());
            }
        }
        lists
    }

    pub fn count_pods_admitting_cleartext(&self) -> usize {
        self.pods.lock().iter().flat_map(HashMap::values).filter(|pod| pod.admits_cleartext).count()
    }

    /// It makes the whole table anew and compares, which can't drift as patching it could.
    async fn publish(&self, run: u64) {
        let mut left_out = BTreeSet::new();
        loop {
            self.changed.notified().await;
            let began = Instant::now();
            if let Err(cause) = tokio::task::block_in_place(|| self.rebuild(run, &mut left_out)) {
                error!("can't make the mesh's table: {cause:#}");
            }
            sleep(SHORTEST_PAUSE.max(began.elapsed())).await;
        }
    }

    fn rebuild(&self, run: u64, logged: &mut BTreeSet<String>) -> Result<()> {
        let (table, left_out) =
            match (&*self.pods.lock(), &*self.services.lock(), &*self.slices.lock()) {
                (Some(pods), Some(services), Some(slices)) => table::build(pods, services, slices),
                _ => return Ok(()),
            };
        for name in left_out.difference(logged) {
            warn!(
                "meshed pods can't reach the Service {name}; give it fewer ports or endpoints, since the mesh's \
                 table takes {} pairs of them for a namespace, and {} in all",
                table::MAX_ENTRIES_PER_NAMESPACE,
                table::MAX_ENTRIES
            );
        }
        *logged = left_out;
        let last = self.table.borrow().clone();
        let next = match last {
            Some(last) => last.followed_by(table)?,
            None => {
                info!("watching the cluster; the mesh's table has {} entries", table.0.len());
                Some(History::new(table, run))
            }
        };
        if let Some(next) = next {
            self.table.send_replace(Some(Arc::new(next)));
        }
        Ok(())
    }
}

/// Of the selected pods that haven't finished: how many lack a sidecar, and how many have one.
pub(crate) async fn count_by_sidecar(
    client: &Client,
    namespace: &str,
    selector: &Selector,
) -> Result<(u64, u64)> {
    let api = Api::namespaced_with(client.clone(), namespace, &pod_resource());
    let pods = ask(api.list(&ListParams::default().labels_from(selector))).await?;
    let running = pods.into_iter().map(PodSummary::of).filter(|pod| !pod.has_finished);
    let (without, with): (Vec<_>, Vec<_>) = running.partition(|pod| pod.identity.is_none());
    Ok((without.len() as u64, with.len() as u64))
}

/// One call to the API server, with a time limit and a readable error.
pub(crate) async fn ask<T>(call: impl Future<Output = kube::Result<T>>) -> Result<T> {
    match timeout(REQUEST_TIMEOUT, call).await {
        Ok(Err(kube::Error::Api(status))) => {
            Err(anyhow!("the API server said: {}", status.message))
        }
        Ok(answer) => answer.map_err(|error| anyhow!(error).context("can't reach the API server")),
        Err(_) => Err(anyhow!(
            "the API server didn't answer within {} seconds",
            REQUEST_TIMEOUT.as_secs()
        )),
    }
}
