//! Comparing suites at one rate on one link, with no scenario file.

use std::path::Path;

use anyhow::{Error, Result};

use super::Options;
use super::plan::Plan;
use crate::model::host::{Host, LabelledCalibration};
use crate::model::network::{NetworkLink, Node};
use crate::model::scenario::{DemandSpec, Scenario};
use crate::model::suite::{BUILT_IN, Suite};

pub struct Comparison {
    pub rate: f64,
    /// To compare with the classical one. With none, the other built-in ones.
    pub suites: Vec<Suite>,
    pub capacity: Option<f64>,
    pub round_trip: f64,
    pub loss: f64,
    /// The server's. Without it, the server gets what it needs.
    pub cpus: Option<f64>,
    pub concurrency: Option<f64>,
    pub is_mutual: bool,
    pub resumption: f64,
    pub lifetime: f64,
}

impl Comparison {
    /// Each suite gets clients, a server and a link of its own.
    pub fn answer(&self, calibration: Option<&Path>, options: Options) -> Result<Plan> {
        let (profile, mut scenario) =
            (LabelledCalibration::load(calibration)?, Scenario::default());
        let usual = BUILT_IN.iter().take(if self.suites.is_empty() { BUILT_IN.len() } else { 1 });
        let mut suites = usual
            .map(|(name, _)| name.parse())
            .collect::<Result<Vec<Suite>, _>>()
            .map_err(Error::msg)?;
        for suite in &self.suites {
            if !suites.iter().any(|earlier| earlier.to_string() == suite.to_string()) {
                suites.push(suite.clone());
            }
        }
        for suite in suites {
            let hosts = [f64::INFINITY, self.cpus.unwrap_or(1.0)]
                .map(|cpus| Host::new(cpus, profile.clone()));
            self.add(&mut scenario, suite, hosts, options.headroom).map_err(Error::msg)?;
        }
        let [requested, served, lowest_qos] = [f64::NAN; 3];
        Ok(Plan { is_comparison: true, requested, served, lowest_qos, ..scenario.plan(options) })
    }

    fn add(
        &self,
        scenario: &mut Scenario,
        suite: Suite,
        [clients, server]: [Host; 2],
        headroom: f64,
    ) -> Result<(), String> {
        let mut add_host = |role: &str, host: Host, east: f64| {
            let position = Some([east, -0.3 * (scenario.suites.len() as f64)]);
            scenario.add_node(Node {
                name: format!("{} {role}", suite.name),
                host: Some(host),
                forwards: false,
                position,
            })
        };
        let ends = [add_host("clients", clients, 0.0)?, add_host("server", server, 1.0)?];
        let (name, capacity) =
            (format!("link of {}", suite.name), self.capacity.unwrap_or(f64::INFINITY));
        scenario.add_link(NetworkLink {
            name,
            ends,
            capacity,
            loss: self.loss,
            delay: self.round_trip / 2.0,
            is_shared: false,
        })?;
        let client = self.is_mutual.then(|| suite.server.clone());
        let suite = scenario.add_suite(Suite {
            client,
            resumption: self.resumption,
            lifetime: self.lifetime,
            ..suite
        })?;
        scenario.add_demand(DemandSpec {
            name: None,
            ends,
            suite,
            rate: self.rate,
            concurrency: self.concurrency,
        })?;
        if let (None, Some(server)) = (self.cpus, &mut scenario.network.nodes[ends[1]].host) {
            let work = self.rate * scenario.demands[suite].connection.seconds[1];
            server.cpus = server.cpus_for(work / (1.0 - headroom)).ceil().max(1.0);
        }
        Ok(())
    }
}
