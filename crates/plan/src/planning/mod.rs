//! From what each demand is served to the whole answer: loads, latency, and what it would take.

pub(crate) mod allocation;
pub(crate) mod comparison;
pub(crate) mod plan;
pub(crate) mod proportional;

use crate::model::host::Host;
use crate::model::network::{Hop, NetworkLink};
use crate::model::scenario::{Demand, Scenario};
use crate::model::suite::{CLIENT, SERVER};
use crate::solver::{Objective, Resource, SearchResult};
use allocation::{Allocation, Limit, Method};
use plan::{DemandPlan, HostPlan, LinkPlan, MapNode, Needs, Plan, RoutePlan, SuitePlan};

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub method: Method,
    pub objective: Objective,
    /// The share of each host and link to leave free, in what is needed.
    pub headroom: f64,
}

/// A demand with its outcome.
type ServedDemand<'a> = (&'a Demand, &'a Allocation);

impl Scenario {
    pub fn plan(&self, Options { method, objective, headroom }: Options) -> Plan {
        let (allocations, search) = self.allocate(method, objective);
        let cases: Vec<ServedDemand<'_>> = self.demands.iter().zip(&allocations).collect();
        let demands: Vec<_> = cases.iter().map(|case| self.demand_plan(*case)).collect();
        let spare = (1.0 - headroom).recip();
        let mut plan = Plan {
            method,
            objective,
            headroom,
            limited_paths: search != SearchResult::Complete,
            requested: demands.iter().map(|demand| demand.rate).sum(),
            served: demands.iter().map(|demand| demand.served).sum(),
            lowest_qos: demands.iter().map(|demand| demand.qos).fold(1.0, f64::min),
            hosts: self.host_plans(&cases, spare),
            links: self.link_plans(&cases, spare),
            suites: self.suite_plans(&cases, &demands, spare),
            demands,
            notes: self.notes.clone(),
            places: self.places(),
            is_comparison: false,
        };
        plan.notes.extend(self.extra_notes(&plan, search));
        plan
    }

    fn demand_plan(&self, (demand, allocation): ServedDemand<'_>) -> DemandPlan {
        let (spec, connection, network) = (&demand.spec, &demand.connection, &self.network);
        let [from, to] = spec.ends.map(|node| network.nodes[node].name.clone());
        let nodes = |route: &[Hop]| match route {
            [] => vec![from.clone(), to.clone()],
            _ => [from.clone()]
                .into_iter()
                .chain(route.iter().map(|hop| network.nodes[network.end_of(*hop)].name.clone()))
                .collect(),
        };
        let main = allocation.routes.first().map(|(route, _)| route);
        let latency = main.map(|route| connection.latency(network.path(route), &self.tcp));
        let milliseconds = |seconds: Option<f64>| seconds.map(|seconds| seconds * 1e3);
        let (bottleneck, kind, reason) = self.explain(allocation.limit, &from, &to);

        let host_shares = [CLIENT, SERVER].map(|side| {
            self.host_of(demand, side)
                .map_or(0.0, |host| connection.seconds[side] / host.capacity())
        });
        let is_one_host = spec.ends[CLIENT] == spec.ends[SERVER];
        let hosts_limit = if is_one_host {
            host_shares[0] + host_shares[1]
        } else {
            host_shares[0].max(host_shares[1])
        }
        .recip();
        let tightest = self.tightest_link((demand, allocation));
        DemandPlan {
            name: spec.name.clone(),
            suite: self.suites[spec.suite].name.clone(),
            rate: spec.rate,
            served: allocation.served,
            qos: if allocation.limit.is_none() {
                1.0
            } else {
                allocation.served / spec.rate.max(f64::MIN_POSITIVE)
            },
            bottleneck,
            bottleneck_kind: kind,
            reason,
            route: main.map(|route| nodes(route)).unwrap_or_default(),
            routes: allocation
                .routes
                .iter()
                .map(|(route, share)| RoutePlan {
                    nodes: nodes(route),
                    served: share * allocation.served,
                })
                .collect(),
            round_trips: latency.as_ref().map(|latency| latency.round_trips),
            first_byte_ms: milliseconds(latency.as_ref().and_then(|latency| latency.median)),
            first_byte_p99_ms: milliseconds(latency.as_ref().and_then(|latency| latency.p99)),
            concurrency_bound: allocation.concurrency_bound,
            client_us: connection.seconds[CLIENT] * 1e6,
            server_us: connection.seconds[SERVER] * 1e6,
            payload_bytes_up: connection.payload[CLIENT],
            payload_bytes_down: connection.payload[SERVER],
            bytes_up: connection.wire[CLIENT],
            bytes_down: connection.wire[SERVER],
            hosts_limit,
            crossover_bits_per_second: hosts_limit * bits_on(tightest, demand),
            bandwidth: tightest.map(|link| link.capacity),
            from,
            to,
        }
    }

