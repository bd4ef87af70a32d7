//! New settings under live traffic.

use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use std::time::{Duration, SystemTime};

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65};
use qshield_pki::Usage;
use rustix::process::Signal;

use crate::support::client::{Abilities, Client, finish, ping, read_until_reset, tcp};
use crate::support::pki::Ca;
use crate::support::{Sandbox, backend, eventually};

fn policy(extends: &str, drain: &str) -> String {
    format!("extends = '{extends}'\ndrain = '{drain}'\n")
}

#[test]
fn moving_to_hybrid_under_load_closes_only_the_classical_connections() {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", policy("compatible", "1h"));
    let gateway = sandbox.serve_echo("--policy p.toml");
    let address = gateway.address();
    let (modern, classical) = (Client::modern(&sandbox), Client::classical(&sandbox));
    let open = |client: &Client| (0..50).map(|_| client.open(address).unwrap()).collect::<Vec<_>>();
    let (mut kept, doomed) = (open(&modern), open(&classical));

    let (visits, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    let more_visits = || {
        let goal = visits.load(Relaxed) + 30;
        eventually("the load goes on", || visits.load(Relaxed) > goal);
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                while !done.load(Relaxed) && visits.fetch_add(1, Relaxed) < 20_000 {
                    modern.visit(address).unwrap();
                }
            });
        }
        more_visits();
        sandbox.write("p.toml", policy("hybrid", "300ms"));
        doomed.into_iter().for_each(|stream| assert!(read_until_reset(stream).is_empty()));
        more_visits();
        done.store(true, Relaxed);
    });

    kept.iter_mut().for_each(|stream| ping(stream).unwrap());
    assert!(classical.connect(address).is_err());
    gateway.wait_for_metric("qshield_connections_total", "drained", 50);
    assert_eq!(gateway.outcome("drained")["reason"], "policy p.toml forbids X25519");
}

#[test]
fn a_connection_lives_through_its_drain_and_a_rollback_saves_it() {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", policy("hybrid", "1h"));
    let gateway = sandbox.serve_echo("--policy p.toml");
    let ecdsa = Client::new(&sandbox, Abilities { knows_ml_dsa: false, ..Abilities::default() });
    let mut stream = ecdsa.open(gateway.address()).unwrap();

    for (extends, drain, draining) in
        [("post-quantum", "1h", 1), ("hybrid", "0s", 0), ("post-quantum", "1h", 1)]
    {
        sandbox.write("p.toml", policy(extends, drain));
        gateway.wait_for_metric("qshield_connections_draining", "", draining);
        ping(&mut stream).unwrap();
    }
    sandbox.write("p.toml", policy("post-quantum", "0s"));
    read_until_reset(stream);
}

#[test]
fn a_handshake_begun_under_the_old_policy_is_judged_by_the_new() {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", policy("compatible", "0s"));
    let gateway = sandbox.serve(&format!("--policy p.toml --to {}", backend::greeter("secret")));
    let socket = tcp(gateway.address());
    gateway.wait_for_metric("qshield_connections_live", "", 1);
    sandbox.write("p.toml", policy("hybrid", "1h"));
    gateway.wait_for("reloaded");

    let stream = Client::classical(&sandbox).handshake(socket, "localhost");
    assert!(stream.and_then(|mut stream| finish(&mut stream)).is_err());
    assert!(gateway.outcome("drained")["upstream"].is_null());
}

#[test]
fn a_narrower_trust_or_allow_list_closes_only_those_it_excludes() {
    let sandbox = Sandbox::new();
    let (first, second) =
        (Ca::new(&sandbox, "1.crt", &ML_DSA_65), Ca::new(&sandbox, "2.crt", &ECDSA_P256));
    first.client("a.pem", "a.test");
    first.client("b.pem", "b.test");
    second.client("c.pem", "a.test");
    sandbox.write("p.toml", policy("hybrid", "0s"));
    let echo = backend::echo();
    let configure = |rules: &str| {
        sandbox.write(
            "q.toml",
            format!("[[serve]]\nlisten = 0\nto = '{echo}'\npolicy = 'p.toml'\n{rules}"),
        )
    };
    configure("");
    let gateway = sandbox.start("run q.toml");

    let anonymous = Client::modern(&sandbox).open(gateway.address()).unwrap();
    configure("client_ca = ['1.crt', '2.crt']");
    read_until_reset(anonymous);
    let [mut a, mut b, c] = ["a.pem", "b.pem", "c.pem"]
        .map(|file| Client::with_identity(&sandbox, file).open(gateway.address()).unwrap());
    configure("client_ca = '1.crt'");
    read_until_reset(c);
    ping(&mut b).unwrap();
    configure("client_ca = '1.crt'\nallow = 'a.test'");
    read_until_reset(b);
    ping(&mut a).unwrap();
}

