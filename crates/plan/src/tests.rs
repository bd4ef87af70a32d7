//! The model, on scenarios whose answers can be worked by hand.

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::planning::plan::DemandPlan;
use crate::{Method, Objective, Options, Plan, Scenario};

/// Pedone and Pirandola's example, with cycles that land on their figures.
const PAPER: &str = r#"
defaults = { clock = "3.25GHz", cpu_efficiency = 0.75, io_delay = "3ms" }
host = [{ name = "client", overhead = 0.54 }, { name = "server", overhead = 0.1 }, { name = "crowd", cpus = "unlimited" }]
[[suite]]
name = "five"
key_exchange = "MLKEM1024"
signature = "ML-DSA-87"
bytes = { fixed = 700, certificates = 7219 }
cycles = { keygen = 50e3, encaps = 50e3, decaps = 60e3, sign = 400e3, verify = 170e3 }
"#;
/// Each operation takes a different number of milliseconds, and nothing else takes any.
const PLAIN: &str = r#"
defaults = { clock = "1kHz", overhead = 0, io_delay = "0s", parallel_efficiency = 1 }
host = [{ name = "client", cpus = "unlimited" }, { name = "server", cpus = 4 }]
router = [{ name = "north" }, { name = "south" }]
[[suite]]
name = "plain"
key_exchange = "X25519"
signature = "Ed25519"
cycles = { keygen = 1, encaps = 2, decaps = 4, sign = 8, verify = 16 }
"#;
const BOTH: [Method; 2] = [Method::Optimal, Method::Proportional];

fn planned(text: &str, method: Method) -> Plan {
    Scenario::parse(text).unwrap().plan(Options { method, ..Options::default() })
}

fn link(one: &str, other: &str, keys: &str) -> String {
    format!("\n[[link]]\nbetween = ['{one}', '{other}']\n{}\n", keys.replace("; ", "\n"))
}

fn demands(from: &str, suite: &str, rates: &[f64]) -> String {
    rates
        .iter()
        .map(|rate| {
            format!(
                "\n[[demand]]\nfrom = '{from}'\nto = 'server'\nsuite = '{suite}'\nrate = {rate}\n"
            )
        })
        .collect()
}

/// One demand of the plain suite with more keys, across a link with these.
fn plain(suite: &str, link_keys: &str) -> DemandPlan {
    let text = [
        PLAIN,
        &suite.replace("; ", "\n"),
        &link("client", "server", link_keys),
        &demands("client", "plain", &[100.0]),
    ]
    .concat();
    planned(&text, Method::Optimal).demands.remove(0)
}

fn tenths(value: f64) -> f64 {
    (value * 10.0).round() / 10.0
}

fn served(plan: &Plan) -> Vec<f64> {
    plan.demands.iter().map(|demand| tenths(demand.served)).collect()
}

#[test]
fn the_papers_link_and_server_bind_where_it_says_by_both_methods() {
    for (keys, rate, bottleneck, crossover) in [
        ("capacity = '10Mbps'; duplex = 'shared'", 79.7, "link client <-> server", 39.2),
        ("capacity = '10Mbps'", 90.8, "link client <-> server", 34.4),
        ("capacity = '100Mbps'; duplex = 'shared'", 312.2, "server", 39.2),
        (
            "capacity = '10Mbps'; duplex = 'shared'; loss = '50%'",
            39.9,
            "link client <-> server",
            78.3,
        ),
    ] {
        for method in BOTH {
            let text =
                [PAPER, &link("client", "server", keys), &demands("client", "five", &[1000.0])]
                    .concat();
            let found = planned(&text, method).demands.remove(0);
            let found = (
                tenths(found.served),
                found.bottleneck.unwrap(),
                tenths(found.crossover_bits_per_second / 1e6),
            );
            assert_eq!(found, (rate, bottleneck.to_owned(), crossover));
        }
    }
}

