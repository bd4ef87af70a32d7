//! Which flagged flows run between a cluster's workloads, of which one or both aren't meshed.
//!
//! The operator approves one with their own credentials. Editing workloads is as good as owning the
//! cluster, so the control plane isn't given that right.

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, SocketAddr};

use anyhow::Result;
use qshield_fleet::api::{FlowState, FlowSummary};
use qshield_fleet::clock::{self, SECOND};
use qshield_fleet::flow::Flow;
use qshield_kubernetes::Workload;

use super::proposals::{MAX_PROPOSALS, PROPOSED_FOR, live_tcp_flow};
use crate::state::ControlPlane;
use crate::store::findings;

pub(super) async fn proposals(plane: &ControlPlane) -> Result<Vec<FlowSummary>> {
    let Some(cluster) = &plane.cluster else { return Ok(Vec::new()) };
    let (pods, mut all) = (cluster.pods_at(|_| true), BTreeMap::new());
    let mut db = plane.store.read().await?;
    findings::critical_since(&mut db, clock::now() - PROPOSED_FOR, |finding| {
        let Some((clients, address, scanned)) = live_tcp_flow(finding) else { return };
        // An earlier pod may have had the address.
        let seen = finding.last_seen.map_or(0, |time| time.as_millisecond());
        let pod = |ip| pods.get(&ip).filter(|pod| pod.created * SECOND <= seen);
        for (client, server) in clients.iter().filter_map(|ip| pod(*ip).zip(pod(address.ip()))) {
            if (client.is_meshed && server.is_meshed) || all.len() >= MAX_PROPOSALS {
                continue;
            }
            // One flow stands for all of the server's pods.
            let address = SocketAddr::from((Ipv4Addr::UNSPECIFIED, address.port()));
            let (client, server) = (&client.workload, &server.workload);
            let flow = Flow { client: client.to_string(), server: server.to_string(), address };
            // Parsing also keeps all but plain names out of the command.
            let problem = [&flow.server, &flow.client]
                .into_iter()
                .find_map(|one| one.parse::<Workload>().err());
            let command = format!(
                "qshield kubernetes protect --server {server} --client {client} --port {}",
                address.port()
            );
            all.entry(flow.clone()).or_insert_with(|| FlowSummary {
                id: flow.id(),
                flow,
                state: FlowState::Proposed,
                command: problem.is_none().then_some(command),
                problem,
                from: Vec::new(),
                finding: scanned.clone(),
            });
        }
    })
    .await?;
    Ok(all.into_values().collect())
}
