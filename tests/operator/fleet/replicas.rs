//! Services with replicas that come and go.

use rustix::process::Signal;
use rustls::crypto::aws_lc_rs::kx_group::X25519;
use serde_json::json;

use crate::support::client::{Abilities, ping, tcp};
use crate::support::{
    Fleet, Gateway, Load, Sandbox, assert_says, backend, each, echoes, eventually, items,
};

pub fn public_echo() -> String {
    format!("serve --listen 0 --admin 0 --public --to {}", backend::echo())
}

fn unconfirmed(fleet: &Fleet) -> String {
    let report = fleet.json("evidence")["report"].take();
    let all = items(&report["exceptions"]).filter(|one| one["kind"] == "unconfirmed");
    all.map(|one| one["detail"].to_string()).collect()
}

#[test]
fn replicas_share_a_name_and_a_spiffe_id_and_write_nothing() {
    let fleet = Fleet::with(Sandbox::new(), "--trust-domain Example.org");
    let (web, app) =
        (fleet.invite("web --replicas --label zone=a"), fleet.invite("app --replicas"));
    let serve = |allow| {
        fleet.replica(
            &web,
            &format!(
                "serve --listen 0 --admin 0 --home none --to {} --allow {allow}",
                backend::echo()
            ),
        )
    };
    let servers = ["*", "spiffe://example.org/app", "spiffe://example.org/other"].map(serve);
    let clients = servers.each_ref().map(|server| {
        let mut command = fleet
            .sandbox
            .qshield(&format!("connect --listen 0 --to {} --server-name web", server.address()));
        command.env_remove("QSHIELD_HOME").env_remove("HOME").env("QSHIELD_JOIN", &app);
        Gateway::spawn(command)
    });
    assert_eq!(
        clients.each_ref().map(|client| echoes(client.address()).is_ok()),
        [true, true, false]
    );
    assert_eq!(servers[0].outcome("ok")["identity"], "app");
    assert!(!fleet.sandbox.path("none").exists());

    let listed = fleet.node(&servers[0].listed_name());
    assert_eq!(
        listed["name"],
        format!("web/{}", servers[0].standing()["instance"].as_str().unwrap())
    );
    assert_eq!(listed["labels"], json!({ "zone": "a" }));
    assert!(
        (3000..=3600)
            .contains(&servers[0].standing()["certificate_seconds_left"].as_u64().unwrap())
    );
    assert_eq!(fleet.names().len(), 6);
    assert_eq!(each(&fleet.json("nodes")["join_tokens"], "uses"), ["3", "3"]);
    assert_eq!(each(&fleet.json("traffic")["services"], "service"), ["web"]);
}

#[test]
fn a_replica_that_stops_leaves_and_one_that_vanishes_is_dropped() {
    let fleet = Fleet::with(Sandbox::new(), "--replica-timeout 3s");
    let token = fleet.invite("web --replicas");
    let [mut stopped, mut killed, kept] = [(); 3].map(|()| fleet.replica(&token, &public_echo()));
    stopped.signal(Signal::TERM);
    assert_eq!(stopped.wait_for_exit(), 0);
    fleet.plane.wait_for(&format!("{} has left", stopped.listed_name()));
    eventually("it is no longer listed", || fleet.names().len() == 2);
    assert!(!fleet.plane.log().contains("dropped"));

    killed.kill();
    fleet.plane.wait_for(&format!("dropped {}", killed.listed_name()));
    assert_eq!(fleet.names(), [kept.listed_name()]);
    assert_eq!(fleet.latest_revision(), 1);
    assert_eq!(
        fleet.sql("SELECT COUNT(*) FROM audit"),
        [3],
        "its creation, the token, and its first use"
    );
}

#[test]
fn neither_a_killed_nor_a_frozen_replica_stalls_a_rollout_and_evidence_names_them() {
    let fleet = Fleet::new();
    let token = fleet.invite("web --replicas");
    let [mut killed, frozen, _kept] = [(); 3].map(|()| fleet.replica(&token, &public_echo()));
    killed.kill();
    frozen.signal(Signal::STOP);
    let applied = fleet.run("apply cnsa2 --cut-off --format json");
    assert_eq!((applied.code, &applied.json()["confirmed"]), (0, &json!(1)), "{applied:?}");
    for gone in [&killed, &frozen] {
        assert_says(&applied.stderr, &gone.listed_name());
        assert_says(&unconfirmed(&fleet), &gone.listed_name());
    }
    frozen.signal(Signal::CONT);
    frozen.wait_for("(require), policy cnsa2");
}

