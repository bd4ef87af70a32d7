//! Other people's ETSI GS QKD 014 clients against the simulator, and our client against OpenSSL.

use std::time::Duration;

use base64ct::{Base64, Encoding};
use qshield_pki::CertifiedKey;
use serde_json::{Value, json};

use crate::peers::certificates::{self, RSA};
use crate::peers::openssl::Server;
use crate::peers::python::observe;
use crate::support::qkd::{Mock, Simulator, Site};
use crate::support::{Finished, Sandbox, echoes, logged};

fn call(sandbox: &Sandbox, site: &Site, method: &str, options: Value) -> Value {
    let Site { address, ca, cert, peer } = site;
    observe(sandbox, "qkd_peer.py", &format!("{address} {ca} {cert} {peer} {method} {options}"))
}

fn simulator(sandbox: &Sandbox, stock: u32) -> Simulator {
    Simulator::start(sandbox, ["SAE_A", "SAE_B"], &format!("--rate 0 --stock {stock}"))
}

fn bytes(key: &Value) -> Vec<u8> {
    Base64::decode_vec(key["key"].as_str().unwrap()).unwrap()
}

#[tokio::test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
async fn their_client_and_ours_share_keys_both_ways() {
    let sandbox = Sandbox::new();
    let Simulator { a, b, process: _running } = simulator(&sandbox, 2);
    let ours = b.client(&sandbox);

    let drawn = &call(&sandbox, &a, "get_key", json!({}))["keys"][0];
    let id = drawn["key_id"].as_str().unwrap().parse().unwrap();
    assert_eq!(ours.redeem(&b.peer, &id, Duration::ZERO).await.unwrap().as_slice(), bytes(drawn));

    let (id, key) = ours.draw(&b.peer).await.unwrap();
    let redeemed = call(&sandbox, &a, "get_key_with_key_IDs", json!({"key_ids": [id.to_string()]}));
    assert_eq!(bytes(&redeemed["keys"][0]), key.as_slice());
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn their_client_takes_a_batch_and_reads_each_refusal() {
    let sandbox = Sandbox::new();
    let Simulator { a, b, process: _running } = simulator(&sandbox, 7);
    let drawn = call(&sandbox, &a, "get_key", json!({"number": 3, "size": 512}));
    let keys = drawn["keys"].as_array().unwrap();
    assert_eq!(keys.iter().map(|key| bytes(key).len()).collect::<Vec<_>>(), [64; 3]);
    assert_eq!(call(&sandbox, &b, "get_status", json!({}))["stored_key_count"], 1);

    let ids = json!({"key_ids": keys.iter().map(|key| &key["key_id"]).collect::<Vec<_>>()});
    assert_eq!(call(&sandbox, &a, "get_key_with_key_IDs", ids.clone())["code"], 401);
    assert_eq!(call(&sandbox, &b, "get_key_with_key_IDs", ids.clone()), drawn);

    let (mandatory, huge) = (json!([{"route": "direct"}]), json!([{"x": "x".repeat(65_536)}]));
    for (method, options, code, message) in [
        ("get_key_with_key_IDs", ids, 400, "one or more keys specified are not found on KME"),
        ("get_key", json!({"size": 257}), 400, "size shall be a multiple of 8"),
        (
            "get_key",
            json!({"extension_mandatory": mandatory}),
            400,
            "not all extension_mandatory parameters are supported",
        ),
        (
            "get_key",
            json!({"extension_optional": huge}),
            400,
            "the body is cut short, or over 64 KiB",
        ),
        ("get_key", json!({"number": 2}), 503, "too few keys are in stock"),
    ] {
        let refused = call(&sandbox, &b, method, options);
        logged(&refused, json!({"code": code, "message": message}));
    }
}

/// Two probes ask for what the standard forbids: that a key's drawer redeems it, and that an unknown
/// key gets 404.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn the_simulator_passes_the_probes_of_qkdsec_that_follow_the_standard() {
    let sandbox = Sandbox::new();
    let simulator = simulator(&sandbox, 9);
    let report = call(&sandbox, &simulator.a, "doctor", json!({}));
    let passed = json!([
        "reachability",
        "status_fields",
        "enc_keys_get",
        "enc_keys_post",
        "enc_keys_caps",
        "extensions_accepted",
        "error_contract_400",
        "latency",
    ]);
    assert_eq!(report["passed"], passed, "{report}");
    for (probe, code) in [("dec_keys_roundtrip", "401"), ("error_contract_404", "400")] {
        assert!(report["others"][probe].as_str().unwrap().contains(code), "{report}");
    }
}

