//! CRLs that a gateway fetches.

use std::io::{BufRead, BufReader, Write};
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use base64ct::{Base64, Encoding};
use rustix::process::Signal;

use crate::support::client::{Client, ping, read_until_reset};
use crate::support::http::read_head;
use crate::support::{Sandbox, assert_says, backend, eventually};

/// Gives every request the answer that it was last told to.
struct CrlServer {
    address: SocketAddr,
    answer: Arc<Mutex<Vec<u8>>>,
}

impl CrlServer {
    fn with(body: &[u8]) -> Self {
        let answer = Arc::<Mutex<Vec<u8>>>::default();
        let shared = answer.clone();
        let address = backend::with(move |mut stream| {
            let request = BufReader::new(&stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            let answer = shared.lock().unwrap().clone();
            let _ = stream.write_all(&answer);
        });
        let server = Self { address, answer };
        server.answer("200 OK", body);
        server
    }

    fn answer(&self, status: &str, body: &[u8]) {
        let head = format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n", body.len());
        *self.answer.lock().unwrap() = [head.as_bytes(), body].concat();
    }

    fn flags(&self) -> String {
        format!("--client-ca ca/root.crt --crl http://{}/crl.pem", self.address)
    }
}

/// The PEM blocks of the CA's CRL file: the issuing CA's CRL, the root's, and their certificates.
fn blocks(sandbox: &Sandbox) -> Vec<String> {
    let all = sandbox.read("ca/crl.pem");
    all.split("-----BEGIN").skip(1).map(|block| format!("-----BEGIN{block}")).collect()
}

#[test]
fn a_crl_is_fetched_again_before_it_lapses_and_a_revocation_resets_the_connection() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("stolen", "");
    sandbox.ok("ca crl --dir ca --valid 4s");
    let server = CrlServer::with(&sandbox.bytes("ca/crl.pem"));
    let gateway = sandbox.serve_echo(&server.flags());
    let live = Client::with_identity(&sandbox, "stolen").open(gateway.address()).unwrap();
    eventually("it has fetched twice", || {
        gateway.metric("qshield_crl_fetches_total", "\"ok\"") > 1
    });

    sandbox.ok("ca revoke --dir ca --name stolen.test");
    server.answer("200 OK", &sandbox.bytes("ca/crl.pem"));
    assert!(read_until_reset(live).is_empty());
    gateway.outcome("revoked");
    assert_says(
        &gateway.admin("/metrics"),
        &format!("{{file=\"http://{}/crl.pem\"", server.address),
    );
}

#[test]
fn the_last_good_copy_stays_through_every_bad_answer_and_a_restart() {
    let (sandbox, stranger) = (Sandbox::with_ca(), Sandbox::with_ca());
    sandbox.issue("kept", "");
    sandbox.issue("stolen", "");
    let older = sandbox.bytes("ca/crl.pem");
    sandbox.ok("ca revoke --dir ca --name stolen.test");
    let server = CrlServer::with(&sandbox.bytes("ca/crl.pem"));
    let gateway = sandbox.serve_echo(&server.flags());
    gateway.wait_for_metric("qshield_crl_fetch_up", "", 1);
    let [kept, stolen] = ["kept", "stolen"].map(|name| Client::with_identity(&sandbox, name));
    let mut live = kept.open(gateway.address()).unwrap();

    for (status, body, cause) in [
        ("503 Service Unavailable", Vec::new(), "the server answered 503"),
        ("302 Found\r\nLocation: /elsewhere", Vec::new(), "redirects to /elsewhere"),
        ("200 OK", b"<html>".to_vec(), "not a CRL"),
        ("200 OK", older, "is older than the last"),
        ("200 OK", stranger.bytes("ca/crl.pem"), "isn't from a CA that is trusted here"),
        ("200 OK", blocks(&sandbox)[1].clone().into_bytes(), "is no longer there"),
        ("200 OK", vec![0; (64 << 20) + 1], "over the limit of 65536 KiB"),
    ] {
        server.answer(status, &body);
        gateway.signal(Signal::HUP);
        assert_says(&gateway.wait_for(cause), "the last good copy stays");
        gateway.wait_for_metric("qshield_crl_fetch_up", "", 0);
        ping(&mut live).unwrap();
    }

    server.answer("503 Service Unavailable", b"");
    drop(gateway);
    let gateway = sandbox.serve_echo(&format!("{} --crl-refresh 1s", server.flags()));
    kept.visit(gateway.address()).unwrap();
    assert!(stolen.visit(gateway.address()).is_err());
    gateway.wait_for("the server answered 503");
    // An issuing CA's CRL may go once the root has revoked that CA.
    let issuer = qshield_pki::Certificate::load_all(&sandbox.path("ca/issuing/1.crt")).unwrap();
    sandbox.ok("ca roll --dir ca");
    sandbox.ok(&format!("ca revoke --dir ca --serial {}", issuer[0].serial()));
    server.answer("200 OK", &sandbox.bytes("ca/crl.pem"));
    gateway.wait_for_metric("qshield_crl_fetch_up", "", 1);
    eventually("it is refused", || kept.visit(gateway.address()).is_err());
}