#[test]
fn a_dropped_replica_is_in_the_evidence_and_comes_back_even_after_its_algorithms_were_banned() {
    let fleet = Fleet::with(Sandbox::new(), "--replica-timeout 3s");
    let (single, replica) = (
        fleet.serve("db", "--public"),
        fleet.replica(&fleet.invite("web --replicas"), &public_echo()),
    );
    replica.signal(Signal::STOP);
    fleet.stall(&single, "lattice-free --cut-off");
    fleet.plane.wait_for(&format!("dropped {}", replica.listed_name()));
    single.signal(Signal::CONT);
    fleet.converge();
    assert_says(&unconfirmed(&fleet), &replica.listed_name());

    replica.signal(Signal::CONT);
    replica.wait_for("(require), policy lattice-free");
    eventually("it is listed again", || fleet.node(&replica.listed_name())["current"] == true);
}

#[test]
fn a_replica_that_is_alive_is_waited_for() {
    let fleet = Fleet::new();
    let (mut channel, _) =
        super::join_tokens::attach_by_hand(&fleet, &fleet.invite("web --replicas"));
    std::thread::spawn(move || {
        while !channel.receive().is_null() {
            channel.send(&json!("pong"));
        }
    });
    assert_says(&fleet.fails("apply hqc --cut-off --timeout 8s"), "hasn't answered");
}

#[test]
fn a_replica_renews_while_it_can_and_stops_when_it_is_cut_off() {
    let mut fleet = Fleet::with(Sandbox::new(), "--replica-certificate-lifetime 6s");
    let mut replica = fleet.replica(&fleet.invite("web --replicas --max-uses 1"), &public_echo());
    let mut open = fleet.visit(replica.address(), "web", Abilities::default()).unwrap();
    replica.wait_for_nth(2, "renewed its certificates");
    ping(&mut open).unwrap();
    fleet.visit(replica.address(), "web", Abilities::default()).unwrap();

    fleet.kill_plane();
    assert_eq!(replica.wait_for_exit(), 1);
    replica.wait_for("have expired, and it can't renew them");
}

#[test]
fn one_replica_one_token_or_the_whole_service_can_be_revoked() {
    let fleet = Fleet::new();
    let db = fleet.serve("db", &format!("--to {} --allow app", backend::echo()));
    let tokens = [(); 3].map(|()| fleet.json("invite --name app --replicas"));
    let connect = format!("connect --listen 0 --to {} --server-name db", db.address());
    let apps = [0, 0, 1, 1, 2]
        .map(|index| fleet.replica(tokens[index]["token"].as_str().unwrap(), &connect));
    let mut open = apps.each_ref().map(|app| tcp(app.address()));
    open.iter_mut().for_each(|stream| ping(stream).unwrap());
    // Frozen, so that the refusal is the server's, and not their own exit.
    apps.iter().for_each(|app| app.signal(Signal::STOP));

    let id = tokens[1]["id"].as_str().unwrap();
    for (what, closed, left) in [
        (apps[0].listed_name(), 1, 4),
        (format!("--join-token {id}"), 3, 2),
        ("app".to_owned(), 5, 0),
    ] {
        fleet.json(&format!("remove {what} --timeout 200ms"));
        db.wait_for_nth(closed - 1, "\"outcome\":\"revoked\"");
        db.wait_for_metric("qshield_connections_live", "", left as u64);
        assert_eq!(fleet.names().len(), 1 + left);
    }
    for mut app in apps {
        app.signal(Signal::CONT);
        assert_eq!(app.wait_for_exit(), 1);
        app.wait_for(&format!("{} was removed from the fleet", app.listed_name()));
    }
    for token in tokens {
        fleet.sandbox.fails(
            &format!("{connect} --join {}", token["token"].as_str().unwrap()),
            1,
            "was revoked",
        );
    }
    let again = fleet.replica(&fleet.invite("app --replicas"), &connect);
    echoes(again.address()).unwrap();
}

