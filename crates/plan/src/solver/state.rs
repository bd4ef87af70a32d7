//! Who has what share on which routes, and the load that this puts on hosts and links.

use std::collections::BTreeMap;

use super::Assignment;
use crate::model::network::{Hop, Network, Route};

/// Less than this of a whole is rounding.
pub(super) const EPSILON: f64 = 1e-9;
const NEARLY: f64 = 1.0 - 1e-6;

/// A demand, at its full rate.
pub(crate) struct RateRequest {
    pub(crate) ends: [usize; 2],
    pub(crate) rate: f64,
    /// Shares of its two hosts' capacities.
    pub(crate) hosts: [f64; 2],
    /// Bits a second that each end sends.
    pub(crate) bits: [f64; 2],
    /// The largest share that it can use.
    pub(crate) ceiling: f64,
    pub(crate) shortest: Route,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Resource {
    Host(usize),
    Link(usize),
}

/// A row is a node, or one direction of a link. Its capacity is 1.
pub(super) type ResourceRow = usize;

pub(super) struct RouteShare {
    pub(super) route: Route,
    /// What the whole request would take of each row.
    pub(super) usage: Vec<(ResourceRow, f64)>,
    pub(super) share: f64,
    /// Programmes in a row that have left it empty.
    pub(super) idle: u32,
}

/// The requests that one search serves: they have one source, and one mix of directions.
pub(super) struct Group {
    members: Vec<usize>,
    /// For each link, from each end.
    ruled_out: Vec<[bool; 2]>,
}

pub(super) struct SolverState<'a> {
    pub(super) network: &'a Network,
    pub(super) requests: &'a [RateRequest],
    /// For each request. It grows along its first.
    pub(super) flows: Vec<Vec<RouteShare>>,
    /// The row that stopped each request.
    pub(super) limits: Vec<Option<ResourceRow>>,
    pub(super) groups: Vec<Group>,
    pub(super) effort_left: u64,
    effort: u64,
}

impl<'a> SolverState<'a> {
    pub(super) fn new(network: &'a Network, requests: &'a [RateRequest], effort: u64) -> Self {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (index, RateRequest { ends, bits, .. }) in requests.iter().enumerate() {
            groups
                .entry((ends[0], ((bits[0] / (bits[0] + bits[1])) as f32).to_bits()))
                .or_default()
                .push(index);
        }
        let mut state = Self {
            groups: groups
                .into_values()
                .map(|members| Group { members, ruled_out: Vec::new() })
                .collect(),
            network,
            requests,
            flows: Vec::new(),
            limits: vec![None; requests.len()],
            effort_left: effort,
            effort,
        };
        state.flows = requests
            .iter()
            .map(|request| vec![state.flow(request, request.shortest.clone())])
            .collect();
        state
    }

    pub(super) fn rows(&self) -> usize {
        self.network.nodes.len() + 2 * self.network.links.len()
    }

    pub(super) fn resource(&self, row: ResourceRow) -> Resource {
        row.checked_sub(self.network.nodes.len())
            .map_or(Resource::Host(row), |way| Resource::Link(way / 2))
    }

    /// What so many bits a second from each end take of a hop.
    pub(super) fn hop_usage(&self, hop: Hop, bits: [f64; 2]) -> [(ResourceRow, f64); 2] {
        let (link, first) =
            (&self.network.links[hop.link], self.network.nodes.len() + 2 * hop.link);
        let [forth, back] = bits.map(|bits| bits / link.usable());
        match link.is_shared {
            true => [(first, forth + back), (first + 1, 0.0)],
            false => [(first + hop.start, forth), (first + 1 - hop.start, back)],
        }
    }

    pub(super) fn flow(&self, request: &RateRequest, route: Route) -> RouteShare {
        let mut usage = match (request.ends, request.hosts) {
            ([client, server], [one, other]) if client == server => vec![(server, one + other)],
            ([client, server], [one, other]) => vec![(client, one), (server, other)],
        };
        usage.extend(route.iter().flat_map(|hop| self.hop_usage(*hop, request.bits)));
        usage.retain(|(_, amount)| *amount > 0.0);
        RouteShare { route, usage, share: 0.0, idle: 0 }
    }

    /// Its place among the request's flows, where it is added if it is new.
    pub(super) fn flow_along(&mut self, request: usize, route: Route) -> usize {
        self.flows[request].iter().position(|flow| flow.route == route).unwrap_or_else(|| {
            let flow = self.flow(&self.requests[request], route);
            self.flows[request].push(flow);
            self.flows[request].len() - 1
        })
    }

    pub(super) fn share(&self, request: usize) -> f64 {
        self.flows[request].iter().map(|flow| flow.share).sum()
    }

    pub(super) fn loads(&self) -> Vec<f64> {
        let mut loads = vec![0.0; self.rows()];
        self.flows.iter().flatten().for_each(|flow| flow.add_to(&mut loads, flow.share));
        loads
    }

    /// For those of a group's requests that are `wanted`, by a weight on each row.
    pub(super) fn cheapest_flows(
        &mut self,
        group: usize,
        wanted: impl Fn(&Self, usize) -> bool,
        weights: &[f64],
    ) -> Vec<(usize, RouteShare)> {
        let members: Vec<_> = self.groups[group]
            .members
            .iter()
            .copied()
            .filter(|request| wanted(self, *request))
            .collect();
        let Some(first) = members.first().map(|first| &self.requests[*first]) else {
            return Vec::new();
        };
        let goal = (members.len() == 1).then_some(first.ends[1]);
        let tree = self.network.tree(first.ends[0], goal, |hop| self.weight(group, hop, weights));
        self.spend(tree.effort + 20 * members.len());
        let flow = |index: usize| {
            let request = &self.requests[index];
            Some((index, self.flow(request, self.network.route(&tree, request.ends[1])?)))
        };
        members.into_iter().filter_map(flow).collect()
    }

