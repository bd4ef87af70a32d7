//! The service map: callers on the left, and a line to each service that they call.

use std::cmp::Reverse;

use maud::{Markup, html};
use qshield_base::text::printable;

use super::chart::{percent, stretched};
use super::parts::Tone;
use super::table::Cell;

/// How many lines a chain of calls may have. A longer chain starts again on the left.
const MAX_DEPTH: usize = 3;
const ROW_HEIGHT: usize = 36;
const BOX_HEIGHT: f64 = 26.0;
/// Of a column's width. The rest is for the lines.
const BOX_WIDTH: f64 = 0.62;
const MAX_LABEL_CHARS: usize = 40;

/// Its cells are a client, a server, and a badge for what they negotiated.
pub(crate) type Line<'a> = [&'a Cell; 3];
/// A column, and a row in it.
type Place = (usize, usize);

#[derive(Default)]
struct Layout<'a> {
    /// Each box with its row, from the top.
    columns: [Vec<(usize, &'a Cell)>; MAX_DEPTH + 1],
    lines: Vec<(Place, Place, Line<'a>)>,
}

impl<'a> Layout<'a> {
    /// Every line joins neighbouring columns, so none passes behind a box. A service appears twice where that takes it.
    fn of(mut waiting: Vec<Line<'a>>) -> Self {
        let mut layout = Self::default();
        while let Some(first) = waiting.first() {
            let is_called = |cell: &Cell| waiting.iter().any(|line| line[1].text == cell.text);
            // In a cycle, every service is called.
            let [root, called, _] =
                *waiting.iter().find(|line| !is_called(line[0])).unwrap_or(first);
            let beside = layout.row_of(1, called).unwrap_or(layout.free_row(1));
            layout.place(0, root, beside, &mut waiting);
        }
        layout
    }

    /// At `row` or below, unless the column has it already. Then come the services that it calls.
    fn place(
        &mut self,
        column: usize,
        cell: &'a Cell,
        row: usize,
        waiting: &mut Vec<Line<'a>>,
    ) -> Place {
        if let Some(row) = self.row_of(column, cell) {
            return (column, row);
        }
        let row = row.max(self.free_row(column));
        self.columns[column].push((row, cell));
        let calls = Vec::from_iter(
            waiting.extract_if(.., |line| column < MAX_DEPTH && line[0].text == cell.text),
        );
        for line in calls {
            let to = self.place(column + 1, line[1], row, waiting);
            self.lines.push(((column, row), to, line));
        }
        (column, row)
    }

    fn row_of(&self, column: usize, cell: &Cell) -> Option<usize> {
        self.columns[column].iter().find(|placed| placed.1.text == cell.text).map(|placed| placed.0)
    }

    fn free_row(&self, column: usize) -> usize {
        self.columns[column].last().map_or(0, |last| last.0 + 1)
    }

    fn width(&self) -> usize {
        self.columns.iter().filter(|column| !column.is_empty()).count()
    }

    fn height(&self) -> f64 {
        ((0..=MAX_DEPTH).map(|column| self.free_row(column)).max().unwrap_or_default() * ROW_HEIGHT)
            as f64
    }

    /// A box's left and right edges, as fractions of the width, and its middle in pixels.
    fn position(&self, (column, row): Place) -> (f64, f64, f64) {
        let width = self.width() as f64 - 1.0 + BOX_WIDTH;
        (
            column as f64 / width,
            (column as f64 + BOX_WIDTH) / width,
            (row * ROW_HEIGHT + ROW_HEIGHT / 2) as f64,
        )
    }
}

/// Each group of connected services is a picture of its own, so that they can wrap and break across pages.
pub(crate) fn render(mut lines: Vec<Line<'_>>) -> Markup {
    let mut groups = Vec::new();
    while !lines.is_empty() {
        let (mut group, mut next) = (vec![lines.remove(0)], 0);
        while let Some(&[client, server, _]) = group.get(next) {
            let touches = |line: &mut Line<'_>| {
                line[..2].iter().any(|end| end.text == client.text || end.text == server.text)
            };
            group.extend(lines.extract_if(.., touches));
            next += 1;
        }
        groups.push(group);
    }
    html! {
        ul.legend { @for (tone, words) in [(Tone::Good, "Quantum-safe"), (Tone::Doubtful, "Classical certificate"), (Tone::Bad, "Classical key exchange, or cleartext")] {
            li { svg.sample aria-hidden="true" { path.edge.(tone.class()) d="M0 6H26" {} } (words) }
        } }
        div.maps { @for group in groups { (picture(group)) } }
    }
}

fn picture(lines: Vec<Line<'_>>) -> Markup {
    let mut layout = Layout::of(lines);
    // The worst are drawn last, on top.
    layout.lines.sort_by_key(|(.., line)| Reverse(line[2].order));
    let curves = html! {
        @for (from, to, [client, server, negotiated]) in &layout.lines {
            @let ((_, left, start), (right, _, end)) = (layout.position(*from), layout.position(*to));
            @let [left, right, middle] = [left, right, f64::midpoint(left, right)].map(|x| (x * 1000.0).round());
            path.edge.(negotiated.tone().unwrap_or(Tone::Unknown).class()) d={ "M" (left) " " (start) "C" (middle) " " (start) " " (middle) " " (end) " " (right) " " (end) } {
                title { (printable(&format!("{} to {}: {}", client.text, server.text, negotiated.exported()))) }
            }
        }
    };
    html! {
        div.scroll { svg.map.{ "columns-" (layout.width()) } height=(layout.height()) aria-label="Callers on the left, and the services that they call" {
            (stretched(layout.height(), curves))
            @for (column, boxes) in layout.columns.iter().enumerate() { @for &(row, cell) in boxes {
                @let (left, right, middle) = layout.position((column, row));
                // An inner picture cuts a long name off at its edge.
                a href=[cell.link.as_ref()] { svg x=(percent(left)) y=(middle - BOX_HEIGHT / 2.0) width=(percent(right - left)) height=(BOX_HEIGHT) {
                    title { (printable(&cell.text)) }
                    rect width="100%" height="100%" rx="6" {}
                    text x="8" y="17" { (printable(&String::from_iter(cell.text.chars().take(MAX_LABEL_CHARS)))) }
                } }
            } }
        } }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn every_call_is_drawn_once_between_its_own_boxes(calls in prop::collection::vec((0..9_usize, 0..9_usize), 0..30)) {
            let cells = Vec::from_iter((0..9).map(Cell::text));
            let layout = Layout::of(calls.iter().map(|(client, server)| [&cells[*client], &cells[*server], &cells[0]]).collect());
            prop_assert_eq!(layout.lines.len(), calls.len());
            prop_assert!(layout.columns.iter().all(|boxes| boxes.is_sorted_by(|upper, lower| upper.0 < lower.0)));
            for (from, to, [client, server, _]) in &layout.lines {
                let found = (from.0 + 1, layout.row_of(from.0, client), layout.row_of(to.0, server));
                prop_assert_eq!(found, (to.0, Some(from.1), Some(to.1)));
            }
        }
    }
}
