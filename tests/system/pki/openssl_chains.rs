//! Chains and CRLs that OpenSSL made, judged by `cert verify` and by a gateway.

use serde_json::json;

use crate::peers::certificates::{
    self, CA_EXTENSIONS, Chain, FOR_LOCALHOST, ML_DSA_65, SLH_DSA, certify, concatenate,
};
use crate::peers::openssl::{self, PROBE, Server, TRUST_LOCAL_CA, Visit, answers_through};
use crate::support::ca::{fails, slh_dsa_sets, with_flipped_bit};
use crate::support::expect::refused;
use crate::support::{Sandbox, assert_says, backend, logged};

pub const OPENSSL_CA: &str = "
[ca]
default_ca = records
[records]
database = index.txt
crlnumber = crlnumber
certificate = root.crt
private_key = root.key
default_md = default
default_crl_days = 7
";

pub fn sandbox_for_openssl_ca(settings: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    certificates::key(&sandbox, "root", ML_DSA_65.recipe);
    let signs_crls =
        "-addext basicConstraints=critical,CA:TRUE -addext keyUsage=keyCertSign,cRLSign";
    openssl::run(
        &sandbox,
        &format!("req -x509 -key root.key -subj /CN=root {signs_crls} -out root.crt"),
    );
    sandbox.write("ca.cnf", settings);
    sandbox.write("index.txt", "");
    sandbox.write("crlnumber", "01\n");
    sandbox
}

/// Writes an ML-DSA `NAME.key` and its `NAME.crt`.
pub fn issue(sandbox: &Sandbox, name: &str, issuer: &str, flags: &str) {
    certificates::key(sandbox, name, ML_DSA_65.recipe);
    certify(sandbox, name, issuer, flags);
}

