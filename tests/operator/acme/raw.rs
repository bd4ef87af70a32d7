//! An ACME client that sends whatever a test tells it to.

use std::io::{Read, Write};
use std::net::SocketAddr;

use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair, KeyPair};
use aws_lc_rs::{digest, hmac, rand};
use base64ct::{Base64UrlUnpadded, Encoding};
use serde_json::{Value, json};

use super::SERVER_CA;
use crate::support::Sandbox;
use crate::support::client::{Client, Tls, tcp};

pub struct Account {
    tls: Client,
    server: SocketAddr,
    pub key: EcdsaKeyPair,
    /// Absent until it has registered.
    pub url: Option<String>,
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    head: String,
    pub text: String,
}

pub fn encode(bytes: impl AsRef<[u8]>) -> String {
    Base64UrlUnpadded::encode_string(bytes.as_ref())
}

fn jws(header: &Value, payload: &Value, sign: impl Fn(&[u8]) -> Vec<u8>) -> Value {
    let protected = encode(header.to_string());
    let payload = if payload.is_null() { String::new() } else { encode(payload.to_string()) };
    let signature = encode(sign(format!("{protected}.{payload}").as_bytes()));
    json!({ "protected": protected, "payload": payload, "signature": signature })
}

impl Account {
    pub fn new(sandbox: &Sandbox, server: SocketAddr) -> Self {
        let key = EcdsaKeyPair::generate(&ECDSA_P256_SHA256_FIXED_SIGNING).unwrap();
        Self { tls: Client::trusting(sandbox, SERVER_CA), server, key, url: None }
    }

    /// Under the binding key in `ID.key`.
    pub fn registered(sandbox: &Sandbox, server: SocketAddr, id: &str) -> Self {
        let account = Self::new(sandbox, server);
        let answer = account.register(account.binding(id, &sandbox.read(&format!("{id}.key"))));
        assert_eq!(answer.status, 201, "{answer:?}");
        Self { url: Some(answer.header("location")), ..account }
    }

    pub fn at(&self, path: &str) -> String {
        format!("https://{}/{path}", self.server)
    }

    pub fn jwk(&self) -> Value {
        let (x, y) = self.key.public_key().as_ref()[1..].split_at(32);
        json!({ "crv": "P-256", "kty": "EC", "x": encode(x), "y": encode(y) })
    }

    pub fn thumbprint(&self) -> String {
        encode(digest::digest(&digest::SHA256, self.jwk().to_string().as_bytes()))
    }

    pub fn binding(&self, id: &str, secret: &str) -> Value {
        let key =
            hmac::Key::new(hmac::HMAC_SHA256, &Base64UrlUnpadded::decode_vec(secret).unwrap());
        let header = json!({ "alg": "HS256", "kid": id, "url": self.at("new-account") });
        jws(&header, &self.jwk(), |message| hmac::sign(&key, message).as_ref().to_vec())
    }

    pub fn register(&self, binding: Value) -> Answer {
        self.post(&self.at("new-account"), json!({ "externalAccountBinding": binding }))
    }

    pub fn order(&self, names: &[&str]) -> Answer {
        self.post(&self.at("new-order"), Self::order_for(names))
    }

    pub fn order_for(names: &[&str]) -> Value {
        let identifier = |name: &&str| json!({ "type": if name.parse::<std::net::IpAddr>().is_ok() { "ip" } else { "dns" }, "value": name });
        json!({ "identifiers": Vec::from_iter(names.iter().map(identifier)) })
    }

    /// With a fresh nonce.
    pub fn header(&self, url: &str) -> Value {
        let nonce = self.send("HEAD", &self.at("new-nonce"), "").header("replay-nonce");
        match &self.url {
            Some(kid) => json!({ "alg": "ES256", "url": url, "nonce": nonce, "kid": kid }),
            None => json!({ "alg": "ES256", "url": url, "nonce": nonce, "jwk": self.jwk() }),
        }
    }

    pub fn sign(&self, header: &Value, payload: &Value) -> Value {
        jws(header, payload, |message| {
            self.key.sign(&rand::SystemRandom::new(), message).unwrap().as_ref().to_vec()
        })
    }

    /// A null payload makes it a POST-as-GET.
    pub fn post(&self, url: &str, payload: Value) -> Answer {
        self.send("POST", url, &self.sign(&self.header(url), &payload).to_string())
    }

    pub fn send(&self, method: &str, url: &str, body: &str) -> Answer {
        let mut stream = self.connect();
        self.write(&mut stream, method, url, body);
        Answer::read(stream)
    }

    pub fn connect(&self) -> Tls {
        self.tls.handshake(tcp(self.server), "localhost").unwrap()
    }

    pub fn write(&self, stream: &mut Tls, method: &str, url: &str, body: &str) {
        let path = url.strip_prefix(&self.at("")).unwrap();
        let fields = "Host: ca\r\nConnection: close\r\nContent-Type: application/jose+json";
        let request = format!(
            "{method} /{path} HTTP/1.1\r\n{fields}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();
    }
}

impl Answer {
    pub fn read(mut stream: Tls) -> Self {
        let mut response = Vec::new();
        let _ = stream.read_to_end(&mut response);
        let response = String::from_utf8(response).unwrap();
        let (head, text) = response.split_once("\r\n\r\n").unwrap();
        Self { status: head[9..12].parse().unwrap(), head: head.to_owned(), text: text.to_owned() }
    }

    #[track_caller]
    pub fn header(&self, name: &str) -> String {
        let found = self.head.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(": "));
        found.unwrap_or_else(|| panic!("no {name} in {self:?}")).to_owned()
    }

    /// The text at a JSON pointer.
    #[track_caller]
    pub fn get(&self, pointer: &str) -> String {
        let body: Value = self.text.parse().unwrap_or_default();
        let found = body.pointer(pointer).and_then(Value::as_str);
        found.unwrap_or_else(|| panic!("no {pointer} in {self:?}")).to_owned()
    }

    #[track_caller]
    pub fn assert_problem(&self, kind: &str, detail: &str) {
        assert_eq!(self.get("/type"), format!("urn:ietf:params:acme:error:{kind}"), "{self:?}");
        assert!(self.status >= 400 && self.get("/detail").contains(detail), "{self:?}");
        self.header("replay-nonce");
    }
}
