//! One listener with chains from a company's classical root and from a post-quantum one.

use serde_json::json;

use crate::peers::certificates::{self, Chain, ML_DSA_65, P256, RSA, concatenate};
use crate::peers::openssl::{self, Server, Visit, answers_through};
use crate::peers::{Process, chromium};
use crate::support::expect::refused;
use crate::support::{Sandbox, assert_says, echoes, logged};

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn chromium_that_trusts_only_an_rsa_root_is_served_and_connect_gets_ml_dsa() {
    let sandbox = Sandbox::new();
    let [rsa, ml_dsa] = [RSA, ML_DSA_65].map(|kind| Chain::uniform(&sandbox, kind));
    let chains = format!("{} {}", rsa.qshield_flags(), ml_dsa.qshield_flags());
    let serve = sandbox.serve(&chains);
    assert!(!serve.log().contains("ML-DSA-65.chain"));

    chromium::trust_in_nss(&sandbox, &rsa.root_file());
    chromium::load(&sandbox, serve.address())
        .assert_never_says(chromium::UNTRUSTED)
        .assert_says("<td>X25519MLKEM768 (quantum-safe)</td>")
        .assert_says("<td>RSA (");

    let serve = sandbox.serve_echo(&chains);
    let [old, new] = [&rsa, &ml_dsa].map(|chain| format!("--ca {}", chain.root_file()));
    for (cas, signature) in
        [(&new, "ML-DSA-65"), (&old, "RSA"), (&format!("{old} {new}"), "ML-DSA-65")]
    {
        let connect =
            sandbox.connect(&format!("--to {} --server-name localhost {cas}", serve.address()));
        for (visit, resumed) in [false, true].into_iter().enumerate() {
            echoes(connect.address()).unwrap();
            logged(&connect.access(visit), json!({"signature": signature, "resumed": resumed}));
        }
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_log_names_the_chain_that_openssl_refused_and_naming_its_ca_gets_it_the_other() {
    let sandbox = Sandbox::new();
    let [ml_dsa, p256] = [ML_DSA_65, P256].map(|kind| Chain::uniform(&sandbox, kind));
    let serve = sandbox.serve_echo(&format!("{} {}", ml_dsa.qshield_flags(), p256.qshield_flags()));
    serve.wait_for("list first the chain that all of them trust");

    let trusting = format!("-CAfile {}", p256.root_file());
    Visit::to(&sandbox, &serve, &trusting).0.assert_failure();
    let sent = "it was sent ML-DSA-65.chain (ML-DSA-65, under \"CN=ML-DSA-65-root\")";
    refused(&serve.access(0), "peer_refused", sent);
    Visit::to(&sandbox, &serve, &format!("{trusting} -requestCAfile {}", p256.root_file()))
        .assert_served();
    logged(&serve.access(1), json!({"signature": "ECDSA-P256"}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn connect_shows_the_chain_whose_ca_the_server_names() {
    let sandbox = Sandbox::new();
    let [ml_dsa, p256] = [ML_DSA_65, P256].map(|kind| Chain::uniform(&sandbox, kind));
    let root = p256.root_file();
    let demands = format!("-Verify 2 -verify_return_error -CAfile {root}");
    let server = Server::start(&sandbox, &format!("{} {demands}", p256.openssl_flags()));
    let flags = format!("--ca {root} {} {}", ml_dsa.qshield_flags(), p256.qshield_flags());
    assert!(answers_through(&server.tunnel(&sandbox, &flags)));
}

/// It refuses a hello whose `certificate_authorities` has no issuer of its chain.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_java_server_answers_connect_whichever_of_its_cas_is_trusted_and_among_however_many() {
    let sandbox = Sandbox::new();
    let chain = Chain::uniform(&sandbox, P256);
    let export = "pkcs12 -export -in ECDSA-P256.chain -inkey ECDSA-P256.key -passout pass:secret -out java.p12";
    openssl::run(&sandbox, export);
    sandbox.write("ReverseServer.java", include_str!("../peers/ReverseServer.java"));
    let store = "-Djavax.net.ssl.keyStore=java.p12 -Djavax.net.ssl.keyStorePassword=secret";
    let mut java = Process::spawn(sandbox.command("java", &format!("{store} ReverseServer.java")));
    java.wait_for(" is open");
    let port = java.output().rsplit("port ").next().unwrap().split(' ').next().unwrap().to_owned();

    certificates::root(&sandbox, "a-root-that-has-nothing-to-do-with-this-server", P256);
    let other = "a-root-that-has-nothing-to-do-with-this-server.crt";
    concatenate(&sandbox, "few.crt", &[other, &chain.root_file()]);
    concatenate(&sandbox, "many.crt", &[vec![other; 40], vec![&chain.root_file()]].concat());
    let connect = |ca: &str| {
        sandbox
            .connect(&format!("--to {port} --server-name localhost --policy compatible --ca {ca}"))
    };
    for ca in [&chain.root_file(), "ECDSA-P256-issuer.crt", "few.crt", "many.crt"] {
        assert!(answers_through(&connect(ca)), "{ca}");
    }
    let stranger = connect(other);
    assert!(!answers_through(&stranger));
    assert_says(&stranger.access(0).to_string(), "a Java server also sends this");
}
