//! Charts, as inline SVG.

use maud::{Markup, html};
use qshield_fleet::api::Totals;
use qshield_fleet::clock::{DAY, Millis};

use super::data::PageData;
use super::parts::{count, format_time, share};
use super::usage::{self, Shares};
use super::view::{Period, Timeline};

/// The class and the name of each of [`Shares`].
pub(super) const MEASURES: [(&str, &str); 2] =
    [("key-exchange", "Key exchange"), ("authentication", "Authentication")];

const WIDTH: f64 = 1200.0;
const PLOT: Area = Area { left: 92.0, top: 30.0, width: 1016.0, height: 190.0 };
const SMALL: Area = Area { left: 1.0, top: 3.0, width: 148.0, height: 22.0 };
const LANE_HEIGHT: f64 = 18.0;
const LANE_PITCH: f64 = 26.0;
/// A rollout nearer than this to a later one has a line and no number.
const LABEL_WIDTH: f64 = 52.0;

type Lane = (&'static str, fn(&Totals) -> i64);
const LANES: [Lane; 4] = [
    ("Connections", |step| step.connections),
    ("Failures", |step| step.failures),
    ("Timeouts", |step| step.timeouts),
    ("Downgrades", |step| step.downgrades),
];

#[derive(Clone, Copy)]
struct Area {
    left: f64,
    top: f64,
    width: f64,
    height: f64,
}

/// The two shares, with the counts in lanes below them.
pub(super) fn over_time(data: &PageData, period: Period) -> Markup {
    let (timeline, steps) = (data.timeline, &data.usage.steps);
    let shares: Vec<Shares> = steps.iter().map(usage::shares).collect();
    let lane_area = |index: usize| Area {
        top: PLOT.y(0.0) + 36.0 + LANE_PITCH * index as f64,
        height: LANE_HEIGHT,
        ..PLOT
    };
    let bottom = lane_area(LANES.len() - 1).y(0.0);
    let summary =
        "The quantum-safe shares, connections, failures, timeouts and downgrades over time";
    html! {
        svg.chart viewBox={ "0 0 " (WIDTH) " " (bottom + 4.0) } role="img" aria-label=(summary) {
            (unobserved(&shares))
            @for percent in [0, 25, 50, 75, 100] {
                @let y = PLOT.y(f64::from(percent) / 100.0);
                path.grid d=(PLOT.rule(y)) {}
                text.end x=(PLOT.left - 10.0) y=(y + 4.0) { (percent) "%" }
            }
            @if data.usage.whole.connections == 0 {
                text.middle.notice x=(PLOT.x(0.5)) y=(PLOT.y(0.6)) { "No connection was observed in this period" }
            }
            (dates(timeline, period))
            @for (index, lane) in LANES.into_iter().enumerate() { (bars(lane_area(index), lane, steps)) }
            (rollouts(data))
            (lines(PLOT, &shares))
            @for (index, step) in steps.iter().enumerate() {
                rect.hover x=(PLOT.edge(index, steps.len())) y=(PLOT.top)
                    width=(tenths(PLOT.width / steps.len() as f64)) height=(bottom - PLOT.top) {
                    title { (describe(timeline.start_of(index), step)) }
                }
            }
        }
    }
}

/// The two shares alone, from 0 to 100%, for a row of a table.
pub(super) fn small(shares: &[Shares]) -> Markup {
    let summary = match shares.iter().rev().flatten().next() {
        Some(&[key_exchange, authentication]) => format!(
            "Last seen at {} key exchange and {} authentication",
            share(Some(key_exchange)),
            share(Some(authentication))
        ),
        None => "Nothing observed".to_owned(),
    };
    html! {
        svg.small viewBox="0 0 150 28" role="img" aria-label=(summary) {
            path.grid d={ (SMALL.rule(SMALL.y(0.0))) (SMALL.rule(SMALL.y(1.0))) } {}
            (lines(SMALL, shares))
        }
    }
}

/// A piece of a line, for a legend.
pub(super) fn sample(class: &str) -> Markup {
    html! { svg.sample viewBox="0 0 26 12" aria-hidden="true" { path class=(class) d="M0 6H26" {} } }
}

fn lines(area: Area, shares: &[Shares]) -> Markup {
    html! {
        @for (measure, (class, _)) in MEASURES.into_iter().enumerate() {
            path class=(class) d=(line(area, shares, measure)) {}
        }
    }
}

/// Level across each step, and broken where nothing was observed.
fn line(area: Area, shares: &[Shares], measure: usize) -> String {
    let (mut path, mut is_drawing) = (String::new(), false);
    for (index, step) in shares.iter().enumerate() {
        if let Some(both) = step {
            let y = area.y(f64::from(both[measure]) / 10_000.0);
            let [left, right] = [index, index + 1].map(|edge| area.edge(edge, shares.len()));
            path +=
                &if is_drawing { format!("V{y}H{right}") } else { format!("M{left} {y}H{right}") };
        }
        is_drawing = step.is_some();
    }
    path
}

fn unobserved(shares: &[Shares]) -> Markup {
    let blank = (0..shares.len()).filter(|index| shares[*index].is_none());
    let boxes = blank.map(|index| PLOT.column(index, shares.len(), 1.0, 0.0));
    html! { path.unobserved d=(boxes.collect::<String>()) {} }
}

/// Each row has its own scale.
fn bars(area: Area, (title, read): Lane, steps: &[Totals]) -> Markup {
    let peak = steps.iter().map(read).max().unwrap_or_default();
    let bars = steps.iter().map(read).enumerate().filter(|(_, number)| *number > 0);
    // Even one must show.
    let bars = bars.map(|(index, number)| {
        area.column(index, steps.len(), (number as f64 / peak as f64).max(0.1), 1.5)
    });
    let base = area.y(0.0);
    html! {
        text.end x=(area.left - 10.0) y=(base - 2.0) { (title) }
        path.grid d=(area.rule(base)) {}
        path class=(title.to_lowercase()) d=(bars.collect::<String>()) {}
        text x=(area.x(1.0) + 10.0) y=(base - 2.0) {
            @if peak > 0 { "peak " (count(peak)) } @else { "none seen" }
        }
    }
}

fn dates(timeline: Timeline, period: Period) -> Markup {
    let pattern = if period.tick < DAY { "%H:%M" } else { "%-d %b" };
    let ticks = (timeline.from / period.tick + 1..).map(|number| number * period.tick);
    html! {
        @for tick in ticks.take_while(|tick| *tick < timeline.end()) {
            @let x = position(timeline, tick);
            path.axis d={ "M" (x) " " (PLOT.y(0.0)) "v5" } {}
            text.middle x=(x) y=(PLOT.y(0.0) + 19.0) { (format_time(tick, pattern)) }
        }
    }
}

fn rollouts(data: &PageData) -> Markup {
    let mut labelled_at = f64::INFINITY;
    let marks = data.marks.iter().map(|mark| {
        let x = position(data.timeline, mark.at);
        let has_room = labelled_at - x >= LABEL_WIDTH;
        if has_room {
            labelled_at = x;
        }
        (x, has_room.then_some(mark.revision))
    });
    html! {
        @for (x, revision) in marks {
            path.rollout d={ "M" (x) " " (PLOT.top - 12.0) "V" (PLOT.y(0.0)) } {}
            @if let Some(revision) = revision {
                text.middle.revision x=(x) y=(PLOT.top - 17.0) { "rev " (revision) }
            }
        }
    }
}

fn describe(start: Millis, step: &Totals) -> String {
    let mut lines = vec![format_time(start, "From %Y-%m-%d %H:%M UTC")];
    for (measure, (_, title)) in MEASURES.into_iter().enumerate() {
        lines.push(format!("{title}: {}", share(usage::shares(step).map(|both| both[measure]))));
    }
    lines.extend(LANES.map(|(title, read)| format!("{title}: {}", count(read(step)))));
    lines.join("\n")
}

fn position(timeline: Timeline, time: Millis) -> f64 {
    PLOT.x((time - timeline.from) as f64 / (timeline.end() - timeline.from) as f64)
}

fn tenths(number: f64) -> f64 {
    (number * 10.0).round() / 10.0
}

impl Area {
    fn x(self, fraction: f64) -> f64 {
        tenths(self.left + self.width * fraction)
    }

    fn y(self, fraction: f64) -> f64 {
        tenths(self.top + self.height * (1.0 - fraction))
    }

    fn edge(self, index: usize, steps: usize) -> f64 {
        self.x(index as f64 / steps as f64)
    }

    fn rule(self, y: f64) -> String {
        format!("M{} {y}h{}", self.left, self.width)
    }

    fn column(self, index: usize, steps: usize, height: f64, margin: f64) -> String {
        let left = tenths(self.edge(index, steps) + margin);
        let right = tenths(self.edge(index + 1, steps) - margin);
        format!("M{left} {0}V{1}H{right}V{0}Z", self.y(0.0), self.y(height))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_line_breaks_where_nothing_was_observed() {
        let area = Area { left: 0.0, top: 0.0, width: 50.0, height: 100.0 };
        let shares = [None, Some([10_000, 0]), Some([5000, 0]), None, Some([2500, 0])];
        assert_eq!(line(area, &shares, 0), "M10 0H20V50H30M40 75H50");
        assert_eq!(line(area, &shares, 1), "M10 100H20V100H30M40 100H50");
    }
}
