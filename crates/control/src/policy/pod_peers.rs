//! A pod can claim any peer, and so block that peer's policy.

use qshield_fleet::mesh::{service_account, spiffe_id};
use qshield_fleet::node::NodeRecord;

use crate::state::ControlPlane;

/// A claim doesn't count if the peer's `allow` refuses the pod.
pub(super) fn drop_refused(plane: &ControlPlane, nodes: &mut [NodeRecord]) {
    let Some(cluster) = &plane.cluster else { return };
    let lists = cluster.allow_lists();
    for node in nodes.iter_mut().filter(|node| service_account(&node.name).is_some()) {
        let id = spiffe_id(&plane.settings.trust_domain, &node.name);
        let admits = |allowed: &str| {
            allowed.strip_suffix('*').map_or(allowed == id, |start| id.starts_with(start))
        };
        for endpoint in &mut node.endpoints {
            endpoint.peers.retain(|peer| {
                lists.get(peer.as_str()).is_none_or(|list| list.iter().any(|one| admits(one)))
            });
        }
    }
}
