//! A network that another tool drew: GML, or node-link JSON.

use std::collections::HashMap;
use std::path::Path;

use serde_json::Value;

use super::{gml, read_data};
use crate::value::{self, within};

const KM_PER_SECOND_IN_FIBRE: f64 = 200_000.0;

pub(super) struct Topology {
    pub(super) sites: Vec<TopologyNode>,
    pub(super) edges: Vec<Edge>,
    /// Between sites, in the file's own unit.
    pub(super) demands: Vec<([usize; 2], f64)>,
}

pub(super) struct TopologyNode {
    pub(super) id: String,
    pub(super) name: String,
    pub(super) position: Option<[f64; 2]>,
}

pub(super) struct Edge {
    pub(super) ends: [usize; 2],
    pub(super) capacity: Option<f64>,
    pub(super) delay: Option<f64>,
    pub(super) loss: Option<f64>,
}

impl Topology {
    /// `unit` is the bits a second in a bare capacity of 1.
    pub(super) fn read(path: &Path, unit: Option<f64>) -> Result<Self, String> {
        Self::parse(&read_data(path)?, unit)
            .map_err(|problem| format!("{}:{problem}", path.display()))
    }

    fn parse(text: &str, unit: Option<f64>) -> Result<Self, String> {
        let graph = match text.trim_start().starts_with('{') {
            true => serde_json::from_str(text)
                .map_err(|error| format!("{}: not valid JSON: {error}", error.line()))?,
            false => gml::parse(text).map_err(|(line, problem)| format!("{line}: {problem}"))?,
        };
        Self::of(&graph, unit).map_err(|problem| format!(" {problem}"))
    }

    fn of(graph: &Value, unit: Option<f64>) -> Result<Self, String> {
        let list = |keys: &[&str], what: &str| {
            let found =
                field(graph, keys).and_then(Value::as_array).filter(|items| !items.is_empty());
            found.ok_or_else(|| {
                format!("it has no {what}; give GML, or JSON with `nodes` and `links`")
            })
        };
        let (mut sites, mut ids) = (Vec::new(), HashMap::new());
        for node in list(&["nodes"], "nodes")? {
            let site = TopologyNode::of(node)
                .map_err(|problem| format!("node number {}: {problem}", sites.len() + 1))?;
            if ids.insert(site.id.clone(), sites.len()).is_some() {
                return Err(format!("two nodes have the id {:?}; change one", site.id));
            }
            sites.push(site);
        }
        let site =
            |id: &str| ids.get(id).copied().ok_or_else(|| format!("no node has the id {id:?}"));

        let is_directed = field(graph, &["directed"])
            .and_then(text)
            .is_some_and(|flag| ["1", "true"].contains(&&*flag));
        let (mut edges, mut unpaired) = (Vec::new(), HashMap::<_, usize>::new());
        for (number, edge) in (1..).zip(list(&["links", "edges"], "links")?) {
            let end = |key: &str| {
                site(&field(edge, &[key]).and_then(text).ok_or(format!("it has no `{key}`"))?)
            };
            let edge =
                end("source").and_then(|source| Edge::of(edge, [source, end("target")?], unit));
            let edge = edge.map_err(|problem| format!("edge number {number}: {problem}"))?;
            // A link carries both ways, so a directed graph's edge back is the same link.
            let [source, target] = edge.ends;
            if is_directed && let Some(count @ 1..) = unpaired.get_mut(&[target, source]) {
                *count -= 1;
            } else if source != target {
                *unpaired.entry(edge.ends).or_default() += 1;
                edges.push(edge);
            }
        }

        let mut demands = Vec::new();
        for (from, row) in graph["graph"]["demands"].as_object().into_iter().flatten() {
            for (to, amount) in row.as_object().into_iter().flatten() {
                let wrong =
                    |problem: String| format!("the demand from {from:?} to {to:?}: {problem}");
                let amount = amount
                    .as_f64()
                    .filter(|amount| *amount >= 0.0)
                    .ok_or_else(|| wrong("give a number, zero or more".to_owned()))?;
                demands.push(([site(from).map_err(wrong)?, site(to).map_err(wrong)?], amount));
            }
        }
        Ok(Self { sites, edges, demands })
    }
}

impl TopologyNode {
    fn of(node: &Value) -> Result<Self, String> {
        let id = value::name(&field(node, &["id"]).and_then(text).ok_or("it has no `id`")?)?;
        let name = field(node, &["label", "name"]).and_then(text).filter(|name| !name.is_empty());
        let coordinate = |index: usize, keys: &[&str]| {
            let found = field(node, keys).or(node["pos"].get(index))?.as_f64();
            found.filter(|coordinate| coordinate.abs() < 1e12)
        };
        let position =
            coordinate(0, &["lon", "longitude", "x"]).zip(coordinate(1, &["lat", "latitude", "y"]));
        Ok(Self {
            name: value::name(name.as_ref().unwrap_or(&id))?,
            id,
            position: position.map(Into::into),
        })
    }
}

