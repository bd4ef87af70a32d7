//! Nodes and links, and the cheapest routes between them.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use super::host::Host;
use super::latency::PathMetrics;

/// Of routes with the same delay, the one with fewer hops is the shorter.
const HOP_SECONDS: f64 = 1e-7;

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) nodes: Vec<Node>,
    pub(crate) links: Vec<NetworkLink>,
    /// From each node.
    leaving: Vec<Vec<Hop>>,
}

pub(crate) struct Node {
    pub(crate) name: String,
    /// A router has none.
    pub(crate) host: Option<Host>,
    pub(crate) forwards: bool,
    /// East and north.
    pub(crate) position: Option<[f64; 2]>,
}

pub(crate) struct NetworkLink {
    pub(crate) name: String,
    pub(crate) ends: [usize; 2],
    pub(crate) capacity: f64,
    pub(crate) loss: f64,
    /// One way.
    pub(crate) delay: f64,
    /// Whether both directions draw on one capacity.
    pub(crate) is_shared: bool,
}

/// A link, entered at one of its ends. Answers come back the same way.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Hop {
    pub(crate) link: usize,
    pub(crate) start: usize,
}

pub(crate) type Route = Vec<Hop>;

/// The cheapest routes from one node.
pub(crate) struct ShortestPaths {
    root: usize,
    arrivals: Vec<Option<Hop>>,
    /// To each node.
    pub(crate) costs: Vec<f64>,
    /// Links looked at, as a measure of the work.
    pub(crate) effort: usize,
}

impl NetworkLink {
    /// Lost packets are sent again.
    pub(crate) fn usable(&self) -> f64 {
        self.capacity * (1.0 - self.loss)
    }

    /// Which of the two directions' loads, or their sum, has to fit.
    pub(crate) fn binding(&self, loads: [f64; 2]) -> f64 {
        if self.is_shared { loads[0] + loads[1] } else { loads[0].max(loads[1]) }
    }
}

impl Network {
    pub(crate) fn add_node(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.leaving.push(Vec::new());
        self.nodes.len() - 1
    }

    pub(crate) fn add_link(&mut self, link: NetworkLink) {
        for (start, node) in link.ends.into_iter().enumerate() {
            self.leaving[node].push(Hop { link: self.links.len(), start });
        }
        self.links.push(link);
    }

    pub(crate) fn link_name(&self, ends: [usize; 2]) -> String {
        let name = format!("link {} <-> {}", self.nodes[ends[0]].name, self.nodes[ends[1]].name);
        match self.leaving[ends[0]].iter().filter(|hop| self.end_of(**hop) == ends[1]).count() {
            0 => name,
            earlier => format!("{name} ({})", earlier + 1),
        }
    }

    pub(crate) fn end_of(&self, hop: Hop) -> usize {
        self.links[hop.link].ends[1 - hop.start]
    }

    pub(crate) fn length(&self, hop: Hop) -> f64 {
        self.links[hop.link].delay + HOP_SECONDS
    }

    pub(crate) fn path(&self, route: &[Hop]) -> PathMetrics {
        let links = || route.iter().map(|hop| &self.links[hop.link]);
        PathMetrics {
            round_trip: links().fold(0.0, |sum, link| sum + 2.0 * link.delay),
            loss: 1.0 - links().map(|link| 1.0 - link.loss).product::<f64>(),
            bits_per_second: links().map(|link| link.capacity).fold(f64::INFINITY, f64::min),
        }
    }

    /// For each pair. With no links at all, the network is unlimited and every route is empty.
    pub(crate) fn shortest_routes(&self, pairs: &[[usize; 2]]) -> Vec<Option<Route>> {
        let (mut order, mut routes) =
            (Vec::from_iter(0..pairs.len()), vec![Some(Route::new()); pairs.len()]);
        order.sort_by_key(|index| pairs[*index][0]);
        for same_source in order
            .chunk_by(|one, other| pairs[*one][0] == pairs[*other][0])
            .filter(|_| !self.links.is_empty())
        {
            let tree = self.tree(pairs[same_source[0]][0], None, |hop| self.length(hop));
            for index in same_source {
                routes[*index] = self.route(&tree, pairs[*index][1]);
            }
        }
        routes
    }

    /// Dijkstra's search, which stops at `goal`. A hop of infinite cost is never taken.
    pub(crate) fn tree(
        &self,
        root: usize,
        goal: Option<usize>,
        cost: impl Fn(Hop) -> f64,
    ) -> ShortestPaths {
        let (mut arrivals, mut effort) = (vec![None; self.nodes.len()], self.nodes.len() / 8);
        let mut costs = vec![f64::INFINITY; self.nodes.len()];
        costs[root] = 0.0;
        // The bits of a number that isn't negative sort as it does.
        let mut frontier = BinaryHeap::from([(Reverse(0), root)]);
        while let Some((Reverse(bits), node)) =
            frontier.pop().filter(|(_, node)| Some(*node) != goal)
        {
            if f64::from_bits(bits) > costs[node] || (node != root && !self.nodes[node].forwards) {
                continue;
            }
            effort += self.leaving[node].len();
            for hop in &self.leaving[node] {
                let (next, total) = (self.end_of(*hop), costs[node] + cost(*hop));
                if total < costs[next] {
                    (costs[next], arrivals[next]) = (total, Some(*hop));
                    frontier.push((Reverse(total.to_bits()), next));
                }
            }
        }
        ShortestPaths { root, arrivals, costs, effort }
    }

    pub(crate) fn route(&self, tree: &ShortestPaths, mut to: usize) -> Option<Route> {
        let mut route = Route::new();
        while to != tree.root {
            let hop = tree.arrivals[to]?;
            route.push(hop);
            to = self.links[hop.link].ends[hop.start];
        }
        route.reverse();
        Some(route)
    }
}
