//! The login by challenge, done by OpenSSL from the words of docs/reference/http.md.

use base64ct::{Base64UrlUnpadded, Encoding};
use serde_json::{Value, json};

use crate::peers::certificates::{
    self, ED25519, KeyKind, ML_DSA_65, P256, P384, P521, RSA, SLH_DSA,
};
use crate::peers::{Process, openssl};
use crate::support::ca::{CLIENT_NAME, QUICK_ROOT};
use crate::support::http_listener::HttpListener;
use crate::support::logged;

const PSS: &str = "-digest sha256 -pkeyopt rsa_padding_mode:pss -pkeyopt rsa_pss_saltlen:digest";

/// An `s_client` with no certificate, through which the test types HTTP.
struct Connection {
    client: Process,
    exporter: Vec<u8>,
    answers: usize,
}

impl Connection {
    fn open(listener: &HttpListener) -> Self {
        let flags = "-CAfile ca/root.crt -nocommands \
                     -keymatexport EXPORTER-Channel-Binding -keymatexportlen 32";
        let mut client = openssl::client(&listener.sandbox, listener.gateway.address(), flags);
        let exporter =
            hex::decode(read_between(&mut client, 1, "Keying material: ", "\n")).unwrap();
        Self { client, exporter, answers: 0 }
    }

    /// The host's letter case and port are no part of what is signed.
    fn ask(&mut self, request: &str, header: &str, body: &str) -> Value {
        let head = format!("{request} HTTP/1.1\r\nHost: LocalHost:443\r\n{header}");
        self.client.type_line(&format!("{head}Content-Length: {}\r\n\r\n{body}", body.len() + 1));
        self.answers += 1;
        let fields = read_between(&mut self.client, self.answers, "{", "}");
        serde_json::from_str(&format!("{{{fields}}}")).unwrap()
    }

    /// Asks for a nonce, and signs it with `holder.key` and this exporter.
    fn proof(&mut self, listener: &HttpListener, exporter: &[u8], signing: &str) -> String {
        let sandbox = &listener.sandbox;
        let challenge = self.ask("POST /.qshield/challenge", "", "");
        let nonce = Base64UrlUnpadded::decode_vec(challenge["nonce"].as_str().unwrap()).unwrap();
        assert_eq!((nonce.len(), exporter.len()), (32, 32));
        sandbox.write(
            "message",
            [b"qshield token challenge v1\0localhost\0", &nonce[..], exporter].concat(),
        );
        openssl::run(
            sandbox,
            &format!("pkeyutl -sign -rawin -inkey holder.key -in message -out signature {signing}"),
        );
        let signature = Base64UrlUnpadded::encode_string(&sandbox.bytes("signature"));
        json!({"chain": sandbox.read("holder.crt"), "nonce": challenge["nonce"], "signature": signature}).to_string()
    }

    fn present(&mut self, proof: &str) -> Value {
        self.ask("POST /.qshield/proof", "", proof)
    }
}

/// Waits for what lies between the `nth` `start`, counting from 1, and the next `end`.
fn read_between(client: &mut Process, nth: usize, start: &str, end: &str) -> String {
    client.wait_for_times(nth, start);
    loop {
        let output = client.output();
        if let Some((found, _)) = output.split(start).nth(nth).unwrap().split_once(end) {
            return found.to_owned();
        }
        client.wait_for_times(output.matches(end).count() + 1, end);
    }
}

/// Writes OpenSSL's `holder.key`, and `holder.crt` for it from our CA.
fn enrol(listener: &HttpListener, kind: KeyKind) {
    let sandbox = &listener.sandbox;
    certificates::key(sandbox, "holder", kind.recipe);
    openssl::run(sandbox, "req -new -key holder.key -subj /CN=holder -out holder.csr");
    let grants = format!("--name {CLIENT_NAME} --tenant acme --role submitter");
    sandbox.json(&format!("ca sign holder.csr --dir ca --usage client --out holder {grants}"));
}

fn listener() -> HttpListener {
    HttpListener::start("web_service.py", QUICK_ROOT, "hybrid", Some("/v1/acme/jobs"))
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn openssl_earns_a_token_with_each_kind_of_key() {
    let listener = listener();
    for (kind, signing, authentication) in [
        (ML_DSA_65, "", "quantum-safe"),
        (SLH_DSA, "", "quantum-safe"),
        (ED25519, "", "classical"),
        (P256, "-digest sha256", "classical"),
        (P384, "-digest sha384", "classical"),
        (P521, "-digest sha512", "classical"),
        (RSA, PSS, "classical"),
    ] {
        enrol(&listener, kind);
        let mut connection = Connection::open(&listener);
        let proof = connection.proof(&listener, &connection.exporter.clone(), signing);
        let granted = connection.present(&proof);
        logged(
            &granted,
            json!({
                "token_type": "Bearer", "expires_in": 600, "identity": CLIENT_NAME, "tenant": "acme",
                "roles": ["submitter"], "audience": "jobs", "authentication": authentication,
            }),
        );

        let bearer =
            format!("Authorization: Bearer {}\r\n", granted["access_token"].as_str().unwrap());
        let told = Connection::open(&listener).ask("PUT /v1/acme/jobs", &bearer, "");
        logged(
            &told,
            json!({"x-qshield-identity": CLIENT_NAME, "x-qshield-authentication": authentication}),
        );
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_proof_is_good_once() {
    let listener = listener();
    enrol(&listener, ML_DSA_65);
    let mut connection = Connection::open(&listener);
    let proof = connection.proof(&listener, &connection.exporter.clone(), "");
    logged(&connection.present(&proof), json!({"identity": CLIENT_NAME}));
    logged(&connection.present(&proof), json!({"error": "refused_challenge"}));
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn a_proof_made_for_another_connection_is_refused() {
    let listener = listener();
    enrol(&listener, ML_DSA_65);
    let (holders, mut relay) = (Connection::open(&listener), Connection::open(&listener));
    let proof = relay.proof(&listener, &holders.exporter, "");
    logged(&relay.present(&proof), json!({"error": "refused_certificate"}));
}