#[test]
fn revoking_a_service_covers_a_replica_that_was_dropped() {
    let mut fleet = Fleet::with(Sandbox::new(), "--replica-timeout 3s");
    let mut replica = fleet.replica(&fleet.invite("web --replicas --max-uses 1"), &public_echo());
    replica.signal(Signal::STOP);
    fleet.kill_plane();
    fleet.start_plane();
    fleet.plane.wait_for("dropped web/");
    assert_eq!(fleet.json("remove web")["removed"], json!(["web"]));
    replica.signal(Signal::CONT);
    assert_eq!(replica.wait_for_exit(), 1);
    replica.wait_for("was removed from the fleet");
}

#[test]
fn a_single_node_is_replaced_by_replicas_without_a_gap() {
    let fleet = Fleet::new();
    let mut single = fleet.serve("web", "--public");
    let replica = fleet.replica(&fleet.invite("web --replicas"), &public_echo());
    let instance = format!("web/{}", single.standing()["instance"].as_str().unwrap());
    assert_says(&fleet.run("nodes").stdout, &instance);
    fleet.json(&format!("remove {instance}"));
    assert_eq!(single.wait_for_exit(), 1);
    assert_eq!(fleet.names(), [replica.listed_name()]);
    assert_says(&fleet.fails("invite --name web"), "taken by a service with replicas");
    assert_says(&fleet.fails(&format!("remove {instance}")), "no node or invite is named");
    assert_says(&fleet.fails("remove web/1"), "give NAME/INSTANCE");
}

#[test]
fn a_preview_knows_the_clients_of_replicas_that_have_gone() {
    let fleet = Fleet::new();
    fleet.json("apply compatible");
    let token = fleet.invite("web --replicas");
    let mut first = fleet.replica(&token, &public_echo());
    let classical = Abilities { groups: &[X25519], ..Abilities::default() };
    drop(fleet.visit(first.address(), "web", classical).unwrap());
    first.access(0);
    first.signal(Signal::TERM);
    first.wait_for_exit();
    eventually("it has left", || fleet.names().is_empty());
    assert_says(&fleet.fails("apply post-quantum"), "127.0.0.1 at web");

    let _on_another_port = fleet.replica(&token, &public_echo());
    assert_says(&fleet.fails("apply post-quantum"), "127.0.0.1 at web");
}

#[test]
fn replicas_outlast_a_restore_to_before_their_token_and_can_still_be_revoked() {
    let mut fleet = Fleet::new();
    fleet.json("backup backup.db");
    let mut replica = fleet.replica(&fleet.invite("web --replicas --label zone=a"), &public_echo());
    fleet.kill_plane();
    fleet.restore_backup();
    fleet.start_plane();
    eventually("it is back", || fleet.node(&replica.listed_name())["labels"]["zone"] == "a");
    fleet.json("remove web");
    assert_eq!(replica.wait_for_exit(), 1);
}

#[test]
fn a_restore_brings_back_no_removed_node_or_replica() {
    let mut fleet = Fleet::new();
    let _running = [fleet.serve("kept", ""), fleet.serve("single", "")];
    let _replica = fleet.replica(&fleet.invite("web --replicas"), &public_echo());
    fleet.json("backup backup.db");
    assert_eq!(items(&fleet.json("nodes")["nodes"]).count(), 3);
    let revision = fleet.json("remove single web")["revision"].take();
    eventually("the home has it", || {
        fleet.sandbox.read(super::LAST_REVISION).contains(&format!("\"revision\":{revision}"))
    });
    fleet.kill_plane();
    fleet.restore_backup();
    fleet.start_plane();
    assert_eq!(each(&fleet.json("nodes")["nodes"], "name"), ["kept"]);
}

