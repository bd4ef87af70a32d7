//! Who is admitted, at either end, and how long a ticket vouches for them.

use std::time::{Duration, SystemTime};

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65};
use qshield_pki::Usage;
use rustix::process::Signal;

use crate::support::backend::Manual;
use crate::support::client::{Abilities, Client, ping, read_until_reset, tcp};
use crate::support::pki::Ca;
use crate::support::relay::Counter;
use crate::support::{Sandbox, assert_reason, eventually};

#[test]
fn only_allowed_clients_of_the_ca_reach_the_service() {
    let sandbox = Sandbox::new();
    let (ca, other) =
        (Ca::new(&sandbox, "ca.crt", &ML_DSA_65), Ca::new(&sandbox, "other.crt", &ML_DSA_65));
    ca.client("dns.pem", "api.test");
    ca.client("uri.pem", "spiffe://test/jobs/1");
    ca.client("stranger.pem", "web.test");
    ca.server("server.pem", "api.test");
    ca.issue("expired.pem", "api.test", Usage::Client, SystemTime::now() - Duration::from_secs(60));
    other.client("foreign.pem", "api.test");
    let service = Manual::new();
    let gateway = sandbox.serve(&format!(
        "--client-ca ca.crt --allow api.test --allow spiffe://test/jobs/* --to {}",
        service.address
    ));

    assert!(Client::modern(&sandbox).open(gateway.address()).is_err());
    assert_eq!(gateway.access(0)["outcome"], "refused_certificate");
    for (index, (file, outcome, reason)) in (1..).zip([
        ("stranger.pem", "refused_name", "(web.test) aren't on the allow list"),
        ("foreign.pem", "refused_certificate", "no trusted CA issued"),
        ("expired.pem", "refused_certificate", "expired"),
        ("server.pem", "refused_certificate", "doesn't include client authentication"),
    ]) {
        assert!(Client::with_identity(&sandbox, file).open(gateway.address()).is_err());
        assert_reason(&gateway.access(index), outcome, reason);
    }
    assert!(!service.was_dialled());

    for (index, (file, identity)) in
        (5..).zip([("dns.pem", "api.test"), ("uri.pem", "spiffe://test/jobs/1")])
    {
        let stream = Client::with_identity(&sandbox, file).connect(gateway.address()).unwrap();
        drop((service.accept(), stream));
        assert_eq!(gateway.access(index)["identity"], identity);
    }
}

#[test]
fn connect_refuses_a_server_that_it_cant_trust() {
    let sandbox = Sandbox::new();
    Ca::new(&sandbox, "other.crt", &ML_DSA_65);
    sandbox.write("ecdsa.toml", "extends = 'hybrid'\nsignatures = 'ECDSA-P256'");
    sandbox.write("classical.toml", "extends = 'hybrid'\nkey_exchange = 'X25519'");
    for (serve, connect, outcome, reason) in [
        ("", "--ca other.crt", "refused_certificate", "no trusted CA issued"),
        ("", "--home elsewhere", "refused_certificate", "no trusted CA issued"),
        ("", "--server-name db.test", "refused_certificate", "isn't for db.test"),
        ("--policy ecdsa.toml", "--policy post-quantum", "peer_refused", "HandshakeFailure"),
        ("--policy classical.toml", "", "peer_refused", "policy hybrid offers X25519MLKEM768"),
    ] {
        let server = sandbox.serve(serve);
        let client = sandbox.connect(&format!("--to {} {connect}", server.address()));
        assert!(read_until_reset(tcp(client.address())).is_empty());
        assert_reason(&client.access(0), outcome, reason);
    }
}

#[test]
fn connect_remembers_the_servers_group_even_without_resumption() {
    let sandbox = Sandbox::new();
    sandbox.write("p384.toml", "extends = 'hybrid'\nkey_exchange = 'SecP384r1MLKEM1024'");
    let server = sandbox.serve_echo("--policy p384.toml");
    for (flags, resumes) in [("", true), ("--no-resumption", false)] {
        let client = sandbox.connect(&format!("--to {} {flags}", server.address()));
        for index in 0..3 {
            ping(&mut tcp(client.address())).unwrap();
            let line = client.access(index);
            assert_eq!(line["retried"], index == 0);
            assert_eq!(line["resumed"], index > 0 && resumes);
        }
    }
    assert_eq!(server.metric("qshield_hello_retries_total", ""), 2);
}