fn sandbox_with_root() -> Sandbox {
    let sandbox = Sandbox::new();
    certificates::root(&sandbox, "root", ML_DSA_65);
    sandbox
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_chain_under_each_slh_dsa_set_verifies_until_a_bit_is_flipped() {
    let sandbox = sandbox_with_root();
    for set in slh_dsa_sets() {
        // As an intermediate it signs once, and as a root twice, which takes seconds.
        certificates::key(&sandbox, "issuer", &set);
        certify(&sandbox, "issuer", "root", CA_EXTENSIONS);
        issue(&sandbox, "leaf", "issuer", FOR_LOCALHOST);
        concatenate(&sandbox, "leaf.chain", &["leaf.crt", "issuer.crt"]);
        let verify = "cert verify leaf.chain --ca root.crt --name localhost --policy post-quantum";
        logged(&sandbox.json(verify)["chain"][0], json!({"signature": set}));

        openssl::run(&sandbox, "x509 -in leaf.crt -outform DER -out leaf.der");
        let der = sandbox.bytes("leaf.der");
        sandbox.write("flipped.der", with_flipped_bit(&der, 1));
        sandbox.json("cert verify leaf.der --ca issuer.crt");
        fails(&sandbox, "cert verify flipped.der --ca issuer.crt", &["flipped.der: ", "signature"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_chain_under_slh_dsa_authorities_passes_serve_and_connect() {
    let sandbox = Sandbox::new();
    let chain = Chain::new(&sandbox, "peer", [ML_DSA_65, SLH_DSA, SLH_DSA], FOR_LOCALHOST);
    let (echo, root) = (backend::echo(), chain.root_file());
    let serve = sandbox.serve(&format!("--to {echo} --policy post-quantum --client-ca {root}"));
    Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {}", chain.openssl_flags()))
        .assert_served();

    let server = Server::start(&sandbox, &chain.openssl_flags());
    let tunnel = server.tunnel(&sandbox, &format!("--policy post-quantum --ca {root}"));
    assert!(answers_through(&tunnel));
    for line in [serve.access(0), tunnel.access(0)] {
        logged(
            &line,
            json!({"outcome": "ok", "identity": "localhost", "authentication": "quantum-safe"}),
        );
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_gateway_enforces_a_crl_from_openssl_ca_on_live_and_new_connections() {
    let sandbox = sandbox_for_openssl_ca(OPENSSL_CA);
    let publish = |form: &str| {
        openssl::run(&sandbox, "ca -config ca.cnf -gencrl -out made.crl");
        openssl::run(&sandbox, &format!("crl -in made.crl -outform {form} -out next.crl"));
        std::fs::rename(sandbox.path("next.crl"), sandbox.path("root.crl")).unwrap();
    };
    let [kept, stolen] = ["kept", "stolen"].map(|name| {
        issue(&sandbox, name, "root", FOR_LOCALHOST);
        format!("{TRUST_LOCAL_CA} -cert {name}.crt -key {name}.key")
    });
    publish("PEM");
    let serve = sandbox.serve_echo("--client-ca root.crt --crl root.crl");
    let mut live = openssl::client(&sandbox, serve.address(), &stolen);
    live.type_line(PROBE);
    live.wait_for(PROBE);

    openssl::run(&sandbox, "ca -config ca.cnf -revoke stolen.crt -crl_reason keyCompromise");
    publish("DER");
    logged(&serve.access(0), json!({"outcome": "revoked", "bytes_in": PROBE.len() + 1}));
    Visit::to(&sandbox, &serve, &stolen).assert_refused("certificate revoked");
    refused(&serve.access(1), "revoked", "revoked");
    Visit::to(&sandbox, &serve, &kept).assert_served();

    sandbox.json("cert verify kept.crt --ca root.crt --crl root.crl");
    fails(
        &sandbox,
        "cert verify stolen.crt --ca root.crt --crl root.crl",
        &["stolen.crt: ", "revoked"],
    );
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_expired_intermediate_is_named() {
    let sandbox = sandbox_with_root();
    let long_ago = "-not_before 20200101000000Z -not_after 20200201000000Z";
    issue(&sandbox, "lapsed", "root", &format!("{CA_EXTENSIONS} {long_ago}"));
    issue(&sandbox, "leaf", "lapsed", FOR_LOCALHOST);
    concatenate(&sandbox, "leaf.chain", &["leaf.crt", "lapsed.crt"]);
    let cause = ["leaf.chain: ", "CN=lapsed", "expired at 2020-02-01"];
    fails(&sandbox, "cert verify leaf.chain --ca root.crt", &cause);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_leaf_that_another_leaf_signed_is_refused() {
    let sandbox = sandbox_with_root();
    let serve = sandbox.serve_echo("--client-ca root.crt");
    for (round, constraints) in
        ["", "-addext basicConstraints=critical,CA:FALSE"].iter().enumerate()
    {
        issue(&sandbox, "worker", "root", &format!("{FOR_LOCALHOST} {constraints}"));
        issue(&sandbox, "minted", "worker", "-addext subjectAltName=DNS:admin.example");
        let worker = format!("{TRUST_LOCAL_CA} -cert worker.crt -key worker.key");
        Visit::to(&sandbox, &serve, &worker).assert_served();
        logged(&serve.access(2 * round), json!({"outcome": "ok"}));

        let minted =
            format!("{TRUST_LOCAL_CA} -cert minted.crt -key minted.key -cert_chain worker.crt");
        Visit::to(&sandbox, &serve, &minted).assert_refused("bad certificate");
        refused(&serve.access(2 * round + 1), "refused_certificate", "isn't a CA");
        concatenate(&sandbox, "minted.chain", &["minted.crt", "worker.crt"]);
        fails(&sandbox, "cert verify minted.chain --ca root.crt", &["CN=worker", "isn't a CA"]);
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_ca_certificate_doesnt_slip_past_name_constraints() {
    let sandbox = sandbox_with_root();
    let constraints = "nameConstraints=critical,permitted;DNS:acme.example";
    issue(&sandbox, "issuer", "root", &format!("{CA_EXTENSIONS} -addext {constraints}"));
    issue(
        &sandbox,
        "bank",
        "issuer",
        &format!("{CA_EXTENSIONS} -addext subjectAltName=DNS:bank.example"),
    );
    concatenate(&sandbox, "bank.chain", &["bank.crt", "issuer.crt"]);
    fails(&sandbox, "cert verify bank.chain --ca root.crt", &["name constraints"]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn an_extension_named_by_a_uuid_is_passed_over_unless_it_is_critical() {
    let sandbox = sandbox_with_root();
    let extension = format!("{FOR_LOCALHOST} -addext 2.25.329800735698586629295641978511506172918");
    issue(&sandbox, "plain", "root", &format!("{extension}=ASN1:NULL"));
    issue(&sandbox, "critical", "root", &format!("{extension}=critical,ASN1:NULL"));
    sandbox.json("cert verify plain.crt --ca root.crt");
    fails(&sandbox, "cert verify critical.crt --ca root.crt", &["critical extension"]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_version_1_crl_revokes_too() {
    let sandbox = sandbox_for_openssl_ca(&OPENSSL_CA.replace("crlnumber = crlnumber", ""));
    issue(&sandbox, "stolen", "root", FOR_LOCALHOST);
    openssl::run(&sandbox, "ca -config ca.cnf -revoke stolen.crt");
    openssl::run(&sandbox, "ca -config ca.cnf -gencrl -out root.crl");
    assert_says(&openssl::run(&sandbox, "crl -in root.crl -noout -text"), "Version 1");
    fails(&sandbox, "cert verify stolen.crt --ca root.crt --crl root.crl", &["was revoked"]);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_leaf_that_may_not_sign_and_a_ca_for_the_other_end_are_refused() {
    let sandbox = sandbox_with_root();
    issue(
        &sandbox,
        "cannot-sign",
        "root",
        &format!("{FOR_LOCALHOST} -addext keyUsage=nonRepudiation"),
    );
    for (ca, purpose) in [("servers", "serverAuth"), ("clients", "clientAuth")] {
        issue(&sandbox, ca, "root", &format!("{CA_EXTENSIONS} -addext extendedKeyUsage={purpose}"));
        issue(&sandbox, &format!("under-{ca}"), ca, FOR_LOCALHOST);
    }
    let shown = |name: &str| format!("-cert {name}.crt -key {name}.key");
    let serve =
        sandbox.serve_echo("--client-ca root.crt --client-ca servers.crt --client-ca clients.crt");
    let visit = |name| Visit::to(&sandbox, &serve, &format!("{TRUST_LOCAL_CA} {}", shown(name)));
    let reaches = |name, ca| {
        let server = Server::start(&sandbox, &shown(name));
        answers_through(&server.tunnel(&sandbox, &format!("--ca {ca}.crt")))
    };

    visit("cannot-sign").0.assert_never_says(PROBE);
    refused(&serve.access(0), "refused_certificate", "doesn't include digitalSignature");
    visit("under-servers").0.assert_never_says(PROBE);
    refused(&serve.access(1), "refused_certificate", "doesn't include client authentication");
    visit("under-clients").assert_served();
    assert!(!reaches("cannot-sign", "root") && !reaches("under-clients", "clients"));
    assert!(reaches("under-servers", "servers"));
}