#[test]
fn three_replicas_share_the_traffic_and_no_new_connection_fails_as_they_come_and_go() {
    for link in ["", "--link"] {
        let fleet = Fleet::new();
        let (token, service) = (fleet.invite("web --replicas"), backend::echo());
        let addresses = [(); 4].map(|()| backend::lasting_address());
        let serve = |index: usize| {
            let listen = addresses[index];
            fleet.replica(
                &token,
                &format!("serve --listen {listen} --admin 0 --to {service} --allow app {link}"),
            )
        };
        let mut servers = Vec::from([0, 1, 2].map(serve));
        let to = addresses.map(|address| format!("--to {address}")).join(" ");
        let connect =
            format!("connect --listen 0 {to} --server-name web --balance round-robin {link}");
        let client = fleet.replica(&fleet.invite("app --replicas"), &connect);
        let served =
            |server: &Gateway| server.metric("qshield_connections_total", "outcome=\"ok\"");
        (0..90).for_each(|_| echoes(client.address()).unwrap());
        eventually("all are counted", || servers.iter().map(served).sum::<u64>() == 90);
        assert!(
            servers.iter().all(|one| (28..=32).contains(&served(one))),
            "{:?}",
            Vec::from_iter(servers.iter().map(served))
        );

        let load = Load::on(&[client.address(); 2]);
        servers.push(serve(3));
        eventually("the new one has traffic", || served(&servers[3]) > 10);
        assert_eq!(fleet.json("apply cnsa2")["confirmed"], 5);
        servers[0].signal(Signal::TERM);
        assert_eq!(fleet.json("apply hqc")["finished"], true);
        assert_eq!(servers[0].wait_for_exit(), 0);
        load.go_on_for(30);
        load.finish();

        let mut open = [(); 9].map(|()| tcp(client.address()));
        open.iter_mut().for_each(|stream| ping(stream).unwrap());
        let live = |server: &Gateway| server.metric("qshield_connections_live", "");
        eventually("only those are open", || servers[1..].iter().map(live).sum::<u64>() == 9);
        let its_own = live(&servers[1]);
        servers[1].kill();
        assert_eq!(open.iter_mut().filter_map(|stream| ping(stream).err()).count() as u64, its_own);
        assert!((2..=4).contains(&its_own));
        (0..30).for_each(|_| echoes(client.address()).unwrap());
    }
}

#[test]
fn a_dropped_replica_is_named_by_later_revisions_and_can_be_revoked_by_itself() {
    let fleet = Fleet::with(Sandbox::new(), "--replica-timeout 3s");
    let token = fleet.invite("web --replicas");
    let [mut cut_off, _kept] = [(); 2].map(|()| fleet.replica(&token, &public_echo()));
    cut_off.signal(Signal::STOP);
    // The first rollout finds that it is silent.
    fleet.json("apply hqc --cut-off");
    fleet.plane.wait_for("dropped web/");
    assert_says(
        &fleet.run("apply cnsa2").stderr,
        &format!("until its certificate expires: {}", cut_off.listed_name()),
    );
    assert_says(&unconfirmed(&fleet), &format!("valid certificates: {}", cut_off.listed_name()));
    assert_eq!(fleet.json(&format!("remove {}", cut_off.listed_name()))["unseen"], json!([]));
    cut_off.signal(Signal::CONT);
    assert_eq!(cut_off.wait_for_exit(), 1);
}

#[test]
fn a_leaked_token_revokes_its_replicas_even_if_a_restore_forgot_them() {
    let mut fleet = Fleet::new();
    let token = fleet.invite("web --replicas");
    fleet.json("backup backup.db");
    let mut replica = fleet.replica(&token, &public_echo());
    replica.signal(Signal::STOP);
    fleet.kill_plane();
    fleet.restore_backup();
    fleet.start_plane();
    assert_says(
        &fleet.fails(&format!("remove --join-token {}", &token[..200])),
        "give a whole join token",
    );
    fleet.json(&format!("remove --join-token {token}"));
    replica.signal(Signal::CONT);
    assert_eq!(replica.wait_for_exit(), 1);
}

#[test]
fn a_replica_that_is_stopping_still_closes_a_revoked_clients_connection() {
    let fleet = Fleet::new();
    let serve =
        format!("serve --listen 0 --to {} --allow app --shutdown-timeout 10m", backend::echo());
    let mut web = fleet.replica(&fleet.invite("web --replicas"), &serve);
    let app = fleet.connect("app", &web, "web");
    let mut open = tcp(app.address());
    ping(&mut open).unwrap();
    app.signal(Signal::STOP);
    web.signal(Signal::TERM);
    web.wait_for("stopping");
    fleet.json("remove app");
    web.outcome("revoked");
    assert_eq!(web.wait_for_exit(), 0);
    fleet.plane.wait_for("has left");
}