#[test]
fn connect_closes_a_connection_to_a_server_that_it_no_longer_trusts() {
    let sandbox = Sandbox::new();
    Ca::new(&sandbox, "ca.crt", &ML_DSA_65).server("server.pem", "127.0.0.1");
    sandbox.write("p.toml", policy("hybrid", "0s"));
    let server = sandbox.serve_echo("--cert server.pem");
    let client = sandbox.connect(&format!("--ca ca.crt --policy p.toml --to {}", server.address()));
    let mut stream = tcp(client.address());
    ping(&mut stream).unwrap();

    client.signal(Signal::HUP);
    client.wait_for("reloaded");
    ping(&mut stream).unwrap();
    Ca::new(&sandbox, "ca.crt", &ML_DSA_65);
    read_until_reset(stream);
    assert_eq!(client.access(0)["outcome"], "drained");
}

#[test]
fn a_reload_that_fails_anywhere_changes_nothing() {
    let sandbox = Sandbox::new();
    let (old, new, taken) = (backend::greeter("old"), backend::greeter("new"), backend::echo());
    sandbox.write("q.toml", format!("admin = 0\n[[serve]]\nlisten = 0\nto = '{old}'\n"));
    let gateway = sandbox.start("run q.toml");
    let greeting =
        || finish(&mut Client::modern(&sandbox).connect(gateway.address()).unwrap()).unwrap();

    let changed = format!("admin = 0\n[[serve]]\nlisten = 0\nto = '{new}'\n");
    for (flaw, complaint) in [
        ("polcy = 'hybrid'".to_owned(), "q.toml:5: unknown key"),
        (format!("[[serve]]\nlisten = '{taken}'"), "can't listen on"),
        ("[[serve]]\nlisten = 0\ncert = 'late.pem'".to_owned(), "late.pem: can't read it"),
    ] {
        sandbox.write("q.toml", format!("{changed}{flaw}"));
        assert!(gateway.wait_for(complaint).contains("the last good settings stay"));
        assert_eq!(
            (greeting().as_str(), gateway.metric("qshield_settings_current", "")),
            ("old", 0)
        );
    }
    Ca::new(&sandbox, "ca.crt", &ECDSA_P256).server("late.pem", "localhost");
    gateway.wait_for("reloaded");
    assert_eq!((greeting().as_str(), gateway.metric("qshield_settings_current", "")), ("new", 1));
}

#[test]
fn repeated_symlink_swaps_are_followed_and_close_nothing() {
    let sandbox = Sandbox::new();
    let ca = Ca::new(&sandbox, "ca.crt", &ML_DSA_65);
    sandbox.write("p.toml", policy("hybrid", "0s"));
    // This is how Kubernetes updates a mounted secret.
    let publish = |version: usize| {
        let issued = ca.server(&format!("..{version}/tls.pem"), "localhost");
        symlink(format!("..{version}"), sandbox.path("..next")).unwrap();
        std::fs::rename(sandbox.path("..next"), sandbox.path("..data")).unwrap();
        issued
    };
    publish(0);
    symlink("..data/tls.pem", sandbox.path("tls.pem")).unwrap();
    let gateway = sandbox.serve_echo("--cert tls.pem --policy p.toml");
    let client = Client::trusting(&sandbox, "ca.crt");
    let mut first = client.open(gateway.address()).unwrap();

    for version in 1..=3 {
        let issued = publish(version);
        std::fs::remove_dir_all(sandbox.path(&format!("..{}", version - 1))).unwrap();
        gateway.wait_for_nth(version - 1, "reloaded");
        let stream = client.open(gateway.address()).unwrap();
        assert_eq!(&stream.conn.peer_certificates().unwrap()[0], issued.leaf().der());
        ping(&mut first).unwrap();
    }
}

