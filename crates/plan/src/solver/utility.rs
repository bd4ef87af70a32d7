//! The objectives that add up what each demand gets.

use super::programme::{self, Growth, LpSolution};
use super::state::{EPSILON, SolverState};
use super::{SearchResult, fair};

/// The first guess at the most throughput serves the demands in so many batches.
const BATCHES: usize = 12;
/// Proportional fairness moves shares by at most a factor, which shrinks from the first to the last.
const FIRST_FACTOR: f64 = 2.0;
const LAST_FACTOR: f64 = 1.0005;

pub(super) fn most_throughput(state: &mut SolverState<'_>) -> SearchResult {
    let cost = |request: &usize| {
        state.flows[*request][0].usage.iter().map(|(_, amount)| amount).sum::<f64>()
            / state.requests[*request].rate
    };
    let mut cheapest_first = Vec::from_iter(0..state.requests.len());
    cheapest_first.sort_by(|one, other| cost(one).total_cmp(&cost(other)));
    for batch in cheapest_first.chunks(1 + cheapest_first.len() / BATCHES) {
        fair::share_out_roughly(state, batch);
    }
    search(state, |state| {
        let moves = |state: &SolverState<'_>, request: usize| {
            let (share, unit) = (state.share(request), state.flows[request][0].alone());
            let gain = state.requests[request].rate * unit;
            [
                (unit, (state.requests[request].ceiling - share) / unit, gain),
                (-unit, share / unit, -gain),
            ]
        };
        while improve(state, moves)?.1 {}
        Some(())
    })
}

/// Chords of the logarithm lie under it, so each step is a true gain.
pub(super) fn proportionally_fair(state: &mut SolverState<'_>) -> SearchResult {
    fair::share_out_roughly(state, &Vec::from_iter(0..state.requests.len()));
    search(state, |state| {
        let mut factor = FIRST_FACTOR;
        while factor > LAST_FACTOR {
            let moves = |state: &SolverState<'_>, request: usize| {
                let (share, rate) = (state.share(request), state.requests[request].rate);
                let up = (state.requests[request].ceiling / share).min(factor) - 1.0;
                let down = 1.0 - factor.recip();
                [(share, up, rate * up.ln_1p() / up), (-share, down, rate * (-down).ln_1p() / down)]
            };
            let (answer, has_new_routes) = improve(state, moves)?;
            if !has_new_routes && answer.gain < 1e-3 * (factor - 1.0).powi(2) {
                factor = factor.powf(0.25);
            }
        }
        Some(())
    })
}

fn search(
    state: &mut SolverState<'_>,
    optimise: impl Fn(&mut SolverState<'_>) -> Option<()>,
) -> SearchResult {
    state.renew_effort();
    let is_served =
        |request: usize| state.share(request) >= state.requests[request].ceiling * (1.0 - EPSILON);
    match (0..state.requests.len()).all(is_served) || optimise(state).is_some() {
        true => SearchResult::Complete,
        false => SearchResult::Limited(0.0),
    }
}

/// `moves` gives a request's step, number of steps and gain for each, up and then down. Says
/// whether routes were added.
fn improve(
    state: &mut SolverState<'_>,
    moves: impl Fn(&SolverState<'_>, usize) -> [(f64, f64, f64); 2],
) -> Option<(LpSolution, bool)> {
    let mut growths = Vec::new();
    for request in 0..state.requests.len() {
        let possible =
            moves(state, request).into_iter().filter(|(step, most, _)| *step != 0.0 && *most > 0.0);
        growths.extend(possible.map(|(step, most, gain)| Growth {
            requests: vec![request],
            step,
            most,
            gain,
        }));
    }
    let usual = growths.iter().map(|growth| growth.gain.abs()).sum::<f64>() / growths.len() as f64;
    growths.iter_mut().for_each(|growth| growth.gain /= usual);
    let answer = programme::improve(state, &growths)?;
    state.limits = state.flows.iter().map(|flows| flows[0].costliest(&answer.prices)).collect();
    let has_new_routes = programme::add_cheaper_routes(state, &answer.prices, growths.len());
    Some((answer, has_new_routes))
}
