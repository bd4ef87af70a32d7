//! What a machine was measured to spend, and the file that holds it.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use qshield_base::files::FileError;
use qshield_base::toml_file::{self, Table};
use serde_json::json;

use super::primitive::{Operation, Primitive};
use crate::value;

pub(crate) type Cycles = BTreeMap<(&'static str, Operation), f64>;

#[derive(Clone, Debug, PartialEq)]
pub struct Calibration {
    pub machine: String,
    /// Cycles a second.
    pub clock: f64,
    /// ρ
    pub parallel_efficiency: f64,
    pub memory_per_connection: f64,
    /// The client's, and then the server's.
    pub roles: [RoleCost; 2],
    pub cycles: Cycles,
}

/// What one end spends on a connection, beside the public-key work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RoleCost {
    /// α, as a fraction of that work.
    pub overhead: f64,
    /// δ, in seconds.
    pub io_delay: f64,
    /// β, in seconds for each byte of a handshake, sent or received.
    pub per_byte: f64,
    /// Seconds for a connection that a link carries.
    pub link_stream: f64,
}

const ROLES: [&str; 2] = ["client", "server"];

impl Calibration {
    pub(crate) fn read(path: &Path) -> Result<Self, FileError> {
        toml_file::read(path, interpret)
    }

    pub(crate) fn built_in() -> Result<Self, FileError> {
        toml_file::parse(Path::new("built-in"), include_str!("built_in.toml"), interpret)
    }
}

fn interpret(mut file: Table<'_>) -> Result<Calibration, FileError> {
    let machine = file.one("machine", value::name)?;
    let clock = file.one("clock", value::clock)?;
    let parallel_efficiency = file.one("parallel_efficiency", value::efficiency)?;
    let memory = file.one("memory_per_connection", value::bytes)?;
    let [client, server] = ROLES.map(|role| file.table(role));
    let algorithms = file.tables("algorithm")?;
    file.finish()?;

    let mut cycles = Cycles::new();
    for mut table in algorithms {
        let name = table.one("name", Primitive::named)?;
        let primitive = needed(&table, "name", name)?;
        let counts: Vec<_> = primitive
            .operations()
            .iter()
            .map(|operation| (*operation, table.one(operation.key(), value::cycles)))
            .collect();
        table.finish()?;
        for (operation, count) in counts {
            if cycles
                .insert((primitive.name, operation), needed(&table, operation.key(), count?)?)
                .is_some()
            {
                return Err(
                    table.error_at("name", format!("{primitive} is here twice; remove one"))
                );
            }
        }
    }
    Ok(Calibration {
        machine: machine.unwrap_or_else(|| "an unnamed machine".to_owned()),
        clock: needed(&file, "clock", clock)?,
        parallel_efficiency: needed(&file, "parallel_efficiency", parallel_efficiency)?,
        memory_per_connection: needed(&file, "memory_per_connection", memory)?,
        roles: [role(needed(&file, "client", client?)?)?, role(needed(&file, "server", server?)?)?],
        cycles,
    })
}

fn role(mut table: Table<'_>) -> Result<RoleCost, FileError> {
    let overhead = table.one("overhead", value::overhead)?;
    let io_delay = table.one("io_delay", value::seconds)?;
    let per_kilobyte = table.one("per_kilobyte", value::seconds)?;
    let link_stream = table.one("link_stream", value::seconds)?;
    table.finish()?;
    Ok(RoleCost {
        overhead: needed(&table, "overhead", overhead)?,
        io_delay: needed(&table, "io_delay", io_delay)?,
        // Where it wasn't measured, α includes it.
        per_byte: per_kilobyte.unwrap_or_default() / 1e3,
        link_stream: needed(&table, "link_stream", link_stream)?,
    })
}

fn needed<T>(table: &Table<'_>, key: &str, found: Option<T>) -> Result<T, FileError> {
    found.ok_or_else(|| {
        table.error(format!("`{key}` is missing; `qshield bench calibrate` writes a whole file"))
    })
}

impl fmt::Display for Calibration {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "# From `qshield bench calibrate`, for `qshield plan`. Algorithms are in cycles."
        )?;
        writeln!(f, "version = 1\nmachine = {}", json!(self.machine))?;
        writeln!(f, "clock = \"{:.0}MHz\"", self.clock / 1e6)?;
        writeln!(f, "parallel_efficiency = {:.3}", self.parallel_efficiency)?;
        writeln!(f, "memory_per_connection = {:.0}\nalgorithm = [", self.memory_per_connection)?;
        for primitive in Primitive::all() {
            let count = |operation: &Operation| {
                Some(format!(
                    "{} = {:.0}",
                    operation.key(),
                    self.cycles.get(&(primitive.name, *operation))?
                ))
            };
            if let Some(counts) =
                primitive.operations().iter().map(count).collect::<Option<Vec<_>>>()
            {
                writeln!(f, "    {{ name = \"{primitive}\", {} }},", counts.join(", "))?;
            }
        }
        writeln!(f, "]")?;
        for (name, role) in ROLES.into_iter().zip(self.roles) {
            writeln!(f, "\n[{name}]\noverhead = {:.3}", role.overhead)?;
            writeln!(f, "io_delay = \"{:.0}us\"", role.io_delay * 1e6)?;
            writeln!(f, "per_kilobyte = \"{:.2}us\"", role.per_byte * 1e9)?;
            writeln!(f, "link_stream = \"{:.0}us\"", role.link_stream * 1e6)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_built_in_profile_is_as_it_would_be_written_and_has_all_that_can_be_measured() {
        let profile = Calibration::built_in().unwrap();
        assert_eq!(profile.to_string(), include_str!("built_in.toml"));
        for primitive in Primitive::all().filter(|one| one.is_measurable()) {
            assert!(profile.cycles[&(primitive.name, primitive.operations()[0])] > 0.0);
        }
    }
}
