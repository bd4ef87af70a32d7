//! The tables that make the network: `[defaults]`, `[[host]]`, `[[router]]`, `[[link]]` and `[topology]`.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use qshield_base::files::FileError;
use qshield_base::toml_file::Table;

use super::topology::Topology;
use super::{needed, text};
use crate::model::host::{Host, LabelledCalibration};
use crate::model::network::{NetworkLink, Node};
use crate::model::scenario::{Scenario, key};
use crate::value;

/// A topology's demands, between nodes of the scenario.
pub(super) type Matrix = Vec<([usize; 2], f64)>;

pub(super) struct Builder<'a> {
    scenario: &'a mut Scenario,
    host: Host,
    link: LinkKeys,
    profiles: HashMap<PathBuf, Rc<LabelledCalibration>>,
}

#[derive(Clone, Copy, Default)]
struct LinkKeys {
    capacity: Option<f64>,
    loss: f64,
    delay: Option<f64>,
    is_shared: bool,
}

impl<'a> Builder<'a> {
    /// With `overrides_defaults`, the calibration comes before the one in `[defaults]`.
    pub(super) fn new(
        scenario: &'a mut Scenario,
        profile: Rc<LabelledCalibration>,
        defaults: Option<Table<'_>>,
        overrides_defaults: bool,
    ) -> Result<Self, FileError> {
        let mut builder = Self {
            scenario,
            host: Host::new(1.0, profile.clone()),
            link: LinkKeys::default(),
            profiles: HashMap::new(),
        };
        if let Some(mut table) = defaults {
            (builder.host, builder.link) =
                (builder.host_keys(&mut table)?, builder.link.with(&mut table)?);
            table.finish()?;
        }
        if overrides_defaults {
            builder.host.profile = profile;
        }
        Ok(builder)
    }

    pub(super) fn host(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let name = table.one("name", value::name)?;
        let (host, forwards) = (self.host_keys(&mut table)?, table.one("forwards", value::switch)?);
        self.node(&table, name, Some(host), forwards.unwrap_or(true))
    }

    pub(super) fn router(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let name = table.one("name", value::name)?;
        self.node(&table, name, None, true)
    }

    pub(super) fn link(&mut self, mut table: Table<'_>) -> Result<(), FileError> {
        let name = table.one("name", value::name)?;
        let between = table.list("between", |name| self.scenario.node_named(name))?;
        let keys = self.link.with(&mut table)?;
        table.finish()?;
        let ends = match needed(&table, "between", between, "[\"client\", \"server\"]")?[..] {
            [one, other] if one != other => [one, other],
            _ => return Err(table.error_at("between", "name two different hosts or routers")),
        };
        let capacity = needed(&table, "capacity", keys.capacity, "\"1Gbit/s\"")?;
        self.add_link(name, ends, capacity, keys).map_err(|problem| table.error(problem))
    }

