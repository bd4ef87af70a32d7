//! What a pod's sidecar reports, before it is stored.

use std::collections::HashSet;
use std::net::IpAddr;

use qshield_fleet::mesh::service_account;
use qshield_fleet::node::messages::{Description, Report};

use crate::state::ControlPlane;

/// Whoever can create a pod can write its description. So it mustn't be able to block a change of policy
/// with certificates of its own, or with peers outside the cluster.
pub(crate) fn restrict(description: &mut Description) {
    for endpoint in &mut description.endpoints {
        (endpoint.chains, endpoint.roots) = Default::default();
        endpoint.peers.retain(|peer| service_account(peer).is_some());
    }
    (description.addresses, description.enforcement) = Default::default();
}

/// A pod's address is soon another's, so its workload is stored in its place.
pub(crate) fn name_peers(plane: &ControlPlane, report: &mut Report) {
    let addresses = report.sightings.iter().filter_map(|(seen, _)| seen.peer.parse().ok());
    let addresses = HashSet::<IpAddr>::from_iter(addresses);
    let Some(cluster) = plane.cluster.as_ref().filter(|_| !addresses.is_empty()) else { return };
    let pods = cluster.pods_at(|ip| addresses.contains(&ip));
    for (seen, _) in &mut report.sightings {
        if let Some(pod) = seen.peer.parse().ok().and_then(|ip| pods.get(&ip)) {
            seen.peer = pod.workload.to_string();
        }
    }
}
