//! The published rule for sharing a host, which is here to compare with.
//!
//! It charges δ to each demand separately, so splitting a demand gets it more than the host has.

use std::collections::HashMap;

use crate::model::host::{Host, Work};
use crate::model::network::Network;
use crate::model::scenario::Demand;

/// For each demand, the rate that its hosts allow and the host that allows less.
pub(crate) fn host_rates(network: &Network, demands: &[&Demand]) -> Vec<(f64, usize)> {
    let mut requested = HashMap::<usize, f64>::new();
    for demand in demands {
        for (node, host, work) in uses(network, demand) {
            *requested.entry(node).or_default() += clock_asked(host, work, demand.spec.rate);
        }
    }
    let allowed = |demand: &&Demand| {
        let rates = uses(network, demand).map(|(node, host, work)| {
            let gamma = (host.useful_clock() / requested[&node]).min(1.0);
            let computing = if work.cycles == 0.0 {
                0.0
            } else {
                work.cycles / (gamma * clock_asked(host, work, demand.spec.rate))
            };
            ((host.capacity() / (computing + work.delay)).min(demand.spec.rate), node)
        });
        rates
            .min_by(|one, other| one.0.total_cmp(&other.0))
            .unwrap_or((demand.spec.rate, demand.spec.ends[1]))
    };
    demands.iter().map(allowed).collect()
}

/// f_k · η
fn clock_asked(host: &Host, work: Work, rate: f64) -> f64 {
    match host.capacity() - rate * work.delay {
        left if left > 0.0 => rate * work.cycles / left,
        _ => host.useful_clock(),
    }
}

/// A demand's hosts that have a limit, the server first.
fn uses<'a>(
    network: &'a Network,
    demand: &Demand,
) -> impl Iterator<Item = (usize, &'a Host, Work)> {
    let works = match (demand.spec.ends, demand.connection.work) {
        ([client, server], [one, other]) if client == server => {
            vec![(server, one.plus(1.0, other))]
        }
        ([client, server], [one, other]) => vec![(server, other), (client, one)],
    };
    works.into_iter().filter_map(|(node, work)| {
        Some((node, network.nodes[node].host.as_ref().filter(|host| host.cpus.is_finite())?, work))
    })
}
