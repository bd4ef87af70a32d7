//! The solver, beside a programme that is written out over every route of a small network.

use microlp::{ComparisonOp, OptimizationDirection, Problem};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::model::network::{Hop, NetworkLink, Node};

const NODES: usize = 6;

/// Ends, capacity, loss and whether it is shared.
type DrawnLink = ([usize; 2], f64, f64, bool);
/// Ends, rate, seconds and bits at each end for a connection, and ceiling.
type RequestPlan = ([usize; 2], f64, [f64; 2], [f64; 2], f64);

fn cases() -> impl Strategy<Value = (Vec<DrawnLink>, Vec<RequestPlan>)> {
    let ends = || [0..NODES, 0..NODES];
    let links = (ends(), 1.0..20.0, prop_oneof![Just(0.0), 0.0..0.5], any::<bool>());
    let bits = prop_oneof![Just([0.1, 1.0]), [0.01..1.0, 0.01..1.0]];
    let requests = (
        ends(),
        0.1..40.0,
        [0.0..0.03, 0.0..0.03],
        bits,
        prop_oneof![3 => Just(1.0), 1 => 0.05..1.0],
    );
    (prop::collection::vec(links, 5..11), prop::collection::vec(requests, 1..9))
}

fn build((links, requests): (Vec<DrawnLink>, Vec<RequestPlan>)) -> (Network, Vec<RateRequest>) {
    let mut network = Network::default();
    for node in 0..NODES {
        network.add_node(Node {
            name: String::new(),
            host: None,
            forwards: node > 0,
            position: None,
        });
    }
    for (ends, capacity, loss, is_shared) in
        links.into_iter().filter(|([one, other], ..)| one != other)
    {
        network.add_link(NetworkLink {
            name: String::new(),
            ends,
            capacity,
            loss,
            delay: 0.0,
            is_shared,
        });
    }
    let request = |(ends, rate, seconds, bits, ceiling): RequestPlan| {
        let (hosts, bits) = (seconds.map(|each| each * rate), bits.map(|each| each * rate));
        Some(RateRequest {
            ends,
            rate,
            hosts,
            bits,
            ceiling,
            shortest: network.shortest_routes(&[ends]).pop()??,
        })
    };
    let requests = requests.into_iter().filter_map(request).collect();
    (network, requests)
}

fn all_routes(network: &Network, visited: &[usize], to: usize) -> Vec<Route> {
    let here = visited[visited.len() - 1];
    if here == to {
        return vec![Route::new()];
    }
    let hops = (0..network.links.len()).flat_map(|link| [0, 1].map(|start| Hop { link, start }));
    let may_leave = visited.len() == 1 || network.nodes[here].forwards;
    hops.filter(|hop| {
        may_leave
            && network.links[hop.link].ends[hop.start] == here
            && !visited.contains(&network.end_of(*hop))
    })
    .flat_map(|hop| {
        all_routes(network, &[visited, &[network.end_of(hop)]].concat(), to)
            .into_iter()
            .map(move |rest| [vec![hop], rest].concat())
    })
    .collect()
}

/// Of each node, and then of each link from each end.
fn loads(network: &Network, request: &RateRequest, route: &Route) -> Vec<f64> {
    let mut loads = vec![0.0; NODES + 2 * network.links.len()];
    for side in 0..2 {
        loads[request.ends[side]] += request.hosts[side];
        for hop in route {
            let link = &network.links[hop.link];
            let way = if link.is_shared { 0 } else { (hop.start + side) % 2 };
            loads[NODES + 2 * hop.link + way] +=
                request.bits[side] / (link.capacity * (1.0 - link.loss));
        }
    }
    loads
}

