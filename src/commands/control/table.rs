//! Printing the API's answers.

use anyhow::Result;
use qshield_base::text::printable;
use serde::Serialize;

use crate::support::output::{self, Output};

/// The lines of a table, with a row for each item.
pub(super) fn table<T, const N: usize>(
    items: &[T],
    headings: [&str; N],
    row: impl Fn(&T) -> [String; N],
) -> Vec<String> {
    let rows = items.iter().map(|item| row(item).map(|cell| printable(&cell)));
    let rows = Vec::from_iter([headings.map(str::to_owned)].into_iter().chain(rows));
    output::table(&rows).lines().map(str::to_owned).collect()
}

/// Prints the lines, or with `--format json` the answer.
pub(super) fn print(
    output: &Output,
    lines: impl IntoIterator<Item = String>,
    answer: impl Serialize,
) -> Result<()> {
    output.print(lines.into_iter().map(|line| [line]), serde_json::to_value(answer)?)
}

pub(super) fn or_dash(value: &Option<impl ToString>) -> String {
    value.as_ref().map_or("-".to_owned(), ToString::to_string)
}

pub(super) fn yes_no(flag: bool) -> String {
    if flag { "yes" } else { "no" }.to_owned()
}

/// A row of anything that can be displayed.
macro_rules! cells { ($($cell:expr),* $(,)?) => { [$($cell.to_string()),*] }; }
pub(super) use cells;
