//! Choosing routes and rates together.
//!
//! Every demand starts on its shortest route. A linear programme shares out the routes that are
//! known, and its prices show which new routes would help. When none would, the answer is the
//! best over all routes.

mod balance;
mod fair;
mod fill;
mod programme;
mod state;
#[cfg(test)]
mod tests;
mod utility;

use serde::Serialize;

use fill::{AtFullLink, Level};
use state::SolverState;
pub(crate) use state::{RateRequest, Resource};

use crate::model::network::{Network, Route};

/// A few seconds for the exact search, and as much for the rough one. It is counted and not timed,
/// so that a scenario always gives the same plan.
const MAX_EFFORT: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Objective {
    /// Raise the lowest QoS as far as it goes, then the next lowest, and so on.
    #[default]
    MaxMin,
    /// The most connections in all.
    Throughput,
    /// The largest sum of each demand's rate times the logarithm of its QoS.
    ProportionalFairness,
}

pub(crate) struct Solution {
    /// For each request.
    pub(crate) assignments: Vec<Assignment>,
    pub(crate) search: SearchResult,
}

pub(crate) struct Assignment {
    /// Each with its share of the request, and the largest first.
    pub(crate) routes: Vec<(Route, f64)>,
    /// What holds it below its ceiling.
    pub(crate) limit: Option<Resource>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum SearchResult {
    Complete,
    /// It ran out of effort, and went on with a limited set of routes. Under max-min, shares up to
    /// this one are the best possible.
    Limited(f64),
}

pub(crate) fn solve(network: &Network, requests: &[RateRequest], objective: Objective) -> Solution {
    solve_within(network, requests, objective, MAX_EFFORT)
}

fn solve_within(
    network: &Network,
    requests: &[RateRequest],
    objective: Objective,
    effort: u64,
) -> Solution {
    let mut state = SolverState::new(network, requests, effort);
    let search = match objective {
        Objective::MaxMin => fair::share_out(&mut state),
        Objective::Throughput => utility::most_throughput(&mut state),
        Objective::ProportionalFairness => utility::proportionally_fair(&mut state),
    };
    state.shorten_routes();
    if search != SearchResult::Complete {
        // Moving flows has made room on links that had stopped others.
        Level::zero(&state, 0..requests.len()).raise(&mut state, AtFullLink::Detour, 1.0);
    }
    Solution { assignments: state.finish(), search }
}