    /// The table comes back for its keys about demands.
    pub(super) fn topology<'t>(
        &mut self,
        mut table: Table<'t>,
    ) -> Result<(Table<'t>, Matrix), FileError> {
        let (file, unit) = (
            table.one("file", text)?,
            table.one("capacity_unit", |unit| {
                let one = if unit.starts_with(char::is_alphabetic) { "1" } else { "" };
                value::capacity(&format!("{one}{unit}"))
            })?,
        );
        for later in ["suite", "scale"] {
            table.one(later, text)?;
        }
        table.finish()?;
        let path = table.resolve(Path::new(&needed(&table, "file", file, "\"network.gml\"")?));
        let matrix = Topology::read(&path, unit).and_then(|topology| self.add_topology(topology));
        let matrix = matrix.map_err(|problem| table.error_at("file", problem))?;
        Ok((table, matrix))
    }

    /// A host or a router with a node's name stands in its place.
    fn add_topology(
        &mut self,
        Topology { sites, edges, demands }: Topology,
    ) -> Result<Matrix, String> {
        let (mut nodes, mut taken) = (Vec::new(), HashSet::new());
        for site in sites {
            let is_first = taken.insert(key(&site.name));
            let name = if is_first { site.name } else { format!("{} #{}", site.name, site.id) };
            let node = match self.scenario.find_node(&name) {
                Some(node) => node,
                None => self.scenario.add_node(Node {
                    name,
                    host: Some(self.host.clone()),
                    forwards: true,
                    position: None,
                })?,
            };
            self.scenario.network.nodes[node].position = site.position;
            nodes.push(node);
        }
        for edge in edges {
            let ends = edge.ends.map(|site| nodes[site]);
            let capacity = edge.capacity.or(self.link.capacity).ok_or_else(|| {
                format!("{} has no capacity; add a [defaults] table with a line such as capacity = \"1Gbit/s\"", self.scenario.network.link_name(ends))
            })?;
            let keys = LinkKeys {
                delay: edge.delay.or(self.link.delay),
                loss: edge.loss.unwrap_or(self.link.loss),
                ..self.link
            };
            self.add_link(None, ends, capacity, keys)?;
        }
        Ok(demands
            .into_iter()
            .map(|(ends, amount)| (ends.map(|site| nodes[site]), amount))
            .collect())
    }

    fn node(
        &mut self,
        table: &Table<'_>,
        name: Option<String>,
        host: Option<Host>,
        forwards: bool,
    ) -> Result<(), FileError> {
        table.finish()?;
        let node =
            Node { name: needed(table, "name", name, "\"api\"")?, host, forwards, position: None };
        self.scenario.add_node(node).map(drop).map_err(|problem| table.error_at("name", problem))
    }

    fn add_link(
        &mut self,
        name: Option<String>,
        ends: [usize; 2],
        capacity: f64,
        keys: LinkKeys,
    ) -> Result<(), String> {
        let name = name
            .map_or_else(|| self.scenario.network.link_name(ends), |name| format!("link {name}"));
        let LinkKeys { loss, delay, is_shared, .. } = keys;
        self.scenario.add_link(NetworkLink {
            name,
            ends,
            capacity,
            loss,
            delay: delay.unwrap_or_default(),
            is_shared,
        })
    }

    fn host_keys(&mut self, table: &mut Table<'_>) -> Result<Host, FileError> {
        let usual = self.host.clone();
        Ok(Host {
            cpus: table.one("cpus", value::cpus)?.unwrap_or(usual.cpus),
            clock: table.one("clock", value::clock)?.or(usual.clock),
            cpu_efficiency: table
                .one("cpu_efficiency", value::efficiency)?
                .unwrap_or(usual.cpu_efficiency),
            parallel_efficiency: table
                .one("parallel_efficiency", value::efficiency)?
                .or(usual.parallel_efficiency),
            overhead: table.one("overhead", value::overhead)?.or(usual.overhead),
            io_delay: table.one("io_delay", value::seconds)?.or(usual.io_delay),
            memory_per_connection: table
                .one("memory_per_connection", value::bytes)?
                .or(usual.memory_per_connection),
            profile: self.profile(table)?.unwrap_or(usual.profile),
        })
    }

    fn profile(
        &mut self,
        table: &mut Table<'_>,
    ) -> Result<Option<Rc<LabelledCalibration>>, FileError> {
        let Some(file) = table.one("calibration", text)? else { return Ok(None) };
        let path = table.resolve(Path::new(&file));
        if !self.profiles.contains_key(&path) {
            let profile = LabelledCalibration::load(Some(&path))
                .map_err(|problem| table.error_at("calibration", problem))?;
            self.profiles.insert(path.clone(), profile);
        }
        Ok(self.profiles.get(&path).cloned())
    }
}

impl LinkKeys {
    fn with(self, table: &mut Table<'_>) -> Result<Self, FileError> {
        let is_shared = |text: &str| match text.to_lowercase().as_str() {
            "full" => Ok(false),
            "shared" | "half" => Ok(true),
            _ => Err(format!("{text:?} is unknown; give full or shared")),
        };
        Ok(Self {
            capacity: table.one("capacity", value::capacity)?.or(self.capacity),
            loss: table.one("loss", value::loss)?.unwrap_or(self.loss),
            delay: table.one("delay", value::seconds)?.or(self.delay),
            is_shared: table.one("duplex", is_shared)?.unwrap_or(self.is_shared),
        })
    }
}
