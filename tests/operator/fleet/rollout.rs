//! Changing the fleet's algorithms.

use std::io::Write;

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65};
use rustix::process::Signal;
use rustls::StreamOwned;

use super::NODE_CA;
use crate::support::client::{Abilities, CONTROL_CA, Client, ping, read_until_reset, tcp};
use crate::support::http::{ANY_CLIENT, Mirror, ask};
use crate::support::pki::Ca;
use crate::support::{Fleet, Load, assert_says, backend, each, echoes, eventually};

#[test]
fn pairs_move_to_each_fallback_and_back_with_no_failed_connection() {
    let fleet = Fleet::new();
    let pairs = [fleet.pair("db1", "app1"), fleet.pair("db2", "app2")];
    let public = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    let to_public = fleet.connect("app3", &public, "web");
    let load =
        Load::on(&[pairs[0].client.address(), pairs[1].client.address(), to_public.address()]);
    for (policy, group, signature, steps) in [
        ("hqc", "X25519HQC3", "ML-DSA-65", 2),
        ("cnsa2", "MLKEM1024", "ML-DSA-87", 3),
        ("lattice-free", "X25519HQC3", "SLH-DSA-SHA2-128f", 3),
    ] {
        for (policy, group, signature) in
            [(policy, group, signature), ("post-quantum", "X25519MLKEM768", "ML-DSA-65")]
        {
            let done = fleet.json(&format!("apply {policy} --cut-off"));
            assert_eq!(
                (done["confirmed"].as_u64(), each(&done["steps"], "step").len()),
                (Some(6), steps)
            );
            let used = || {
                pairs[0].server.metric(
                    "qshield_handshakes_total",
                    &format!("group=\"{group}\",signature=\"{signature}\""),
                )
            };
            let before = used();
            eventually("the new algorithms are used", || used() > before + 1);
            let outsider = Abilities {
                groups: &[rustls::crypto::aws_lc_rs::kx_group::X25519MLKEM768],
                ..Abilities::default()
            };
            assert_eq!(
                fleet.visit(public.address(), "web", outsider).is_ok(),
                policy == "post-quantum"
            );
        }
    }
    load.finish();
    assert_eq!(pairs[0].server.metric("qshield_fleet_revision", ""), 7);
}

#[test]
fn a_handshake_that_a_rollout_overtakes_is_served_and_then_drains() {
    let fleet = Fleet::new();
    let node = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    let begin = || {
        let client = Client::trusting(&fleet.sandbox, NODE_CA);
        let mut stream = StreamOwned::new(client.start("web"), tcp(node.address()));
        stream.conn.write_tls(&mut stream.sock).unwrap();
        stream.sock.peek(&mut [0]).unwrap();
        stream
    };
    let mut overtaken = begin();
    fleet.json("apply hqc");
    ping(&mut overtaken).unwrap();
    node.wait_for_metric("qshield_connections_draining", "", 1);

    fleet.json("rollback");
    let mut cut = begin();
    fleet.json("apply hqc --now");
    assert!(ping(&mut cut).is_err());
}

#[test]
fn an_http_connection_that_a_rollout_leaves_behind_gets_one_last_answer() {
    let (fleet, mirror) = (Fleet::new(), Mirror::new());
    fleet.sandbox.configure_http(mirror.address, &format!("allow = '*'\n{ANY_CLIENT}"));
    let api = fleet.join("api", "run q.toml");
    let _nodes = ["app", "stolen"].map(|name| fleet.serve(name, ""));
    let [mut honest, stolen] =
        ["app/node/ml-dsa-65.key", "stolen/node/ml-dsa-65.key"].map(|file| {
            let abilities = Abilities { ca: NODE_CA, identity: Some(file), ..Abilities::default() };
            Client::new(&fleet.sandbox, abilities).handshake(tcp(api.address()), "api").unwrap()
        });
    fleet.sandbox.write("patient.toml", "extends = 'cnsa2'\ndrain = '1h'");
    fleet.json("apply patient.toml --cut-off");
    api.wait_for_metric("qshield_connections_draining", "", 2);

    // A drain is no shelter from a removal.
    fleet.json("remove stolen");
    read_until_reset(stolen);
    let answer = ask(&mut honest, "POST /jobs", "Host: api\r\n").unwrap();
    assert_eq!(answer.code, 200);
    assert_says(&answer.head, "connection: close");
    assert!(ask(&mut honest, "GET /jobs", "Host: api\r\n").is_err());
}

#[test]
fn what_no_longer_complies_drains_and_now_cuts_it_at_once() {
    let fleet = Fleet::new();
    let pair = fleet.pair("db", "app");
    let open = || {
        let mut stream = tcp(pair.client.address());
        ping(&mut stream).map(|()| stream).unwrap()
    };
    fleet.sandbox.write("patient.toml", "extends = 'hqc'\ndrain = '1h'");
    let mut old = open();
    fleet.json("apply patient.toml");
    pair.server.wait_for_metric("qshield_connections_draining", "", 1);
    ping(&mut old).unwrap();

    let mut new = open();
    assert_eq!(each(&fleet.json("apply patient.toml --now")["steps"], "step"), ["require"]);
    read_until_reset(old);
    ping(&mut new).unwrap();

    fleet.sandbox.write("brief.toml", "extends = 'cnsa2'\ndrain = '100ms'");
    fleet.json("apply brief.toml");
    read_until_reset(new);
}

