//! The linear programme over the known routes, and the search for better ones.
//!
//! Its variables are changes: growth along a request's first route, and shifts from that route to
//! its others. So a request with one route needs no row, and changing nothing is always allowed.

use microlp::{ComparisonOp, OptimizationDirection, Problem, SolveOptions, Variable};

use super::state::{EPSILON, ResourceRow, RouteShare, SolverState};

const MAX_IDLE: u32 = 2;
/// Gains and savings under this fraction aren't worth another programme.
const NEGLIGIBLE: f64 = 1e-6;

/// Each of these requests' shares may change by `step`, up to `most` times.
pub(super) struct Growth {
    pub(super) requests: Vec<usize>,
    pub(super) step: f64,
    pub(super) most: f64,
    /// For each step.
    pub(super) gain: f64,
}

pub(super) struct LpSolution {
    pub(super) gain: f64,
    /// What a whole capacity more of each row would gain.
    pub(super) prices: Vec<f64>,
}

type Terms = Vec<(Variable, f64)>;

/// Gives nothing, and changes nothing, if the effort has run out or the solver fails.
pub(super) fn improve(state: &mut SolverState<'_>, growths: &[Growth]) -> Option<LpSolution> {
    let mut problem = Problem::new(OptimizationDirection::Maximize);
    let mut rows = vec![Terms::new(); state.rows()];
    let mut enter = |variable: Variable, usage: &[(ResourceRow, f64)], times: f64| {
        for (row, amount) in usage {
            match rows[*row].last_mut().filter(|(last, _)| *last == variable) {
                Some((_, sum)) => *sum += times * amount,
                None => rows[*row].push((variable, times * amount)),
            }
        }
    };
    // For each request, how its first flow changes; and how the others do.
    let (mut firsts, mut others) = (vec![Terms::new(); state.requests.len()], Vec::new());
    for growth in growths {
        let variable = problem.add_var(growth.gain, (0.0, growth.most));
        for request in &growth.requests {
            enter(variable, &state.flows[*request][0].usage, growth.step);
            firsts[*request].push((variable, growth.step));
        }
    }
    for (request, flows) in state.flows.iter().enumerate().filter(|(_, flows)| flows.len() > 1) {
        let unit = flows[0].alone();
        for (place, flow) in flows.iter().enumerate().skip(1) {
            let variable = problem.add_var(0.0, (-flow.share / unit, f64::INFINITY));
            enter(variable, &flow.usage, unit);
            enter(variable, &flows[0].usage, -unit);
            firsts[request].push((variable, -unit));
            others.push((request, place, variable, unit));
        }
        let terms = firsts[request].iter().map(|(variable, change)| (*variable, change / unit));
        problem.add_constraint(terms, ComparisonOp::Ge, -flows[0].share / unit);
    }
    let mut constraints = Vec::new();
    for (row, (mut terms, load)) in rows.into_iter().zip(state.loads()).enumerate() {
        terms.retain(|(_, amount)| *amount != 0.0);
        if !terms.is_empty() {
            constraints.push((
                row,
                problem.add_constraint(terms, ComparisonOp::Le, (1.0 - load).max(0.0)),
            ));
        }
    }

    let (height, width) = (constraints.len() + others.len(), growths.len() + others.len());
    let effort = |pivots: usize| 2 * (height + width) * (pivots + 100);
    if effort(height) as u64 > state.effort_left {
        return None;
    }
    let mut options = SolveOptions::default();
    // These programmes have little that it could remove.
    options.presolve = false;
    let solution = problem.solve_with(options).ok()?.into_solution().ok()?;
    state.spend(effort(solution.stats().lp_iterations as usize));
    let mut prices = vec![0.0; state.rows()];
    for (row, constraint) in constraints {
        prices[row] = solution.dual(constraint)?;
    }
    let least = EPSILON * prices.iter().copied().fold(0.0, f64::max);
    prices.iter_mut().filter(|price| **price <= least).for_each(|price| *price = 0.0);

    for (request, place, variable, unit) in others {
        state.flows[request][place].share += unit * solution.var_value(variable);
    }
    for (flows, terms) in state.flows.iter_mut().zip(firsts) {
        flows[0].share += terms
            .iter()
            .map(|(variable, change)| change * solution.var_value(*variable))
            .sum::<f64>();
    }
    let gain = solution.objective().max(0.0);
    tidy(state, gain > NEGLIGIBLE);
    Some(LpSolution { gain, prices })
}

/// Routes are forgotten only after a gain, or the search could go round in circles.
fn tidy(state: &mut SolverState<'_>, may_forget: bool) {
    for flows in &mut state.flows {
        let least = EPSILON * flows.iter().map(|flow| flow.share).sum::<f64>().max(0.0);
        for flow in flows.iter_mut() {
            (flow.share, flow.idle) =
                if flow.share > least { (flow.share, 0) } else { (0.0, flow.idle + 1) };
        }
        flows.sort_by(|one, other| {
            other.share.total_cmp(&one.share).then(one.idle.cmp(&other.idle))
        });
        flows[0].idle = 0;
        flows.retain(|flow| !may_forget || flow.idle < MAX_IDLE);
    }
}

/// Whether any request has a route that costs less than all that it knows. The `most` that save most
/// are added.
pub(super) fn add_cheaper_routes(state: &mut SolverState<'_>, prices: &[f64], most: usize) -> bool {
    let mut prices = prices.to_vec();
    prices[..state.network.nodes.len()].fill(0.0);
    // Among routes of one price, the one that is far from full.
    let slight = NEGLIGIBLE * 1e-3 * prices.iter().copied().fold(0.0, f64::max);
    let weights: Vec<_> = prices
        .iter()
        .zip(state.loads())
        .map(|(price, load)| price + slight * (0.05 + load.powi(8)))
        .collect();

    let least_cost = |flows: &Vec<RouteShare>| {
        flows.iter().map(|flow| flow.cost(&prices)).fold(f64::INFINITY, f64::min)
    };
    let (costs, mut found) = (Vec::from_iter(state.flows.iter().map(least_cost)), Vec::new());
    for group in 0..state.groups.len() {
        for (request, flow) in
            state.cheapest_flows(group, |_, request| costs[request] > 0.0, &weights)
        {
            let saving = costs[request] - flow.cost(&prices);
            if saving > NEGLIGIBLE * costs[request] {
                found.push((saving * flow.alone(), request, flow));
            }
        }
    }
    found.sort_by(|one, other| other.0.total_cmp(&one.0));
    let has_any = !found.is_empty();
    for (_, index, flow) in found.into_iter().take(most) {
        state.flows[index].push(flow);
    }
    has_any
}
