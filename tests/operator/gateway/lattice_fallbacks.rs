//! The policies for a break of lattices.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use serde_json::json;

use crate::support::client::{Client, ping, read_until_reset, tcp};
use crate::support::{Sandbox, backend, eventually, logged};

#[test]
fn each_fallback_works_with_no_certificate_given_and_refuses_ml_kem() {
    for (policy, signature) in [("hqc", "ML-DSA-65"), ("lattice-free", "SLH-DSA-SHA2-128f")] {
        let sandbox = Sandbox::new();
        let server = sandbox.serve_echo(&format!("--policy {policy}"));
        let client = sandbox.connect(&format!("--policy {policy} --to {}", server.address()));
        for (index, resumed) in [false, true].into_iter().enumerate() {
            ping(&mut tcp(client.address())).unwrap();
            let line = json!({"group": "X25519HQC3", "signature": signature, "resumed": resumed});
            logged(&server.access(index), line);
        }
        assert!(Client::modern(&sandbox).connect(server.address()).is_err());
        server.outcome("refused_policy");
    }
}

#[test]
fn lattice_free_takes_no_lattice_anywhere_in_a_chain() {
    let sandbox = Sandbox::new();
    sandbox.ok("ca init --dir ca");
    sandbox.issue("mixed", "--algorithm SLH-DSA-SHA2-128f");
    sandbox.ok("ca roll --dir ca --algorithm SLH-DSA-SHA2-128f");
    sandbox.issue("server", "");
    sandbox.issue("client", "");
    let server = sandbox.serve_echo("--policy lattice-free --cert server.crt --key server.key --client-ca ca/root.crt --crl ca/crl.pem");
    // A first share for ML-KEM makes the server sign after a retry.
    sandbox.write("both.toml", "extends = 'hqc'\nkey_exchange = ['X25519MLKEM768', 'X25519HQC3']");
    let connect = |name: &str| {
        let flags = format!(
            "--policy both.toml --ca ca/root.crt --server-name server.test --cert {name}.crt --key {name}.key"
        );
        sandbox.connect(&format!("--to {} {flags}", server.address()))
    };
    let (sound, mixed) = (connect("client"), connect("mixed"));
    ping(&mut tcp(sound.address())).unwrap();
    let line = server.access(0);
    logged(&line, json!({"retried": true, "identity": "client.test"}));
    assert_eq!(line["client_signature"], "SLH-DSA-SHA2-128f");
    assert_eq!(sound.access(0)["client_signature"], "SLH-DSA-SHA2-128f");
    assert!(read_until_reset(tcp(mixed.address())).is_empty());
    server.assert_outcome("refused_certificate", "ML-DSA-65");
}

#[test]
fn a_pair_moves_to_hqc_and_back_in_two_steps_with_no_failed_connection() {
    let sandbox = Sandbox::new();
    let policy = |groups: &str| format!("extends = 'post-quantum'\nkey_exchange = [{groups}]");
    let (old, new) = ("'X25519MLKEM768'", "'X25519HQC3'");
    sandbox.write("p.toml", policy(old));
    let server = sandbox.serve_echo("--policy p.toml");
    let client = sandbox.connect(&format!("--policy p.toml --to {}", server.address()));
    let (visits, done) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            while !done.load(Relaxed) && visits.fetch_add(1, Relaxed) < 20_000 {
                ping(&mut tcp(client.address())).unwrap();
            }
        });
        let steps =
            [format!("{new}, {old}"), new.to_owned(), format!("{old}, {new}"), old.to_owned()];
        for (step, groups) in steps.iter().enumerate() {
            sandbox.write("p.toml", policy(groups));
            server.wait_for_nth(step, "reloaded");
            client.wait_for_nth(step, "reloaded");
            let goal = visits.load(Relaxed) + 5;
            eventually("the load goes on", || visits.load(Relaxed) > goal);
        }
        done.store(true, Relaxed);
    });
    assert!(server.metric("qshield_handshakes_total", "X25519HQC3") >= 10);
}

#[test]
fn a_slow_signature_holds_up_no_other_connection() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("slow", "--algorithm SLH-DSA-SHAKE-192s");
    let echo = backend::echo();
    sandbox.write(
        "q.toml",
        format!(
            "workers = 1\nadmin = 0\n[[serve]]\nlisten = 0\nto = '{echo}'\n\
             [[serve]]\nlisten = 0\nto = '{echo}'\ncert = 'slow.crt'\nkey = 'slow.key'\nhandshake_timeout = '1m'"
        ),
    );
    let gateway = sandbox.start("run q.toml");
    gateway.wait_for("use SLH-DSA-SHAKE-192f for a leaf");
    let mut other = Client::modern(&sandbox).open(gateway.address()).unwrap();
    let client = sandbox.connect(&format!(
        "--to {} --ca ca/root.crt --server-name slow.test --handshake-timeout 1m",
        gateway.listener(1)
    ));

    let _waiting = tcp(client.address());
    gateway.wait_for_metric("qshield_connections_live", "", 2);
    // Were the one worker signing, these would have to wait until the other handshake was over.
    (0..500).for_each(|_| ping(&mut other).unwrap());
    assert_eq!(client.metric("qshield_handshakes_total", ""), 0);
    client.wait_for_metric("qshield_handshakes_total", "SLH-DSA-SHAKE-192s", 1);
}
