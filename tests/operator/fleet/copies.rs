//! Two processes on copies of one home.

use rustix::process::Signal;

use crate::support::{Fleet, assert_says, each, eventually};

const SERVE: &str = "serve --listen 0 --admin 0 --public";

fn copy_home(fleet: &Fleet) {
    assert!(fleet.sandbox.command("cp", "-a web copy").status().unwrap().success());
}

#[test]
fn copies_are_named_never_count_as_confirmed_and_both_hear_of_removals() {
    let fleet = Fleet::new();
    let (original, _other) = (fleet.join("web", SERVE), fleet.join("other", SERVE));
    copy_home(&fleet);
    let mut copy = fleet.sandbox.start(&format!("{SERVE} --home copy"));
    fleet.plane.wait_for("web: several processes use copies of its keys, from 127.");
    eventually("it is listed", || fleet.node("web")["conflict"].is_string());
    assert_eq!(fleet.node("web")["current"], false);
    assert_says(&fleet.run("nodes").stdout, "web: several processes");
    assert_says(&fleet.fails("apply hqc --timeout 1s"), "stopped for web (several processes");
    assert_eq!(fleet.json("remove other")["unconfirmed"], serde_json::json!(["web"]));
    for process in [&original, &copy] {
        process.wait_for("on revision 3");
        assert_eq!(process.log().matches("following the control plane").count(), 1);
    }

    // The later of the two goes, so the earlier must take its place.
    copy.kill();
    assert_eq!(fleet.converge(), 3);
    assert_eq!(fleet.node("web")["conflict"], serde_json::Value::Null);
    let kinds = each(&fleet.json("evidence")["report"]["exceptions"], "kind");
    assert_eq!(kinds.iter().filter(|kind| *kind == "copied_node").count(), 1);
}

#[test]
fn a_node_that_moved_from_a_dead_host_is_no_copy() {
    let fleet = Fleet::new();
    let original = fleet.join("web", SERVE);
    copy_home(&fleet);
    // Its connection stays open, as after a power cut.
    original.signal(Signal::STOP);
    let _moved = fleet.sandbox.start(&format!("{SERVE} --home copy"));
    assert_eq!(fleet.json("apply hqc")["confirmed"], 1);
    assert!(!fleet.plane.log().contains("several processes"));
}

#[test]
fn a_ninth_copy_takes_the_place_of_another() {
    let fleet = Fleet::new();
    let mut all = vec![fleet.join("web", SERVE)];
    for number in 1..9 {
        assert!(
            fleet
                .sandbox
                .command("cp", &format!("-a web copy{number}"))
                .status()
                .unwrap()
                .success()
        );
        all.push(fleet.sandbox.start(&format!("{SERVE} --home copy{number}")));
    }
    fleet.plane.wait_for("too many other processes have attached as this node");
}
