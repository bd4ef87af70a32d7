//! Real networks, each in GML and in node-link JSON.

use serde_json::Value;

use super::data;
use crate::support::Sandbox;

fn length(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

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
        let [from, to] = [0, length(&given["nodes"]) - 1].map(|node| &given["nodes"][node]["name"]);
        let demand = format!("[[demand]]\nfrom = {from}\nto = {to}\nsuite = 'hybrid'\nrate = 1");
        let [json, gml] = ["json", "gml"].map(|form| plan(&file.with_extension(form), &demand));
        let sizes = [length(&gml["hosts"]), length(&gml["links"])];
        assert_eq!(sizes, [length(&given["nodes"]), length(&given["edges"])], "{file:?}");
        assert_eq!((&json["demands"], gml["served"].as_f64()), (&gml["demands"], Some(1.0)));
    }

    let germany =
        plan(&data::path("topologies/sndlib-germany50.json"), "suite = 'hybrid'\nscale = 100");
    let loads =
        germany["links"].as_array().unwrap().iter().filter_map(|link| link["load"].as_f64());
    assert_eq!(length(&germany["demands"]), 662);
    assert!((loads.fold(0.0, f64::max) - 1.0).abs() < 1e-6);
}
