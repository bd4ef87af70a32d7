//! A scenario, and the files `demands.csv`, `topology` and `calibration.toml` beside it.

use qshield_plan::{Method, Objective, Options, Scenario};

use crate::{parts, saved};

pub fn run(input: &[u8]) {
    let [scenario, demands, topology, calibration] = parts(input);
    // It may name no file outside its folder.
    if ["\"/", "'/", "..", "\\"].iter().any(|way| String::from_utf8_lossy(scenario).contains(way)) {
        return;
    }
    saved("demands.csv", demands);
    saved("topology", topology);
    saved("calibration.toml", calibration);
    let Ok(scenario) = Scenario::read(&saved("plan.toml", scenario), None) else { return };
    let (method, objective) = [
        (Method::Optimal, Objective::MaxMin),
        (Method::Optimal, Objective::Throughput),
        (Method::Optimal, Objective::ProportionalFairness),
        (Method::Proportional, Objective::MaxMin),
    ][input.len() % 4];
    let plan = scenario.plan(Options { method, objective, headroom: 0.2 });
    let _ = (plan.summary(), plan.tables(10));
    assert!(!plan.to_html().contains("<script"));
}
