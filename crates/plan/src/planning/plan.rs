//! The answer. Its fields are the JSON's, in which a figure with no limit or no meaning is null.

use serde::Serialize;

use super::allocation::Method;
use crate::solver::Objective;

#[derive(Serialize)]
pub struct Plan {
    pub(crate) method: Method,
    pub(crate) objective: Objective,
    pub(crate) headroom: f64,
    /// Whether the search for routes was cut short.
    pub(crate) limited_paths: bool,
    pub(crate) requested: f64,
    pub(crate) served: f64,
    pub(crate) lowest_qos: f64,
    pub(crate) demands: Vec<DemandPlan>,
    pub(crate) hosts: Vec<HostPlan>,
    pub(crate) links: Vec<LinkPlan>,
    pub(crate) suites: Vec<SuitePlan>,
    pub(crate) notes: Vec<String>,
    #[serde(skip)]
    pub(crate) places: Vec<MapNode>,
    /// Whether its demands are alternatives, whose sum means nothing.
    #[serde(skip)]
    pub(crate) is_comparison: bool,
}

#[derive(Serialize)]
pub(crate) struct DemandPlan {
    pub(crate) name: Option<String>,
    pub(crate) from: String,
    pub(crate) to: String,
    pub(crate) suite: String,
    pub(crate) rate: f64,
    pub(crate) served: f64,
    pub(crate) qos: f64,
    pub(crate) bottleneck: Option<String>,
    pub(crate) bottleneck_kind: Option<&'static str>,
    pub(crate) reason: Option<String>,
    /// The one of `routes` that carries most.
    pub(crate) route: Vec<String>,
    pub(crate) routes: Vec<RoutePlan>,
    pub(crate) round_trips: Option<u32>,
    pub(crate) first_byte_ms: Option<f64>,
    pub(crate) first_byte_p99_ms: Option<f64>,
    pub(crate) concurrency_bound: Option<f64>,
    /// Of one connection.
    pub(crate) client_us: f64,
    pub(crate) server_us: f64,
    pub(crate) payload_bytes_up: f64,
    pub(crate) payload_bytes_down: f64,
    pub(crate) bytes_up: f64,
    pub(crate) bytes_down: f64,
    /// What its hosts could serve if it were alone, and the bandwidth that would carry that.
    pub(crate) hosts_limit: f64,
    pub(crate) crossover_bits_per_second: f64,
    /// The capacity of its tightest link.
    #[serde(skip)]
    pub(crate) bandwidth: Option<f64>,
}

#[derive(Serialize)]
pub(crate) struct RoutePlan {
    pub(crate) nodes: Vec<String>,
    pub(crate) served: f64,
}

#[derive(Serialize)]
pub(crate) struct HostPlan {
    pub(crate) name: String,
    pub(crate) cpus: f64,
    pub(crate) calibration: String,
    pub(crate) load: f64,
    pub(crate) cpus_needed: f64,
    pub(crate) memory_bytes_needed: f64,
}

#[derive(Serialize)]
pub(crate) struct LinkPlan {
    pub(crate) name: String,
    pub(crate) between: [String; 2],
    pub(crate) capacity_bits_per_second: f64,
    pub(crate) load: f64,
    /// From each of `between`.
    pub(crate) bits_per_second: [f64; 2],
    pub(crate) bits_per_second_needed: f64,
    #[serde(skip)]
    pub(crate) ends: [usize; 2],
}

/// All of one suite's demands together.
#[derive(Default, Serialize)]
pub(crate) struct SuitePlan {
    pub(crate) name: String,
    pub(crate) algorithms: String,
    pub(crate) rate: f64,
    pub(crate) served: f64,
    /// The most of any of them.
    pub(crate) round_trips: Option<u32>,
    pub(crate) first_byte_ms: Option<f64>,
    pub(crate) first_byte_p99_ms: Option<f64>,
    pub(crate) needed: Needs,
    /// For each connection, to the first suite's.
    pub(crate) ratios: Needs,
}

#[derive(Clone, Copy, Default, Serialize)]
pub(crate) struct Needs {
    pub(crate) server_cpus: f64,
    pub(crate) client_cpus: f64,
    pub(crate) server_memory: f64,
    pub(crate) bandwidth: f64,
}

/// A node, for drawing.
pub(crate) struct MapNode {
    pub(crate) name: String,
    pub(crate) position: Option<[f64; 2]>,
    /// In `hosts`.
    pub(crate) host: Option<usize>,
}
