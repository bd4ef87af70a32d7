//! Pods, which enrol as replicas with their service account's token.

use std::net::IpAddr;

use anyhow::Result;
use qshield_fleet::member::{Member, Replica};
use qshield_fleet::mesh::PodRef;
use qshield_fleet::node::messages::{FromControlPlane, Key};
use qshield_fleet::sha256;
use qshield_kubernetes::{Cluster, EnrolledPod};
use qshield_pki::JoinTokenId;
use serde_json::json;
use tracing::info;

use super::certificates::usable_keys;
use super::replicas;
use crate::error::{refusal, refuse};
use crate::rollout::recovery::head_to_build_on;
use crate::state::ControlPlane;
use crate::store::nodes;

pub(crate) async fn enrol(
    plane: &ControlPlane,
    token: &str,
    renewal_key: Key,
    keys: &[Key],
    source: IpAddr,
) -> Result<FromControlPlane> {
    let keys = usable_keys(keys)?;
    replicas::check_renewal_key(&renewal_key)?;
    let EnrolledPod { pod, node_name, labels } =
        cluster(plane)?.check_token(token).await?.map_err(refusal)?;
    // The pod stands in for a join token, so one entry revokes each sidecar that it has had or will have.
    let pod_id = JoinTokenId::new(plane.keys().derive_id(&json!(["pod", pod.uid])));
    let instance =
        plane.keys().derive_id(&json!(["instance", pod.uid, sha256(&renewal_key.public)]));
    let (node_id, name) = (pod_id.replica(instance), format!("{}/{}", pod.namespace, pod.name));
    let replica =
        Replica { node_id, renewal_key: renewal_key.public, expires: 0, pod: Some(pod.into()) };
    let member = Member { name: node_name, labels, nonce: String::new(), replica: Some(replica) };

    let mut tx = plane.store.write().await?;
    let head = head_to_build_on(plane, &mut tx).await?;
    let fleet_keys = plane.keys();
    let member = replicas::renewed(plane, &fleet_keys, member);
    if head.revision().has_removed(node_id) {
        return refuse(format!("the pod {name} was removed from the fleet; delete it"));
    }
    match nodes::get(&mut tx, &member.listed_name()).await? {
        None => replicas::insert(&fleet_keys, &mut tx, &member).await?,
        // It never got the answer.
        Some(known) if known.seen_at.is_none() => {}
        Some(_) => return refuse("a replica has enrolled with this key already"),
    }
    tx.commit().await?;
    info!("enrolled the pod {name} as {} from {source}", member.listed_name());
    replicas::enrolled(plane, fleet_keys, &head, member, keys).await
}

/// Otherwise a key that was stolen from a pod would outlast it for ever.
pub(super) async fn check_still_runs(plane: &ControlPlane, pod: &PodRef) -> Result<()> {
    cluster(plane)?.check_still_runs(pod).await?.map_err(refusal)
}

fn cluster(plane: &ControlPlane) -> Result<&Cluster> {
    plane
        .cluster
        .as_ref()
        .ok_or_else(|| refusal("it serves no cluster; start it with --kubernetes"))
}
