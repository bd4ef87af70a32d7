//! Moving flows off the fullest links, a little at a time. It proves nothing, but it is quick, and
//! it brings the programme near its answer.

use super::state::{ResourceRow, RouteShare, SolverState};

/// The weight of an empty link, against 1 for a full one. It keeps routes short.
const LEAST_WEIGHT: f64 = 1e-3;
const CROWDED_WEIGHT: f64 = 0.05;
/// Each move adds a route to the programme, so it must save this much.
const LEAST_SAVING: f64 = 0.1;

/// One pass over the requests. A link's weight grows e-fold with each `1 / sharpness` of load.
pub(super) fn sweep(state: &mut SolverState<'_>, sharpness: f64) {
    state.spend(state.rows() + 10 * state.requests.len());
    let weight = |load: f64| LEAST_WEIGHT + (sharpness * (load - 1.0)).exp();
    let mut loads = state.loads();
    let mut weights: Vec<_> = loads.iter().map(|load| weight(*load)).collect();
    weights[..state.network.nodes.len()].fill(0.0);
    let is_crowded = |flow: &RouteShare, weights: &[f64]| {
        flow.share > 0.0 && flow.usage.iter().any(|(row, _)| weights[*row] > CROWDED_WEIGHT)
    };
    for group in 0..state.groups.len() {
        let wanted = |state: &SolverState<'_>, request: usize| {
            state.flows[request].iter().any(|flow| is_crowded(flow, &weights))
        };
        for (request, mut best) in state.cheapest_flows(group, wanted, &weights) {
            for flow in &mut state.flows[request] {
                let (cost, saving) =
                    (flow.cost(&weights), flow.cost(&weights) - best.cost(&weights));
                if flow.share == 0.0 || saving <= LEAST_SAVING * cost {
                    continue;
                }
                let changes = difference(&best, flow);
                let curvature: f64 = changes
                    .iter()
                    .map(|(row, change)| sharpness * weights[*row] * change * change)
                    .sum();
                let rooms = changes
                    .iter()
                    .filter(|(_, change)| *change > 0.0)
                    .map(|(row, change)| ((1.0 - loads[*row]) / 2.0).max(0.0) / change);
                // Newton's step, but never more than half of a link's room.
                let moved = rooms.fold(flow.share.min(saving / curvature), f64::min);
                flow.share -= moved;
                best.share += moved;
                for (row, change) in changes {
                    loads[row] += moved * change;
                    weights[row] = weight(loads[row]);
                }
            }
            if best.share > 0.0 {
                let place = state.flow_along(request, best.route);
                state.flows[request][place].share += best.share;
                state.flows[request].retain(|flow| flow.share > 0.0);
                state.flows[request].sort_by(|one, other| other.share.total_cmp(&one.share));
            }
        }
    }
}

/// What each row gains when a share moves to one flow from another.
fn difference(to: &RouteShare, from: &RouteShare) -> Vec<(ResourceRow, f64)> {
    let mut changes = to.usage.clone();
    for (row, amount) in &from.usage {
        match changes.iter_mut().find(|(other, _)| other == row) {
            Some((_, change)) => *change -= amount,
            None => changes.push((*row, -amount)),
        }
    }
    changes.retain(|(_, change)| *change != 0.0);
    changes
}
