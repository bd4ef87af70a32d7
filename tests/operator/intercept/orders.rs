//! The control plane proposes flows, and orders sidecars to protect them.

use std::net::SocketAddr;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{Service, nft_that_refuses, open, ping};
use crate::support::hosts::{Host, with_hosts};
use crate::support::http::{ask, bearer};
use crate::support::{Fleet, Gateway, assert_says, column, eventually, items};

const TAKES_ORDERS: &str = "[intercept]\norders = true";

fn flagged(client: &str, server: impl ToString) -> Value {
    json!({
        "server": server.to_string(), "clients": [client], "protocol": "redis", "transport": "tcp",
        "status": "cleartext", "risk": "critical", "risk_reasons": ["<b>password"], "sources": ["live"],
    })
}

fn but(mut finding: Value, field: &str, value: Value) -> Value {
    finding[field] = value;
    finding
}

fn send(fleet: &Fleet, findings: &[Value]) {
    fleet.sandbox.write("scan.json", json!({ "schema": 1, "findings": findings }).to_string());
    fleet.sandbox.ok("report scan.json --send");
}

fn flow(fleet: &Fleet, address: SocketAddr) -> Value {
    let all = fleet.json("flows");
    items(&all["flows"])
        .find(|one| one["address"] == address.to_string())
        .cloned()
        .unwrap_or_default()
}

fn id(fleet: &Fleet, address: SocketAddr) -> String {
    flow(fleet, address)["id"].as_str().unwrap().to_owned()
}