#[tokio::test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
async fn our_client_reaches_a_key_manager_that_knows_only_tls_1_2_and_rsa() {
    let sandbox = Sandbox::new();
    certificates::root(&sandbox, "ca", RSA);
    for (name, flags) in [("kme", "-addext subjectAltName=IP:127.0.0.1"), ("SAE_A", "")] {
        certificates::key(&sandbox, name, RSA.recipe);
        certificates::certify(&sandbox, name, "ca", flags);
    }
    certificates::concatenate(&sandbox, "a.pem", &["SAE_A.crt", "SAE_A.key"]);
    let key = json!({"key_ID": "k-1", "key": Base64::encode_string(&[7; 32])});
    for (route, answer) in [
        ("status", json!({"key_size": 512, "stored_key_count": 4, "max_key_count": 9})),
        ("enc_keys?number=1&size=256", json!({"keys": [key]})),
    ] {
        sandbox.write(&format!("api/v1/keys/SAE_B/{route}"), answer.to_string());
    }
    let flags = "-tls1_2 -cert kme.crt -key kme.key -CAfile ca.crt -Verify 1 -verify_return_error";
    let server = Server::of_files(&sandbox, flags);
    let (ca, cert, peer) = ("ca.crt".into(), "a.pem".into(), "SAE_B".parse().unwrap());
    let site = Site { address: server.address, ca, cert, peer };

    assert_eq!(site.stock(&sandbox), 8);
    assert_eq!(*site.client(&sandbox).draw(&site.peer).await.unwrap().1, [7; 32]);
    let strict = site.status(&sandbox, "--policy hybrid");
    assert!(strict.code == 1 && strict.stderr.contains("check the policy"), "{strict:?}");
}

#[test]
#[ignore = "needs OpenSSL; run scripts/ci/system-tests"]
fn a_key_manager_with_only_a_common_name_is_pinned_by_its_kme_id() {
    let sandbox = Sandbox::new();
    for rest in [
        "-subj /CN=CA -keyout ca.key -out ca.crt",
        "-subj /O=Site/CN=KME_A -keyout kme.key -out kme.crt -CA ca.crt -CAkey ca.key \
         -addext basicConstraints=CA:FALSE",
    ] {
        let request = format!("req -x509 -newkey ec -pkeyopt group:P-256 -noenc {rest}");
        assert_eq!(Finished::run(sandbox.command("openssl", &request)).code, 0);
    }
    let own = CertifiedKey::load(&sandbox.path("kme.crt"), &sandbox.path("kme.key")).unwrap();
    let mock = Mock::showing(&sandbox, ["web", "db"], Some(own));
    let [a, b] = [&mock.a, &mock.b].map(|site| Site { ca: "ca.crt".into(), ..site.clone() });
    for (site, flags, code, said) in [
        (&a, "", 1, "only the subject \"CN=KME_A,O=Site\""),
        (&a, "--server-name KME_A", 1, "the KME ID"),
        (&a, "--kme-id KME_B", 1, "should be \"KME_B\""),
        (&mock.a, "--kme-id KME_A", 1, "no trusted CA"),
        (&a, "--kme-id KME_A", 0, ""),
    ] {
        let done = site.status(&sandbox, flags);
        assert!(done.code == code && done.stderr.contains(said), "{flags}: {done:?}");
    }

    sandbox.ok("ca init --dir links --root-algorithm ML-DSA-65");
    for name in ["web", "db"] {
        sandbox.ok(&format!("ca issue --dir links --usage both --name {name} --out {name}"));
    }
    let server = sandbox.serve_echo(&format!(
        "--link --cert db.crt --key db.key --client-ca links/root.crt {} --qkd-kme-id KME_A",
        b.flags()
    ));
    let (to, url, cert) = (server.address(), a.url(), &a.cert);
    let config = format!(
        "[[connect]]\nlisten = 0\nto = '{to}'\nserver_name = 'db'\nca = 'links/root.crt'\n\
         cert = 'web.crt'\nkey = 'web.key'\nlink = true\n\
         [connect.qkd]\nurl = '{url}'\nca = 'ca.crt'\ncert = '{cert}'\nkme_id = 'KME_A'\n"
    );
    sandbox.write("q.toml", &config);
    echoes(sandbox.start("run q.toml").address()).unwrap();
    assert_eq!(mock.redeemed(), 1);
    sandbox.write("q.toml", config + "server_name = 'kme'");
    sandbox.fails("run q.toml --check", 1, "give only one");
}