#[test]
fn demands_on_one_server_all_get_gamma_by_both_methods() {
    let text = PLAIN.replace("1kHz", "32kHz").replace("cpus = 4", "cpus = 1")
        + &demands("client", "plain", &[1800.0, 1100.0, 680.0]);
    for demand in BOTH.into_iter().flat_map(|method| planned(&text, method).demands) {
        assert_eq!(
            (tenths(demand.qos * 100.0), demand.bottleneck.as_deref()),
            (89.4, Some("server"))
        );
    }
}

#[test]
fn only_the_published_rule_rewards_splitting() {
    let plan = |rates: &[f64], method| {
        planned(&[PAPER, &demands("crowd", "five", rates)].concat(), method)
    };
    for (rates, published) in [(&[1000.0][..], 312.2), (&[500.0; 2], 587.2), (&[250.0; 4], 1000.0)]
    {
        let [optimal, proportional] = BOTH.map(|method| plan(rates, method));
        assert_eq!([optimal.served, proportional.served].map(tenths), [312.2, published]);
        assert_eq!(proportional.notes.concat().contains("more than a host has"), rates.len() > 1);
    }
    assert_eq!(
        [333.0, 334.0].map(|rate| served(&plan(&[rate, 50.0], Method::Proportional))[1]),
        [0.9, 49.5]
    );
}

#[test]
fn chains_client_certificates_and_resumption_change_each_ends_work() {
    for (keys, milliseconds) in [
        ("", [21.0, 10.0]),
        ("issuers = ['Ed25519', 'Ed25519']", [21.0, 10.0]),
        ("issuers = ['Ed25519', 'Ed25519']; new_peers = 1", [53.0, 10.0]),
        ("client_auth = true", [29.0, 26.0]),
        ("client_issuers = 'Ed25519'; new_peers = '50%'", [29.0, 34.0]),
        ("resumption = '75%'", [9.0, 4.0]),
        ("hello_retry = 0.5", [21.5, 10.0]),
        ("protocol = 'ssh'", [21.0, 10.0]),
    ] {
        let found = plain(keys, "capacity = '1G'");
        assert_eq!(
            [found.client_us, found.server_us].map(|time| tenths(time / 1e3)),
            milliseconds,
            "{keys}"
        );
    }
}

#[test]
fn a_link_spreads_its_rekeys_over_the_connections_between_them() {
    let [often, seldom] = ["1s", "2s"]
        .map(|rekey| plain(&format!("protocol = 'link'; rekey = '{rekey}'"), "capacity = '1G'"));
    assert_eq!(
        (tenths(often.server_us - seldom.server_us), often.round_trips),
        (26e3 / 200.0, Some(1))
    );
}

#[test]
fn a_flight_past_the_window_and_a_retry_each_cost_a_round_trip() {
    for (keys, round_trips) in [
        ("", 3),
        ("hello_retry = true", 4),
        ("hello_retry = 0.4", 3),
        ("bytes = { certificates = 14000 }", 3),
        ("bytes = { certificates = 14500 }", 4),
        ("bytes = { certificates = 44000 }", 5),
        ("bytes = { certificates = 14500 }; client_auth = true", 5),
        (
            "bytes = { certificates = 14500 }; client_auth = true; [tcp]; congestion_control = 'BBR'",
            4,
        ),
        ("bytes = { certificates = 14500 }; resumption = 0.6", 3),
        ("bytes = { certificates = 44000 }; [tcp]; initial_window = 'auto'", 3),
        ("bytes = { certificates = 14000 }; [tcp]; mss = 1200", 4),
        ("response = '1MB'", 3),
    ] {
        let found = plain(keys, "capacity = '1000T'; delay = '1s'");
        assert_eq!(
            (found.round_trips, found.first_byte_ms.map(|time| (time / 2e3) as u32)),
            (Some(round_trips), Some(round_trips)),
            "{keys}"
        );
    }
}