impl Edge {
    fn of(edge: &Value, ends: [usize; 2], unit: Option<f64>) -> Result<Self, String> {
        let read = |keys: &[&str], parse: &dyn Fn(&str) -> Result<f64, String>| {
            let parsed = field(edge, keys).and_then(text).map(|found| parse(&found));
            parsed.transpose().map_err(|problem| format!("`{}`: {problem}", keys[0]))
        };
        let capacity = |found: &str, unit: Option<f64>| match (found.parse::<f64>(), unit) {
            (Ok(bare), Some(unit)) => value::capacity(&format!("{:e} bit/s", bare * unit)),
            (Ok(_), None) => Err(format!(
                "{found} has no unit; add a line such as capacity_unit = \"Mbit/s\" to [topology]"
            )),
            (Err(_), _) => value::capacity(found),
        };
        let light = |km: &str| {
            Ok(within(km.parse().unwrap_or(f64::NAN), 0.0..=1e9, "in kilometres")?
                / KM_PER_SECOND_IN_FIBRE)
        };
        Ok(Self {
            ends,
            // The Internet Topology Zoo's is in bits a second.
            capacity: read(&["capacity", "bandwidth"], &|found| capacity(found, unit))?
                .or(read(&["LinkSpeedRaw"], &|found| capacity(found, Some(1.0)))?),
            delay: read(&["delay", "latency"], &value::seconds)?
                .or(read(&["dist", "distance"], &light)?),
            loss: read(&["loss"], &value::loss)?,
        })
    }
}

fn field<'a>(object: &'a Value, keys: &[&str]) -> Option<&'a Value> {
    let entries = object.as_object()?;
    keys.iter()
        .find_map(|key| entries.iter().find(|(name, _)| name.eq_ignore_ascii_case(key)))
        .map(|(_, value)| value)
}

/// So that the ids 7, 7.0 and "7" are the same.
fn text(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Number(number) => number.as_f64().map(|number| number.to_string()),
        Value::Bool(flag) => Some(flag.to_string()),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const GML: &str = r#"# A comment
        Creator "yEd"
        graph [ directed 1
          node [ id 0 label "K&#246;ln" Longitude 6.96 Latitude 50.94 graphics [ fill "[#]" ] ]
          node [ id 1 label "Bonn" ]
          edge [ source 0 target 1 LinkSpeedRaw 1e9 dist 400 ]
          edge [ source 1 target 0 LinkSpeedRaw 1e9 dist 400 ]
          edge [ source 1 target 1 ]
        ]"#;
    const JSON: &str = r#"{"nodes": [{"id": "Köln", "pos": [6.96, 50.94]}, {"id": 1, "name": "Bonn"}],
        "links": [{"source": "Köln", "target": "1", "capacity": 1000, "delay": "2ms"}]}"#;

    #[test]
    fn both_formats_give_the_same_network() {
        for text in [GML, JSON] {
            let Topology { sites, edges, .. } = Topology::parse(text, Some(1e6)).unwrap();
            let sites: Vec<_> = sites.iter().map(|site| (&*site.name, site.position)).collect();
            assert_eq!(sites, [("Köln", Some([6.96, 50.94])), ("Bonn", None)]);
            let edges: Vec<_> =
                edges.iter().map(|edge| (edge.ends, edge.capacity, edge.delay)).collect();
            assert_eq!(edges, [([0, 1], Some(1e9), Some(0.002))]);
        }
    }

    #[test]
    fn each_edge_of_a_directed_graph_pairs_with_one_edge_back() {
        let [forth, back] = ["edge [ source 0 target 1 ] ", "edge [ source 1 target 0 ] "];
        for edges in [[forth, forth, back, back], [forth, back, forth, back]] {
            let text =
                format!("graph [ directed 1 node [ id 0 ] node [ id 1 ] {} ]", edges.concat());
            assert_eq!(Topology::parse(&text, None).unwrap().edges.len(), 2, "{text}");
        }
    }

    #[test]
    fn a_mistake_is_named_with_its_place() {
        let deep = "graph [ ".repeat(33);
        for (text, expected) in [
            (JSON, "edge number 1: `capacity`: 1000 has no unit"),
            (&GML.replace("target 0", "target 9"), "edge number 2: no node has the id \"9\""),
            (&GML.replace("id 1", "id 0"), "two nodes have the id \"0\""),
            (&GML[..GML.len() - 1], "9: the file ends inside a list"),
            (&JSON[..JSON.len() - 1], "2: not valid JSON"),
            (&deep, "more than 32 deep"),
            ("<graphml>", "1: expected a key"),
        ] {
            let problem = Topology::parse(text, None).err().unwrap();
            assert!(problem.contains(expected), "{problem}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_damaged_file_gives_sound_edges_or_an_error(at: prop::sample::Index, junk in "[\\]\\[\"#0-9é{}, \n-]{0,3}", is_gml: bool) {
            let mut letters: Vec<_> = if is_gml { GML } else { JSON }.chars().collect();
            let at = at.index(letters.len());
            letters.splice(at..=at, junk.chars());
            if let Ok(found) = Topology::parse(&String::from_iter(letters), Some(1.0)) {
                prop_assert!(found.edges.iter().flat_map(|edge| edge.ends).all(|end| end < found.sites.len()));
            }
        }
    }
}
