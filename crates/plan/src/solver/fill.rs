//! Raising shares evenly until something is full. It needs no programme, since nothing is moved.

use super::state::{EPSILON, Resource, ResourceRow, SolverState};
use crate::model::network::Hop;

/// For one request, when links fill and it looks for a way round.
const MAX_DETOURS: usize = 8;

/// The requests that can still grow have all gained the same share.
pub(super) struct Level {
    pub(super) share: f64,
    /// Each with the most that it can gain, and the least of those last.
    open: Vec<(usize, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum AtFullLink {
    Pause,
    Detour,
}

struct Filling<'s, 'a> {
    state: &'s mut SolverState<'a>,
    share: f64,
    loads: Vec<f64>,
    /// How fast each row's load rises with the share.
    slopes: Vec<f64>,
    /// The requests that grow through each row, and some that did.
    users: Vec<Vec<usize>>,
    /// The share at which each request that is growing last had its flow brought up to date.
    since: Vec<Option<f64>>,
}

impl Level {
    pub(super) fn zero(state: &SolverState<'_>, requests: impl IntoIterator<Item = usize>) -> Self {
        let with_room =
            |request: usize| (request, state.requests[request].ceiling - state.share(request));
        let mut open: Vec<_> = requests.into_iter().map(with_room).collect();
        open.sort_by(|one, other| other.1.total_cmp(&one.1));
        Self { share: 0.0, open }
    }

    pub(super) fn open(&self) -> Vec<usize> {
        self.open.iter().map(|(request, _)| *request).collect()
    }

    /// None once all are closed.
    pub(super) fn lowest_ceiling(&self) -> Option<f64> {
        self.open.last().map(|(_, ceiling)| *ceiling)
    }

    /// Whether it closed any.
    pub(super) fn close(&mut self, mut is_stuck: impl FnMut(usize) -> bool) -> bool {
        let before = self.open.len();
        self.open.retain(|(request, _)| !is_stuck(*request));
        self.open.len() < before
    }

    pub(super) fn raise(
        &mut self,
        state: &mut SolverState<'_>,
        at_full_link: AtFullLink,
        until: f64,
    ) {
        let (rows, since) = (state.rows(), vec![None; state.requests.len()]);
        let mut filling = Filling {
            share: self.share,
            loads: state.loads(),
            slopes: vec![0.0; rows],
            users: vec![Vec::new(); rows],
            since,
            state,
        };
        self.open.iter().for_each(|(request, _)| filling.start(*request));
        while let Some(&(lowest, ceiling)) = self.open.last() {
            if filling.since[lowest].is_none() || filling.share >= ceiling {
                filling.stop(lowest);
                self.open.pop();
                continue;
            }
            if filling.share >= until {
                break;
            }
            let Some(full) = filling.raise_towards(ceiling.min(until)) else { continue };
            let is_link = matches!(filling.state.resource(full), Resource::Link(_));
            if is_link && at_full_link == AtFullLink::Pause {
                break;
            }
            filling.close(full, is_link);
        }
        self.share = filling.share;
        self.close(|request| !filling.stop(request));
    }
}

impl Filling<'_, '_> {
    fn start(&mut self, request: usize) {
        let flow = &self.state.flows[request][0];
        flow.add_to(&mut self.slopes, 1.0);
        flow.usage.iter().for_each(|(row, _)| self.users[*row].push(request));
        self.since[request] = Some(self.share);
    }

    /// Whether it was growing.
    fn stop(&mut self, request: usize) -> bool {
        let Some(since) = self.since[request].take() else { return false };
        let flow = &mut self.state.flows[request][0];
        flow.share += self.share - since;
        flow.add_to(&mut self.slopes, -1.0);
        true
    }

    /// Gives the row that fills first, if one does.
    fn raise_towards(&mut self, ceiling: f64) -> Option<ResourceRow> {
        let rising = (0..self.loads.len()).filter(|row| self.slopes[*row] > 0.0);
        let rooms = rising.map(|row| (row, (1.0 - self.loads[row]).max(0.0) / self.slopes[row]));
        let most = ceiling - self.share;
        let first = rooms
            .filter(|(_, room)| *room < most * (1.0 - EPSILON))
            .min_by(|one, other| one.1.total_cmp(&other.1));
        let step = first.map_or(most, |(_, room)| room);
        self.loads.iter_mut().zip(&self.slopes).for_each(|(load, slope)| *load += step * slope);
        self.share = first.map_or(ceiling, |_| self.share + step);
        first.map(|(row, _)| row)
    }

    fn close(&mut self, full: ResourceRow, may_detour: bool) {
        self.loads[full] = 1.0;
        for request in std::mem::take(&mut self.users[full]) {
            if self.state.flows[request][0].usage.iter().any(|(row, _)| *row == full)
                && self.stop(request)
            {
                self.state.limits[request] = Some(full);
                if may_detour {
                    self.detour(request);
                }
            }
        }
        // Otherwise what rounding left of it would fill the row again.
        self.slopes[full] = 0.0;
    }

    fn detour(&mut self, index: usize) {
        let (state, request) = (&*self.state, &self.state.requests[index]);
        if state.flows[index].len() >= MAX_DETOURS {
            return;
        }
        let scarcity = |(row, amount): (ResourceRow, f64)| match 1.0 - self.loads[row] {
            _ if amount == 0.0 => 0.0,
            room if room > EPSILON => amount / room,
            _ => f64::INFINITY,
        };
        let cost = |hop: Hop| state.hop_usage(hop, request.bits).map(scarcity).iter().sum();
        let tree = state.network.tree(request.ends[0], Some(request.ends[1]), cost);
        if let Some(route) = state.network.route(&tree, request.ends[1]) {
            let place = self.state.flow_along(index, route);
            self.state.flows[index].swap(0, place);
            self.start(index);
        }
    }
}