#[test]
fn a_rollout_stops_for_a_silent_node_and_goes_on_when_it_answers() {
    let fleet = Fleet::new();
    let (pair, slow) = (fleet.pair("db", "app"), fleet.serve("slow", ""));
    assert_says(&fleet.stall(&slow, "hqc"), "slow (hasn't answered)");
    eventually("the others accept both", || {
        pair.server.standing()["policy"] == "hqc or post-quantum"
    });
    assert_eq!(fleet.json("status")["step"], "accept");
    echoes(pair.client.address()).unwrap();

    slow.signal(Signal::CONT);
    assert_eq!(fleet.converge(), 2);
    assert_eq!(slow.standing()["policy"], "hqc");
    assert_eq!(fleet.json("apply hqc")["changed"], false);
}

#[test]
fn a_stopped_rollout_can_be_rolled_back_or_freed_by_removing_the_node() {
    let fleet = Fleet::new();
    let (pair, slow) = (fleet.pair("db", "app"), fleet.serve("slow", ""));
    assert_says(&fleet.fails("rollback"), "no earlier policy");
    let load = Load::on(&[pair.client.address()]);
    fleet.stall(&slow, "hqc");
    assert_says(&fleet.fails("rollback --timeout 500ms"), "slow");
    fleet.json("remove slow");
    assert_eq!(fleet.converge(), 4);
    assert_eq!(pair.server.standing()["policy"], "post-quantum");
    assert_eq!(fleet.json("rollback --to 2")["policy"], "hqc for the fleet");
    load.finish();

    let history = fleet.json("history")["revisions"].take();
    assert_eq!(each(&history, "action"), ["rollback", "remove", "rollback", "apply", "create"]);
    assert_eq!(
        each(&history, "state"),
        ["finished", "finished", "finished", "superseded", "finished"]
    );
    assert_says(&fleet.fails("rollback --to 9"), "there is no revision 9");
}

#[test]
fn force_goes_on_without_a_node_which_catches_up_over_the_fallbacks() {
    let fleet = Fleet::new();
    let (pair, command) = (fleet.pair("db", "app"), "serve --listen 0 --admin 0");
    drop(fleet.join("off", command));
    assert_says(&fleet.fails("apply lattice-free --timeout 500ms"), "off (offline)");
    let forced = fleet.run("apply lattice-free --force");
    assert_eq!(forced.code, 0, "{forced:?}");
    assert_says(&forced.stderr, "went on without off");

    // The channel leaves lattices too, and takes none any more.
    pair.server.wait_for("over X25519HQC3");
    let lattice = Client::trusting(&fleet.sandbox, CONTROL_CA);
    assert!(lattice.handshake(tcp(fleet.address), super::channel::CONTROL_PLANE).is_err());
    let off = fleet.restart("off", command);
    assert_says(&off.wait_for("listening on"), "(policy lattice-free)");
    assert_says(&off.wait_for("following"), "over X25519HQC3");
    assert_eq!(fleet.serve("new", "").standing()["policy"], "lattice-free");
}

#[test]
fn a_node_that_cannot_store_a_revision_refuses_it_whole_and_says_why() {
    let fleet = Fleet::new();
    let node = fleet.serve("web", &format!("--public --to {}", backend::echo()));
    let slots = [0, 1].map(|slot| fleet.sandbox.path(&format!("web/node/revision.{slot}")));
    for slot in &slots {
        std::fs::remove_file(slot).and(std::fs::create_dir(slot)).unwrap();
    }
    fleet.fails("apply hqc --now --timeout 300ms");
    node.wait_for("refused revision 2");
    eventually("it is told", || {
        fleet.run("status").stdout.contains("web (refused: can't store it")
    });
    fleet.visit(node.address(), "web", Abilities::default()).unwrap();

    slots.iter().for_each(|slot| std::fs::remove_dir(slot).unwrap());
    fleet.converge();
    assert!(fleet.node("web")["refusal"].is_null());
}

#[test]
fn labels_pick_nodes_and_their_peers_get_the_certificates_to_match() {
    let fleet = Fleet::new();
    let (pair, other) =
        (fleet.pair("db --label tier=gold", "app"), fleet.serve("other --label tier=tin", ""));
    let load = Load::on(&[pair.client.address()]);
    fleet.json("apply cnsa2 --label Tier=Gold");
    assert_eq!(
        each(&fleet.json("nodes")["nodes"], "policy"),
        ["post-quantum", "cnsa2", "post-quantum"]
    );
    load.go_on_for(5);
    load.finish();
    pair.server.wait_for("\"client_signature\":\"ML-DSA-87\"");

    // Nodes that it leaves as they were aren't waited for.
    pair.client.signal(Signal::STOP);
    assert_eq!(fleet.json("apply hqc --label tier=tin")["nodes"], 1);
    pair.client.signal(Signal::CONT);
    assert_eq!(other.standing()["policy"], "hqc");
    assert_says(&fleet.fails("apply hqc --label tier=glod"), "no node or invite has tier=glod");

    fleet.sandbox.write("wide.toml", "extends = 'post-quantum'\ndrain = '1s'");
    let kept = fleet.json("apply wide.toml --keep-label-rules");
    assert_eq!(kept["policy"], "wide.toml for the fleet; cnsa2 for tier=gold; hqc for tier=tin");
    assert_eq!(fleet.json("apply post-quantum")["policy"], "post-quantum for the fleet");
}

