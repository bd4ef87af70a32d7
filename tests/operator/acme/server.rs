//! What `ca acme serve` refuses.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use qshield_crypto::SigningKey;
use qshield_crypto::algorithm::ML_DSA_44;
use qshield_pki::{Certificate, Request};
use serde_json::{Value, json};

use super::raw::{Account, Answer, encode};
use super::{sandbox_with_key, start_server};
use crate::support::{Gateway, Sandbox, assert_says, backend};

const NAME: &str = "127.0.0.1";

/// A server, and a web server that gives its validator the status and body in `answer`.
struct Rig {
    sandbox: Sandbox,
    address: SocketAddr,
    server: Gateway,
    flags: String,
    answer: Arc<Mutex<(&'static str, String)>>,
}

impl Rig {
    fn new() -> Self {
        let answer = Arc::new(Mutex::new(("200 OK", String::new())));
        let shared = answer.clone();
        let web = backend::with(move |mut stream| {
            let request = BufReader::new(&stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            let (status, body) = shared.lock().unwrap().clone();
            let _ =
                write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len());
        });
        let (sandbox, address) = (sandbox_with_key(), backend::lasting_address());
        let flags = format!(
            "--allow {NAME},localhost,*.apps.test,db.test --network 127.0.0.1 --http-port {}",
            web.port()
        );
        Self { server: start_server(&sandbox, address, &flags), sandbox, address, flags, answer }
    }

    fn account(&self) -> Account {
        Account::registered(&self.sandbox, self.address, "team")
    }

    /// Gives a new order, and the answer to its challenge. `body` gets the right one.
    fn validate(
        &self,
        account: &Account,
        status: &'static str,
        body: fn(String) -> String,
    ) -> (Answer, Answer) {
        let order = account.order(&[NAME]);
        let challenge = self.answer_challenge(account, &order, 0, status, body);
        (order, challenge)
    }

    fn answer_challenge(
        &self,
        account: &Account,
        order: &Answer,
        index: usize,
        status: &'static str,
        body: fn(String) -> String,
    ) -> Answer {
        let authorization =
            account.post(&order.get(&format!("/authorizations/{index}")), Value::Null);
        let right =
            format!("{}.{}", authorization.get("/challenges/0/token"), account.thumbprint());
        *self.answer.lock().unwrap() = (status, body(right));
        account.post(&authorization.get("/challenges/0/url"), json!({}))
    }

