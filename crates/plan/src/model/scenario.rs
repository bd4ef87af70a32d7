//! A network and what is asked of it, built up by name and within limits.

use std::collections::HashMap;

use qshield_base::toml_file::suggestion;
use unicode_normalization::UnicodeNormalization;

use super::connection::ConnectionCost;
use super::host::Host;
use super::network::{Network, NetworkLink, Node};
use super::suite::Suite;
use super::wire::TcpSettings;

const MAX_NODES: usize = 5_000;
const MAX_LINKS: usize = 20_000;
const MAX_SUITES: usize = 1_000;
const MAX_DEMANDS: usize = 100_000;

#[derive(Default)]
pub struct Scenario {
    pub(crate) network: Network,
    pub(crate) tcp: TcpSettings,
    pub(crate) suites: Vec<Suite>,
    pub(crate) demands: Vec<Demand>,
    pub(crate) notes: Vec<String>,
    /// Names are in lower case.
    node_names: HashMap<String, usize>,
    suite_names: HashMap<String, usize>,
}

#[derive(Clone)]
pub(crate) struct DemandSpec {
    pub(crate) name: Option<String>,
    /// The client's node and the server's.
    pub(crate) ends: [usize; 2],
    pub(crate) suite: usize,
    pub(crate) rate: f64,
    /// The most connections that its clients keep open.
    pub(crate) concurrency: Option<f64>,
}

pub(crate) struct Demand {
    pub(crate) spec: DemandSpec,
    pub(crate) connection: ConnectionCost,
}

impl Scenario {
    pub(crate) fn add_node(&mut self, node: Node) -> Result<usize, String> {
        has_room(self.network.nodes.len(), MAX_NODES, "hosts and routers")?;
        if self.node_names.insert(key(&node.name), self.network.nodes.len()).is_some() {
            return Err(format!(
                "there is already a host or router called {:?}; rename one",
                node.name
            ));
        }
        Ok(self.network.add_node(node))
    }

    pub(crate) fn add_link(&mut self, link: NetworkLink) -> Result<(), String> {
        has_room(self.network.links.len(), MAX_LINKS, "links")?;
        self.network.add_link(link);
        Ok(())
    }

    pub(crate) fn add_suite(&mut self, suite: Suite) -> Result<usize, String> {
        has_room(self.suites.len(), MAX_SUITES, "suites")?;
        if self.suite_names.insert(key(&suite.name), self.suites.len()).is_some() {
            return Err(format!("there is already a suite called {:?}; rename one", suite.name));
        }
        self.suites.push(suite);
        Ok(self.suites.len() - 1)
    }

    pub(crate) fn add_demand(&mut self, spec: DemandSpec) -> Result<(), String> {
        has_room(self.demands.len(), MAX_DEMANDS, "demands")?;
        let hosts = [self.host(spec.ends[0])?, self.host(spec.ends[1])?];
        let connection =
            ConnectionCost::new(&self.suites[spec.suite], hosts, spec.rate, &self.tcp)?;
        self.demands.push(Demand { spec, connection });
        Ok(())
    }

    pub(crate) fn find_node(&self, name: &str) -> Option<usize> {
        self.node_names.get(&key(name)).copied()
    }

    pub(crate) fn node_named(&self, name: &str) -> Result<usize, String> {
        self.find_node(name).ok_or_else(|| {
            let hint = suggestion(name, self.network.nodes.iter().map(|node| &*node.name));
            format!("unknown host {name:?}{hint}; name one that a [[host]], a [[router]] or the topology has")
        })
    }

    /// One of the scenario's own, or else one that is built in or spelled out.
    pub(crate) fn suite_named(&mut self, name: &str) -> Result<usize, String> {
        let known = |scenario: &Self, name: &str| scenario.suite_names.get(&key(name)).copied();
        if let Some(index) = known(self, name) {
            return Ok(index);
        }
        let suite: Suite = name.parse().map_err(|problem| {
            match suggestion(name, self.suites.iter().map(|suite| &*suite.name)) {
                hint if hint.is_empty() || name.contains('+') => problem,
                hint => format!("unknown suite {name:?}{hint}; name one that a [[suite]] has"),
            }
        })?;
        known(self, &suite.name).map_or_else(|| self.add_suite(suite), Ok)
    }

    fn host(&self, node: usize) -> Result<&Host, String> {
        let Node { name, host, .. } = &self.network.nodes[node];
        host.as_ref().ok_or_else(|| {
            format!("{name:?} is a router, which makes no handshakes; make it a [[host]]")
        })
    }
}

/// Names that look the same are the same, whatever their case.
pub(crate) fn key(name: &str) -> String {
    name.nfkc().flat_map(char::to_lowercase).collect()
}

fn has_room(count: usize, most: usize, what: &str) -> Result<(), String> {
    if count < most {
        Ok(())
    } else {
        Err(format!(
            "a scenario has at most {most} {what}; merge some, or plan its parts one by one"
        ))
    }
}