#[test]
fn a_label_that_is_given_the_fleets_policy_keeps_it_when_the_fleet_moves() {
    let fleet = Fleet::new();
    fleet.invite("a --label tier=gold");
    fleet.json("apply post-quantum --label tier=gold");
    let moved = fleet.json("apply hybrid --keep-label-rules");
    assert_eq!(moved["policy"], "hybrid for the fleet; post-quantum for tier=gold");
}

#[test]
fn a_policy_for_a_third_node_may_not_take_away_the_ca_that_two_peers_share() {
    let fleet = Fleet::new();
    let _pair = fleet.pair("db --label side=server", "app --label side=client");
    fleet.invite("third --label side=third");
    for (side, signatures) in [
        ("third", "'SLH-DSA-SHA2-128f'"),
        ("server", "['ML-DSA-65', 'SLH-DSA-SHA2-128f']"),
        ("client", "['ML-DSA-87', 'SLH-DSA-SHA2-128f']"),
    ] {
        fleet.sandbox.write(
            &format!("{side}.toml"),
            format!("extends = 'post-quantum'\nsignatures = {signatures}"),
        );
        fleet.json(&format!("apply {side}.toml --label side={side}"));
    }
    assert_says(
        &fleet.fails("apply post-quantum --label side=third"),
        "(client.toml and server.toml) would have no certificate in common",
    );
}

#[test]
fn a_policy_that_would_strand_a_node_or_part_two_peers_is_refused_before_any_push() {
    let fleet = Fleet::new();
    let _pair = fleet.pair("db --label side=server", "app --label side=client");
    Ca::new(&fleet.sandbox, "own.crt", &ML_DSA_65).server("own.pem", "web");
    let _own = fleet.serve("web", "--public --cert own.pem");
    let _dials = fleet.join("out --label side=out", "connect --listen 0 --to 1 --ca own.crt");
    fleet
        .sandbox
        .write("composite.toml", "extends = 'post-quantum'\nsignatures = 'MLDSA65-Ed25519-SHA512'");
    fleet.sandbox.write(
        "chacha.toml",
        "extends = 'post-quantum'\ncipher_suites = 'TLS_CHACHA20_POLY1305_SHA256'",
    );
    fleet.json("apply chacha.toml --label side=client");
    for (apply, why) in [
        ("composite.toml", "leaves nodes no usable certificate"),
        ("cnsa2 --force --now", "web: listener 127.0.0.1:0 would have no usable certificate"),
        ("lattice-free --label side=out", "out: listener 127.0.0.1:0 trusts only CAs of ML-DSA-65"),
        (
            "hqc --label side=server",
            "app: it connects to db, and their policies (chacha.toml and hqc) would have no key exchange",
        ),
        ("cnsa2 --label side=server", "would have no cipher suite in common"),
    ] {
        assert_says(&fleet.fails(&format!("apply {apply}")), why);
    }
    assert_eq!(each(&fleet.json("preview cnsa2")["nodes"], "node"), ["out", "web"]);
    assert_eq!(fleet.latest_revision(), 2);
}

#[test]
fn a_node_whose_own_certificate_the_policy_forbids_starts_once_its_label_has_another() {
    let fleet = Fleet::new();
    Ca::new(&fleet.sandbox, "own.crt", &ECDSA_P256).server("own.pem", "web");
    let command = format!(
        "serve --listen 0 --public --cert own.pem --to {} --join {}",
        backend::echo(),
        fleet.invite("web --label front=yes")
    );
    fleet.sandbox.fails(&format!("{command} --home web"), 1, "which policy post-quantum forbids");
    fleet.json("apply hybrid --label front=yes");
    let node = fleet.restart("web", &command);
    let client = Client::trusting(&fleet.sandbox, "own.crt");
    client.handshake(tcp(node.address()), "web").unwrap().write_all(b"ping").unwrap();
}

#[test]
fn a_broken_settings_file_holds_up_no_rollout_and_a_reload_keeps_the_fleets_policy() {
    let fleet = Fleet::new();
    fleet.sandbox.write("q.toml", "admin = 0\n[[serve]]\nlisten = 0\npublic = true");
    let node = fleet.join("web", "run q.toml");
    fleet.sandbox.write("q.toml", "[[serve");
    node.wait_for("reload refused");
    fleet.json("apply hqc");
    fleet.sandbox.write("q.toml", "admin = 0\n[[serve]]\nlisten = 0\n[[serve]]\nlisten = 0");
    assert_says(&node.wait_for_nth(1, "listening on"), "(policy hqc)");
}
