//! Invites, enrolment, and whom a node admits.

use super::NODE_CA;
use crate::support::client::{Abilities, Client, tcp};
use crate::support::http::{Mirror, ask};
use crate::support::{Fleet, Sandbox, assert_says, backend, each, echoes, eventually};

#[test]
fn joined_nodes_speak_mutual_tls_under_the_names_in_their_invites() {
    let fleet = Fleet::new();
    let pair = fleet.pair("db.test", "app --label Tenant=Acme");
    echoes(pair.client.address()).unwrap();
    let line = pair.server.access(0);
    assert_eq!(
        ["identity", "tenant", "policy", "sni", "client_signature"]
            .map(|field| line[field].as_str().unwrap()),
        ["app", "acme", "post-quantum", "db.test", "ML-DSA-65"]
    );
    let days_left = pair.client.standing()["certificate_seconds_left"].as_f64().unwrap() / 86_400.0;
    assert!((6.99..=7.0).contains(&days_left), "{days_left}");
    assert_eq!(fleet.sandbox.mode("app/node/ml-dsa-65.key"), 0o600);

    let misled = fleet.connect("misled", &pair.server, "other");
    assert!(echoes(misled.address()).is_err());
    misled.assert_outcome("refused_certificate", "isn't for other");
}

#[test]
fn a_joined_listener_admits_its_allow_list_or_anyone_if_public() {
    let (fleet, echo) = (Fleet::new(), backend::echo());
    let listeners = ["allow = 'app'", "allow = 'other'", "allow = '*'", "", "public = true"];
    let tables = listeners.map(|keys| format!("[[serve]]\nlisten = 0\nto = '{echo}'\n{keys}\n"));
    fleet.sandbox.write("q.toml", tables.concat());
    let node = fleet.join("db", "run q.toml");
    node.wait_for("admits no certificate");
    let _app = fleet.connect("app", &node, "db");

    let admits = |identity| {
        [0, 1, 2, 3, 4].map(|index| {
            fleet
                .visit(node.listener(index), "db", Abilities { identity, ..Abilities::default() })
                .is_ok()
        })
    };
    assert_eq!(admits(Some("app/node/ml-dsa-65.key")), [true, false, true, false, true]);
    for stranger in [None, Some("home/control/keys/administrator-ml-dsa-65.key")] {
        assert_eq!(admits(stranger), [false, false, false, false, true], "{stranger:?}");
    }
}

#[test]
fn http_rules_go_by_a_nodes_tenant() {
    let (fleet, mirror) = (Fleet::new(), Mirror::new());
    let rule =
        "allow = '*'\n[[serve.rule]]\nroles = '*'\nmethods = 'GET'\npaths = '/{tenant}/**'\n";
    fleet.sandbox.configure_http(mirror.address, rule);
    let api = fleet.join("api", "run q.toml");
    let _app = fleet.connect("app --label tenant=acme", &api, "api");
    let abilities =
        Abilities { ca: NODE_CA, identity: Some("app/node/ml-dsa-65.key"), ..Abilities::default() };
    let mut stream =
        Client::new(&fleet.sandbox, abilities).handshake(tcp(api.address()), "api").unwrap();
    let codes = ["/acme/jobs", "/globex/jobs"]
        .map(|path| ask(&mut stream, &format!("GET {path}"), "Host: api\r\n").unwrap().code);
    assert_eq!(codes, [200, 403]);
}

#[test]
fn a_token_works_once_and_not_after_it_expires_or_is_withdrawn() {
    let fleet = Fleet::new();
    let refused = |token: &str, why: &str| {
        fleet.sandbox.fails(
            &format!("serve --listen 0 --public --home thief --join {token}"),
            1,
            why,
        );
        assert!(!fleet.sandbox.path("thief/node").exists());
    };
    let (used, expired, withdrawn) =
        (fleet.invite("a"), fleet.invite("b --valid 1ms"), fleet.invite("c"));
    let first = fleet.restart("a", &format!("serve --listen 0 --public --join {used}"));
    refused(&used, "the token has been used");
    refused(&expired, "the token expired at");
    assert_eq!(fleet.json("remove c")["withdrawn"][0], "c");
    refused(&withdrawn, "was withdrawn");
    // The name is free again, and the old token doesn't open the new invite.
    fleet.invite("b");
    refused(&expired, "unknown here");
    refused(&fleet.grant("ops"), "that token is for the API");
    assert_eq!(each(&fleet.json("nodes")["nodes"], "name"), ["a"]);

    let damaged =
        fleet.sandbox.run(&format!("serve --home thief --join {}", &used[..used.len() - 9]));
    assert_says(&damaged.stderr, "copy it again");
    let database = String::from_utf8_lossy(&fleet.sandbox.bytes(super::DATABASE)).into_owned();
    for text in [damaged.stderr, first.log(), fleet.plane.log(), database] {
        assert!(!text.contains(&used[9..60]) && !text.contains("PRIVATE KEY"));
    }
}

#[test]
fn a_token_is_never_sent_to_another_fleets_control_plane() {
    let mut fleet = Fleet::new();
    let token = fleet.invite("a");
    fleet.kill_plane();
    let other =
        fleet.sandbox.start(&format!("control serve --home other --listen {}", fleet.address));
    fleet.sandbox.fails(
        &format!("serve --home a --join {token}"),
        1,
        "isn't the control plane that made the token",
    );
    other.wait_for("doesn't trust the CA");
}

