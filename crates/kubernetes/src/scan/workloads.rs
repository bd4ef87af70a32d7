//! Workloads whose pods have no sidecar, or admit cleartext. It goes by the pods, since a label
//! changes nothing until they are replaced.

use std::collections::{BTreeMap, HashMap};

use anyhow::{Result, ensure};
use qshield_findings::{ClusterItem, Exposure, Kind, Status};
use serde::Deserialize;

use super::list::{Lister, Metadata, Owner, Query};
use crate::names::{CLEARTEXT_PORT_FLAG, CLEARTEXT_PORTS, MESH_LABEL, SIDECAR_CONTAINER};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Pod {
    metadata: Metadata,
    spec: PodSpec,
    status: PodStatus,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct PodSpec {
    host_network: bool,
    init_containers: Vec<Container>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Container {
    name: String,
    args: Vec<String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PodStatus {
    phase: String,
}

#[derive(Deserialize)]
struct Object {
    metadata: Metadata,
}

/// Counts of one workload's pods.
#[derive(Default)]
struct Workload {
    pods: usize,
    unmeshed: usize,
    on_host_network: usize,
    admit_cleartext: usize,
}

pub(super) async fn read(lister: &mut Lister<'_>) -> Result<()> {
    // A pod of a Deployment or a CronJob belongs to a ReplicaSet or a Job, whose name doesn't last.
    let mut owners = HashMap::new();
    for (api, plural, kind) in
        [("/apis/apps/v1", "replicasets", "replicaset"), ("/apis/batch/v1", "jobs", "job")]
    {
        let note_owner = |Object { metadata }| {
            owners.extend(owner_of(&metadata).map(|owner| (metadata.path(kind), owner)));
            Vec::new()
        };
        lister.each(Query::all(api, plural), note_owner).await?;
    }

    let mut workloads = BTreeMap::<String, Workload>::new();
    let count = |pod: Pod| {
        let direct = owner_of(&pod.metadata).unwrap_or_else(|| pod.metadata.path("pod"));
        let path = owners.get(&direct).cloned().unwrap_or(direct);
        // Between its runs, a CronJob has only pods that have ended.
        let has_ended = ["Succeeded", "Failed"].contains(&pod.status.phase.as_str());
        if !has_ended || path.split('/').nth(1) == Some("cronjob") {
            workloads.entry(path).or_default().count(&pod);
        }
        Vec::new()
    };
    ensure!(
        lister.each(Query::all("/api/v1", "pods"), count).await?,
        "this account isn't allowed to list pods in {}; give --namespace, or the permissions in \
         docs/reference/scanning-kubernetes.md",
        lister.namespace.unwrap_or("every namespace")
    );
    for (path, workload) in workloads {
        workload.exposures(&path).map(ClusterItem::Exposure).for_each(&mut lister.found);
    }
    Ok(())
}

/// The path of its controller. A static pod belongs to its node, which is no workload.
fn owner_of(object: &Metadata) -> Option<String> {
    let is_workload = |owner: &&Owner| owner.controller && owner.kind != "Node";
    let Owner { kind, name, .. } = object.owner_references.iter().find(is_workload)?;
    Some(format!("{}/{}/{name}", object.namespace, kind.to_lowercase()))
}

impl Workload {
    fn count(&mut self, pod: &Pod) {
        let containers = &pod.spec.init_containers;
        self.pods += 1;
        if pod.spec.host_network {
            self.on_host_network += 1;
        } else if !containers.iter().any(|one| one.name == SIDECAR_CONTAINER) {
            self.unmeshed += 1;
        } else {
            // The annotation can be edited later, but the firewall keeps what it was given.
            let ours = containers.iter().filter(|one| one.name.starts_with("qshield-"));
            let mut arguments = ours.flat_map(|one| &one.args);
            self.admit_cleartext +=
                usize::from(arguments.any(|one| one.starts_with(CLEARTEXT_PORT_FLAG)));
        }
    }

    fn exposures(&self, path: &str) -> impl Iterator<Item = Exposure> {
        let unknown = "so only its own TLS, if it has any, protects its traffic";
        let kinds = [
            (
                self.unmeshed,
                Status::Unknown,
                "no sidecar",
                format!("no sidecar, {unknown}"),
                Some(format!("the mesh, with the label {MESH_LABEL}=enabled and a restart")),
            ),
            (
                self.on_host_network,
                Status::Unknown,
                "host network",
                format!("the host's network, which can't be meshed, {unknown}"),
                None,
            ),
            (
                self.admit_cleartext,
                Status::Cleartext,
                "admits cleartext",
                "ports that admit callers with no sidecar".to_owned(),
                Some(format!("the mesh alone, by removing {CLEARTEXT_PORTS}")),
            ),
        ];
        kinds.into_iter().filter(|(count, ..)| *count > 0).map(
            move |(count, status, evidence, what, replacement)| Exposure {
                path: path.to_owned(),
                kind: Kind::Workload,
                status,
                evidence: evidence.to_owned(),
                reason: format!("in {count} of {} pods: {what}", self.pods),
                replacement,
            },
        )
    }
}
