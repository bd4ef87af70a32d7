//! Preview, and the telemetry behind it.

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65};
use rustls::crypto::SupportedKxGroup;
use rustls::crypto::aws_lc_rs::kx_group::{MLKEM1024, SECP256R1MLKEM768, X25519, X25519MLKEM768};
use rustls::version::TLS12;

use crate::support::client::{Abilities, tcp};
use crate::support::pki::Ca;
use crate::support::{Fleet, assert_says, backend, each, echoes, eventually, items};

fn offering(groups: &[&'static dyn SupportedKxGroup]) -> Abilities<'static> {
    Abilities { groups: groups.to_vec().leak(), ..Abilities::default() }
}

#[test]
fn preview_names_exactly_the_clients_that_the_apply_then_refuses() {
    let (fleet, echo) = (Fleet::new(), backend::echo());
    let sandbox = &fleet.sandbox;
    Ca::new(sandbox, "old.crt", &ECDSA_P256).client("old.pem", "old-chain");
    Ca::new(sandbox, "new.crt", &ML_DSA_65).client("new.pem", "new-chain");
    fleet.json("apply compatible");
    let table = |label: &str, keys: &str| {
        format!("[[serve]]\nlisten = 0\nlabel = '{label}'\nto = '{echo}'\n{keys}\n")
    };
    sandbox.write(
        "q.toml",
        table("open", "public = true") + &table("partners", "client_ca = ['old.crt', 'new.crt']"),
    );
    let node = fleet.join("web --label role=web", "run q.toml");
    // It shows no certificate to a public listener, and moves with the fleet.
    let follower = fleet.connect("app --label role=web", &node, "web");

    let all = || {
        let with = |file| Abilities { identity: Some(file), ..Abilities::default() };
        [
            (0, "X25519", Abilities { versions: vec![&TLS12].leak(), ..offering(&[X25519]) }),
            (
                0,
                "X25519MLKEM768, X25519",
                Abilities { knows_ml_dsa: false, ..offering(&[X25519MLKEM768, X25519]) },
            ),
            (0, "SecP256r1MLKEM768", offering(&[SECP256R1MLKEM768])),
            (0, "MLKEM1024, X25519", offering(&[MLKEM1024, X25519])),
            (1, "old-chain", with("old.pem")),
            (1, "new-chain", with("new.pem")),
        ]
    };
    let refused = || {
        echoes(follower.address()).unwrap();
        let failed = all().into_iter().filter_map(|(listener, name, abilities)| {
            fleet
                .visit(node.listener(listener), "web", abilities)
                .is_err()
                .then_some(name.to_owned())
        });
        let mut names: Vec<String> = failed.collect();
        names.sort();
        names
    };
    assert!(refused().is_empty());
    sandbox.write("narrow.toml", "extends = 'hybrid'\nkey_exchange = ['MLKEM1024', 'X25519MLKEM768']\nsignatures = ['ML-DSA-65']");
    for (policy, count) in [("hybrid", 2), ("post-quantum", 3), ("narrow.toml", 4), ("hqc", 6)] {
        let preview = fleet.json(&format!("preview {policy}"));
        let name = |client: &serde_json::Value| {
            let groups =
                Vec::from_iter(items(&client["groups"]).rev().map(|one| one.as_str().unwrap()));
            if client["listener"] == "open" {
                groups.join(", ")
            } else {
                client["peer"].as_str().unwrap().to_owned()
            }
        };
        let mut named: Vec<String> = items(&preview["clients"]).map(name).collect();
        named.sort();
        fleet.json(&format!("apply {policy} --cut-off"));
        assert_eq!((&named, named.len()), (&refused(), count), "{policy}");
        assert!(
            each(&fleet.json("preview lattice-free")["already_refused"], "peer").len() >= count
        );
        fleet.json("apply compatible");
    }
}

#[test]
fn preview_in_mid_rollout_names_the_clients_that_its_last_step_will_refuse() {
    let fleet = Fleet::new();
    let web = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    drop(fleet.serve("away", ""));
    fleet.fails("apply hqc --timeout 100ms");
    eventually("it accepts both", || web.standing()["step"] == "accept");
    fleet.visit(web.address(), "web", Abilities::default()).unwrap();
    for policy in ["hqc", "lattice-free"] {
        let preview = fleet.json(&format!("preview {policy}"));
        assert_eq!(each(&preview["clients"], "node"), ["web"], "{preview}");
    }
}

#[test]
fn preview_says_what_it_has_not_seen() {
    let fleet = Fleet::new();
    let public = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    fleet.visit(public.address(), "web", offering(&[MLKEM1024])).unwrap();
    drop(fleet.serve("off", "--public"));
    let outside = fleet.sandbox.serve_echo("--home outside");
    let dialling = fleet.join(
        "out",
        &format!("connect --listen 0 --to {} --ca outside/local-ca/ca.crt", outside.address()),
    );
    echoes(dialling.address()).unwrap();

    let preview = fleet.json("preview cnsa2");
    assert_eq!(
        (each(&preview["clients"], "peer").len(), preview["admitted_clients"].as_u64()),
        (0, Some(1))
    );
    assert_eq!(each(&preview["servers"], "peer"), [outside.address().to_string()]);
    let text = fleet.run("preview cnsa2").stdout;
    assert_says(&text, "didn't answer, so their latest clients are missing: off\n");
    assert_says(&text, "no hello says which CAs a client trusts: web\n");
    assert_eq!(fleet.latest_revision(), 1);
}

#[test]
fn traffic_is_counted_once_by_service_and_tenant() {
    let fleet = Fleet::new();
    let server = fleet.serve(
        "db --label service=orders,tenant=house",
        &format!("--allow acme --allow plain --to {}", backend::echo()),
    );
    let clients = ["acme --label tenant=acme", "plain", "barred"]
        .map(|invite| fleet.connect(invite, &server, "db"));
    let outcomes = [0, 0, 0, 1, 2].map(|index| echoes(clients[index].address()).is_ok());
    assert_eq!(outcomes, [true, true, true, true, false]);
    server.outcome("refused_name");

    for _ in 0..2 {
        let services = fleet.json("traffic")["services"].take();
        let column = |field| each(&services, field);
        assert_eq!(
            [column("service"), column("tenant")],
            [["orders", "orders"], ["acme", "house"]]
        );
        assert_eq!(
            [column("quantum_safe_authentication"), column("failures")],
            [["3", "1"], ["0", "1"]]
        );
        assert_eq!(services[0]["negotiated"][0]["key_exchange"], "X25519MLKEM768");
    }
}

#[test]
fn an_alert_is_raised_when_failures_timeouts_or_downgrades_jump_after_a_rollout() {
    let fleet = Fleet::new();
    let node =
        fleet.serve("web", &format!("--public --handshake-timeout 1s --to {}", backend::echo()));
    let visit = |groups: &[&'static dyn SupportedKxGroup], admitted| {
        (0..6).for_each(|_| {
            assert_eq!(fleet.visit(node.address(), "web", offering(groups)).is_ok(), admitted)
        })
    };
    let kinds = || {
        let mut kinds = each(&fleet.json("status")["alerts"], "kind");
        kinds.sort();
        kinds
    };
    visit(&[X25519MLKEM768], true);
    fleet.json("apply hybrid");
    visit(&[X25519MLKEM768], true);
    assert!(kinds().is_empty());

    fleet.json("apply compatible");
    visit(&[X25519], true);
    assert_eq!(kinds(), ["downgrades"]);

    fleet.json("apply hqc --cut-off");
    visit(&[X25519MLKEM768], false);
    let _stalled = [(); 6].map(|()| tcp(node.address()));
    // Nobody has to ask.
    fleet.plane.wait_for("alert: failures at web jumped after revision 4");
    eventually("all are raised", || kinds() == ["downgrades", "failures", "timeouts"]);
}

#[test]
fn scans_raise_no_alert_and_hide_no_client_at_the_same_address() {
    let (fleet, echo) = (Fleet::new(), backend::echo());
    let web = fleet.serve("web", &format!("--public --to {echo}"));
    let db = fleet.serve("db", &format!("--protocol postgres --allow web --to {echo}"));
    fleet.json("apply hybrid");
    for _ in 0..2 {
        fleet.sandbox.json(&format!("scan hosts {} postgres://{}", web.address(), db.address()));
    }
    for node in [&web, &db] {
        node.wait_for_metric("qshield_connections_live", "", 0);
        assert!(node.metric("qshield_connections_total", "refused_policy") >= 2);
    }
    let failures = || {
        let traffic = fleet.json("evidence --out e.json")["report"]["traffic"].take();
        std::fs::remove_file(fleet.sandbox.path("e.json")).unwrap();
        items(&traffic["services"]).map(|one| one["failures"].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(fleet.json("status")["alerts"], serde_json::json!([]));
    assert_eq!(failures(), 0);

    fleet.json("apply hqc");
    for _ in 0..6 {
        assert!(fleet.visit(web.address(), "web", offering(&[X25519MLKEM768])).is_err());
    }
    fleet.plane.wait_for("alert: failures at web jumped");
    eventually("all are counted", || failures() == 6);
}

#[test]
fn a_connection_that_succeeds_is_counted_though_it_claims_to_be_a_scan() {
    let fleet = Fleet::new();
    let node = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let answer = runtime.block_on(async {
        let socket = tokio::net::TcpStream::connect(node.address()).await.unwrap();
        let group = &qshield_crypto::algorithm::X25519MLKEM768;
        qshield_tls::peek_at_answer(socket, "web".try_into().unwrap(), group, b"x").await
    });
    assert_eq!(answer, Some(b'x'));
    assert_says(&fleet.fails("apply hqc"), "127.0.0.1");
}