#[test]
fn a_removed_listener_stops_and_drains_while_the_other_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", policy("hybrid", "0s"));
    let listener =
        format!("[[serve]]\nlisten = 0\npolicy = 'p.toml'\nto = '{}'\n", backend::echo());
    sandbox.write("q.toml", listener.repeat(2));
    let gateway = sandbox.start("run q.toml");
    let [mut kept, removed] =
        [0, 1].map(|index| Client::modern(&sandbox).open(gateway.listener(index)).unwrap());

    sandbox.write("q.toml", listener);
    read_until_reset(removed);
    ping(&mut kept).unwrap();
    assert!(std::net::TcpStream::connect(gateway.listener(1)).is_err());
}

#[test]
fn sigterm_lets_connections_finish_and_a_second_one_doesnt() {
    let sandbox = Sandbox::new();
    for is_patient in [true, false] {
        let mut gateway = sandbox.serve_echo("--shutdown-timeout 1h");
        let mut stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
        assert!(gateway.admin("/healthz").starts_with("HTTP/1.1 200"));
        gateway.signal(Signal::TERM);
        gateway.wait_for_metric("qshield_connections_draining", "", 1);
        assert!(gateway.admin("/healthz").starts_with("HTTP/1.1 503"));
        ping(&mut stream).unwrap();

        if is_patient {
            finish(&mut stream).unwrap();
        } else {
            gateway.signal(Signal::TERM);
            read_until_reset(stream);
        }
        assert_eq!(gateway.wait_for_exit(), 0);
        assert_eq!(gateway.access(0)["outcome"], if is_patient { "ok" } else { "drained" });
    }
}

#[test]
fn an_upstream_that_moves_behind_a_stricter_route_takes_its_rules_along() {
    let sandbox = Sandbox::new();
    Ca::new(&sandbox, "ca.crt", &ECDSA_P256);
    sandbox.write("p.toml", policy("hybrid", "0s"));
    let (guarded, other) = (backend::echo(), backend::echo());
    let listener = |to| format!("[[serve]]\nlisten = 0\npolicy = 'p.toml'\nto = '{to}'\n");
    sandbox.write("q.toml", listener(guarded));
    let gateway = sandbox.start("run q.toml");
    let mut anonymous = Client::modern(&sandbox).open(gateway.address()).unwrap();

    sandbox.write("q.toml", listener(other));
    gateway.wait_for("reloaded");
    ping(&mut anonymous).unwrap();
    let route =
        format!("[[serve.route]]\nsni = 'app.test'\nto = '{guarded}'\nclient_ca = 'ca.crt'");
    sandbox.write("q.toml", listener(other) + &route);
    read_until_reset(anonymous);
}

#[test]
fn a_chain_that_expires_in_use_is_warned_of_and_holds_up_no_reload() {
    let sandbox = Sandbox::new();
    let ca = Ca::new(&sandbox, "ca.crt", &ECDSA_P256);
    let soon = SystemTime::now() + Duration::from_secs(4);
    ca.issue("short.pem", "localhost", Usage::Server, soon);
    let long = ca.server("long.pem", "localhost");
    sandbox.write("p.toml", policy("compatible", "0s"));
    let gateway = sandbox.serve_echo("--cert short.pem --cert long.pem --policy p.toml");
    assert!(gateway.wait_for("short.pem: CN=localhost: the certificate expired").contains("WARN"));

    let classical = [rustls::crypto::aws_lc_rs::kx_group::X25519];
    let client = Client::new(
        &sandbox,
        Abilities { ca: "ca.crt", groups: &classical, ..Abilities::default() },
    );
    let stream = client.open(gateway.address()).unwrap();
    assert_eq!(&stream.conn.peer_certificates().unwrap()[0], long.leaf().der());
    sandbox.write("p.toml", policy("hybrid", "0s"));
    read_until_reset(stream);

    ca.issue("long.pem", "localhost", Usage::Server, soon);
    assert!(gateway.wait_for("reload refused").contains("long.pem"));
}
