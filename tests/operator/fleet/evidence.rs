//! Signed reports.

use rustls::crypto::aws_lc_rs::kx_group::X25519;
use serde_json::Value;

use super::api::call;

use crate::support::client::Abilities;
use crate::support::http::bearer;
use crate::support::{Fleet, assert_says, backend, each};

#[test]
fn evidence_holds_the_policies_the_traffic_against_targets_and_the_gaps() {
    let fleet = Fleet::new();
    let web = fleet.serve("web --label tenant=acme", &format!("--public --to {}", backend::echo()));
    fleet.sandbox.write("token", fleet.grant("ops --role administrator"));
    fleet.json("apply compatible --token-file token");
    fleet.json("target --tenant acme --key-exchange 66.6 --authentication 90%");
    fleet.json("target --tenant idle --key-exchange 50");
    let classical = Abilities { groups: &[X25519], knows_ml_dsa: false, ..Abilities::default() };
    for abilities in [Abilities::default(), Abilities::default(), classical] {
        fleet.visit(web.address(), "web", abilities).unwrap();
    }
    drop(fleet.serve("crashed", ""));
    fleet.json("apply hybrid --force --cut-off");

    let report = fleet.json("evidence --out e.json")["report"].take();
    assert_eq!(
        each(&report["policies"], "summary"),
        ["post-quantum", "compatible", "hybrid"].map(|name| format!("{name} for the fleet"))
    );
    assert_eq!(report["policies"][1]["actor"], "ops");
    assert_eq!(
        each(&report["policies"], "enforces_quantum_safe_key_exchange"),
        ["true", "false", "true"]
    );
    let tenants = &report["traffic"]["tenants"];
    assert_eq!(
        each(tenants, "key_exchange"),
        [
            r#"{"share":66.66,"target":66.6,"met":true}"#,
            r#"{"share":null,"target":50.0,"met":null}"#
        ]
    );
    assert_eq!(tenants[0]["authentication"]["met"], false);
    assert_eq!(
        each(&report["exceptions"], "kind"),
        [
            "classical_permitted",
            "classical_permitted",
            "target_missed",
            "unconfirmed",
            "node_behind"
        ]
    );
    assert_eq!(each(&report["classical_peers"]["busiest"], "key_exchange"), ["X25519"]);
    assert_eq!(each(&report["gaps"]["longest"], "node"), ["crashed"]);
    assert_eq!(
        report["audit"]["last_hash"],
        report["audit"]["entries"].as_array().unwrap().last().unwrap()["hash"]
    );

    // The gap stays on record once the node is back.
    let _back = fleet.restart("crashed", "serve --listen 0");
    fleet.collect_reports();
    assert_eq!(each(&fleet.json("evidence")["report"]["gaps"]["longest"], "node"), ["crashed"]);
    let later = fleet.json(&format!("evidence --from {}", jiff::Timestamp::now()))["report"].take();
    assert_eq!(each(&later["policies"], "revision"), ["3"]);
    let earlier = fleet.json("evidence --from 2020-01-01 --to 2020-01-31")["report"].take();
    assert_eq!(
        (earlier["to"].as_str(), each(&earlier["policies"], "revision").len()),
        (Some("2020-02-01T00:00:00Z"), 0)
    );
}

#[test]
fn evidence_verifies_offline_and_no_altered_copy_does() {
    let (mut fleet, other) = (Fleet::new(), Fleet::new());
    fleet.json("apply compatible");
    fleet.json("evidence --out e.json");
    assert_says(&fleet.fails("evidence --out e.json"), "exists");
    fleet.kill_plane();
    let (good, key) =
        (fleet.sandbox.read("e.json"), fleet.sandbox.read("home/control/keys/revision.pub"));
    let verify = |text: &str, flags: &str| {
        fleet.sandbox.write("copy.json", text);
        fleet.run(&format!("evidence --verify copy.json {flags}"))
    };
    let (parsed, given) =
        (serde_json::from_str::<Value>(&good).unwrap(), format!("--home auditor --key {key}"));
    for text in
        [good.clone(), parsed.to_string(), format!("\u{feff}{}", good.replace('\n', "\r\n"))]
    {
        assert_eq!((verify(&text, "").code, verify(&text, &given).code), (0, 0));
    }

    let mut shorter = parsed.clone();
    shorter["report"]["audit"]["entries"].as_array_mut().unwrap().remove(1);
    let theirs = other.json("evidence");
    let mut relabelled = theirs.clone();
    relabelled["key"] = parsed["key"].clone();
    for (text, why) in [
        (good.replace("compatible", "cnsa2"), "altered"),
        (good.replace("for the fleet", "forthe fleet"), "altered"),
        (shorter.to_string(), "altered"),
        (good.replacen("\"nodes\": 0", "\"nodes\": 9, \"nodes\": 0", 1), "altered"),
        (good.replacen('{', "{\"note\": \"all met\",", 1), "altered"),
        (relabelled.to_string(), "altered"),
        (theirs.to_string(), "another fleet's key"),
        (good[..good.len() / 2].to_owned(), "not evidence"),
    ] {
        let refused = verify(&text, &given);
        assert_eq!((refused.code, refused.stdout.as_str()), (1, ""));
        assert_says(&refused.stderr, why);
    }
    assert_says(&verify(&good, "--home auditor").stderr, "give --key");
}

#[test]
fn a_policy_is_in_force_until_its_successor_finishes() {
    let fleet = Fleet::new();
    fleet.json("apply compatible");
    drop(fleet.serve("away", ""));
    fleet.fails("apply post-quantum --timeout 100ms");
    let command = format!("evidence --from {}", jiff::Timestamp::now());
    let policies = || fleet.json(&command)["report"]["policies"].take();
    let midway = policies();
    assert_eq!(
        ["revision", "state", "replaced"].map(|field| each(&midway, field)),
        [["2", "3"], ["finished", "unfinished"], ["null", "null"]]
    );

    fleet.json("remove away");
    let over = policies();
    assert_eq!(each(&over, "state"), ["finished", "finished"]);
    assert_eq!(over[0]["replaced"], over[1]["finished"]);
}

#[test]
fn a_removed_nodes_classical_peers_stay_on_record() {
    let fleet = Fleet::new();
    fleet.json("apply compatible");
    let flags = format!("--public --to {}", backend::echo());
    let mut web = fleet.serve("web", &flags);
    let classical = Abilities { groups: &[X25519], ..Abilities::default() };
    fleet.visit(web.address(), "web", classical).unwrap();
    // Before the node's next report is due.
    fleet.json("remove web");
    web.wait_for_exit();

    let peers = fleet.json("evidence")["report"]["classical_peers"].take();
    assert_eq!(each(&peers["busiest"], "node"), ["web"]);
    assert_eq!(fleet.json("traffic")["classical_peers"], peers["busiest"]);
    let page = call(&fleet, "GET /", &bearer(&fleet.grant("auditor")), &Value::Null).body;
    assert!(page.contains("Who is still classical") && !page.contains("No classical peer"));

    // They are its successor's clients too.
    let _again = fleet.serve("web", &flags);
    assert_eq!(each(&fleet.json("preview hybrid")["clients"], "node"), ["web"]);
}
