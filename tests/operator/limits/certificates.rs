//! What a certificate and a chain may hold.

use std::time::{Duration, SystemTime};

use qshield_crypto::algorithm::{Algorithm, ED25519, ML_DSA_44};
use qshield_pki::{Authority, Usage};

use super::numbered;
use crate::support::Sandbox;
use crate::support::client::Client;

#[test]
fn a_certificate_takes_100_names_and_64_roles_of_64_letters() {
    let sandbox = Sandbox::with_ca();
    let issue = |names, roles, tenant| {
        let (names, roles) = (numbered(names, "--name a#.test "), numbered(roles, "--role r# "));
        format!(
            "ca issue --dir ca --usage both --out a {names} {roles} --tenant {}",
            "t".repeat(tenant)
        )
    };
    sandbox.fails(&issue(101, 64, 64), 1, "at most 100 names and 64 roles");
    sandbox.fails(&issue(100, 65, 64), 1, "at most 100 names and 64 roles");
    sandbox.fails(&issue(100, 64, 65), 2, "up to 64 letters");
    sandbox.fails(&(issue(1, 0, 1) + " --role " + &"r".repeat(65)), 2, "up to 64 letters");
    for lifetime in [" --valid 999ms", " --valid 100y1s"] {
        sandbox.fails(&(issue(1, 0, 1) + lifetime), 2, "from 1s to 100y");
    }
    sandbox.ok(&issue(100, 64, 64));
}

/// Writes `root.crt`, and each `N.pem` up to `most`: a client's key and leaf, under N intermediates.
fn write_chains(sandbox: &Sandbox, algorithm: &'static Algorithm, most: u8) {
    let (now, hour) = (SystemTime::now(), Duration::from_hours(1));
    let mut issuer = Authority::new(None, algorithm, "root", 40, now - hour..now + hour).unwrap();
    sandbox.write("root.crt", issuer.credential().chain_pem().unwrap());
    let mut intermediates = String::new();
    for count in 1..=most {
        let name = format!("ca{count}");
        issuer =
            Authority::new(Some(&issuer), algorithm, &name, 40, now - hour..now + hour).unwrap();
        intermediates += &issuer.credential().chain_pem().unwrap();
        let leaf = issuer.issue(&["a".parse().unwrap()], Usage::Client, now - hour..now + hour);
        let pem = leaf.unwrap().to_pem().unwrap();
        sandbox.write(&format!("{count}.pem"), [pem.as_str(), &intermediates].concat());
    }
}

#[test]
fn a_chain_has_up_to_six_intermediates() {
    let sandbox = Sandbox::new();
    write_chains(&sandbox, &ML_DSA_44, 7);
    let cause = "over 6 intermediate certificates";
    let gateway = sandbox.serve_echo("--client-ca root.crt");
    Client::with_identity(&sandbox, "6.pem").visit(gateway.address()).unwrap();
    Client::with_identity(&sandbox, "7.pem").visit(gateway.address()).unwrap_err();
    gateway.assert_outcome("refused_certificate", cause);

    sandbox.ok("cert verify 6.pem --ca root.crt");
    let verdict = sandbox.run("cert verify 7.pem --ca root.crt");
    assert!(verdict.code == 1 && verdict.stdout.contains(cause), "{verdict:?}");
}

#[test]
fn a_chain_that_qshield_presents_has_63_kib() {
    let (sandbox, now, hour) = (Sandbox::new(), SystemTime::now(), Duration::from_hours(1));
    let root = Authority::root(&ED25519, "root", now - hour..now + hour).unwrap();
    let issue = |names: usize| {
        let names = Vec::from_iter((0..names).map(|n| format!("a{n:05}.test").parse().unwrap()));
        let issued = root.issue(&names, Usage::Server, now - hour..now + hour).unwrap();
        sandbox.write("a.pem", issued.to_pem().unwrap().as_str());
        issued.leaf().der().len()
    };
    // A name takes 13 bytes, and TLS adds 5 to a certificate.
    let most = 100 + ((63 << 10) - 5 - issue(100)) / 13;
    issue(most - 1);
    sandbox.serve("--cert a.pem");
    issue(most + 2);
    sandbox.fails("serve --listen 0 --cert a.pem", 1, "TLS carries at most 64512");
}

#[test]
fn a_peer_sends_up_to_32_certificates() {
    let sandbox = Sandbox::new();
    write_chains(&sandbox, &ED25519, 32);
    let gateway = sandbox.serve_echo("--client-ca root.crt");
    for (file, cause) in [("31.pem", "over 6 intermediate"), ("32.pem", "over 32 certificates")] {
        Client::with_identity(&sandbox, file).visit(gateway.address()).unwrap_err();
        gateway.wait_for(cause);
    }
}