    /// The bottleneck, its kind, and the reason.
    fn explain(
        &self,
        limit: Option<Limit>,
        from: &str,
        to: &str,
    ) -> (Option<String>, Option<&'static str>, Option<String>) {
        let (name, kind, reason) = match limit {
            None => return (None, None, None),
            Some(Limit::NoRoute) => (
                None,
                "route",
                format!(
                    "no route from {from} to {to}; add a link, or let a host between them forward"
                ),
            ),
            Some(Limit::Concurrency) => (
                Some(from),
                "concurrency",
                format!("{from} keeps too few connections open for the time that each takes"),
            ),
            Some(Limit::Full(Resource::Host(node))) => {
                let name = &self.network.nodes[node].name;
                (Some(&**name), "host", format!("{name} has no CPU left"))
            }
            Some(Limit::Full(Resource::Link(link))) => {
                let name = &self.network.links[link].name;
                (Some(&**name), "link", format!("{name} is full"))
            }
        };
        (name.map(str::to_owned), Some(kind), Some(reason))
    }

    fn host_plans(&self, cases: &[ServedDemand<'_>], spare: f64) -> Vec<HostPlan> {
        // Seconds of work a second as served, the same for all that is asked, and bytes.
        let mut sums = vec![(0.0, 0.0, 0.0); self.network.nodes.len()];
        for &(demand, allocation) in cases {
            for side in [CLIENT, SERVER] {
                let (served, requested, memory) = &mut sums[demand.spec.ends[side]];
                *served += allocation.served * demand.connection.seconds[side];
                *requested += demand.spec.rate * demand.connection.seconds[side];
                *memory += self.memory((demand, allocation), side);
            }
        }
        let hosts = self
            .network
            .nodes
            .iter()
            .zip(sums)
            .filter_map(|(node, sums)| Some((node, node.host.as_ref()?, sums)));
        let plans = hosts.map(|(node, host, (served, requested, memory))| HostPlan {
            name: node.name.clone(),
            cpus: host.cpus,
            calibration: host.profile.label.clone(),
            load: served / host.capacity(),
            cpus_needed: host.cpus_for(requested * spare),
            memory_bytes_needed: memory * spare,
        });
        plans.collect()
    }

    fn link_plans(&self, cases: &[ServedDemand<'_>], spare: f64) -> Vec<LinkPlan> {
        let mut sums = vec![([0.0; 2], [0.0; 2]); self.network.links.len()];
        for (demand, allocation) in cases {
            for (hop, share) in allocation
                .routes
                .iter()
                .flat_map(|(route, share)| route.iter().map(move |hop| (hop, share)))
            {
                let (served, requested) = &mut sums[hop.link];
                for side in [CLIENT, SERVER] {
                    let bits = 8.0 * demand.connection.wire[side] * share;
                    served[hop.start ^ side] += bits * allocation.served;
                    requested[hop.start ^ side] += bits * demand.spec.rate;
                }
            }
        }
        let plans =
            self.network.links.iter().zip(sums).map(|(link, (served, requested))| LinkPlan {
                name: link.name.clone(),
                between: link.ends.map(|node| self.network.nodes[node].name.clone()),
                capacity_bits_per_second: link.capacity,
                load: link.binding(served) / link.usable(),
                bits_per_second: served,
                bits_per_second_needed: spare * link.binding(requested) / (1.0 - link.loss),
                ends: link.ends,
            });
        plans.collect()
    }

    fn suite_plans(
        &self,
        cases: &[ServedDemand<'_>],
        demands: &[DemandPlan],
        spare: f64,
    ) -> Vec<SuitePlan> {
        let mut plans: Vec<_> = self
            .suites
            .iter()
            .map(|suite| SuitePlan {
                name: suite.name.clone(),
                algorithms: suite.to_string(),
                ..SuitePlan::default()
            })
            .collect();
        for (&(demand, allocation), found) in cases.iter().zip(demands) {
            let (plan, rate) = (&mut plans[demand.spec.suite], demand.spec.rate);
            let cpus = |side: usize| {
                self.host_of(demand, side).map_or(0.0, |host| {
                    host.cpus_for(spare * rate * demand.connection.seconds[side])
                })
            };
            let longer = |one: Option<f64>, other: Option<f64>| {
                one.into_iter().chain(other).reduce(f64::max)
            };
            plan.rate += rate;
            plan.served += allocation.served;
            plan.round_trips = plan.round_trips.max(found.round_trips);
            plan.first_byte_ms = longer(plan.first_byte_ms, found.first_byte_ms);
            plan.first_byte_p99_ms = longer(plan.first_byte_p99_ms, found.first_byte_p99_ms);
            plan.needed.server_cpus += cpus(SERVER);
            plan.needed.client_cpus += cpus(CLIENT);
            plan.needed.server_memory += spare * self.memory((demand, allocation), SERVER);
            plan.needed.bandwidth +=
                spare * rate * bits_on(self.tightest_link((demand, allocation)), demand);
        }
        plans.retain(|plan| plan.rate > 0.0);
        let Some((first, first_rate)) = plans.first().map(|plan| (plan.needed, plan.rate)) else {
            return plans;
        };
        for plan in &mut plans {
            let ratio =
                |of: fn(&Needs) -> f64| (of(&plan.needed) / plan.rate) / (of(&first) / first_rate);
            plan.ratios = Needs {
                server_cpus: ratio(|needs| needs.server_cpus),
                client_cpus: ratio(|needs| needs.client_cpus),
                server_memory: ratio(|needs| needs.server_memory),
                bandwidth: ratio(|needs| needs.bandwidth),
            };
        }
        plans
    }

    /// Its open connections, the chain that each keeps of its peer, and the bytes of those that
    /// are still shaking hands.
    fn memory(&self, (demand, allocation): ServedDemand<'_>, side: usize) -> f64 {
        let (suite, opening) =
            (&self.suites[demand.spec.suite], self.duration(demand, &allocation.routes));
        let each = self.host_of(demand, side).map_or(0.0, Host::memory_per_connection)
            + suite.kept_of_peer(side);
        let handshake =
            demand.connection.payload.iter().sum::<f64>() - suite.data.iter().sum::<f64>();
        demand.spec.rate * ((opening + suite.lifetime) * each + opening * handshake)
    }

    fn host_of(&self, demand: &Demand, side: usize) -> Option<&Host> {
        self.network.nodes[demand.spec.ends[side]].host.as_ref()
    }

    fn tightest_link(&self, (demand, allocation): ServedDemand<'_>) -> Option<&NetworkLink> {
        let links = allocation.routes.first()?.0.iter().map(|hop| &self.network.links[hop.link]);
        let share = |link: &&NetworkLink| bits_on(Some(link), demand) / link.capacity;
        links.max_by(|one, other| share(one).total_cmp(&share(other)))
    }

    fn places(&self) -> Vec<MapNode> {
        let mut hosts = 0..;
        let places = self.network.nodes.iter().map(|node| MapNode {
            name: node.name.clone(),
            position: node.position,
            host: node.host.as_ref().and_then(|_| hosts.next()),
        });
        places.collect()
    }

    fn extra_notes(&self, plan: &Plan, search: SearchResult) -> Vec<String> {
        let hosts = self.network.nodes.iter().filter_map(|node| node.host.as_ref());
        let built_in = hosts.map(|host| &host.profile).find(|profile| profile.is_built_in()).map(|profile| {
            format!(
                "What isn't given of a host comes from the built-in profile, measured on {}. For your own, run `qshield bench calibrate`.",
                profile.calibration.machine
            )
        });
        let limited = "The search was cut short and went on with a limited set of paths. The plan fits, but a better one may exist";
        let limited = match search {
            SearchResult::Complete => None,
            SearchResult::Limited(level) if level > 0.0 && plan.method == Method::Optimal => {
                Some(format!("{limited} for the demands with a QoS over {level:.3}."))
            }
            SearchResult::Limited(_) => Some(format!("{limited}.")),
        };
        let is_overloaded =
            plan.method == Method::Proportional && plan.hosts.iter().any(|host| host.load > 1.001);
        let overloaded = is_overloaded.then(|| {
            "The proportional rule has given out more than a host has, since it charges `io_delay` to each demand separately. Plan with `optimal`.".to_owned()
        });
        [built_in, limited, overloaded].into_iter().flatten().collect()
    }
}

/// The capacity that one connection a second takes of a link, or else of a full-duplex one.
fn bits_on(link: Option<&NetworkLink>, demand: &Demand) -> f64 {
    let bits = demand.connection.wire.map(|bytes| 8.0 * bytes);
    link.map_or(bits[0].max(bits[1]), |link| link.binding(bits) / (1.0 - link.loss))
}