#[test]
fn an_issuing_cas_bare_crl_comes_over_https_and_takes_its_certificate_from_a_file() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("web", "--name 127.0.0.1");
    let [issuing, root] = [0, 1].map(|index| CrlServer::with(blocks(&sandbox)[index].as_bytes()));
    let front = sandbox.serve(&format!("--to {} --cert web.crt --key web.key", issuing.address));
    let flags = format!("{} --crl https://{}/issuing.crl", root.flags(), front.address());

    sandbox.fails(&format!("serve --listen 0 {flags}"), 1, "name it in a gateway's `crl_issuer`");
    let gateway = sandbox.serve_echo(&format!("{flags} --crl-issuer ca/issuing/1.crt"));
    Client::with_identity(&sandbox, "web").visit(gateway.address()).unwrap();
    gateway.wait_for_metric("qshield_crl_fetch_up", "", 2);
}

#[test]
fn with_no_copy_and_no_server_it_doesnt_start_and_a_check_writes_nothing() {
    let sandbox = Sandbox::with_ca();
    let (_held, dead) = backend::dead();
    let serve = |crl: &str| format!("serve --listen 0 --client-ca ca/root.crt --crl {crl}");
    let cause = format!("no copy from before: http://{dead}/a.crl: can't connect");
    sandbox.fails(&serve(&format!("http://{dead}/a.crl")), 1, &cause);
    sandbox.fails(&serve("ldap://dc.example/crl"), 2, "only http:// and https://");
    sandbox.fails(&serve("ca/crl.pem --crl-refresh 0s"), 2, "give 1s or more");

    let server = CrlServer::with(&sandbox.bytes("ca/crl.pem"));
    let url = format!("http://{}/", server.address);
    sandbox.write(
        "q.toml",
        format!("[[serve]]\nlisten = 0\nclient_ca = 'ca/root.crt'\ncrl = '{url}'"),
    );
    sandbox.ok("run q.toml --check");
    assert!(!sandbox.path("home/crl-downloads").exists());
}

#[test]
fn a_forged_expired_root_doesnt_excuse_dropping_the_crl_that_revokes_a_trusted_ca() {
    let sandbox = Sandbox::with_ca();
    let issuers_own = blocks(&sandbox)[0].clone();
    sandbox.ok("ca roll --dir ca");
    sandbox.ok("ca revoke --dir ca --cert ca/issuing/1.crt");
    let is_crl = |block: &String| block.starts_with("-----BEGIN X509 CRL");
    let roots = blocks(&sandbox).into_iter().rfind(is_crl).unwrap();

    let root = sandbox.read("ca/root.crt");
    let mut der =
        Base64::decode_vec(&String::from_iter(root.lines().filter(|line| !line.starts_with('-'))))
            .unwrap();
    let not_after = der
        .windows(15)
        .position(|time| time.starts_with(b"\x17\x0d") && time.ends_with(b"Z"))
        .unwrap()
        + 15;
    let year: &[u8] = if der[not_after] == 0x17 { b"20" } else { b"2020" };
    der[not_after + 2..][..year.len()].copy_from_slice(year);
    let forged = format!(
        "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
        Base64::encode_string(&der)
    );

    let server = CrlServer::with([issuers_own.as_str(), &roots, &forged].concat().as_bytes());
    let gateway = sandbox.serve_echo(&server.flags().replace("root.crt", "issuing/1.crt"));
    server.answer("200 OK", issuers_own.as_bytes());
    gateway.signal(Signal::HUP);
    gateway.wait_for("is no longer there");
}

#[test]
fn a_new_url_that_hangs_holds_up_no_revocation_and_applies_once_it_answers() {
    let (sandbox, server) = (Sandbox::with_ca(), backend::Manual::new());
    sandbox.issue("stolen", "");
    let settings = |more: &str| {
        let listener = "listen = 0\nclient_ca = 'ca/root.crt'";
        format!(
            "admin = 0\n[[serve]]\n{listener}\nto = '{}'\ncrl = ['ca/crl.pem', {more}]",
            backend::echo()
        )
    };
    sandbox.write("q.toml", settings(""));
    let gateway = sandbox.start("run q.toml");
    let live = Client::with_identity(&sandbox, "stolen").open(gateway.address()).unwrap();

    sandbox.write("q.toml", settings(&format!("'http://{}/'", server.address)));
    let mut fetch = server.accept();
    gateway.wait_for("no answer yet; the reload is tried again");
    sandbox.ok("ca revoke --dir ca --name stolen.test");
    assert!(read_until_reset(live).is_empty());
    assert!(!server.was_dialled());

    let crl = sandbox.read("ca/crl.pem");
    read_head(&mut fetch).unwrap();
    write!(fetch, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{crl}", crl.len()).unwrap();
    gateway.wait_for_metric("qshield_settings_current", "", 1);
}
