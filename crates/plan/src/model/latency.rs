//! How long a connection takes on a path that has no queue.

use super::connection::{ConnectionCost, Variant};
use super::suite::{CLIENT, SERVER};
use super::wire::TcpSettings;

/// As in `--initial-window auto`.
const MAX_AUTO_WINDOW: f64 = 128.0;
/// Linux sends a SYN again after this long, and then after twice as long each time.
const FIRST_TIMEOUT: f64 = 1.0;
/// A probe for a lone segment allows for a delayed acknowledgement.
const PROBE_ALLOWANCE: f64 = 0.2;
/// In round trips: one for the news of a gap, and a quarter in case of reordering.
const REPAIR: f64 = 1.25;
/// Of each kind. Past this, the percentile isn't given.
const MAX_LOSSES: usize = 8;

#[derive(Clone, Copy)]
pub(crate) struct PathMetrics {
    pub(crate) round_trip: f64,
    /// Of each packet.
    pub(crate) loss: f64,
    pub(crate) bits_per_second: f64,
}

pub(crate) struct Latency {
    /// To the first byte of the answer, for the commonest variant.
    pub(crate) round_trips: u32,
    pub(crate) median: Option<f64>,
    pub(crate) p99: Option<f64>,
}

/// One variant's way to its first byte.
#[derive(Default)]
struct FirstByteTiming {
    round_trips: f64,
    seconds: f64,
    /// The rest of the answer, after that.
    remainder: f64,
    /// Packets whose loss only a timer finds.
    syns: f64,
    lone_segments: f64,
    last_segments: f64,
    /// Bursts in which a later segment shows a loss, and the segments in them.
    bursts: f64,
    inner_segments: f64,
}

impl ConnectionCost {
    /// The mean time from connecting to the end of the answer, with no loss.
    pub(crate) fn duration(&self, path: PathMetrics, tcp: &TcpSettings) -> f64 {
        let of = |variant: &Variant| {
            let timing = FirstByteTiming::of(variant, path, tcp);
            variant.share * (timing.seconds + timing.remainder)
        };
        self.variants.iter().map(of).sum()
    }

    pub(crate) fn latency(&self, path: PathMetrics, tcp: &TcpSettings) -> Latency {
        let (mut outcomes, mut round_trips) = (Vec::new(), None);
        for variant in &self.variants {
            let timing = FirstByteTiming::of(variant, path, tcp);
            round_trips.get_or_insert(timing.round_trips as u32);
            outcomes.extend(timing.outcomes(variant.share, path));
        }
        outcomes.sort_by(|one, other| one.0.total_cmp(&other.0));
        let percentile = |mut share: f64| {
            let reached = outcomes.iter().find(|(_, chance)| {
                share -= chance;
                share <= 1e-12
            });
            reached.map(|(seconds, _)| *seconds)
        };
        Latency {
            round_trips: round_trips.unwrap_or_default(),
            median: percentile(0.5),
            p99: percentile(0.99),
        }
    }
}

impl FirstByteTiming {
    fn of(variant: &Variant, path: PathMetrics, tcp: &TcpSettings) -> Self {
        let (flights, opening) = (&variant.flights, f64::from(variant.flights.is_new));
        let mut timing = Self { round_trips: opening, syns: 2.0 * opening, ..Self::default() };
        let sending = |segments: f64, bytes: f64| {
            8.0 * (bytes + segments * tcp.header) / path.bits_per_second
        };
        let mut windows = [tcp.initial_window; 2];
        for (number, turn) in flights.turns.iter().enumerate() {
            timing.round_trips += 1.0;
            for side in [CLIENT, SERVER] {
                let segments = tcp.segments(turn[side]).max(1.0);
                let is_answer = side == SERVER && number + 1 == flights.turns.len();
                if tcp.is_window_auto && !is_answer {
                    windows[side] = windows[side].max(segments.min(MAX_AUTO_WINDOW));
                }
                let waits = slow_start(segments, &mut windows[side], tcp);
                if is_answer {
                    timing.remainder = waits * path.round_trip + sending(segments, turn[side]);
                    timing.lone_segments += 1.0;
                    continue;
                }
                timing.round_trips += waits;
                timing.seconds += sending(segments, turn[side]);
                if segments == 1.0 {
                    timing.lone_segments += 1.0;
                } else {
                    timing.last_segments += 1.0;
                    timing.bursts += 1.0 + waits;
                    timing.inner_segments += segments - 1.0;
                }
            }
        }
        timing.seconds += variant.cpu_seconds + timing.round_trips * path.round_trip;
        timing
    }

    /// Times to the first byte, each with its chance.
    fn outcomes(
        &self,
        share: f64,
        PathMetrics { round_trip, loss, .. }: PathMetrics,
    ) -> Vec<(f64, f64)> {
        let burst_loss = 1.0 - (1.0 - loss).powf(self.inner_segments / self.bursts.max(1.0));
        type Delay<'a> = &'a dyn Fn(f64) -> f64;
        let kinds: [(f64, f64, Delay<'_>); 4] = [
            (self.syns, loss, &|losses| FIRST_TIMEOUT * (losses.exp2() - 1.0)),
            (self.lone_segments, loss, &|losses| losses * (2.0 * round_trip + PROBE_ALLOWANCE)),
            (self.last_segments, loss, &|losses| losses * 2.0 * round_trip),
            (self.bursts, burst_loss, &|losses| losses * REPAIR * round_trip),
        ];
        let mut outcomes = vec![(self.seconds, share)];
        for (tries, loss, delay) in kinds {
            let counts = losses(tries, loss);
            let with_each = |(seconds, chance): (f64, f64)| {
                counts.iter().map(move |(losses, odds)| (seconds + delay(*losses), chance * odds))
            };
            outcomes = outcomes
                .into_iter()
                .flat_map(with_each)
                .filter(|(_, chance)| *chance > 1e-7)
                .collect();
        }
        outcomes
    }
}

/// How often a flight waits for acknowledgements. CUBIC grows only a window that is over half full.
fn slow_start(mut segments: f64, window: &mut f64, tcp: &TcpSettings) -> f64 {
    let mut waits = 0.0;
    while segments > *window {
        segments -= *window;
        *window *= 2.0;
        waits += 1.0;
    }
    *window = if tcp.is_bbr { *window + segments } else { window.max(2.0 * segments) };
    waits
}

/// The chance of each number of losses before so many tries have got through.
fn losses(tries: f64, loss: f64) -> Vec<(f64, f64)> {
    let next = |(count, chance): &(f64, f64)| {
        Some((count + 1.0, chance * loss * (tries + count) / (count + 1.0)))
    };
    std::iter::successors(Some((0.0, (1.0 - loss).powf(tries))), next)
        .take(MAX_LOSSES + 1)
        .take_while(|(_, chance)| *chance > 0.0)
        .collect()
}