#[test]
fn each_packet_has_a_header_and_every_second_segment_an_acknowledgement() {
    let packets = |keys: &str| {
        let found = plain(&format!("{keys}; [tcp]; header = 50"), "capacity = '1G'");
        [found.bytes_up - found.payload_bytes_up, found.bytes_down - found.payload_bytes_down]
            .map(|headers| headers / 50.0)
    };
    assert_eq!(packets("response = 0"), [7.0, 5.0]);
    assert_eq!(packets("response = 14000"), [7.0 + 5.0, 5.0 + 10.0]);
}

#[test]
fn a_host_needs_memory_for_each_open_connection_and_its_peers_chain() {
    let hosts = "host = [{name = 'a'}, {name = 'b'}]\n[defaults]\nmemory_per_connection = 7000";
    let suite = "[[suite]]\nname = 's'\nkey_exchange = 'X25519'\nsignature = 'Ed25519'";
    let keys = "lifetime = '1000s'\nbytes = { certificates = 3000 }";
    let demand = "[[demand]]\nfrom = 'a'\nto = 'b'\nsuite = 's'\nrate = 100";
    let scenario = Scenario::parse(&[hosts, suite, keys, demand].join("\n")).unwrap();
    let plan = scenario.plan(Options { headroom: 0.5, ..Options::default() });
    let megabytes = [0, 1].map(|host| (plan.hosts[host].memory_bytes_needed / 1e6).round());
    assert_eq!(megabytes, [2000.0, 1400.0]);
}

#[test]
fn loss_shows_in_the_tail_once_it_meets_one_connection_in_a_hundred() {
    let times = |loss: &str| {
        let found = plain("", &format!("capacity = '1000T'; delay = '50ms'; loss = '{loss}'"));
        [found.first_byte_ms, found.first_byte_p99_ms].map(|time| time.map(tenths))
    };
    assert_eq!(times("0.1%"), [Some(331.0), Some(331.0)]);
    // A lost segment is found by a probe, and a lost SYN by a timer of a second.
    assert_eq!(times("0.3%"), [Some(331.0), Some(731.0)]);
    assert_eq!(times("1%"), [Some(331.0), Some(1331.0)]);
    assert_eq!(times("90%"), [None, None]);
}

#[test]
fn concurrency_bounds_a_rate_and_leaves_the_rest_to_others() {
    let text = [
        PLAIN,
        "lifetime = '669ms'",
        &link("client", "server", "capacity = '1000T'; delay = '50ms'"),
        &demands("client", "plain", &[1000.0; 2]),
        "concurrency = 30",
    ];
    let plan = planned(&text.concat(), Method::Optimal);
    assert_eq!(served(&plan), [370.0, 30.0]);
    assert_eq!(
        Vec::from_iter(plan.demands.iter().map(|demand| demand.bottleneck_kind)),
        [Some("host"), Some("concurrency")]
    );
}

#[test]
fn a_demand_takes_a_second_route_only_when_it_must_and_none_gives_qos_zero() {
    let side = |router: &str, delay: &str| {
        ["client", "server"]
            .map(|end| link(end, router, &format!("capacity = '800kbit/s'; delay = '{delay}'")))
            .concat()
    };
    let network = [
        PLAIN,
        "bytes = { fixed = 0, ciphertext = 0, certificates = 1000, signature = 0 }",
        &side("south", "9ms"),
        &side("north", "1ms"),
    ]
    .concat();
    let routes = |rate: f64| {
        let found =
            planned(&(network.clone() + &demands("client", "plain", &[rate])), Method::Optimal)
                .demands
                .remove(0);
        (
            tenths(found.served),
            Vec::from_iter(found.routes.iter().map(|route| route.nodes[1].clone())).len(),
            found.route,
        )
    };
    assert_eq!(routes(90.0), (90.0, 1, ["client", "north", "server"].map(str::to_owned).into()));
    assert_eq!(
        [150.0, 900.0].map(routes).map(|(served, count, _)| (served, count)),
        [(150.0, 2), (200.0, 2)]
    );

    let apart =
        [PLAIN, &link("client", "north", "capacity = '1G'"), &demands("client", "plain", &[5.0])]
            .concat();
    for found in BOTH.map(|method| planned(&apart, method).demands.remove(0)) {
        assert!(
            found.qos == 0.0
                && found.route.is_empty()
                && found.reason.unwrap().contains("no route from client to server")
        );
    }
}

