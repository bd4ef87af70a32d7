//! What each demand is served, on which routes, and what stops it.

use serde::Serialize;

use super::proportional;
use crate::model::network::Route;
use crate::model::scenario::{Demand, Scenario};
use crate::model::suite::{CLIENT, SERVER};
use crate::solver::{self, Assignment, Objective, RateRequest, Resource, SearchResult};

/// A demand that is short by less than this is served.
const ROUNDING: f64 = 1e-6;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Method {
    #[default]
    Optimal,
    Proportional,
}

pub(crate) struct Allocation {
    pub(crate) served: f64,
    /// Each with its share of the demand's connections, the largest first. None if there is no way.
    pub(crate) routes: Vec<(Route, f64)>,
    pub(crate) limit: Option<Limit>,
    /// The most that its clients' concurrency allows.
    pub(crate) concurrency_bound: Option<f64>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Limit {
    Full(Resource),
    Concurrency,
    NoRoute,
}

impl Scenario {
    pub(crate) fn allocate(
        &self,
        method: Method,
        objective: Objective,
    ) -> (Vec<Allocation>, SearchResult) {
        let pairs: Vec<_> = self.demands.iter().map(|demand| demand.spec.ends).collect();
        let shortest = self.demands.iter().zip(self.network.shortest_routes(&pairs));
        let mut allocations: Vec<_> =
            shortest.map(|(demand, route)| self.unserved(demand, route)).collect();
        let (demands, mut active): (Vec<_>, Vec<_>) = (self.demands.iter().zip(&mut allocations))
            .filter(|(demand, allocation)| demand.spec.rate > 0.0 && !allocation.routes.is_empty())
            .unzip();

        let by_hosts = (method == Method::Proportional)
            .then(|| proportional::host_rates(&self.network, &demands));
        let host_rate = |index: usize| by_hosts.as_ref().map(|rates| rates[index]);
        let request = |index: usize| {
            self.request(demands[index], active[index], host_rate(index).map(|(rate, _)| rate))
        };
        let requests: Vec<_> = (0..demands.len()).map(request).collect();
        let solution = solver::solve(&self.network, &requests, objective);
        for (index, assignment) in solution.assignments.into_iter().enumerate() {
            let host = host_rate(index).map(|(_, host)| Resource::Host(host));
            self.record_assignment(
                demands[index],
                active[index],
                requests[index].rate,
                Assignment { limit: assignment.limit.or(host), ..assignment },
            );
        }
        (allocations, solution.search)
    }

    fn unserved(&self, demand: &Demand, shortest: Option<Route>) -> Allocation {
        let limit = shortest.is_none().then_some(Limit::NoRoute);
        let routes = Vec::from_iter(shortest.map(|route| (route, 1.0)));
        Allocation {
            served: 0.0,
            concurrency_bound: self.concurrency_bound(demand, &routes),
            routes,
            limit,
        }
    }

    /// With `host_rate`, the hosts' limits are already applied, and only the network is checked.
    fn request(
        &self,
        demand: &Demand,
        allocation: &Allocation,
        host_rate: Option<f64>,
    ) -> RateRequest {
        let (ends, rate) = (demand.spec.ends, host_rate.unwrap_or(demand.spec.rate));
        let of_host = |side: usize| {
            let host = self.network.nodes[ends[side]].host.as_ref().filter(|_| host_rate.is_none());
            host.map_or(0.0, |host| rate * demand.connection.seconds[side] / host.capacity())
        };
        RateRequest {
            ends,
            rate,
            hosts: [CLIENT, SERVER].map(of_host),
            bits: demand.connection.wire.map(|bytes| 8.0 * bytes * rate),
            ceiling: allocation.concurrency_bound.map_or(1.0, |bound| (bound / rate).min(1.0)),
            shortest: allocation.routes[0].0.clone(),
        }
    }

    fn record_assignment(
        &self,
        demand: &Demand,
        allocation: &mut Allocation,
        requested: f64,
        assignment: Assignment,
    ) {
        let share = assignment.routes.iter().fold(0.0, |sum, (_, share)| sum + share);
        if share > 0.0 {
            allocation.routes =
                assignment.routes.into_iter().map(|(route, part)| (route, part / share)).collect();
        }
        // The solver knew only the shortest route's, and a detour holds each connection for longer.
        allocation.concurrency_bound = self.concurrency_bound(demand, &allocation.routes);
        let bound = allocation.concurrency_bound.unwrap_or(f64::INFINITY);
        let served = (share * requested).min(bound);
        let reaches = |rate: f64| served >= rate * (1.0 - ROUNDING);
        (allocation.served, allocation.limit) = match assignment.limit {
            _ if reaches(demand.spec.rate) => (demand.spec.rate, None),
            Some(resource) if !reaches(bound) => (served, Some(Limit::Full(resource))),
            _ => (served, Some(Limit::Concurrency)),
        };
    }

    fn concurrency_bound(&self, demand: &Demand, routes: &[(Route, f64)]) -> Option<f64> {
        let concurrency = demand.spec.concurrency.filter(|_| !routes.is_empty())?;
        Some(
            concurrency / (self.duration(demand, routes) + self.suites[demand.spec.suite].lifetime),
        )
    }

    /// The mean time from connecting to the end of the answer.
    pub(crate) fn duration(&self, demand: &Demand, routes: &[(Route, f64)]) -> f64 {
        let on_route = |(route, share): &(Route, f64)| {
            share * demand.connection.duration(self.network.path(route), &self.tcp)
        };
        routes.iter().map(on_route).fold(0.0, |sum, time| sum + time)
    }
}