#[test]
fn a_node_that_crashed_before_storing_its_enrolment_may_use_its_token_again() {
    let fleet = Fleet::new();
    let token = fleet.invite("a");
    let start = format!("serve --listen 0 --public --join {token}");
    // A folder in a file's place stops it after the control plane has answered.
    let obstacle = fleet.sandbox.path("a/node.new/identity.json");
    std::fs::create_dir_all(&obstacle).unwrap();
    fleet.sandbox.fails(&format!("{start} --home a"), 1, "identity.json");
    fleet.sandbox.fails(&format!("{start} --home thief"), 1, "the token has been used");
    std::fs::remove_dir(obstacle).unwrap();
    fleet.restart("a", &start);
}

#[test]
fn reserved_wildcard_and_taken_names_are_refused() {
    let fleet = Fleet::new();
    let _node = fleet.serve("db", "--public");
    fleet.invite("invited");
    for (name, why) in [
        ("localhost", "reserved"),
        ("a.LOCALHOST.", "reserved"),
        ("control.qshield.internal", "reserved"),
        ("administrator.qshield.internal", "reserved"),
        ("*.example", "wildcard"),
        ("*", "can't name a node"),
        ("10.0.0.1", "can't name a node"),
        ("spiffe://td/a", "can't name a node"),
        ("DB.", "taken by a node"),
        ("invited", "taken by an open invite"),
        ("a --label zone=1 --label Zone=2", "two values"),
        ("a --valid 30d1s", "at most 30 days"),
    ] {
        assert_says(&fleet.fails(&format!("invite --name {name}")), why);
    }
}

#[test]
fn an_enrolled_home_is_that_node_whatever_its_flags_say() {
    let fleet = Fleet::new();
    fleet.sandbox.write("token", format!("{}\r\n", fleet.invite("a")));
    let node = fleet.restart("a", "serve --listen 0 --public --join-file token");
    fleet.sandbox.fails("serve --listen 0 --home a", 1, "another process is this home's node");
    drop(node);
    eventually("it shows as offline", || fleet.node("a")["online"] == false);

    std::fs::remove_file(fleet.sandbox.path("token")).unwrap();
    for flags in
        ["--join-file token".to_owned(), format!("--join {}", fleet.invite("b")), String::new()]
    {
        let node = fleet.restart("a", &format!("serve --listen 0 --admin 0 {flags}"));
        assert_eq!(node.standing()["name"], "a");
    }
    assert_eq!(each(&fleet.json("nodes")["invites"], "name"), ["b"]);
    fleet.sandbox.fails(
        "serve --home a --policy compatible",
        2,
        "takes its policy from the control plane",
    );
    fleet.sandbox.write("q.toml", "[[serve]]\nlisten = 0\nallow = 'b'");
    assert_says(&fleet.sandbox.ok("run q.toml --check --home a"), "policy post-quantum");
}

#[test]
fn flags_that_contradict_a_fleet_are_bad_usage() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", "[[serve]]\nlisten = 0\n\npolicy = 'hybrid'");
    for (arguments, code, why) in [
        ("serve --join x --policy hybrid", 2, "takes its policy from the control plane"),
        ("connect --listen 0 --to 1 --join x --policy hybrid", 2, "takes its policy from"),
        ("serve --join x --name a", 2, "has the name in its invite"),
        ("serve --join x --public --allow a", 2, "admits anyone"),
        ("serve --join x", 1, "there is no token in it"),
        ("control serve --listen 0.0.0.0:0", 2, "--advertise"),
        ("control serve --listen 0 --certificate-lifetime 8d", 2, "3s to 7d"),
        ("control serve --listen 0 --database mysql://a:secret@b/c", 1, "starts with postgres://"),
        ("control nodes --home nowhere", 1, "no control plane has run here"),
    ] {
        sandbox.fails(arguments, code, why);
    }
    let fleet = Fleet::with(sandbox, "");
    fleet.sandbox.fails(
        &format!("run q.toml --home a --join {}", fleet.invite("a")),
        1,
        "q.toml:4: `policy`",
    );
    fleet.sandbox.fails("control serve --listen 0", 1, "is running here already");
}

#[test]
fn another_control_planes_invite_stops_an_enrolled_node_and_says_how_to_move_it() {
    let (old, new) = (Fleet::new(), Fleet::new());
    let (sandbox, command) = (&old.sandbox, "serve --listen 0 --public");
    drop((old.join("a", command), old.join("b", command)));
    let invite = new.invite("a");
    let moving = format!("{command} --home a --join {invite}");
    sandbox.fails(&moving, 1, "the invite is from another control plane");
    sandbox.fails(&moving[..moving.len() - 9], 1, "the token is damaged");
    sandbox.write("q.toml", "[[serve]]\nlisten = 0\npublic = true");
    sandbox.fails(&format!("run q.toml --check --home a --join {invite}"), 1, "delete a/node");
    drop(old.restart("a", command));

    std::fs::remove_dir_all(sandbox.path("a/node")).unwrap();
    sandbox.start(&moving).wait_for(&format!("following the control plane at {}", new.address));

    // One that knows of its removal has no fleet to leave.
    let mut removed = old.restart("b", command);
    old.json("remove b");
    removed.wait_for_exit();
    let moved = sandbox.start(&format!("{command} --home b --join {}", new.invite("b")));
    moved.wait_for(&format!("following the control plane at {}", new.address));
}
