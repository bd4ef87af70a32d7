//! Token keys, shared and rotated, and `token fetch`.

use serde_json::json;

use crate::support::client::{Abilities, Client};
use crate::support::http::{ANY_CLIENT, Mirror, TRUST, ask, bearer};
use crate::support::{Gateway, Sandbox, eventually, logged};

fn opens(sandbox: &Sandbox, gateway: &Gateway, token: &str) -> bool {
    ask(&mut sandbox.open(gateway, None), "GET /", &bearer(token)).unwrap().code == 200
}

#[test]
fn gateways_agree_on_tokens_while_their_keys_rotate() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "");
    sandbox.write("copy", sandbox.read("keys"));
    let settings = |keys| {
        format!(
            "[[serve]]\nlisten = 0\nprotocol = 'http'\nto = '{}'\n{}{ANY_CLIENT}",
            service.address,
            TRUST.replace("'keys'", keys)
        )
    };
    sandbox.write("ahead.toml", settings("'keys'"));
    sandbox.write("behind.toml", settings("'copy'"));
    let (ahead, behind) = (sandbox.start("run ahead.toml"), sandbox.start("run behind.toml"));
    let rotate = |count| {
        sandbox.ok("token rotate keys");
        ahead.wait_for_nth(count, "reloaded");
    };

    let first = sandbox.token(&behind, "a", "");
    // The connection remembers the token, and must forget it with the key.
    let mut kept = sandbox.open(&ahead, None);
    rotate(0);
    let second = sandbox.token(&ahead, "a", "");
    assert!(opens(&sandbox, &behind, &second));
    assert_eq!(ask(&mut kept, "GET /", &bearer(&first)).unwrap().code, 200);
    rotate(1);
    assert_eq!(ask(&mut kept, "GET /", &bearer(&first)).unwrap().code, 401);
    assert!(opens(&sandbox, &ahead, &second));
    let third = sandbox.token(&ahead, "a", "");
    // A broken file doesn't hold this up.
    sandbox.write("ahead.toml", "broken");
    sandbox.ok("token rotate keys --drop-old");
    eventually("the token ends", || !opens(&sandbox, &ahead, &third));
    assert_eq!(sandbox.mode("keys"), 0o600);
}

#[test]
fn a_token_ends_when_its_ca_is_no_longer_trusted() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "");
    sandbox.ok("ca init --dir other --root-algorithm ML-DSA-44");
    let trusting = |ca| {
        format!("client_ca = '{ca}'\ntokens = {{ keys = 'keys', audience = 'api' }}\n{ANY_CLIENT}")
    };
    let gateway = sandbox.serve_http(service.address, &trusting("ca/root.crt"));
    let token = sandbox.token(&gateway, "a", "");
    for (count, (ca, expected)) in
        [("ca/issuing/1.crt", true), ("other/root.crt", false)].into_iter().enumerate()
    {
        sandbox.configure_http(service.address, &trusting(ca));
        gateway.wait_for_nth(count, "reloaded");
        assert_eq!(opens(&sandbox, &gateway, &token), expected, "{ca}");
    }
}

#[test]
fn fetch_says_what_it_got_or_why_it_got_nothing() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "--tenant acme --role viewer --algorithm MLDSA44-ECDSA-P256-SHA256");
    sandbox.ok("ca init --dir other --root-algorithm ML-DSA-44");
    sandbox.issue("foreign", "--dir other");
    let gateway =
        sandbox.serve_http(service.address, &format!("policy = 'compatible'\n{TRUST}{ANY_CLIENT}"));
    let fetch = |name: &str| {
        format!(
            "token fetch https://localhost:{}/v1 --cert {name}.crt --key {name}.key",
            gateway.address().port()
        )
    };
    let got = sandbox.json(&fetch("a"));
    logged(&got, json!({"schema": 1, "expires_in": 600, "tenant": "acme", "roles": ["viewer"]}));
    assert!(opens(&sandbox, &gateway, got["access_token"].as_str().unwrap()));

    sandbox.fails(&fetch("foreign"), 1, "403 Forbidden: refused the client: no trusted CA");
    sandbox.fails(
        &format!("{} --login mutual-tls", fetch("foreign")),
        1,
        "doesn't trust the CA of our certificate",
    );
    sandbox.fails(&format!("{} --ca other/root.crt", fetch("a")), 1, "refused the server");
    sandbox.fails("token fetch http://localhost --cert a.crt", 2, "over https");
    let page = sandbox.serve("");
    sandbox.fails(
        &format!("token fetch {} --cert a.crt --key a.key", page.address()),
        1,
        "doesn't answer as a qshield route",
    );

    let old = Client::new(
        &sandbox,
        Abilities { versions: &[&rustls::version::TLS12], ..Abilities::default() },
    );
    let answer =
        ask(&mut old.connect(gateway.address()).unwrap(), "POST /.qshield/challenge", "").unwrap();
    assert!(answer.body.contains("needs TLS 1.3"), "{answer:?}");
}

#[test]
fn rotating_never_overwrites_a_file_that_isnt_its_own() {
    let sandbox = Sandbox::new();
    for (text, message) in
        [("notes", "not a file of token keys"), ("{\"version\":2}", "a newer qshield")]
    {
        sandbox.write("file", text);
        sandbox.fails("token rotate file --drop-old", 1, message);
        assert_eq!(sandbox.read("file"), text);
    }
}
