//! Which chain and group a client gets, and chains that can't be served.

use std::io::{Read, Write};
use std::time::{Duration, SystemTime};

use qshield_crypto::algorithm::{ECDSA_P256, ML_DSA_65};
use qshield_pki::Usage;
use rustls::crypto::aws_lc_rs::kx_group;
use rustls::version::TLS12;

use crate::support::client::{Abilities, Client, finish, tcp};
use crate::support::pki::Ca;
use crate::support::{Sandbox, backend};

#[test]
fn with_no_flags_it_serves_a_page_about_the_visitor() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve("");
    gateway.wait_for(&format!("curl --cacert {}", sandbox.path("home/local-ca/ca.crt").display()));
    let mut stream = Client::modern(&sandbox).connect(gateway.address()).unwrap();
    stream.write_all(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n").unwrap();
    let page = finish(&mut stream).unwrap();
    assert!(
        page.contains("X25519MLKEM768 (quantum-safe)") && page.contains("ML-DSA-65 (quantum-safe)"),
        "{page}"
    );
}

#[test]
fn each_client_gets_the_best_that_it_and_the_policy_share() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("--policy compatible");
    let default = Abilities::default;
    for (index, (abilities, expected)) in [
        (default(), "TLSv1.3 X25519MLKEM768 ML-DSA-65"),
        (Abilities { knows_ml_dsa: false, ..default() }, "TLSv1.3 X25519MLKEM768 ECDSA-P256"),
        (
            Abilities { groups: &[kx_group::X25519, kx_group::SECP384R1MLKEM1024], ..default() },
            "TLSv1.3 SecP384r1MLKEM1024 ML-DSA-65",
        ),
        (Abilities { groups: &[kx_group::SECP256R1], ..default() }, "TLSv1.3 secp256r1 ML-DSA-65"),
        // It lists TLS 1.3's suites and ML-DSA, and can use neither.
        (Abilities { versions: &[&TLS12], ..default() }, "TLSv1.2 X25519 ECDSA-P256"),
    ]
    .into_iter()
    .enumerate()
    {
        Client::new(&sandbox, abilities).visit(gateway.address()).unwrap();
        let line = gateway.access(index);
        assert_eq!(
            ["version", "group", "signature"].map(|field| line[field].as_str().unwrap()).join(" "),
            expected
        );
    }
}

#[test]
fn the_automatic_certificate_covers_each_name_and_suits_the_policy() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve(&format!(
        "--policy cnsa2 --name db.test --name 10.1.2.3 --to {}",
        backend::greeter("hi")
    ));
    let client =
        Client::new(&sandbox, Abilities { groups: &[kx_group::MLKEM1024], ..Abilities::default() });
    for name in ["localhost", "127.0.0.1", "::1", "db.test", "10.1.2.3"] {
        assert_eq!(
            finish(&mut client.handshake(tcp(gateway.address()), name).unwrap()).unwrap(),
            "hi"
        );
    }
    assert_eq!(gateway.access(0)["signature"], "ML-DSA-87");
    assert!(client.handshake(tcp(gateway.address()), "other.test").is_err());
}

#[test]
fn given_chains_are_chosen_by_name_and_different_roots_are_warned_of() {
    let sandbox = Sandbox::new();
    let (new, old) =
        (Ca::new(&sandbox, "new.crt", &ML_DSA_65), Ca::new(&sandbox, "old.crt", &ECDSA_P256));
    let chains = [
        new.server("a-new.pem", "a.test"),
        old.server("a-old.pem", "a.test"),
        old.server("b.pem", "*.b.test"),
    ];
    sandbox.write("both.crt", sandbox.read("new.crt") + &sandbox.read("old.crt"));
    let gateway = sandbox.serve("--cert a-new.pem --cert a-old.pem --cert b.pem");
    gateway.wait_for("a-new.pem and a-old.pem both serve a.test but have different roots");
    assert!(!gateway.log().contains("b.pem"));

    for (name, knows_ml_dsa, expected) in
        [("a.test", true, 0), ("a.test", false, 1), ("x.b.test", true, 2)]
    {
        let client = Client::new(
            &sandbox,
            Abilities { ca: "both.crt", knows_ml_dsa, ..Abilities::default() },
        );
        let stream = client.handshake(tcp(gateway.address()), name).unwrap();
        assert_eq!(&stream.conn.peer_certificates().unwrap()[0], chains[expected].leaf().der());
    }
}

#[test]
fn a_chain_that_cant_work_is_named_at_start() {
    let sandbox = Sandbox::new();
    let ca = Ca::new(&sandbox, "ca.crt", &ECDSA_P256);
    ca.server("good.pem", "localhost");
    ca.client("client.pem", "localhost");
    ca.issue(
        "expired.pem",
        "localhost",
        Usage::Server,
        SystemTime::now() - Duration::from_secs(60),
    );
    for (flags, expected) in [
        (
            "--cert good.pem --key client.pem",
            "client.pem: this ECDSA-P256 key doesn't match the certificate in good.pem",
        ),
        ("--cert expired.pem", "expired.pem: CN=localhost: the certificate expired at"),
        ("--cert client.pem", "client.pem: CN=localhost: the certificate's extended key usage"),
        ("--cert ca.crt", "ca.crt: no private key in it"),
        (
            "--cert good.pem --policy post-quantum",
            "good.pem: the chain uses ECDSA-P256, which policy post-quantum forbids",
        ),
        (
            "--client-ca ca.crt --policy post-quantum",
            "ca.crt: policy post-quantum forbids every CA in it",
        ),
        ("--client-ca expired.pem", "expired.pem: the certificate expired at"),
    ] {
        sandbox.fails(&format!("serve --listen 0 {flags}"), 1, expected);
    }
}

#[test]
fn a_forbidden_chain_beside_a_permitted_one_is_named_and_never_served() {
    let sandbox = Sandbox::new();
    Ca::new(&sandbox, "old.crt", &ECDSA_P256).server("old.pem", "localhost");
    Ca::new(&sandbox, "new.crt", &ML_DSA_65).server("new.pem", "localhost");
    let gateway = sandbox.serve("--cert old.pem --cert new.pem --policy post-quantum");
    gateway.wait_for("old.pem: the chain uses ECDSA-P256, which policy post-quantum forbids");
    let old = Client::new(
        &sandbox,
        Abilities { ca: "old.crt", knows_ml_dsa: false, ..Abilities::default() },
    );
    assert!(old.connect(gateway.address()).is_err());
    assert_eq!(
        gateway.outcome("refused_policy")["admitted_by"],
        serde_json::json!(["compatible", "hybrid"])
    );
}

#[test]
fn alpn_follows_the_servers_order() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve(&format!("--alpn h2,http/1.1 --to {}", backend::greeter("")));
    let client =
        Client::new(&sandbox, Abilities { alpn: &["http/1.1", "h2"], ..Abilities::default() });
    let mut stream = client.connect(gateway.address()).unwrap();
    assert_eq!(
        (stream.read(&mut [0]).unwrap(), stream.conn.alpn_protocol()),
        (0, Some(&b"h2"[..]))
    );
}

#[test]
fn a_tls_1_2_handshake_carries_the_mark_that_exposes_a_downgrade() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve("--policy compatible");
    let client = Client::new(&sandbox, Abilities { versions: &[&TLS12], ..Abilities::default() });
    let (mut socket, mut up_to_random) = (tcp(gateway.address()), [0; 43]);
    client.start("localhost").write_tls(&mut socket).unwrap();
    socket.read_exact(&mut up_to_random).unwrap();
    assert!(up_to_random.ends_with(b"DOWNGRD\x01"));
}