    fn ready_order(&self, account: &Account) -> Answer {
        let (order, challenge) = self.validate(account, "200 OK", |right| right + "\r\n");
        assert_eq!(challenge.get("/status"), "valid");
        order
    }
}

fn request_by(key: SigningKey, names: &[&str]) -> Value {
    let names = Vec::from_iter(names.iter().map(|name| name.parse().unwrap()));
    let pem = Request::sign(&key.into(), &names).unwrap();
    json!({ "csr": encode(Request::parse(pem.as_bytes()).unwrap().der()) })
}

fn request(names: &[&str]) -> Value {
    request_by(SigningKey::generate_for(&ML_DSA_44).unwrap(), names)
}

#[test]
fn an_account_needs_a_good_binding_key_and_ends_with_it() {
    let Rig { sandbox, address, server, .. } = &Rig::new();
    let [new, other] = [(); 2].map(|()| Account::new(sandbox, *address));
    let secret = sandbox.read("team.key");
    assert_eq!([sandbox.mode("team.key"), sandbox.mode("ca/acme/keys/team.json")], [0o600; 2]);
    new.register(Value::Null).assert_problem("externalAccountRequired", "add-key");
    for (id, secret) in
        [("team", &*encode([7; 32])), ("nobody", &secret), ("../keys/team", &secret)]
    {
        new.register(new.binding(id, secret))
            .assert_problem("unauthorized", "ID or HMAC key is wrong");
    }
    new.register(other.binding("team", &secret)).assert_problem("malformed", "isn't for this key");
    let crowded = json!({ "externalAccountBinding": new.binding("team", &secret), "contact": vec!["mailto:a@b.test"; 5] });
    new.post(&new.at("new-account"), crowded).assert_problem("invalidContact", "up to 4");

    let binding = new.binding("team", &secret);
    let made = new.register(binding.clone());
    assert_eq!(made.text.parse::<Value>().unwrap()["externalAccountBinding"], binding);
    let mut account = Account::new(sandbox, *address);
    (account.key, account.url) = (new.key, Some(made.header("location")));
    assert_eq!(account.order(&[NAME]).status, 201);
    assert_eq!(
        sandbox.json("ca acme list-keys --dir ca")["keys"],
        json!([{"id": "team", "accounts": 1, "allow": []}])
    );
    sandbox.fails("ca acme add-key team --dir ca", 1, "already a key named team");
    sandbox.ok("ca acme remove-key team --dir ca");
    account.order(&[NAME]).assert_problem("accountDoesNotExist", "team was removed");
    sandbox.ok("ca acme add-key team --dir ca");
    account.order(&[NAME]).assert_problem("accountDoesNotExist", "team was removed");
    server.wait_for_metric("qshield_acme_server_requests_total", "accountDoesNotExist", 2);
    assert!(!server.log().contains(&secret));
}

#[test]
fn a_request_works_once_at_its_own_url_and_under_its_own_key() {
    let rig = Rig::new();
    let [account, other] = [(); 2].map(|()| rig.account());
    let (url, payload) =
        (account.at("new-order"), json!({ "identifiers": [{ "type": "ip", "value": NAME }] }));
    let send = |signer: &Account, field: &str, value: Value| {
        let mut header = account.header(&url);
        header[field] = value;
        account.send("POST", &url, &signer.sign(&header, &payload).to_string())
    };
    let good = account.sign(&account.header(&url), &payload).to_string();
    assert_eq!(account.send("POST", &url, &good).status, 201);
    account.send("POST", &url, &good).assert_problem("badNonce", "used");
    send(&account, "nonce", encode([0; 40]).into()).assert_problem("badNonce", "");
    send(&account, "nonce", "a+b=".into()).assert_problem("malformed", "base64url");
    send(&account, "nonce", Value::Null).assert_problem("badNonce", "");
    send(&account, "url", account.at("revoke-cert").into())
        .assert_problem("unauthorized", "must be for the URL");
    send(&account, "alg", "none".into()).assert_problem("badSignatureAlgorithm", "ES256");
    send(&account, "alg", "HS256".into()).assert_problem("badSignatureAlgorithm", "ES256");
    send(&account, "jwk", account.jwk()).assert_problem("malformed", "either jwk or kid");
    send(&other, "typ", "JOSE".into()).assert_problem("malformed", "signature doesn't verify");
    let (stranger, registration) =
        (Account::new(&rig.sandbox, rig.address), account.at("new-account"));
    for (algorithm, key, why) in [
        (
            "RS256",
            json!({ "kty": "RSA", "e": "AQAB", "n": encode([255; 255]) }),
            "2048 to 8192 bits",
        ),
        (
            "ES256",
            json!({ "kty": "EC", "crv": "P-256", "x": encode([1; 32]), "y": encode([1; 32]) }),
            "isn't a point",
        ),
    ] {
        let mut header = stranger.header(&registration);
        (header["alg"], header["jwk"]) = (algorithm.into(), key);
        let request = stranger.sign(&header, &json!({})).to_string();
        stranger.send("POST", &registration, &request).assert_problem("badPublicKey", why);
    }
    let fetched = account.send("GET", &url, "");
    assert_eq!((fetched.status, &*fetched.header("allow")), (405, "POST"));
    account.send("POST", &url, "{").assert_problem("malformed", "can't read the JWS");
    account.send("POST", &url, &" ".repeat((128 << 10) + 1)).assert_problem("malformed", "128 KiB");
}

#[test]
fn no_account_reaches_anothers_order_or_certificate() {
    let rig = Rig::new();
    let [owner, other] = [(); 2].map(|()| rig.account());
    let order = rig.ready_order(&owner);
    let authorization = order.get("/authorizations/0");
    for (url, payload) in [
        (order.header("location"), Value::Null),
        (authorization.clone(), json!({ "status": "deactivated" })),
        (format!("{authorization}/http-01"), json!({})),
        (order.get("/finalize"), request(&[NAME])),
        (owner.url.clone().unwrap(), json!({ "status": "deactivated" })),
        (owner.url.clone().unwrap() + "/orders", Value::Null),
    ] {
        other.post(&url, payload).assert_problem("unauthorized", "another account");
        other.send("GET", &url, "").assert_problem("malformed", "POST-as-GET");
    }

    let url = owner.post(&order.get("/finalize"), request(&[NAME])).get("/certificate");
    other.post(&url, Value::Null).assert_problem("unauthorized", "another account");
    let leaf =
        Certificate::parse_all(owner.post(&url, Value::Null).text.as_bytes()).unwrap().remove(0);
    let revoke = |by: &Account, reason: u8| {
        by.post(
            &by.at("revoke-cert"),
            json!({ "certificate": encode(leaf.der()), "reason": reason }),
        )
    };
    for stranger in [&other, &Account::new(&rig.sandbox, rig.address)] {
        revoke(stranger, 1).assert_problem("unauthorized", "the account that ordered");
    }
    revoke(&owner, 2).assert_problem("badRevocationReason", "");
    let id = format!(
        "{}.{}",
        encode(leaf.authority_key_id().unwrap()),
        encode(leaf.serial().as_bytes())
    );
    let replace = |by: &Account, name| {
        let mut order = Account::order_for(&[name]);
        order["replaces"] = id.as_str().into();
        by.post(&by.at("new-order"), order)
    };
    replace(&other, NAME).assert_problem("unauthorized", "another account");
    replace(&owner, "db.test").assert_problem("malformed", "none of the order's names");
    assert_eq!(replace(&owner, NAME).get("/replaces"), id);

    // An account may revoke it once it has proved the name, and not for having ordered it.
    other.order(&[NAME]);
    revoke(&other, 1).assert_problem("unauthorized", "proved all its names");
    rig.ready_order(&other);
    assert_eq!(revoke(&other, 1).status, 200);
    revoke(&owner, 1).assert_problem("alreadyRevoked", "");
    assert_says(&rig.sandbox.ok("ca list --dir ca --format json"), "key-compromise");
    assert_eq!(owner.send("GET", &owner.at("crl.pem"), "").text, rig.sandbox.read("ca/crl.pem"));
}

#[test]
fn only_listed_names_are_ordered_and_only_validated_ones_certified() {
    let rig = Rig::new();
    rig.sandbox.ok("ca acme add-key web --dir ca --out web.key --allow web.apps.test,outside.test");
    let (account, narrow) = (rig.account(), Account::registered(&rig.sandbox, rig.address, "web"));
    assert_eq!(
        account.order(&["API.apps.test", "db.test"]).get("/identifiers/0/value"),
        "api.apps.test"
    );
    for name in [
        "apps.test",
        "a.b.apps.test",
        "evilapps.test",
        "db.test.evil.test",
        "127.0.0.2",
        "::ffff:127.0.0.1",
    ] {
        account
            .order(&["db.test", name])
            .assert_problem("rejectedIdentifier", "that this CA permits");
    }
    account.order(&["xn--a.apps.test"]).assert_problem("rejectedIdentifier", "Punycode");
    assert_eq!(account.order(&["xn--bcher-kva.apps.test"]).status, 201);
    account.order(&["*.apps.test"]).assert_problem("rejectedIdentifier", "wildcard");
    account
        .order(&["spiffe://a.apps.test"])
        .assert_problem("rejectedIdentifier", "isn't a DNS name");
    account.order(&["db.test"; 101]).assert_problem("malformed", "1 to 100");
    assert_eq!(narrow.order(&["web.apps.test"]).status, 201);
    narrow.order(&["db.test"]).assert_problem("rejectedIdentifier", "the binding key web");
    narrow.order(&["outside.test"]).assert_problem("rejectedIdentifier", "that this CA permits");

    let pending = account.order(&["db.test"]).get("/finalize");
    account.post(&pending, request(&["db.test"])).assert_problem("orderNotReady", "pending");
    let ready = rig.ready_order(&account).get("/finalize");
    for names in [&["db.test"][..], &[NAME, "db.test"]] {
        account.post(&ready, request(names)).assert_problem("badCSR", "aren't those of the order");
    }
    let own_key = SigningKey::from_der(account.key.to_pkcs8v1().unwrap().as_ref()).unwrap();
    account
        .post(&ready, request_by(own_key, &[NAME]))
        .assert_problem("badCSR", "account's own key");
    assert_eq!(account.post(&ready, request(&[NAME])).get("/status"), "valid");
    account.post(&ready, request(&[NAME])).assert_problem("orderNotReady", "valid");
    rig.server.wait_for_metric("qshield_acme_server_certificates_total", "", 1);
}

#[test]
fn one_of_an_orders_names_may_be_in_the_common_name_alone() {
    let rig = Rig::new();
    let account = rig.account();
    let order = account.order(&[NAME, "localhost"]);
    for index in 0..2 {
        rig.answer_challenge(&account, &order, index, "200 OK", |right| right);
    }
    let key = rcgen::KeyPair::generate().unwrap();
    let finalize = |common_name: &str| {
        let mut parameters = rcgen::CertificateParams::new([NAME.to_owned()]).unwrap();
        parameters.distinguished_name.push(rcgen::DnType::CommonName, common_name);
        let request = parameters.serialize_request(&key).unwrap();
        account.post(&order.get("/finalize"), json!({ "csr": encode(request.der()) }))
    };
    finalize("db.test").assert_problem("badCSR", "aren't those of the order");
    assert_eq!(finalize("localhost").get("/status"), "valid");
}

#[test]
fn a_wrong_answer_fails_its_order_for_good_and_is_never_quoted() {
    let rig = Rig::new();
    let account = rig.account();
    for (status, body, cause) in [
        (
            "200 OK",
            (|_| "secret".to_owned()) as fn(_) -> _,
            "something other than the key authorization",
        ),
        ("200 OK", |right: String| right[..44].to_owned() + "secret", "something other than"),
        ("302 Found\r\nLocation: /secret", |right| right, "redirects aren't followed"),
        ("200 OK", |right| format!("{right:4097}"), "over the limit of 4 KiB"),
    ] {
        let (order, challenge) = rig.validate(&account, status, body);
        assert_says(&challenge.get("/error/detail"), cause);
        assert!(!challenge.text.contains("secret"));
        *rig.answer.lock().unwrap() =
            ("200 OK", format!("{}.{}", challenge.get("/token"), account.thumbprint()));
        assert_eq!(account.post(&challenge.get("/url"), json!({})).get("/status"), "invalid");
        let given_up =
            account.post(&order.get("/authorizations/0"), json!({ "status": "deactivated" }));
        assert_eq!(given_up.get("/status"), "invalid");
        account
            .post(&order.get("/finalize"), request(&[NAME]))
            .assert_problem("orderNotReady", "invalid");
    }
}

#[test]
fn it_dials_nothing_outside_its_networks() {
    let (sandbox, address, web) =
        (sandbox_with_key(), backend::lasting_address(), backend::Manual::new());
    let ports = format!("--http-port {0} --tls-port {0}", web.address.port());
    let names = ["localhost", "127.0.0.1", "::ffff:127.0.0.1"];
    let flags = format!("--allow {} --network 127.0.0.2,::ffff:0:0/96 {ports}", names.join(","));
    let _server = start_server(&sandbox, address, &flags);
    let account = Account::registered(&sandbox, address, "team");
    for (name, kind) in names.iter().flat_map(|name| [(name, "http-01"), (name, "tls-alpn-01")]) {
        let challenge = account.post(
            &format!("{}/{kind}", account.order(&[name]).get("/authorizations/0")),
            json!({}),
        );
        assert_says(&challenge.get("/error/detail"), "has no address in the networks");
    }
    assert!(!web.was_dialled());
}

#[test]
fn accounts_and_their_changes_outlast_a_kill_and_nonces_dont() {
    let mut rig = Rig::new();
    let [old, gone] = [(); 2].map(|()| rig.account());
    let mut new = Account::new(&rig.sandbox, rig.address);
    let url = old.at("key-change");
    let change = |by: &Account, old_key: Value| {
        let header = json!({ "alg": "ES256", "url": url, "jwk": by.jwk() });
        old.post(&url, by.sign(&header, &json!({ "account": old.url, "oldKey": old_key })))
    };
    change(&new, gone.jwk()).assert_problem("malformed", "isn't for this account");
    let taken = change(&gone, old.jwk());
    assert_eq!((taken.status, Some(taken.header("location"))), (409, gone.url.clone()));
    let with_nonce =
        new.sign(&new.header(&url), &json!({ "account": old.url, "oldKey": old.jwk() }));
    old.post(&url, with_nonce).assert_problem("malformed", "has a nonce");
    assert_eq!(change(&new, old.jwk()).status, 200);
    gone.post(gone.url.as_ref().unwrap(), json!({ "status": "deactivated" }));
    let before =
        new.sign(&new.header(&new.at("new-account")), &json!({ "onlyReturnExisting": true }));
    let second = format!("ca acme serve --dir ca --listen 0 {}", rig.flags);
    rig.sandbox.fails(&second, 1, "stop the other");

    rig.server.kill();
    rig.server = start_server(&rig.sandbox, rig.address, &rig.flags);
    new.send("POST", &new.at("new-account"), &before.to_string()).assert_problem("badNonce", "");
    new.url = Some(new.register(Value::Null).header("location"));
    assert!(new.url == old.url && new.order(&[NAME]).status == 201);
    old.order(&[NAME]).assert_problem("malformed", "signature doesn't verify");
    gone.order(&[NAME]).assert_problem("unauthorized", "deactivated");
    assert_eq!(gone.order(&[NAME]).status, 401);
}

#[test]
fn it_doesnt_start_without_its_lists_its_url_or_a_ca() {
    let sandbox = Sandbox::with_ca();
    for (flags, code, cause) in [
        ("--dir ca --network 127.0.0.1", 2, "--allow"),
        ("--dir ca --allow a.test", 2, "--network"),
        ("--dir ca --allow * --network 127.0.0.1", 2, "isn't a DNS name"),
        (
            "--dir ca --allow a.test --network 127.0.0.1 --listen 192.0.2.1:8555",
            2,
            "--url: say how clients reach",
        ),
        (
            "--dir ca --allow a.test --network 127.0.0.1 --url https://ca.test/acme",
            2,
            "with no path",
        ),
        ("--dir none --allow a.test --network 127.0.0.1", 1, "no CA is here"),
    ] {
        sandbox.fails(&format!("ca acme serve {flags}"), code, cause);
    }
}
