//! The CA, and a fleet, as intermediates under a root that OpenSSL keeps.

use crate::peers::Process;
use crate::peers::certificates::{self, CA_EXTENSIONS, ML_DSA_65, RSA};
use crate::peers::openssl::{self, Visit};
use crate::support::ca::fails;
use crate::support::{Fleet, Load, Sandbox, assert_says, backend};

const AS_CA: &str = "-copy_extensions copy";

/// Signs a request as the company's CA `issuer`, into `signed.crt`.
fn sign(sandbox: &Sandbox, request: &str, issuer: &str, flags: &str) {
    openssl::run(
        sandbox,
        &format!(
            "x509 -req -in {request} -CA {issuer}.crt -CAkey {issuer}.key -days 99 -out signed.crt {flags}"
        ),
    );
}

/// Writes `corp.crt`, an RSA root, and `policy.crt`, a CA under it.
fn make_company(sandbox: &Sandbox) {
    certificates::root(sandbox, "corp", RSA);
    certificates::key(sandbox, "policy", RSA.recipe);
    certificates::certify(sandbox, "policy", "corp", CA_EXTENSIONS);
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_ca_takes_its_chain_from_the_companys_and_keeps_to_its_constraints() {
    let sandbox = Sandbox::new();
    make_company(&sandbox);
    assert_eq!(sandbox.json("ca init --dir ca --csr --name Payments")["csr"], "ca/issuing/1.csr");
    let issue = |name: &str| format!("ca issue --dir ca --usage server --name {name} --out {name}");
    fails(&sandbox, &issue("localhost"), &["run `qshield ca import`"]);

    sign(&sandbox, "ca/issuing/1.csr", "policy", "");
    fails(
        &sandbox,
        "ca import --dir ca signed.crt policy.crt corp.crt",
        &["isn't a CA's certificate"],
    );
    // The company chooses the subject and the key identifier, and limits the names.
    sandbox.write(
        "limits",
        "subjectKeyIdentifier=01:02:03\nnameConstraints=critical,permitted;DNS:localhost\n",
    );
    sign(
        &sandbox,
        "ca/issuing/1.csr",
        "policy",
        &format!("{AS_CA} -extfile limits -subj /O=Example/CN=Payments"),
    );
    fails(&sandbox, "ca import --dir ca signed.crt corp.crt", &["CN=policy\" is missing"]);
    fails(&sandbox, "ca import --dir ca policy.crt corp.crt", &["none of those certificates"]);
    assert_says(
        &sandbox.run("ca import --dir ca corp.crt signed.crt policy.crt").stderr,
        "the root is RSA-2048",
    );

    sandbox.ok(&issue("localhost"));
    fails(&sandbox, &issue("elsewhere.example"), &["none was issued"]);
    let server = sandbox.serve_echo("--cert localhost.crt --key localhost.key");
    Visit::to(&sandbox, &server, "-CAfile corp.crt")
        .assert_served()
        .assert_says("Peer signature type: mldsa65");
    let issuing = sandbox.json("ca list --dir ca")["certificates"][0]["serial"].take();
    fails(
        &sandbox,
        &format!("ca revoke --dir ca --serial {}", issuing.as_str().unwrap()),
        &["another CA has"],
    );

    assert_eq!(sandbox.json("ca roll --dir ca")["csr"], "ca/issuing/2.csr");
    sign(&sandbox, "ca/issuing/2.csr", "corp", AS_CA);
    assert_eq!(sandbox.json("ca import --dir ca signed.crt")["issuing_ca"], "ca/issuing/2.crt");
    sandbox.ok("ca renew --dir ca localhost.crt");
    let verify = || {
        Process::run(openssl::command(
            &sandbox,
            "verify -CAfile corp.crt -crl_check -CRLfile ca/crl.pem -untrusted localhost.crt localhost.crt",
        ))
    };
    verify().assert_success();
    sandbox.ok("ca revoke --dir ca --cert localhost.crt");
    verify().assert_failure().assert_says("certificate revoked");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_client_that_trusts_only_the_companys_root_reaches_a_node_through_a_rotation() {
    let fleet = Fleet::new();
    let sandbox = &fleet.sandbox;
    make_company(sandbox);
    certificates::root(sandbox, "new-corp", ML_DSA_65);
    let server = fleet.serve("db", &format!("--public --to {}", backend::echo()));
    let client = fleet.connect("app", &server, "db");
    let load = Load::on(&[client.address()]);
    let reaches = |root: &str| {
        let flags = format!(
            "s_client -connect {} -verify_return_error -verify_hostname db -no-CApath -no-CAstore -CAfile {root}.crt",
            server.address()
        );
        Visit::by(Process::spawn(openssl::command(sandbox, &flags))).was_echoed()
    };
    let have_signed = |issuer: &str, flags: &str| {
        sandbox.write("fleet.csr", sandbox.ok("control ca-request"));
        sign(sandbox, "fleet.csr", issuer, &format!("{AS_CA} {flags}"));
    };

    have_signed("policy", "-subj /CN=renamed");
    assert_says(&fleet.fails("ca-import signed.crt policy.crt corp.crt"), "subject unchanged");
    sandbox.write("filler", format!("1.2.3.4=DER:{}", "00".repeat(40 << 10)));
    have_signed("policy", "-extfile filler");
    assert_says(&fleet.fails("ca-import signed.crt policy.crt corp.crt"), "over 40 KiB");
    have_signed("policy", "");
    assert_says(
        &fleet.run("ca-import signed.crt policy.crt corp.crt").stderr,
        "won't show the ML-DSA-65 CA's chain while policy post-quantum",
    );
    assert!(!reaches("corp"));
    fleet.json("apply hybrid --timeout 30s");
    assert!(reaches("corp"));

    have_signed("new-corp", "");
    fleet.json("ca-import signed.crt new-corp.crt");
    fleet.json("apply post-quantum --cut-off --timeout 30s");
    assert!(reaches("new-corp") && !reaches("corp"));
    fleet.add_root();
    fleet.rotate("--pause");
    assert_says(&fleet.fails("rotate-keys --timeout 30s"), "hasn't signed the new");
    have_signed("new-corp", "");
    fleet.json("ca-import signed.crt new-corp.crt");
    assert_eq!(fleet.json("rotate-keys --timeout 30s")["chains"].as_array().unwrap().len(), 1);
    assert!(reaches("new-corp"));
    load.finish();
}