fn intercepts(host: &Host, address: SocketAddr) -> bool {
    host.shell("nft list ruleset").contains(&format!("{} . {}", address.ip(), address.port()))
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn only_a_critical_live_tcp_flow_between_two_nodes_is_proposed_and_each_must_give_leave() {
    with_hosts(|app, db| {
        let (fleet, address) = (Fleet::between_hosts(""), db.port(1)[0]);
        let _client = app.join(&fleet, "app", TAKES_ORDERS);
        let _unwilling = db.join(&fleet, "web", "[[serve]]\nlisten = 0\npublic = true");
        let to = |port| flagged("10.9.0.2", db.port(port)[0]);
        send(
            &fleet,
            &[
                to(1),
                but(to(2), "risk", json!("moderate")),
                but(to(3), "transport", json!("udp")),
                but(to(4), "sources", json!(["capture"])),
                but(to(5), "last_seen", json!("2020-01-01T00:00:00Z")),
                flagged("10.9.0.1", db.port(6)[0]),
                flagged("10.9.0.2", "10.9.0.1:7"),
                flagged("10.9.0.3", db.port(8)[0]),
                flagged("10.9.0.2", "10.9.0.3:9 }; flush ruleset"),
            ],
        );
        assert_eq!(column(&fleet.json("flows")["flows"], "address"), json!([address]));
        assert_says(
            &fleet.fails(&format!("protect {}", id(&fleet, address))),
            "web takes no orders",
        );
        assert_says(&fleet.fails("protect 0123"), "no flow has the id 0123");

        let mut server = db.join(&fleet, "db", TAKES_ORDERS);
        let (proposal, approve) =
            (flow(&fleet, address), format!("protect {}", id(&fleet, address)));
        assert_eq!((&proposal["server"], &proposal["problem"]), (&json!("db"), &Value::Null));
        let reader = bearer(&fleet.grant("reader --role read-only"));
        let mut api = fleet.api();
        let page = ask(&mut api, "GET /", &reader).unwrap().body;
        assert!(
            page.contains(&format!("qshield control {approve}")) && !page.contains("<b>password")
        );
        assert_eq!(ask(&mut api, "POST /v1/protect", &reader).unwrap().code, 403);

        let _beside_the_plane = {
            fleet.sandbox.write("c.toml", TAKES_ORDERS);
            let command = format!("run c.toml --home c --join {}", fleet.invite("c"));
            crate::support::Gateway::spawn(fleet.sandbox.qshield(&command))
        };
        eventually("it is current", || fleet.node("c")["current"] == true);
        send(&fleet, &[to(302), flagged("10.9.0.2", fleet.address)]);
        for (address, why) in
            [(db.port(302)[0], "sidecar's own"), (fleet.address, "control plane's port")]
        {
            assert_says(&fleet.fails(&format!("protect {}", id(&fleet, address))), why);
        }

        // A node that says it has another's address mustn't get its traffic.
        let mut rival = db.join(
            &fleet,
            "rival",
            &format!("{TAKES_ORDERS}\noutbound_port = 303\ninbound_port = 304"),
        );
        assert_says(&fleet.fails(&approve), "isn't the one sidecar that has 10.9.0.3");
        rival.kill();
        fleet.json("remove rival");
        server.kill();
        eventually("it is offline", || fleet.node("db")["online"] == false);
        assert_says(&fleet.fails(&approve), "db is offline");
        assert!(!intercepts(&app, address));
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn the_inbound_side_goes_first_and_an_order_outlasts_a_rollback_and_a_reboot() {
    with_hosts(|app, db| {
        let (mut fleet, service) = (Fleet::between_hosts(""), Service::on(&db, 6379));
        let address = service.addresses[0];
        let (mut client, server) =
            (app.join(&fleet, "app", TAKES_ORDERS), db.join(&fleet, "db", TAKES_ORDERS));
        fleet.json("apply hybrid");
        send(&fleet, &[flagged("10.9.0.2", address)]);
        let id = id(&fleet, address);

        server.signal(Signal::STOP);
        assert_says(&fleet.fails(&format!("protect {id} --timeout 1s")), "stopped for db");
        eventually("the client has the order", || fleet.node("app")["current"] == true);
        assert!(!intercepts(&app, address) && flow(&fleet, address)["state"] == "protecting");
        server.signal(Signal::CONT);
        fleet.converge();
        let lasting = open(&app, address).unwrap();
        assert_eq!(service.callers(), ["10.9.0.3"]);

        assert_eq!(fleet.json("rollback")["policy"], "post-quantum for the fleet");
        assert!(ping(&lasting).is_ok() && flow(&fleet, address)["state"] == "protected");

        client.kill();
        eventually("it shows", || flow(&fleet, address)["state"] == "unconfirmed");
        fleet.kill_plane();
        app.shell("nft flush ruleset");
        app.run(|| fleet.sandbox.ok("intercept apply app.toml --home app"));
        assert!(intercepts(&app, address) && open(&app, address).is_err());
        let _client = app.run(|| fleet.sandbox.start("run app.toml --home app"));
        assert!(open(&app, address).is_ok());
        fleet.start_plane();
        fleet.converge();

        fleet.sandbox.write("db.toml", "[[serve]]\nlisten = 0\npublic = true");
        eventually("it shows", || flow(&fleet, address)["state"] == "unconfirmed");
        assert!(!intercepts(&db, address) && open(&app, address).is_err());
        // An order that it can't follow holds up no change of policy.
        fleet.sandbox.write("db.toml", format!("{TAKES_ORDERS}\norder_ports = 80"));
        eventually("it says why", || {
            flow(&fleet, address)["problem"].to_string().contains("order_ports")
        });
        fleet.json("apply hybrid");
        assert!(
            !intercepts(&db, address)
                && fleet.fails(&format!("protect {id}")).contains("not every flow")
        );
        fleet.sandbox.write("db.toml", TAKES_ORDERS);
        eventually("it is back", || flow(&fleet, address)["state"] == "protected");

        server.signal(Signal::STOP);
        fleet.fails(&format!("unprotect {id} --timeout 1s"));
        eventually("the outbound side is gone", || !intercepts(&app, address));
        assert!(intercepts(&db, address) && flow(&fleet, address)["state"] == "undoing");
        server.signal(Signal::CONT);
        fleet.converge();
        assert!(
            open(&app, address).is_ok() && service.callers().ends_with(&["10.9.0.2".to_owned()])
        );

        fleet.sandbox.ok("control evidence --out report.json");
        let report = fleet.sandbox.read("report.json");
        assert!(report.contains("unprotect") && report.contains("app to db at 10.9.0.3:6379"));
        let actions = column(&fleet.json("history")["revisions"], "action");
        assert_eq!(
            actions,
            json!(["unprotect", "apply", "rollback", "protect", "apply", "create"])
        );
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn unattended_is_for_the_named_networks_and_ports_and_never_for_what_was_undone() {
    with_hosts(|app, db| {
        let fleet = Fleet::between_hosts(
            "--auto-protect-network 10.9.0.0/24,fd09::3 --auto-protect-port 1,2,4",
        );
        app.shell("ip addr add 192.168.7.7 dev eth0");
        let _sidecars =
            [(&app, "app"), (&db, "db")].map(|(host, name)| host.join(&fleet, name, TAKES_ORDERS));
        let [named, later, other_port] = [1, 2, 3].map(|port| db.port(port)[0]);
        let other_client = db.port(4)[1];
        send(
            &fleet,
            &[
                flagged("10.9.0.2", named),
                flagged("10.9.0.2", other_port),
                flagged("fd09::2", other_client),
            ],
        );
        eventually("it is protected", || flow(&fleet, named)["state"] == "protected");
        assert_eq!(flow(&fleet, named)["from"], json!(["10.9.0.2"]));
        assert_eq!(fleet.json("history")["revisions"][0]["actor"], "control plane");

        fleet.json(&format!("unprotect {}", id(&fleet, named)));
        send(&fleet, &[flagged("10.9.0.2", named), flagged("10.9.0.2", later)]);
        eventually("the next is protected", || flow(&fleet, later)["state"] == "protected");
        let states =
            [named, other_port, other_client].map(|one| flow(&fleet, one)["state"].clone());
        assert_eq!(states, ["undone", "proposed", "proposed"]);
        fleet.json(&format!("protect {}", id(&fleet, named)));
        assert!(intercepts(&app, named));

        send(
            &fleet,
            &Vec::from_iter((1000..1499).map(|port| flagged("10.9.0.2", db.port(port)[0]))),
        );
        let ids = column(&fleet.json("flows")["flows"], "id");
        let ids = Vec::from_iter(ids.as_array().unwrap().iter().map(|id| id.as_str().unwrap()));
        assert_says(
            &fleet.fails(&format!("protect {}", ids[..499].join(" "))),
            "can order 500 flows",
        );
        assert_says(&fleet.fails(&format!("protect {}", ids[..501].join(" "))), "1 to 500 ids");
    });
}

#[test]
fn unattended_needs_both_its_networks_and_its_ports() {
    for flag in ["--auto-protect-port 1", "--auto-protect-network 10.0.0.0/8"] {
        crate::support::Sandbox::new().fails(
            &format!("control serve {flag}"),
            2,
            "--auto-protect-",
        );
    }
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn a_revision_that_nft_refuses_is_not_stored_for_the_next_start() {
    with_hosts(|app, db| {
        let (fleet, address) = (Fleet::between_hosts(""), db.port(6379)[0]);
        let sandbox = &fleet.sandbox;
        let _client = app.join(&fleet, "app", TAKES_ORDERS);
        sandbox.write("db.toml", TAKES_ORDERS);
        let join = format!("run db.toml --home db --join {}", fleet.invite("db"));
        let mut command = sandbox.qshield(&join);
        command.env("PATH", nft_that_refuses(sandbox));
        let server = db.run(|| Gateway::spawn(command));
        eventually("it is current", || fleet.node("db")["current"] == true);
        send(&fleet, &[flagged("10.9.0.2", address)]);

        sandbox.write("refuse", "");
        sandbox.write("answer", "");
        fleet.fails(&format!("protect {} --timeout 1s", id(&fleet, address)));
        server.wait_for("no rule was changed");
        assert!(!intercepts(&db, address) && !intercepts(&app, address));
        assert!(!sandbox.ok("intercept print db.toml --home db").contains("6379"));
    });
}

#[test]
#[ignore = "needs nftables; run scripts/ci/system-tests"]
fn a_revision_that_nft_refuses_as_the_node_starts_is_not_stored_either() {
    with_hosts(|app, db| {
        let (mut fleet, address) = (Fleet::between_hosts(""), db.port(6379)[0]);
        let _client = app.join(&fleet, "app", TAKES_ORDERS);
        let mut server = db.join(&fleet, "db", TAKES_ORDERS);
        send(&fleet, &[flagged("10.9.0.2", address)]);
        server.signal(Signal::STOP);
        fleet.fails(&format!("protect {} --timeout 1s", id(&fleet, address)));
        server.kill();

        let start = "run db.toml --home db";
        let mut command = fleet.sandbox.qshield(start);
        command.env("PATH", nft_that_refuses(&fleet.sandbox));
        fleet.sandbox.write("refuse", "");
        fleet.sandbox.write("answer", "");
        assert_eq!(db.run(|| Gateway::spawn(command)).wait_for_exit(), 1);
        assert_eq!(fleet.node("db")["revision"], 1);

        fleet.kill_plane();
        let server = db.run(|| Gateway::spawn(fleet.sandbox.qshield(start)));
        assert!(server.wait_for("on revision").contains("on revision 1 "), "{}", server.log());
        assert!(!intercepts(&db, address));
    });
}
