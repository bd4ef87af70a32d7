//! The three sources of demands: `[[demand]]`, `[[demand_file]]` and a topology's own.

use std::path::Path;

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;
use qshield_base::units;

use super::network::Matrix;
use super::{demand_csv, needed, read_data, text};
use crate::model::scenario::{DemandSpec, Scenario};
use crate::value::{self, within};

pub(super) fn add_one(scenario: &mut Scenario, mut table: Table<'_>) -> Result<(), FileError> {
    let name = table.one("name", value::name)?;
    let [from, to] = ["from", "to"].map(|key| table.one(key, |name| scenario.node_named(name)));
    let suite = suite(scenario, &mut table)?;
    let (rate, concurrency) =
        (table.one("rate", value::rate)?, table.one("concurrency", value::concurrency)?);
    table.finish()?;
    let spec = DemandSpec {
        name,
        ends: [
            needed(&table, "from", from?, "\"client\"")?,
            needed(&table, "to", to?, "\"server\"")?,
        ],
        suite: needed(&table, "suite", suite, "\"hybrid\"")?,
        rate: needed(&table, "rate", rate, "1000")?,
        concurrency,
    };
    scenario.add_demand(spec).map_err(|problem| table.error(problem))
}

pub(super) fn add_file(scenario: &mut Scenario, mut table: Table<'_>) -> Result<(), FileError> {
    let (file, suite, scale) =
        (table.one("file", text)?, suite(scenario, &mut table)?, scale(&mut table)?);
    table.finish()?;
    let path = table.resolve(Path::new(&needed(&table, "file", file, "\"demands.csv\"")?));
    let added = read_data(&path).and_then(|text| {
        demand_csv::add(scenario, &text, suite, scale)
            .map_err(|(line, problem)| format!("{}:{line}: {problem}", path.display()))
    });
    added.map_err(|problem| table.error_at("file", problem))
}

pub(super) fn add_matrix(
    scenario: &mut Scenario,
    mut table: Table<'_>,
    matrix: Matrix,
) -> Result<(), FileError> {
    let (suite, scale) = (suite(scenario, &mut table)?, scale(&mut table)?);
    match (suite, matrix.len()) {
        (None, 0) => Ok(()),
        (None, _) if scenario.demands.is_empty() => Err(table
            .error("to plan this topology's own demands, add a line such as suite = \"hybrid\"")),
        (None, count) => {
            scenario.notes.push(format!("The topology's own {count} demands are left out, since [topology] names no `suite`."));
            Ok(())
        }
        (Some(_), 0) => Err(table.error_at(
            "suite",
            "the topology has no demands of its own; remove the line, and add a [[demand_file]]",
        )),
        (Some(suite), _) => {
            let add = |(ends, amount)| {
                scenario.add_demand(DemandSpec {
                    name: None,
                    ends,
                    suite,
                    rate: scaled(amount, scale)?,
                    concurrency: None,
                })
            };
            matrix.into_iter().try_for_each(add).map_err(|problem| table.error(problem))
        }
    }
}

pub(super) fn scaled(rate: f64, scale: f64) -> Result<f64, String> {
    value::rate(&format!("{:e}", rate * scale))
        .map_err(|problem| format!("the rate, times `scale`, is {problem}"))
}

fn suite(scenario: &mut Scenario, table: &mut Table<'_>) -> Result<Option<usize>, FileError> {
    let name = table.one("suite", value::name)?;
    name.map(|name| scenario.suite_named(&name))
        .transpose()
        .map_err(|problem| table.error_at("suite", problem))
}

fn scale(table: &mut Table<'_>) -> Result<f64, FileError> {
    Ok(table
        .one("scale", |text| within(units::ratio(text)?, 1e-9..=1e9, "from 1e-9 to 1e9"))?
        .unwrap_or(1.0))
}
