//! The pieces that panels are made of, and how figures are written.

use maud::{Markup, Render, html};
use qshield_base::page;
pub(super) use qshield_base::page::Column;
use qshield_fleet::clock::{self, DAY, HOUR, MINUTE, Millis, SECOND};

use super::data::Excerpt;

#[derive(Clone, Copy, Eq, Ord, PartialEq, PartialOrd)]
pub(super) enum Tone {
    Bad,
    Doubtful,
    Unknown,
    Good,
}

/// Has a sign and words, so that it needs no colour.
pub(super) fn badge(tone: Tone, words: impl Render) -> Markup {
    let (class, sign) = match tone {
        Tone::Bad => ("bad", "✕"),
        Tone::Doubtful => ("doubtful", "!"),
        Tone::Unknown => ("unknown", "?"),
        Tone::Good => ("good", "✓"),
    };
    html! { span.badge.(class) { span aria-hidden="true" { (sign) } " " (words) } }
}

pub(super) fn panel(id: &str, title: &str, note: &str, body: Markup) -> Markup {
    html! { section.panel id=(id) { h2 { (title) } p.note { (note) } (body) } }
}

/// Shows `empty` if there are no rows.
pub(super) fn table<T>(
    columns: &[Column<'_>],
    excerpt: &Excerpt<T>,
    empty: &str,
    cells: impl Fn(&T) -> Markup,
) -> Markup {
    let left_out = excerpt.total - excerpt.rows.len() as i64;
    html! {
        @if excerpt.rows.is_empty() {
            p.empty { (empty) }
        } @else {
            (page::table(columns, excerpt.rows.iter().map(cells)))
        }
        @if left_out > 0 { p.more { (count(left_out)) " more not shown" } }
    }
}

/// Someone else's text. It can't turn the direction of the words around it.
pub(super) fn name(text: &str) -> Markup {
    html! { bdi { (text) } }
}

pub(super) fn count(number: impl ToString) -> String {
    let digits = number.to_string();
    let mut grouped = String::new();
    for (index, digit) in digits.char_indices() {
        if index > 0 && (digits.len() - index).is_multiple_of(3) {
            grouped.push(',');
        }
        grouped.push(digit);
    }
    grouped
}

pub(super) fn counted(number: impl ToString, noun: &str) -> String {
    let number = count(number);
    format!("{number} {noun}{}", if number == "1" { "" } else { "s" })
}

pub(super) fn share(hundredths: Option<u16>) -> String {
    match hundredths {
        None => "unknown".to_owned(),
        Some(whole) if whole.is_multiple_of(100) => format!("{}%", whole / 100),
        Some(part) => format!("{}.{:02}%", part / 100, part % 100),
    }
}

/// `date` is from [`clock::date`]. The page says once that times are in UTC.
pub(super) fn time(date: &str) -> Markup {
    html! { time datetime=(date) { (date.get(..16).unwrap_or(date).replace('T', " ")) } }
}

/// In its two largest units.
pub(super) fn duration(length: Millis) -> String {
    match length.max(0) {
        short @ ..SECOND => format!("{short} ms"),
        short @ ..MINUTE => format!("{}.{} s", short / SECOND, short % SECOND / 100),
        long @ ..HOUR => in_units(long, (MINUTE, "min"), (SECOND, "s")),
        long @ ..DAY => in_units(long, (HOUR, "h"), (MINUTE, "min")),
        long => in_units(long, (DAY, "d"), (HOUR, "h")),
    }
}

fn in_units(length: Millis, large: (Millis, &str), small: (Millis, &str)) -> String {
    match (length / large.0, length % large.0 / small.0) {
        (whole, 0) => format!("{whole} {}", large.1),
        (whole, rest) => format!("{whole} {} {rest} {}", large.1, small.1),
    }
}

/// With a pattern of `strftime`.
pub(super) fn format_time(time: Millis, pattern: &str) -> String {
    let stamp = jiff::Timestamp::from_millisecond(time);
    stamp.map_or_else(|_| clock::date(time), |stamp| stamp.strftime(pattern).to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn figures_are_written_without_rounding_up() {
        let shares = [None, Some(0), Some(5), Some(9999), Some(10_000)].map(share);
        assert_eq!(shares, ["unknown", "0%", "0.05%", "99.99%", "100%"]);
        assert_eq!([0, 999, 1000, 1_234_567].map(count), ["0", "999", "1,000", "1,234,567"]);
        assert_eq!(
            [-5, 999, 59_999, 3_725_000].map(duration),
            ["0 ms", "999 ms", "59.9 s", "1 h 2 min"]
        );
    }

    #[test]
    fn a_long_table_says_how_many_rows_it_left_out() {
        let page = table(&[], &Excerpt::of_all(vec![(); 26]), "", |()| html! { td {} });
        assert_eq!(page.0.matches("<td>").count(), 25);
        assert!(page.0.contains(">1 more not shown"));
    }
}