    /// Once these prices have settled a level, no later answer can use a route that they make
    /// costlier than another. Ruling those out saves finding that again at each level.
    pub(super) fn exclude_costly_hops(&mut self, prices: &[f64]) {
        let network = self.network;
        for group in 0..self.groups.len() {
            if self.effort_left == 0 {
                return;
            }
            let weight = |hop: Hop| self.weight(group, hop, prices);
            let tree =
                network.tree(self.requests[self.groups[group].members[0]].ends[0], None, weight);
            let slack = 1e-5
                * tree.costs.iter().copied().filter(|cost| cost.is_finite()).fold(0.0, f64::max);
            let is_costly = |hop: Hop| {
                tree.costs[network.links[hop.link].ends[hop.start]] + weight(hop)
                    > tree.costs[network.end_of(hop)] + slack
            };
            let ruled_out = (0..network.links.len())
                .map(|link| [0, 1].map(|start| is_costly(Hop { link, start })))
                .collect();
            self.groups[group].ruled_out = ruled_out;
            self.spend(tree.effort + 2 * network.links.len());
        }
    }

    fn weight(&self, group: usize, hop: Hop, weights: &[f64]) -> f64 {
        let Group { members, ruled_out } = &self.groups[group];
        if ruled_out.get(hop.link).is_some_and(|starts| starts[hop.start]) {
            return f64::INFINITY;
        }
        self.hop_usage(hop, self.requests[members[0]].bits)
            .iter()
            .map(|(row, amount)| weights[*row] * amount)
            .sum()
    }

    pub(super) fn spend(&mut self, effort: usize) {
        self.effort_left = self.effort_left.saturating_sub(effort as u64);
    }

    pub(super) fn renew_effort(&mut self) {
        self.effort_left = self.effort;
    }

    pub(super) fn finish(mut self) -> Vec<Assignment> {
        // The programme's answers may be a trace over a capacity.
        let loads = self.loads();
        for flow in self.flows.iter_mut().flatten() {
            flow.share /= flow.usage.iter().map(|(row, _)| loads[*row]).fold(1.0, f64::max);
        }
        (0..self.requests.len()).map(|request| self.assignment(request, &loads)).collect()
    }

    /// The programme is as content with a detour, so each takes the shortest route that has room.
    pub(super) fn shorten_routes(&mut self) {
        let mut loads = self.loads();
        for (index, request) in self.requests.iter().enumerate() {
            for place in 0..self.flows[index].len() {
                let RouteShare { share, ref route, .. } = self.flows[index][place];
                if share == 0.0 || *route == request.shortest {
                    continue;
                }
                self.flows[index][place].add_to(&mut loads, -share);
                let has_room = |hop: Hop| {
                    route.contains(&hop)
                        || self
                            .hop_usage(hop, request.bits)
                            .iter()
                            .all(|(row, amount)| loads[*row] + share * amount <= 1.0)
                };
                let length =
                    |hop: Hop| if has_room(hop) { self.network.length(hop) } else { f64::INFINITY };
                let tree = self.network.tree(request.ends[0], Some(request.ends[1]), length);
                let better = self
                    .network
                    .route(&tree, request.ends[1])
                    .map_or(place, |route| self.flow_along(index, route));
                self.flows[index][place].share = 0.0;
                self.flows[index][better].share += share;
                self.flows[index][better].add_to(&mut loads, share);
            }
            self.flows[index].sort_by(|one, other| other.share.total_cmp(&one.share));
            let used = self.flows[index].partition_point(|flow| flow.share > 0.0);
            self.flows[index].truncate(used.max(1));
        }
    }

    fn assignment(&self, request: usize, loads: &[f64]) -> Assignment {
        let (share, ceiling) = (self.share(request), self.requests[request].ceiling);
        let mut used: Vec<_> =
            self.flows[request].iter().filter(|flow| flow.share > share * EPSILON).collect();
        used.sort_by(|one, other| other.share.total_cmp(&one.share));
        let routes = used.iter().map(|flow| (flow.route.clone(), flow.share)).collect();
        if used.is_empty() {
            used.push(&self.flows[request][0]);
        }
        // The row that stopped it may be on a route that it has since left.
        let blame = |row: &ResourceRow| {
            (loads[*row] >= NEARLY && self.limits[request] == Some(*row), loads[*row].to_bits())
        };
        let fullest =
            used.iter().flat_map(|flow| &flow.usage).map(|(row, _)| *row).max_by_key(blame);
        Assignment {
            routes,
            limit: fullest.filter(|_| share < ceiling * NEARLY).map(|row| self.resource(row)),
        }
    }
}

impl RouteShare {
    pub(super) fn add_to(&self, loads: &mut [f64], share: f64) {
        for (row, amount) in &self.usage {
            loads[*row] += share * amount;
        }
    }

    pub(super) fn cost(&self, prices: &[f64]) -> f64 {
        self.usage.iter().map(|(row, amount)| prices[*row] * amount).sum()
    }

    /// The row that makes up most of its cost.
    pub(super) fn costliest(&self, prices: &[f64]) -> Option<ResourceRow> {
        let costs = self.usage.iter().map(|(row, amount)| (*row, prices[*row] * amount));
        costs
            .filter(|(_, cost)| *cost > 0.0)
            .max_by(|one, other| one.1.total_cmp(&other.1))
            .map(|(row, _)| row)
    }

    /// The share that it could have if it were alone. Variables are in this unit, to keep them near 1.
    pub(super) fn alone(&self) -> f64 {
        self.usage.iter().map(|(_, amount)| *amount).fold(1.0, f64::max).recip()
    }
}
