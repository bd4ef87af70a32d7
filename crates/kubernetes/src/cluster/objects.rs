//! The few facts that are kept of each pod, Service and EndpointSlice.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::Arc;

use k8s_openapi::api::core::v1::{self as core, Service};
use k8s_openapi::api::discovery::v1::{Endpoint, EndpointSlice};
use kube::api::{ApiResource, Object};
use qshield_fleet::mesh::node_name;
use serde::Deserialize;

use crate::names::{ALLOW_FLAG, CLEARTEXT_PORT_FLAG, INIT_CONTAINER, SIDECAR_CONTAINER};
use crate::workload::Workload;

/// Only the fields that matter here are parsed.
pub(super) type Pod = Object<PodSpec, PodStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct PodSpec {
    service_account_name: String,
    host_network: bool,
    init_containers: Vec<Container>,
}

#[derive(Clone, Debug, Deserialize)]
struct Container {
    name: String,
    #[serde(default)]
    args: Vec<String>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct PodStatus {
    phase: String,
    #[serde(rename = "podIPs")]
    addresses: Vec<PodAddress>,
}

#[derive(Clone, Debug, Deserialize)]
struct PodAddress {
    ip: String,
}

#[derive(PartialEq)]
pub(super) struct PodSummary {
    /// Absent unless it is meshed.
    pub(super) identity: Option<Arc<str>>,
    /// Empty if they aren't its own: it shares its host's, or has finished.
    pub(super) addresses: Vec<IpAddr>,
    /// The SPIFFE IDs that may call it, which may end in `*`.
    pub(super) allow: Vec<Arc<str>>,
    pub(super) admits_cleartext: bool,
    pub(super) has_finished: bool,
    pub(super) is_terminating: bool,
    pub(super) created: i64,
    pub(super) workload: Workload,
}

#[derive(PartialEq)]
pub(super) struct ServiceSummary {
    /// Its namespace and name.
    pub(super) name: (String, String),
    /// Empty if it is headless.
    pub(super) addresses: Vec<IpAddr>,
    pub(super) ports: Ports,
    pub(super) is_sticky: bool,
    pub(super) is_node_local: bool,
}

#[derive(PartialEq)]
pub(super) struct SliceSummary {
    pub(super) service: (String, String),
    pub(super) ports: Ports,
    pub(super) endpoints: Vec<EndpointSummary>,
}

#[derive(PartialEq)]
pub(super) struct EndpointSummary {
    pub(super) address: IpAddr,
    pub(super) pod_uid: Option<String>,
    pub(super) node: Option<Arc<str>>,
    pub(super) is_ready: bool,
    /// It is terminating, and still serves.
    pub(super) is_last_resort: bool,
}

/// The TCP ports, by name.
type Ports = BTreeMap<String, u16>;

pub(super) fn pod_resource() -> ApiResource {
    ApiResource::erase::<core::Pod>(&())
}

impl PodSummary {
    pub(super) fn of(Pod { metadata, spec, status, .. }: Pod) -> Self {
        let (status, workload) = (status.unwrap_or_default(), Workload::of(&metadata));
        let has_finished = ["Succeeded", "Failed"].contains(&&*status.phase);
        let sidecar = spec.init_containers.iter().find(|one| one.name == SIDECAR_CONTAINER);
        let sidecar_args = sidecar.iter().filter(|_| !has_finished).flat_map(|one| &one.args);
        let inits = spec.init_containers.iter().filter(|one| one.name == INIT_CONTAINER);
        let mut init_args = inits.flat_map(|one| &one.args);
        let identity = node_name(&workload.namespace, &spec.service_account_name).ok();
        let addresses = status.addresses.iter().filter(|_| !(spec.host_network || has_finished));
        Self {
            identity: identity.filter(|_| sidecar.is_some() && !spec.host_network).map(Arc::from),
            addresses: addresses.filter_map(|one| one.ip.parse().ok()).collect(),
            allow: sidecar_args
                .filter_map(|arg| arg.strip_prefix(ALLOW_FLAG))
                .map(Arc::from)
                .collect(),
            admits_cleartext: !has_finished
                && init_args.any(|arg| arg.starts_with(CLEARTEXT_PORT_FLAG)),
            has_finished,
            is_terminating: metadata.deletion_timestamp.is_some(),
            created: metadata.creation_timestamp.map_or(0, |time| time.0.as_second()),
            workload,
        }
    }
}

impl ServiceSummary {
    pub(super) fn of(Service { metadata, spec, .. }: Service) -> Self {
        let spec = spec.unwrap_or_default();
        let ports = spec.ports.into_iter().flatten();
        Self {
            name: (metadata.namespace.unwrap_or_default(), metadata.name.unwrap_or_default()),
            addresses: spec.cluster_ips.iter().flatten().filter_map(|ip| ip.parse().ok()).collect(),
            ports: ports.filter_map(|one| tcp_port(one.name, one.protocol, one.port)).collect(),
            is_sticky: spec.session_affinity.as_deref() == Some("ClientIP"),
            is_node_local: spec.internal_traffic_policy.as_deref() == Some("Local"),
        }
    }
}

impl SliceSummary {
    pub(super) fn of(
        EndpointSlice { metadata, ports, endpoints, address_type }: EndpointSlice,
    ) -> Self {
        // kube-proxy ignores a slice of names, and the API server lets 127.0.0.1 pass for a name.
        let endpoints =
            endpoints.into_iter().filter(|_| ["IPv4", "IPv6"].contains(&&*address_type));
        let service = metadata.labels.and_then(|mut all| all.remove("kubernetes.io/service-name"));
        let ports = ports.into_iter().flatten();
        Self {
            service: (metadata.namespace.unwrap_or_default(), service.unwrap_or_default()),
            ports: ports.filter_map(|one| tcp_port(one.name, one.protocol, one.port?)).collect(),
            endpoints: endpoints.filter_map(EndpointSummary::of).collect(),
        }
    }
}

impl EndpointSummary {
    fn of(Endpoint { addresses, conditions, node_name, target_ref, .. }: Endpoint) -> Option<Self> {
        let conditions = conditions.unwrap_or_default();
        Some(Self {
            // Only the first has a meaning.
            address: addresses.first()?.parse().ok()?,
            pod_uid: target_ref
                .filter(|one| one.kind.as_deref() == Some("Pod"))
                .and_then(|pod| pod.uid),
            node: node_name.map(Arc::from),
            is_ready: conditions.ready != Some(false),
            is_last_resort: conditions.serving != Some(false)
                && conditions.terminating == Some(true),
        })
    }
}

fn tcp_port(name: Option<String>, protocol: Option<String>, port: i32) -> Option<(String, u16)> {
    let port = port.try_into().ok().filter(|_| protocol.is_none_or(|one| one == "TCP"))?;
    Some((name.unwrap_or_default(), port))
}