#[test]
fn what_is_said_to_be_needed_serves_everything_with_that_headroom() {
    let text = |cpus: f64, bits: f64| {
        let rest = [
            link("client", "server", &format!("capacity = '{bits}bit/s'; loss = 0.02")),
            demands("client", "plain", &[700.0, 300.0]),
        ];
        PLAIN.replace("cpus = 4", &format!("cpus = {cpus}, parallel_efficiency = 0.8"))
            + &rest.concat()
    };
    let short = Scenario::parse(&text(4.0, 1e6))
        .unwrap()
        .plan(Options { headroom: 0.25, ..Options::default() });
    let enough = planned(
        &text(short.hosts[1].cpus_needed, short.links[0].bits_per_second_needed),
        Method::Optimal,
    );
    assert!(short.lowest_qos < 0.5);
    assert_eq!(
        [enough.lowest_qos, enough.hosts[1].load, enough.links[0].load]
            .map(|share| tenths(share * 100.0)),
        [100.0, 75.0, 75.0]
    );
}

#[test]
fn a_mistake_is_named_with_its_line() {
    let good = [
        PLAIN,
        &link("client", "server", "capacity = '10Mbps'; loss = 0"),
        &demands("client", "plain", &[5.0]),
    ]
    .concat();
    let nine_issuers = format!("issuers = {:?}\ncycles", ["Ed25519"; 9]);
    for (right, wrong, expected) in [
        (
            "to = 'server'",
            "to = 'sever'",
            "18: `to`: unknown host \"sever\" (did you mean `server`?)",
        ),
        ("to = 'server'", "to = 'north'", "16: \"north\" is a router"),
        ("'server']", "'client']", "12: `between`: name two different"),
        (
            "X25519",
            "X25518",
            "7: `key_exchange`: unknown algorithm \"X25518\" (did you mean `X25519`?)",
        ),
        ("X25519", "ML-DSA-65", "7: `key_exchange`: ML-DSA-65 is a signature"),
        ("'10Mbps'", "10", "13: `capacity`: \"10\" needs a number and its unit"),
        ("10Mbps", "10MB/s", "13: `capacity`: \"10MB/s\" is in bytes"),
        ("\"0s\"", "3", "2: `io_delay`: \"3\" isn't a duration"),
        ("rate = 5", "rate = -5", "20: `rate`: -5 is negative"),
        ("rate = 5", "rate = 2e9", "20: `rate`: out of range"),
        ("rate = 5", "rat = 5", "20: unknown key `rat` (did you mean `rate`?)"),
        ("rate = 5", "", "16: `rate` is missing"),
        ("loss = 0", "loss = 1", "14: `loss`: a loss of 1 loses every packet"),
        (
            "suite = 'plain'",
            "suite = 'plane'",
            "19: `suite`: unknown suite \"plane\" (did you mean `plain`?)",
        ),
        ("\"south\"", "\"Server\"", "4: `name`: there is already a host or router called"),
        (
            "cycles",
            "protocol = 'ssh'\nresumption = 0.5\ncycles",
            "10: `resumption`: only TLS resumes",
        ),
        ("cycles", "issuers = 'Ed448'\nnew_peers = 1\ncycles", "18: the calibration of"),
        (
            "rate = 5",
            "rate = 5\n[tcp]\ncongestion_control = 'vegas'",
            "22: `congestion_control`: \"vegas\" isn't modelled",
        ),
        ("cycles", &nine_issuers, "9: `issuers`: a chain has at most 8"),
    ] {
        let problem = Scenario::parse(&good.replace(right, wrong)).err().unwrap().to_string();
        assert!(problem.starts_with(&format!("plan.toml:{expected}")), "{problem}");
    }
}

