//! CRLs from `openssl ca` that each speak for only some of a CA's certificates.

use crate::peers::Process;
use crate::peers::certificates::{CA_EXTENSIONS, FOR_LOCALHOST};
use crate::peers::openssl::{self, PROBE, TRUST_LOCAL_CA, Visit};
use crate::pki::openssl_chains::{OPENSSL_CA, issue, sandbox_for_openssl_ca};
use crate::support::Sandbox;
use crate::support::ca::fails;
use crate::support::expect::refused;

/// `NAME.crt`, which names the CRL `point`, if any.
fn issue_in(sandbox: &Sandbox, name: &str, point: Option<&str>) {
    let point =
        point.map(|point| format!("-addext crlDistributionPoints=URI:http://ca.test/{point}"));
    issue(sandbox, name, "root", &format!("{FOR_LOCALHOST} {}", point.unwrap_or_default()));
}

/// `NAME.crl`, which lists only `revoked`.
fn publish(sandbox: &Sandbox, name: &str, extension: &str, revoked: &[&str]) {
    sandbox.write("ca.cnf", format!("{OPENSSL_CA}[extensions]\n{extension}\n"));
    sandbox.write("index.txt", "");
    for revocation in revoked {
        openssl::run(sandbox, &format!("ca -config ca.cnf -revoke {revocation}"));
    }
    openssl::run(sandbox, "ca -config ca.cnf -gencrl -crlexts extensions -out made.crl");
    sandbox.write(&format!("{name}.crl"), sandbox.read("made.crl"));
}

fn scope(criticality: &str, fields: &str) -> String {
    format!("issuingDistributionPoint = {criticality}@scope\n[scope]\n{fields}")
}

fn partition(criticality: &str, point: &str) -> String {
    scope(criticality, &format!("fullname = URI:http://ca.test/{point}\nonlyuser = TRUE"))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn each_partition_speaks_for_its_own_certificates_and_replaces_no_other() {
    for criticality in ["", "critical, "] {
        let sandbox = sandbox_for_openssl_ca(OPENSSL_CA);
        let clients =
            [("stolen", Some("1")), ("kept", Some("2")), ("third", Some("3")), ("bare", None)];
        clients.iter().for_each(|(name, point)| issue_in(&sandbox, name, *point));
        publish(&sandbox, "old", &partition(criticality, "1"), &[]);
        publish(&sandbox, "1", &partition(criticality, "1"), &["stolen.crt"]);
        publish(&sandbox, "2", &partition(criticality, "2"), &[]);

        // The second has the first's home, and an older copy of one partition.
        for first in ["1.crl", "old.crl"] {
            let serve =
                sandbox.serve_echo(&format!("--client-ca root.crt --crl {first} --crl 2.crl"));
            let visit = |name: &str| {
                Visit::to(
                    &sandbox,
                    &serve,
                    &format!("{TRUST_LOCAL_CA} -cert {name}.crt -key {name}.key"),
                )
            };
            visit("stolen").assert_refused("certificate revoked");
            refused(&serve.access(0), "revoked", "was revoked");
            for (index, name) in [(1, "third"), (2, "bare")] {
                visit(name).0.assert_never_says(PROBE);
                refused(&serve.access(index), "refused_certificate", "none covers the certificate");
            }
            visit("kept").assert_served();
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn cert_verify_and_openssl_agree_on_what_a_crl_covers() {
    let sandbox = sandbox_for_openssl_ca(OPENSSL_CA);
    issue_in(&sandbox, "leaf", Some("1"));
    issue(&sandbox, "ca", "root", CA_EXTENSIONS);
    for (extension, covered) in [
        (partition("critical, ", "1"), ["leaf"].as_slice()),
        (partition("critical, ", "2"), &[]),
        (scope("critical, ", "onlyuser = TRUE"), &["leaf"]),
        (scope("", "onlyCA = TRUE"), &["ca"]),
        ("authorityKeyIdentifier = keyid".to_owned(), &["leaf", "ca"]),
    ] {
        publish(&sandbox, "root", &extension, &[]);
        for name in ["leaf", "ca"] {
            let ours = sandbox.run(&format!("cert verify {name}.crt --ca root.crt --crl root.crl"));
            let theirs = format!("verify -crl_check -CRLfile root.crl -CAfile root.crt {name}.crt");
            let theirs = Process::run(openssl::command(&sandbox, &theirs));
            let expected = covered.contains(&name);
            assert_eq!(
                (ours.code == 0, theirs.succeeded),
                (expected, expected),
                "{name}: {extension}"
            );
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_crl_whose_silence_proves_nothing_is_refused_even_if_not_marked_critical() {
    let sandbox = sandbox_for_openssl_ca(OPENSSL_CA);
    issue_in(&sandbox, "leaf", None);
    for (extension, why) in [
        ("2.5.29.27 = ASN1:INTEGER:1".to_owned(), "not a delta"),
        (scope("", "indirectCRL = TRUE"), "an indirect CRL"),
        (scope("", "onlysomereasons = superseded"), "only some reasons"),
        ("2.5.29.28 = ASN1:INTEGER:1".to_owned(), "distribution point is damaged"),
    ] {
        publish(&sandbox, "root", &extension, &[]);
        fails(&sandbox, "cert verify leaf.crt --ca root.crt --crl root.crl", &["root.crl: ", why]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_later_crl_can_lift_a_hold_but_not_a_revocation() {
    let sandbox = sandbox_for_openssl_ca(OPENSSL_CA);
    ["held", "stolen"].iter().for_each(|name| issue_in(&sandbox, name, Some("1")));
    let listed = ["held.crt -crl_reason certificateHold", "stolen.crt"];
    publish(&sandbox, "root", &partition("", "1"), &listed);
    let serve = sandbox.serve_echo("--client-ca root.crt --crl root.crl");
    let visit = |name: &str| {
        Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} -cert {name}.crt -key {name}.key"))
    };
    visit("held").assert_refused("certificate revoked");
    publish(&sandbox, "root", &partition("", "1"), &[]);
    serve.wait_for("reloaded");
    visit("held").assert_served();
    visit("stolen").assert_refused("certificate revoked");
}
