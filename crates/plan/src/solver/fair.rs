//! Max-min fairness: raise every share that can rise, fix those that can't, and go on.

use super::fill::{AtFullLink, Level};
use super::programme::{self, Growth};
use super::state::{EPSILON, SolverState};
use super::{SearchResult, balance};

/// More at once make each programme slower, and seldom save one.
const MAX_NEW_ROUTES: usize = 80;
/// Balancing starts broadly and ends with the fullest links alone.
const SHARPNESS: [f64; 5] = [10.0, 20.0, 40.0, 80.0, 160.0];
/// Without the programme, flows are balanced each time that the level has grown by this factor.
const STAGE: f64 = 1.04;

pub(super) fn share_out(state: &mut SolverState<'_>) -> SearchResult {
    let (mut level, mut proven) = (Level::zero(state, 0..state.requests.len()), 0.0);
    loop {
        raise_by_balancing(state, &mut level);
        let Some(ceiling) = level.lowest_ceiling() else { return SearchResult::Complete };
        if reroute(state, &mut level, ceiling).is_none() {
            state.renew_effort();
            finish_roughly(state, level);
            return SearchResult::Limited(proven);
        }
        proven = level.share;
    }
}

/// Shares that fit and are nearly fair, on a limited set of routes.
pub(super) fn share_out_roughly(state: &mut SolverState<'_>, requests: &[usize]) {
    let mut level = Level::zero(state, requests.iter().copied());
    raise_by_balancing(state, &mut level);
    finish_roughly(state, level);
}

fn raise_by_balancing(state: &mut SolverState<'_>, level: &mut Level) {
    level.raise(state, AtFullLink::Pause, 1.0);
    for sharpness in SHARPNESS {
        let mut before = 0.0;
        while level.share > before * (1.0 + 0.02 / sharpness)
            && level.lowest_ceiling().is_some()
            && state.effort_left > 0
        {
            before = level.share;
            balance::sweep(state, sharpness);
            level.raise(state, AtFullLink::Pause, 1.0);
        }
    }
}

fn finish_roughly(state: &mut SolverState<'_>, mut level: Level) {
    while state.effort_left > 0 && level.share > 0.0 && level.lowest_ceiling().is_some() {
        balance::sweep(state, SHARPNESS[1]);
        level.raise(state, AtFullLink::Detour, level.share * STAGE);
    }
    level.raise(state, AtFullLink::Detour, 1.0);
}

/// Raises the level as far as any routes allow, and closes the requests that hold it there.
fn reroute(state: &mut SolverState<'_>, level: &mut Level, ceiling: f64) -> Option<()> {
    let prices = loop {
        let step =
            level.open().iter().map(|request| state.flows[*request][0].alone()).fold(1.0, f64::min);
        let step = if level.share > 0.0 { level.share } else { step };
        let growth = Growth {
            requests: level.open(),
            step,
            most: (ceiling - level.share) / step,
            gain: 1.0,
        };
        let answer = programme::improve(state, &[growth])?;
        level.share += step * answer.gain;
        if level.share >= ceiling * (1.0 - EPSILON) {
            level.share = ceiling;
            return Some(());
        }
        if !programme::add_cheaper_routes(state, &answer.prices, MAX_NEW_ROUTES) {
            break answer.prices;
        }
    };
    // One whose every route has a price could gain only at the cost of another that has no more.
    let has_closed = level.close(|request| {
        let cheapest = state.flows[request]
            .iter()
            .min_by(|one, other| one.cost(&prices).total_cmp(&other.cost(&prices)));
        state.limits[request] = cheapest.and_then(|flow| flow.costliest(&prices));
        state.limits[request].is_some()
    });
    state.exclude_costly_hops(&prices);
    has_closed.then_some(())
}