/// The largest weighted sum of shares, with each at its floor or above.
fn best(
    network: &Network,
    requests: &[RateRequest],
    weight: impl Fn(usize) -> f64,
    floor: impl Fn(usize) -> f64,
) -> f64 {
    let (mut problem, mut columns) = (Problem::new(OptimizationDirection::Maximize), Vec::new());
    for (index, request) in requests.iter().enumerate() {
        let first = columns.len();
        for route in all_routes(network, &request.ends[..1], request.ends[1]) {
            columns.push((
                problem.add_var(weight(index), (0.0, 1.0)),
                loads(network, request, &route),
            ));
        }
        let share = || columns[first..].iter().map(|(variable, _)| (*variable, 1.0));
        problem.add_constraint(share(), ComparisonOp::Le, request.ceiling);
        problem.add_constraint(share(), ComparisonOp::Ge, floor(index) * (1.0 - 1e-9));
    }
    for row in 0..NODES + 2 * network.links.len() {
        problem.add_constraint(
            columns.iter().map(|(variable, loads)| (*variable, loads[row])),
            ComparisonOp::Le,
            1.0,
        );
    }
    problem.solve().unwrap().into_solution().unwrap().objective()
}

/// Checks that the routes are real and everything fits, and gives the shares.
fn checked_shares(network: &Network, requests: &[RateRequest], solution: &Solution) -> Vec<f64> {
    let mut all = vec![0.0; NODES + 2 * network.links.len()];
    for (request, assignment) in requests.iter().zip(&solution.assignments) {
        for (route, share) in &assignment.routes {
            assert!(all_routes(network, &request.ends[..1], request.ends[1]).contains(route));
            all.iter_mut()
                .zip(loads(network, request, route))
                .for_each(|(sum, load)| *sum += share * load);
        }
    }
    assert!(all.iter().all(|load| *load <= 1.0 + 1e-12), "{all:?}");
    let share = |(request, assignment): (&RateRequest, &Assignment)| {
        let share: f64 = assignment.routes.iter().map(|(_, share)| share).sum();
        assert!(share <= request.ceiling + 1e-7);
        let blamed = assignment.limit.map(|limit| match limit {
            Resource::Host(node) => all[node],
            Resource::Link(link) => all[NODES + 2 * link].max(all[NODES + 2 * link + 1]),
        });
        assert!(blamed.map_or(share / request.ceiling, |load| load) > 0.999, "{share} {blamed:?}");
        share
    };
    requests.iter().zip(&solution.assignments).map(share).collect()
}

fn solved(network: &Network, requests: &[RateRequest], objective: Objective) -> Vec<f64> {
    let solution = solve(network, requests, objective);
    assert_eq!(solution.search, SearchResult::Complete);
    checked_shares(network, requests, &solution)
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn under_max_min_no_share_can_rise_but_at_the_cost_of_one_that_is_no_higher(case in cases()) {
        let (network, requests) = build(case);
        let shares = solved(&network, &requests, Objective::MaxMin);
        for (index, share) in shares.iter().enumerate() {
            let floor = |other: usize| if shares[other] <= share * (1.0 + 1e-5) { shares[other] } else { 0.0 };
            prop_assert!(best(&network, &requests, |other| f64::from(other == index), floor) < share * 1.001);
        }
    }

    #[test]
    fn no_routes_give_more_throughput(case in cases()) {
        let (network, requests) = build(case);
        let shares = solved(&network, &requests, Objective::Throughput);
        let total: f64 = requests.iter().zip(shares).map(|(request, share)| request.rate * share).sum();
        prop_assert!(best(&network, &requests, |index| requests[index].rate, |_| 0.0) <= total * 1.00001);
    }

    #[test]
    fn under_proportional_fairness_no_change_adds_up_to_a_gain(case in cases()) {
        let (network, requests) = build(case);
        let shares = solved(&network, &requests, Objective::ProportionalFairness);
        let total: f64 = requests.iter().map(|request| request.rate).sum();
        prop_assert!(best(&network, &requests, |index| requests[index].rate / shares[index], |_| 0.0) <= total * 1.002);
    }

    #[test]
    fn a_search_that_is_cut_short_still_fits_and_claims_only_what_holds(case in cases(), effort in 0..40_000_u64) {
        let (network, requests) = build(case);
        let solution = solve_within(&network, &requests, Objective::MaxMin, effort);
        let proven = if let SearchResult::Limited(level) = solution.search { level } else { 1.0 };
        let exact = solved(&network, &requests, Objective::MaxMin);
        for (share, exact) in checked_shares(&network, &requests, &solution).into_iter().zip(exact) {
            prop_assert!(share > 0.0 && (share > proven * (1.0 - 1e-6) || (share / exact - 1.0).abs() < 1e-4));
        }
    }
}