#[test]
fn a_ticket_keeps_the_identity_across_a_reload_and_dies_with_its_ca() {
    let sandbox = Sandbox::new();
    Ca::new(&sandbox, "ca.crt", &ML_DSA_65).client("client.pem", "api.test");
    Ca::new(&sandbox, "servers.crt", &ML_DSA_65).server("server.pem", "localhost");
    let gateway = sandbox.serve_echo("--cert server.pem --client-ca ca.crt");
    let abilities =
        Abilities { ca: "servers.crt", identity: Some("client.pem"), ..Abilities::default() };
    let client = Client::new(&sandbox, abilities);
    assert_eq!([(); 3].map(|()| client.visit(gateway.address()).unwrap()), [false, true, true]);
    assert_eq!(gateway.access(2)["identity"], "api.test");

    gateway.signal(Signal::HUP);
    gateway.wait_for("reloaded");
    assert!(client.visit(gateway.address()).unwrap());

    Ca::new(&sandbox, "ca.crt", &ML_DSA_65);
    gateway.wait_for_nth(1, "reloaded");
    assert!(client.visit(gateway.address()).is_err());
}

#[test]
fn a_pair_resumes_in_few_bytes_and_across_reloads_of_both_ends() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("db", "");
    let own = "--cert db.crt --key db.key";
    let server = sandbox.serve_echo(&format!("{own} --client-ca ca/root.crt"));
    let counter = Counter::before(server.address());
    let client = sandbox
        .connect(&format!("{own} --ca ca/root.crt --server-name db.test --to {}", counter.address));
    let visit = |index| {
        counter.take();
        ping(&mut tcp(client.address())).unwrap();
        (client.access(index)["resumed"] == true, counter.take().iter().sum::<f64>() < 5000.0)
    };
    assert_eq!([0, 1].map(visit), [(false, false), (true, true)]);
    for end in [&server, &client] {
        end.signal(Signal::HUP);
        end.wait_for("reloaded");
    }
    assert_eq!(visit(2), (true, true));
}

#[test]
fn no_resumption_means_no_ticket() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("--no-resumption");
    let stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
    assert_eq!(stream.conn.tls13_tickets_received(), 0);
}

#[test]
fn resumption_ends_when_either_certificate_expires() {
    for usage in [Usage::Client, Usage::Server] {
        let sandbox = Sandbox::new();
        let ca = Ca::new(&sandbox, "ca.crt", &ECDSA_P256);
        ca.server("server.pem", "127.0.0.1");
        ca.client("client.pem", "127.0.0.1");
        let expiry = SystemTime::now() + Duration::from_secs(4);
        ca.issue(&format!("{usage}.pem"), "127.0.0.1", usage, expiry);
        let server = sandbox.serve_echo("--cert server.pem --client-ca ca.crt");
        let client =
            sandbox.connect(&format!("--cert client.pem --ca ca.crt --to {}", server.address()));

        // Each connection brings a fresh ticket, so only the certificate can end the run.
        eventually("it expires", || ping(&mut tcp(client.address())).is_err());
        assert!(server.metric("qshield_resumptions_total", "") > 0);
        server.wait_for("expired");
    }
}

#[test]
fn a_client_that_hoards_tickets_cant_outlast_its_certificate() {
    let sandbox = Sandbox::new();
    let expiry = SystemTime::now() + Duration::from_secs(4);
    Ca::new(&sandbox, "ca.crt", &ECDSA_P256).issue("client.pem", "api.test", Usage::Client, expiry);
    let gateway = sandbox.serve_echo("--client-ca ca.crt");
    let client = Client::with_identity(&sandbox, "client.pem");
    eventually("it expires", || client.visit(gateway.address()).is_err());
    assert!(gateway.metric("qshield_resumptions_total", "") > 0);
    gateway.outcome("refused_certificate");
}