/// Hosts' CPUs; links' ends and Mbit/s; and demands' ends, suite and rate.
type Drawn = (Vec<f64>, Vec<([usize; 2], f64)>, Vec<([usize; 2], usize, f64)>);

fn drawn() -> impl Strategy<Value = Drawn> {
    let (ends, power) = (
        || [0..5_usize, 0..5],
        |powers: std::ops::Range<f64>| powers.prop_map(|power| 10_f64.powf(power).round()),
    );
    (
        prop::collection::vec(0.1..4.0, 5),
        prop::collection::vec((ends(), power(0.0..3.0)), 0..9),
        prop::collection::vec((ends(), 0..3_usize, power(-1.0..6.0)), 1..7),
    )
}

fn scenario((cpus, links, demands): &Drawn) -> Scenario {
    let hosts = cpus
        .iter()
        .enumerate()
        .map(|(name, cpus)| format!("[[host]]\nname = {name}\ncpus = {cpus}\n"));
    let links =
        links.iter().filter(|([one, other], _)| one != other).map(|([one, other], size)| {
            link(&one.to_string(), &other.to_string(), &format!("capacity = '{size}M'"))
        });
    let suites = ["classical", "hybrid", "post-quantum"];
    let demands = demands.iter().map(|([from, to], suite, rate)| {
        format!(
            "[[demand]]\nfrom = {from}\nto = {to}\nsuite = '{}'\nrate = {rate}\n",
            suites[*suite]
        )
    });
    Scenario::parse(&hosts.chain(links).chain(demands).collect::<String>()).unwrap()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_plan_fits_and_splitting_a_demand_changes_no_total(whole in drawn(), part in 0.05..0.95) {
        let mut split = whole.clone();
        let (ends, suite, rate) = split.2[0];
        split.2[0].2 = rate * part;
        split.2.push((ends, suite, rate * (1.0 - part)));
        let scenarios = [&whole, &split].map(scenario);
        for (objective, within) in [(Objective::MaxMin, 1e-5), (Objective::Throughput, 1e-5), (Objective::ProportionalFairness, 1e-2)] {
            let [whole, split] = scenarios.each_ref().map(|scenario| scenario.plan(Options { objective, ..Options::default() }));
            let loads = split.hosts.iter().map(|host| host.load).chain(split.links.iter().map(|link| link.load));
            prop_assert!(loads.fold(0.0, f64::max) <= 1.0 + 1e-9 && !split.limited_paths);
            prop_assert!((split.served - whole.served).abs() <= within * whole.served, "{objective:?} {} {}", whole.served, split.served);
            prop_assert!(split.demands.iter().all(|demand| (0.0..=1.0).contains(&demand.qos)) && !split.to_html().contains("NaN"));
        }
        let published = scenarios[1].plan(Options { method: Method::Proportional, ..Options::default() });
        prop_assert!(published.links.iter().all(|link| link.load <= 1.0 + 1e-9));
    }
}

#[test]
fn a_handshakes_bytes_take_time_unless_the_host_gives_its_own_delay() {
    let server_us = |host: &str, bytes: u32| {
        let hosts = format!("host = [{{ name = 'a' }}, {{ name = 'b'{host} }}]");
        let suite = "[[suite]]\nname = 's'\nkey_exchange = 'X25519'\nsignature = 'Ed25519'";
        let demand = "[[demand]]\nfrom = 'a'\nto = 'b'\nsuite = 's'\nrate = 1";
        let text = format!("{hosts}\n{suite}\nbytes = {{ certificates = {bytes} }}\n{demand}");
        planned(&text, Method::Optimal).demands[0].server_us
    };
    let per_byte = crate::Calibration::built_in().unwrap().roles[1].per_byte;
    assert!(per_byte > 0.0);
    assert_eq!(tenths(server_us("", 11_000) - server_us("", 1000)), tenths(per_byte * 1e10));
    assert_eq!(server_us(", io_delay = '1ms'", 11_000), server_us(", io_delay = '1ms'", 1000));
}
