//! Demands from a spreadsheet.

use qshield_base::csv_file::{MAX_TITLE_ROWS, Sheet, heading};
use qshield_base::units::may_be_thousands;

use super::demands::scaled;
use crate::model::scenario::{DemandSpec, Scenario};
use crate::value;

/// Each column's headings, as `heading` leaves them. The first three columns must be there.
const COLUMNS: [&[&str]; 6] = [
    &["from", "source", "src", "client", "origin"],
    &["to", "target", "dst", "destination", "server"],
    &[
        "rate",
        "demand",
        "rates",
        "ratepersecond",
        "persecond",
        "handshakess",
        "handshakespersecond",
        "connectionss",
        "connectionspersecond",
    ],
    &["suite"],
    &["concurrency"],
    &["name"],
];

type Places = [Option<usize>; COLUMNS.len()];

/// An error has its line.
pub(super) fn add(
    scenario: &mut Scenario,
    text: &str,
    usual_suite: Option<usize>,
    scale: f64,
) -> Result<(), (u64, String)> {
    let is_header = |cells: &[String]| usize::from(places(cells)[..3].iter().all(Option::is_some));
    let sheet = Sheet::find(text, is_header, |_| false).ok_or_else(|| {
        (1, format!("no header in the first {MAX_TITLE_ROWS} rows; it needs the columns from, to and rate"))
    })?;
    let Sheet { separator, header_line, ref header, .. } = sheet;
    let columns = places(header);
    let mut ignored = Vec::new();
    for (_, cell) in header
        .iter()
        .enumerate()
        .filter(|(place, cell)| !cell.is_empty() && !columns.contains(&Some(*place)))
    {
        if let Some(names) = COLUMNS.iter().find(|names| names.contains(&&*heading(cell))) {
            return Err((
                header_line,
                format!("{cell:?} is a second column for `{}`; remove or rename one", names[0]),
            ));
        }
        ignored.push(format!("{cell:?}"));
    }
    if !ignored.is_empty() {
        scenario
            .notes
            .push(format!("These columns of demands aren't used: {}.", ignored.join(", ")));
    }

    let before = scenario.demands.len();
    for (line, cells) in sheet.rows() {
        if cells.iter().enumerate().any(|(place, cell)| {
            !cell.is_empty() && header.get(place).is_none_or(String::is_empty) && place > 0
        }) {
            return Err((line, "a cell has no heading above it; add one, or put quotes around a value that has a comma".to_owned()));
        }
        let cells = columns
            .map(|place| cells.get(place?).map(String::as_str).filter(|cell| !cell.is_empty()));
        let spec = spec(scenario, cells, separator, usual_suite, scale);
        spec.and_then(|spec| scenario.add_demand(spec)).map_err(|problem| (line, problem))?;
    }
    if scenario.demands.len() == before {
        return Err((header_line, "there is no demand under this header".to_owned()));
    }
    Ok(())
}

fn places(header: &[String]) -> Places {
    COLUMNS.map(|names| header.iter().position(|cell| names.contains(&&*heading(cell))))
}

fn spec(
    scenario: &mut Scenario,
    cells: [Option<&str>; COLUMNS.len()],
    separator: u8,
    usual_suite: Option<usize>,
    scale: f64,
) -> Result<DemandSpec, String> {
    let [Some(from), Some(to), Some(rate), suite, concurrency, name] = cells else {
        return Err("this row lacks its from, to or rate; fill it in, or remove the row".to_owned());
    };
    // Semicolons come from places where a point sets thousands apart.
    if let Some(number) = [Some(rate), concurrency]
        .into_iter()
        .flatten()
        .find(|number| separator == b';' && may_be_thousands(number, '.'))
    {
        return Err(format!(
            "{number:?} could be {} or a decimal; write it without the point",
            number.replace('.', "")
        ));
    }
    let suite =
        suite.map(|name| scenario.suite_named(&value::name(name)?)).transpose()?.or(usual_suite);
    Ok(DemandSpec {
        name: name.map(value::name).transpose()?,
        ends: [scenario.node_named(from)?, scenario.node_named(to)?],
        suite: suite
            .ok_or("this row has no suite; add that column, or a `suite` to the [[demand_file]]")?,
        rate: scaled(value::rate(rate).map_err(|problem| format!("rate: {problem}"))?, scale)?,
        concurrency: concurrency
            .map(value::concurrency)
            .transpose()
            .map_err(|problem| format!("concurrency: {problem}"))?,
    })
}
