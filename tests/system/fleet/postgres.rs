//! Replicas that share a fleet through PostgreSQL, and what the database may hold.

use base64ct::{Base64UrlUnpadded, Encoding};
use serde_json::{Value, json};

use crate::peers::Process;
use crate::peers::postgres::{PASSWORD, Postgres, psql};
use crate::support::replicas::{Replicas, is_attached};
use crate::support::{Fleet, Sandbox, assert_says, column, echoes};

fn secret_of(token: &str) -> String {
    let body = &token["qshield1_".len()..token.len() - 8];
    let fields: Value =
        serde_json::from_slice(&Base64UrlUnpadded::decode_vec(body).unwrap()).unwrap();
    fields["s"].as_str().unwrap().to_owned()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn every_command_works_across_two_replicas() {
    let replicas = Replicas::start();
    let (fleet, mut pair) = (&replicas.fleet, replicas.split_pair());
    echoes(pair.client.address()).unwrap();
    let nodes = replicas.on_second("nodes")["nodes"].take();
    assert_eq!(column(&nodes, "name"), json!(["app", "db"]));
    assert_eq!(column(&nodes, "online"), json!([true, true]));
    assert_eq!(replicas.on_second("preview cnsa2")["affected_nodes"], 2);

    assert_eq!(fleet.json("apply hqc")["confirmed"], 2);
    assert_eq!(pair.client.standing()["policy"], "hqc");
    echoes(pair.client.address()).unwrap();
    assert_eq!(replicas.on_second("apply cnsa2")["confirmed"], 2);
    assert_eq!(pair.server.standing()["policy"], "cnsa2");
    assert_eq!(fleet.json("rollback")["revision"], 4);
    assert_eq!(pair.client.standing()["policy"], "hqc");
    let status = replicas.on_second("status");
    assert_eq!((&status["revision"], &status["finished"]), (&json!(4), &json!(true)));
    let actions = column(&replicas.on_second("history")["revisions"], "action");
    assert_eq!(actions, json!(["rollback", "apply", "apply", "create"]));

    fleet.json("target --tenant acme --authentication 99.5");
    assert!(replicas.on_second("target").to_string().contains("99.5"));
    let services = replicas.on_second("traffic")["services"].take();
    let db = services.as_array().unwrap().iter().find(|row| row["service"] == "db").unwrap();
    assert_eq!((&db["tenant"], &db["connections"]), (&json!("acme"), &json!(2)));
    assert!(column(&db["negotiated"], "key_exchange").to_string().contains("X25519HQC3"));
    replicas.on_second("evidence --out evidence.json");
    let report = fleet.json("evidence --verify evidence.json")["report"].take();
    assert_eq!(report["policies"].as_array().unwrap().len(), 4);

    let flagged = json!({ "server": "192.0.2.1:80", "risk": "critical", "sources": ["live"] });
    fleet.sandbox.write("scan.json", json!({ "schema": 1, "findings": [flagged] }).to_string());
    assert_eq!(fleet.sandbox.run("report scan.json --send").code, 0);
    assert_eq!(replicas.on_second("inventory")["findings"][0]["server"], "192.0.2.1:80");
    assert_eq!(replicas.on_second("flows")["flows"], json!([]));

    // A token tries the replica that made it first, so each is asked about the other's work.
    fleet.sandbox.write("token", fleet.grant("auditor --home second"));
    assert_eq!(column(&fleet.json("grants")["grants"], "name"), json!(["auditor"]));
    assert_eq!(fleet.json("status --token-file token")["revision"], 4);
    fleet.json("revoke auditor");
    assert_says(&fleet.fails("status --token-file token"), "neither expired nor revoked");

    fleet.json("remove app");
    assert_eq!(pair.client.wait_for_exit(), 1);
    pair.client.wait_for("app was removed from the fleet");
    assert_eq!(column(&replicas.on_second("nodes")["nodes"], "name"), json!(["db"]));

    // The first replica learnt of the second in its upkeep, so that has run too.
    replicas.assert_logs_lack("ERROR");
    replicas.assert_password_is_unlogged();
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_invite_from_one_replica_enrols_once_through_the_other() {
    let mut replicas = Replicas::start();
    let from_first = replicas.fleet.invite("one");
    let from_second = replicas.fleet.invite("two --home second");
    let join = |token: &str| format!("serve --listen 0 --admin 0 --public --join {token}");

    replicas.fleet.kill_plane();
    let one = replicas.fleet.restart("one", &join(&from_first));
    assert!(is_attached(&one, replicas.second_address));

    replicas.fleet.start_plane();
    replicas.second.kill();
    let two = replicas.fleet.restart("two", &join(&from_second));
    assert!(is_attached(&two, replicas.fleet.address));

    let again = format!("{} --home copy", join(&from_first));
    replicas.fleet.sandbox.fails(&again, 1, "refused to enrol one");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_replica_without_the_fleets_keys_refuses_to_start() {
    let postgres = Postgres::start("off");
    let fleet = Fleet::with(Sandbox::new(), &format!("--database {}", postgres.url()));
    let serve = format!("control serve --listen 0 --database {}", postgres.url());

    let empty = Sandbox::new();
    empty.fails(&serve, 1, "copy control/keys");
    assert!(!empty.path("home/control/keys").exists());

    let mut other = Fleet::new();
    other.kill_plane();
    let key = other.sandbox.read("home/control/keys/revision.key");
    other.sandbox.fails(&serve, 1, "aren't those of the database's");
    assert!(other.sandbox.read("home/control/keys/revision.key") == key);
    assert_eq!(fleet.json("status")["revision"], 1);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_dump_holds_no_private_key_or_token_secret() {
    let postgres = Postgres::start("off");
    let fleet = Fleet::with(Sandbox::new(), &format!("--database {}", postgres.url()));
    let (used, unused) = (fleet.invite("enrolled"), fleet.invite("awaited"));
    let _node = fleet.restart("enrolled", &format!("serve --listen 0 --public --join {used}"));
    let grant = fleet.grant("auditor");
    fleet.json("apply cnsa2");

    let dump = postgres.dump();
    assert!(["enrolled", "awaited", "auditor", "cnsa2"].iter().all(|word| dump.contains(word)));
    for token in [used, unused, grant] {
        assert!(!dump.contains(&secret_of(&token)) && !dump.contains(&token));
    }
    assert!(!dump.contains("PRIVATE KEY"));
    let files = std::fs::read_dir(fleet.sandbox.path("home/control/keys")).unwrap();
    let paths = files.map(|file| file.unwrap().path());
    let keys: Vec<_> = paths.filter(|path| path.extension() == Some("key".as_ref())).collect();
    assert!(!keys.is_empty());
    for path in keys {
        // Shorter lines could turn up in a signature by chance.
        let text = std::fs::read_to_string(&path).unwrap();
        let is_leaked = text.lines().any(|line| line.len() >= 16 && dump.contains(line));
        assert!(!is_leaked, "the dump holds a part of {}", path.display());
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn no_error_quotes_the_databases_password() {
    let (postgres, sandbox) = (Postgres::start("off"), Sandbox::new());
    let url = postgres.url();
    for (bad, cause) in [
        (url.replace(PASSWORD, &format!("{PASSWORD}-typo")), "password authentication failed"),
        (format!("{url}_typo"), "does not exist"),
        (url.replace("127.0.0.1:", "127.0.0.1:x"), "invalid port"),
        (format!("{url}?sslmode=require"), "TLS"),
        (url.replace("postgres://", "mysql://"), "starts with postgres://"),
    ] {
        let done = sandbox.fails(&format!("control serve --listen 0 --database {bad}"), 1, cause);
        assert!(!format!("{done:?}").contains(PASSWORD), "{done:?}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn writers_see_each_others_commits_whatever_the_servers_default_isolation() {
    let (postgres, sandbox) = (Postgres::start("off"), Sandbox::new());
    let sql = |query| Process::run(psql(&sandbox, postgres.address, "", query));
    sql("ALTER ROLE tester SET default_transaction_isolation = 'repeatable read'").assert_success();
    let fleet = Fleet::with(Sandbox::new(), &format!("--database {}", postgres.url()));

    sql("ALTER TABLE grants ADD level TEXT DEFAULT current_setting('transaction_isolation')")
        .assert_success();
    fleet.json("grant --name auditor");
    sql("SELECT level FROM grants").assert_says("read committed");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_services_replicas_come_and_go_across_two_control_planes() {
    let replicas = Replicas::start();
    let fleet = &replicas.fleet;
    fleet.sandbox.write("token", fleet.grant("deploy --role enroller --may-invite web"));
    let token = fleet.json("invite --name web --replicas --max-uses 3 --token-file token");
    let serve = format!("serve --listen 0 --public --join {}", token["token"].as_str().unwrap());
    let [mut stopped, mut killed, mut kept] = [(); 3].map(|()| fleet.sandbox.start(&serve));
    fleet.sandbox.fails(&serve, 1, "is used up");
    fleet.converge();
    stopped.signal(rustix::process::Signal::TERM);
    stopped.wait_for_exit();
    killed.kill();
    let applied = replicas.on_second("apply cnsa2");
    assert_eq!(column(&applied["waiting"], "name"), json!([killed.listed_name()]));
    assert_eq!(column(&replicas.on_second("nodes")["join_tokens"], "uses"), json!([3]));
    replicas.on_second(&format!("remove {}", killed.listed_name()));
    replicas.on_second("remove web");
    assert_eq!(kept.wait_for_exit(), 1);
    replicas.assert_logs_lack("ERROR");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn copies_of_a_node_are_found_when_each_is_at_another_control_plane() {
    let replicas = Replicas::start();
    let fleet = &replicas.fleet;
    let _original = replicas.join_at(fleet.address, "web", "serve --public");
    Process::run(fleet.sandbox.command("cp", "-a web copy")).assert_success();
    let mut identity = fleet.sandbox.read_json("copy/node/identity.json");
    identity["addresses"] = json!([replicas.second_address]);
    fleet.sandbox.write("copy/node/identity.json", identity.to_string());
    drop(std::fs::remove_file(fleet.sandbox.path("copy/node/replicas.json")));
    let copy = fleet.sandbox.serve("--public --home copy");
    fleet.plane.wait_for("web: several processes");
    assert!(is_attached(&copy, replicas.second_address));
    assert_says(&fleet.fails("apply hqc --timeout 1s --home second"), "web (several processes");
    replicas.assert_logs_lack("ERROR");
}
