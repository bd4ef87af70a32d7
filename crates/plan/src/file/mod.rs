//! Reading a scenario, and the files that it names.

mod demand_csv;
mod demands;
mod gml;
mod network;
mod suite;
mod topology;

use std::path::Path;

use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};
use qshield_base::units;

use crate::model::host::LabelledCalibration;
use crate::model::scenario::Scenario;
use crate::model::wire::TcpSettings;
use crate::value::{self, within};

const MAX_DATA_BYTES: u64 = 32 << 20;

impl Scenario {
    /// `calibration` is for the hosts that don't name their own.
    pub fn read(path: &Path, calibration: Option<&Path>) -> Result<Self, FileError> {
        toml_file::read(path, |file| interpret(file, calibration))
    }

    #[cfg(test)]
    pub(crate) fn parse(text: &str) -> Result<Self, FileError> {
        toml_file::parse(Path::new("plan.toml"), text, |file| interpret(file, None))
    }
}

fn interpret(mut file: Table<'_>, calibration: Option<&Path>) -> Result<Scenario, FileError> {
    let (tcp, defaults, topology) =
        (file.table("tcp")?, file.table("defaults")?, file.table("topology")?);
    let (suites, hosts, routers) =
        (file.tables("suite")?, file.tables("host")?, file.tables("router")?);
    let (links, demands, demand_files) =
        (file.tables("link")?, file.tables("demand")?, file.tables("demand_file")?);
    file.finish()?;

    let mut scenario = Scenario::default();
    scenario.tcp = tcp.map(read_tcp).transpose()?.unwrap_or_default();
    for mut table in suites {
        let suite = suite::read(&mut table)?;
        scenario.add_suite(suite).map_err(|problem| table.error(problem))?;
    }
    let mut builder = network::Builder::new(
        &mut scenario,
        LabelledCalibration::load(calibration)?,
        defaults,
        calibration.is_some(),
    )?;
    hosts.into_iter().try_for_each(|table| builder.host(table))?;
    routers.into_iter().try_for_each(|table| builder.router(table))?;
    let matrix = topology.map(|table| builder.topology(table)).transpose()?;
    links.into_iter().try_for_each(|table| builder.link(table))?;

    demands.into_iter().try_for_each(|table| demands::add_one(&mut scenario, table))?;
    demand_files.into_iter().try_for_each(|table| demands::add_file(&mut scenario, table))?;
    matrix.map(|(table, matrix)| demands::add_matrix(&mut scenario, table, matrix)).transpose()?;
    if scenario.demands.is_empty() {
        return Err(file.error(
            "there is nothing to plan; add a [[demand]] with `from`, `to`, `suite` and `rate`",
        ));
    }
    Ok(scenario)
}

fn read_tcp(mut table: Table<'_>) -> Result<TcpSettings, FileError> {
    let window = |text: &str| match text.eq_ignore_ascii_case("auto") {
        true => Ok(None),
        false => {
            within(units::number(text)?.floor(), 1.0..=1000.0, "from 1 to 1000 segments, or `auto`")
                .map(Some)
        }
    };
    let is_bbr = table.one("congestion_control", |text| match text.to_lowercase().as_str() {
        "cubic" | "reno" => Ok(false),
        "bbr" => Ok(true),
        _ => Err(format!("{text:?} isn't modelled; give cubic, reno or bbr")),
    })?;
    let mss = table
        .one("mss", |text| within(value::bytes(text)?, 88.0..=65_495.0, "from 88 to 65495"))?;
    let header =
        table.one("header", |text| within(value::bytes(text)?, 0.0..=1000.0, "up to 1000"))?;
    let (initial_window, usual) = (table.one("initial_window", window)?, TcpSettings::default());
    table.finish()?;
    Ok(TcpSettings {
        mss: mss.unwrap_or(usual.mss),
        header: header.unwrap_or(usual.header),
        initial_window: initial_window.flatten().unwrap_or(usual.initial_window),
        is_bbr: is_bbr.unwrap_or(usual.is_bbr),
        is_window_auto: initial_window == Some(None),
    })
}

fn needed<T>(
    table: &Table<'_>,
    key: &str,
    found: Option<T>,
    example: &str,
) -> Result<T, FileError> {
    found.ok_or_else(|| {
        table.error(format!("`{key}` is missing; add a line such as {key} = {example}"))
    })
}

fn text(text: &str) -> Result<String, String> {
    Ok(text.to_owned())
}

/// A topology, or a table of demands.
fn read_data(path: &Path) -> Result<String, String> {
    let text = qshield_base::read_text(path, MAX_DATA_BYTES).map_err(|error| error.to_string())?;
    Ok(qshield_base::csv_file::normalised(&text))
}
