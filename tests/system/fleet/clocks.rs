//! Clocks that jump, and are corrected.

use serde_json::{Value, json};

use crate::support::{Fleet, Gateway, Sandbox, backend, each, echoes, eventually, items};

/// The control plane and its commands follow `clock`, and the nodes `node-clock`.
struct Hosts {
    fleet: Fleet,
    server: Gateway,
    client: Gateway,
}

impl Hosts {
    /// The fleet is 200 days old, so that its CAs are valid after a jump back.
    fn start() -> Self {
        let sandbox = Sandbox::at_date(&jiff::Timestamp::now().to_string());
        sandbox.set_clock("-200d");
        let mut fleet = Fleet::with(sandbox, "");
        fleet.kill_plane();
        std::fs::remove_file(fleet.sandbox.path("home/control/control.db")).unwrap();
        drop(std::fs::remove_file(fleet.sandbox.path("home/control/control.db-journal")));
        drop(std::fs::remove_file(fleet.sandbox.path("home/control/last-revision.json")));
        fleet.sandbox.set_clock("+0");
        fleet.sandbox.write("node-clock", "+0");
        fleet.start_plane();
        let node = |invite: &str, command: String| {
            let mut command = fleet.sandbox.qshield(&format!(
                "{command} --listen 0 --admin 0 --home node --join {}",
                fleet.invite(invite)
            ));
            command.env("FAKETIME_TIMESTAMP_FILE", fleet.sandbox.path("node-clock"));
            Gateway::spawn(command)
        };
        let server = node("db", format!("serve --to {} --allow app", backend::echo()));
        let client =
            node("app --replicas", format!("connect --to {} --server-name db", server.address()));
        echoes(client.address()).unwrap();
        Self { fleet, server, client }
    }

    fn set(&self, plane: &str, nodes: &str) {
        self.fleet.sandbox.set_clock(plane);
        self.fleet.sandbox.write("node-clock", nodes);
    }

    fn connections(&self) -> u64 {
        let traffic = self.fleet.json("traffic");
        items(&traffic["services"]).map(|row| row["connections"].as_u64().unwrap()).sum()
    }

    fn assert_recovers(&self) {
        eventually("the fleet serves again", || echoes(self.client.address()).is_ok());
        for (node, lifetime) in [(&self.server, 7 * 86_400), (&self.client, 3600)] {
            eventually("its certificate is one for the present", || {
                let standing = node.standing();
                let left = standing["certificate_seconds_left"].as_u64().unwrap();
                (lifetime / 3..lifetime + 60).contains(&left)
                    && standing["control_plane"].is_string()
            });
        }
        eventually("it serves with that", || echoes(self.client.address()).is_ok());
    }
}

fn jump_and_come_back(jumps: &[(&str, &str)]) {
    let hosts = Hosts::start();
    for (plane, nodes) in jumps {
        let before = hosts.connections();
        hosts.set(plane, nodes);
        // Nothing marks the end of the damage. Nodes look at the clock every five seconds.
        std::thread::sleep(std::time::Duration::from_secs(6));
        let _ = echoes(hosts.client.address());
        hosts.set("+0", "+0");
        hosts.assert_recovers();
        let made = hosts.server.metric("qshield_handshakes_total", "outcome=\"ok\"");
        eventually("every connection is counted", || hosts.connections() >= made.max(before));
    }
    assert_eq!(hosts.fleet.json("apply cnsa2")["confirmed"], 2);
    let report = hosts.fleet.json("evidence")["report"].take();
    assert_eq!(each(&report["policies"], "revision"), ["1", "2"]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_fleet_recovers_after_all_clocks_jump() {
    jump_and_come_back(&["+3h", "+4d", "+2y", "-3h", "-100d", "-2y"].map(|jump| (jump, jump)));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_fleet_recovers_after_one_hosts_clock_jumps() {
    jump_and_come_back(&[
        ("+4d", "+0"),
        ("+2y", "+0"),
        ("-100d", "+0"),
        ("+0", "+2y"),
        ("+0", "-4d"),
    ]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_start_500_days_ahead_erases_nothing_and_forgets_no_removal() {
    let mut hosts = Hosts::start();
    let (mut retired, _) = (hosts.fleet.serve("retired", "--public"), hosts.fleet.grant("auditor"));
    retired.kill();
    hosts.fleet.json("remove retired");
    let flagged = json!({ "server": "192.0.2.1:80", "risk": "critical" });
    hosts
        .fleet
        .sandbox
        .write("scan.json", json!({ "schema": 1, "findings": [flagged] }).to_string());
    hosts.fleet.sandbox.ok("report scan.json --send");
    assert_eq!(hosts.connections(), 1);

    hosts.fleet.kill_plane();
    hosts.set("+500d", "+0");
    hosts.fleet.start_plane();
    hosts.fleet.grant("other");
    // This waits for the nodes, which can't come, and meanwhile old rows are pruned.
    hosts.fleet.json("apply hqc --force --cut-off");
    hosts.fleet.kill_plane();
    hosts.set("+0", "+0");
    hosts.fleet.start_plane();

    hosts.assert_recovers();
    let fleet = &hosts.fleet;
    assert_eq!(fleet.json("inventory")["findings"][0]["server"], "192.0.2.1:80");
    assert_eq!(each(&fleet.json("grants")["grants"], "name"), ["auditor", "other"]);
    assert!(hosts.connections() >= 3);
    fleet.sandbox.fails(
        "serve --listen 0 --public --home retired",
        1,
        "was removed from the fleet",
    );
    fleet.json("apply cnsa2");
    fleet.json("evidence --out evidence.json");
    let report: Value = fleet.json("evidence --verify evidence.json")["report"].take();
    assert_eq!(each(&report["policies"], "revision"), ["1", "3", "4"]);
    assert!(each(&report["exceptions"], "kind").contains(&"clock_jumped".to_owned()), "{report:#}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_jump_back_after_an_outage_moves_no_record() {
    let mut hosts = Hosts::start();
    for offset in ["+2d", "-20d", "+2d"] {
        hosts.fleet.kill_plane();
        hosts.set(offset, offset);
        hosts.fleet.start_plane();
    }
    assert!(!hosts.fleet.plane.log().contains("had run ahead"));
    let kinds = each(&hosts.fleet.json("evidence")["report"]["exceptions"], "kind");
    assert!(!kinds.contains(&"clock_jumped".to_owned()));
}
