use std::collections::HashSet;
use std::time::Duration;

use base64ct::{Base64, Encoding};
use rustix::process::Signal;

use super::{SAES, assert_says};
use crate::support::qkd::{Mock, Simulator, Site};
use crate::support::{Sandbox, eventually};

#[tokio::test]
async fn either_end_draws_and_the_other_redeems_once_until_the_pool_is_dry() {
    let sandbox = Sandbox::new();
    let saes = ["SAE_A", "spiffe://example/b"];
    let Simulator { mut process, a, b } = Simulator::start(&sandbox, saes, "--rate 0 --stock 3");
    let mut keys = HashSet::new();
    for (from, to) in [(&a, &b), (&b, &a), (&a, &b)] {
        let (drawer, redeemer) = (from.client(&sandbox), to.client(&sandbox));
        let (id, key) = drawer.draw(&from.peer).await.unwrap();
        assert_says(
            drawer.redeem(&from.peer, &id, Duration::ZERO).await.unwrap_err(),
            &["401", "another SAE"],
        );
        assert_eq!(redeemer.redeem(&to.peer, &id, Duration::ZERO).await.unwrap(), key);
        assert_says(
            redeemer.redeem(&to.peer, &id, Duration::ZERO).await.unwrap_err(),
            &["400", "not found"],
        );
        keys.insert(Base64::encode_string(key.as_slice()));
        assert_eq!(to.stock(&sandbox) as usize, 3 - keys.len());
    }
    assert_says(a.client(&sandbox).draw(&a.peer).await.unwrap_err(), &["503", "too few keys"]);

    process.signal(Signal::TERM);
    assert_eq!(process.wait_for_exit(), 0);
    assert_says(process.log(), &["no quantum security", "SAE_A drew 1; 0 in stock"]);
    assert!(keys.iter().all(|key| !process.log().contains(key)));
}

#[tokio::test]
async fn only_a_sites_own_application_gets_keys() {
    let sandbox = Sandbox::new();
    let Simulator { process, a, b } = Simulator::start(&sandbox, SAES, "--rate 0 --stock 1");
    let same_name_from_another_ca = Mock::start(&sandbox, SAES).a.cert.clone();
    for (site, expected) in [
        (Site { cert: b.cert, ..a.clone() }, "serves site-a, not site-b"),
        (Site { peer: "site-c".parse().unwrap(), ..a.clone() }, "the only peer of site-a is"),
        (Site { cert: same_name_from_another_ca, ..a.clone() }, "accepts our certificate"),
    ] {
        assert_says(site.client(&sandbox).draw(&site.peer).await.unwrap_err(), &[expected]);
    }
    process.wait_for("qshield-simulator-a dropped");
    assert_eq!(a.stock(&sandbox), 1);
}

#[test]
fn an_empty_pool_fills_and_old_certificates_outlast_a_restart() {
    let sandbox = Sandbox::new();
    let first = Simulator::start(&sandbox, SAES, "").a;
    assert_eq!(sandbox.mode(&first.cert), 0o600);
    sandbox.write("old.crt", sandbox.read(&first.ca));
    sandbox.write("old.pem", sandbox.read(&first.cert));

    let second = Simulator::start(&sandbox, SAES, "--stock 0 --rate 1000");
    let site = Site { ca: "old.crt".into(), cert: "old.pem".into(), ..second.a.clone() };
    eventually("keys are made", || site.stock(&sandbox) > 0);
}

#[tokio::test]
async fn long_fibre_starves_the_pool_and_an_eavesdropper_stops_it() {
    let sandbox = Sandbox::new();
    let near = Simulator::start(&sandbox, SAES, "--stock 0 --fibre 10km");
    eventually("keys are made", || near.a.stock(&sandbox) > 0);

    for (flags, pace) in
        [("--fibre 200", "one more every"), ("--fibre 10 --error-rate 25%", "no more will be made")]
    {
        let simulator = Simulator::start(&sandbox, SAES, &format!("--stock 1 {flags}"));
        simulator.process.wait_for(pace);
        let (client, peer) = (simulator.a.client(&sandbox), &simulator.a.peer);
        client.draw(peer).await.unwrap();
        assert_says(client.draw(peer).await.unwrap_err(), &["503"]);
    }
}

#[test]
fn bad_flags_are_told_what_would_do() {
    let sandbox = Sandbox::new();
    for (flags, expected) in [
        ("--fibre 201", "from 0 to 200 km"),
        ("--fibre -1", "from 0 to 200 km"),
        ("--fibre 9 --error-rate 0.25", "with the percent sign"),
        ("--fibre 9 --error-rate 51%", "0% to 50%"),
        ("--error-rate 3%", "--fibre"),
        ("--fibre 9 --rate 1", "cannot be used with"),
        ("--rate NaN", "from 0 to 1000000"),
        ("--stock 100001", "100000"),
        ("--sae-a site-b", "different IDs"),
        ("--sae-a a?b", "an SAE ID is"),
    ] {
        sandbox.fails(&format!("qkd simulate --listen-a 0 --listen-b 0 {flags}"), 2, expected);
    }
    assert!(!sandbox.path("home").exists());
}

#[test]
fn a_taken_port_leaves_the_running_simulators_files_alone() {
    let sandbox = Sandbox::new();
    let Simulator { a, b, process: _running } = Simulator::start(&sandbox, SAES, "");
    let before = sandbox.read(&a.cert);
    let taken = format!("qkd simulate --listen-a 0 --listen-b {}", b.address);
    sandbox.fails(&taken, 1, &format!("can't listen on {}", b.address));
    assert_eq!(sandbox.read(&a.cert), before);
}
