use serde_json::{Value, json};

use crate::support::{Sandbox, logged};

const PARTIES: &str = "--issuer https://login.example --audience billing";

#[test]
fn a_signature_holds_only_for_its_file_key_and_context() {
    let sandbox = Sandbox::new();
    ["a", "b"].iter().for_each(|name| sandbox.key_pair(name, "signing"));
    sandbox.key_pair("kem", "encryption");
    sandbox.write("release", "version 2.1");
    sandbox.write("both", sandbox.read("b.pub") + &sandbox.read("a.pub"));
    sandbox.ok("sign -k a.key --context releases -o sig release");
    let verified = sandbox.json("verify -k both -s sig --context releases release");
    assert_eq!(verified["key"], sandbox.json("key list a.key")["keys"][0]["id"]);
    sandbox.pipeline("release", &["sign -k a.key", "verify -k a.pub -s - release"]);
    for arguments in
        ["a.pub release", "b.pub --context releases release", "a.pub --context releases a.pub"]
    {
        sandbox.fails(&format!("verify -s sig -k {arguments}"), 1, "the signature doesn't verify");
    }
    sandbox.fails("verify -k kem.pub -s sig release", 1, "takes a key for verifying");
    sandbox.fails("sign -k a.pub release", 1, "takes a private key for signing");
    sandbox.fails("sign -k a.key -o release release", 1, "would be lost");
}

#[test]
fn a_rings_signature_verifies_with_its_key_alone_and_after_a_rotation() {
    let sandbox = Sandbox::new();
    sandbox.write("release", "version 2.1");
    sandbox.ok("key rotate ring --algorithm signing");
    sandbox.ok("sign -k ring -o sig release");
    sandbox.write("first.pub", sandbox.ok("key public ring --to pem"));
    sandbox.ok("key rotate ring --algorithm SLH-DSA-SHA2-128f");
    sandbox.write("second.pub", sandbox.ok("key public ring --to pem"));
    for key in ["ring", "first.pub"] {
        assert_eq!(
            sandbox.json(&format!("verify -k {key} -s sig release"))["algorithm"],
            "MLDSA65-Ed25519-SHA512"
        );
    }
    sandbox.fails("verify -k second.pub -s sig release", 1, "which isn't here");
}

#[test]
fn a_message_past_the_limit_is_refused_unread() {
    let sandbox = Sandbox::new();
    sandbox.key_pair("a", "signing");
    std::fs::File::create(sandbox.path("huge")).unwrap().set_len((2 << 30) + 1).unwrap();
    sandbox.fails(
        "sign -k a.key huge",
        1,
        "larger than 2048 MiB, the limit; sign a file that holds its checksum",
    );
}

#[test]
fn a_token_verifies_through_a_published_key_set_until_its_key_is_retired() {
    let sandbox = Sandbox::new();
    let first = sandbox.json("key rotate ring --algorithm ML-DSA-65")["keys"][0]["id"].take();
    sandbox.write("claims", r#"{"roles": ["admin"]}"#);
    let flags = r#"--subject user-42 --claim note=","a":1 --claims claims --valid 1h"#;
    sandbox.write("token", sandbox.ok(&format!("token sign -k ring {PARTIES} {flags}")));
    sandbox.ok("key rotate ring");
    sandbox.write("jwks", sandbox.ok("key public ring --jwks"));

    let printed =
        sandbox.pipeline("token", &[&format!("token verify --jwks jwks {PARTIES} --format json")]);
    let claims = serde_json::from_slice::<Value>(&printed).unwrap()["claims"].take();
    logged(&claims, json!({"sub": "user-42", "note": "\",\"a\":1", "roles": ["admin"]}));
    assert_eq!(claims["exp"].as_u64().unwrap() - claims["iat"].as_u64().unwrap(), 3600);
    sandbox.fails("token verify -k jwks --issuer a --audience billing token", 1, "another issuer");
    sandbox.fails(
        &format!("token verify -k jwks {PARTIES} {}", sandbox.read("token")),
        1,
        "pipe it in",
    );
    sandbox.ok(&format!("key retire ring {}", first.as_str().unwrap()));
    sandbox.fails(&format!("token verify -k ring {PARTIES} token"), 1, "none of these keys signed");
}
