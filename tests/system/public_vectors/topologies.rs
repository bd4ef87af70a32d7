//! Real networks, each in GML and in node-link JSON.

use super::data;
use crate::support::{Sandbox, items};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn both_formats_give_the_same_plan_and_a_networks_own_demands_fit_it() {
    let (sandbox, files) = (Sandbox::new(), data::files("topologies", ".json"));
    assert_eq!(files.len(), 7);
    let plan = |file: &std::path::Path, more: &str| {
        let defaults = "[defaults]\ncpus = 64\ncapacity = '100Mbit/s'";
        sandbox.write("plan.toml", format!("{defaults}\n[topology]\nfile = {file:?}\n{more}"));
        sandbox.json("plan plan.toml")
    };
    for file in files {
        let given = data::json(&format!("topologies/{}", data::name_of(&file)));
        let [from, to] =
            [0, items(&given["nodes"]).len() - 1].map(|node| &given["nodes"][node]["name"]);
        let demand = format!("[[demand]]\nfrom = {from}\nto = {to}\nsuite = 'hybrid'\nrate = 1");
        let [json, gml] = ["json", "gml"].map(|form| plan(&file.with_extension(form), &demand));
        let sizes = [items(&gml["hosts"]).len(), items(&gml["links"]).len()];
        assert_eq!(sizes, [items(&given["nodes"]).len(), items(&given["edges"]).len()], "{file:?}");
        assert_eq!((&json["demands"], gml["served"].as_f64()), (&gml["demands"], Some(1.0)));
    }

    let germany =
        plan(&data::path("topologies/sndlib-germany50.json"), "suite = 'hybrid'\nscale = 100");
    let loads = items(&germany["links"]).filter_map(|link| link["load"].as_f64());
    assert_eq!(items(&germany["demands"]).len(), 662);
    assert!((loads.fold(0.0, f64::max) - 1.0).abs() < 1e-6);
}
