//! A gateway that gets its certificates by ACME.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use qshield_pki::{Certificate, Serial};
use rustix::process::Signal;
use serde_json::{Value, json};

use super::{SERVER_CA, sandbox_with_key, start_server};
use crate::support::client::{Client, Tls, ping, tcp};
use crate::support::http::read_head;
use crate::support::{Gateway, Sandbox, assert_says, backend, echoes, eventually};

const ISSUED: &str = "qshield_acme_server_certificates_total";

/// A CA that validates the IP address of `site`: by TLS at its port, and by HTTP at that of `web`.
struct Rig {
    sandbox: Sandbox,
    ca: SocketAddr,
    site: SocketAddr,
    web: SocketAddr,
}

impl Rig {
    fn new() -> Self {
        let [ca, site, web] = [(); 3].map(|()| backend::lasting_address());
        Self { sandbox: sandbox_with_key(), ca, site, web }
    }

    fn server(&self, flags: &str) -> Gateway {
        let ports = format!("--tls-port {} --http-port {}", self.site.port(), self.web.port());
        start_server(
            &self.sandbox,
            self.ca,
            &format!("--allow {0} --network {0} {ports} {flags}", self.site.ip()),
        )
    }

    fn gateway(&self, flags: &str) -> Gateway {
        self.sandbox.start(&format!(
            "serve --listen {} --admin 0 --to {} --name {} --acme https://{}/directory --acme-ca {SERVER_CA} \
             --acme-eab-kid team --acme-eab-key-file team.key {flags}",
            self.site,
            backend::echo(),
            self.site.ip(),
            self.ca
        ))
    }

    fn open(&self) -> Option<(Tls, Certificate)> {
        let client = Client::trusting(&self.sandbox, "ca/root.crt");
        let mut stream = client.handshake(tcp(self.site), &self.site.ip().to_string()).ok()?;
        ping(&mut stream).ok()?;
        let leaf = Certificate::from_der(stream.conn.peer_certificates()?[0].clone().into_owned());
        Some((stream, leaf.unwrap()))
    }

    /// Waits until a certificate other than `old` is served.
    fn next_after(&self, old: Option<&Certificate>) -> (Tls, Certificate) {
        let mut found = None;
        eventually("a new certificate is served", || {
            found = self.open().filter(|(_, leaf)| Some(leaf) != old);
            found.is_some()
        });
        found.unwrap()
    }

    fn revoke(&self, serial: &Serial) {
        self.sandbox.ok(&format!("ca revoke --dir ca --serial {serial}"));
    }

    /// A file in the folder for the CA, relative to the sandbox.
    fn stored(&self, file: &str) -> String {
        let mut all =
            self.sandbox.path("home/acme").read_dir().unwrap().map(|entry| entry.unwrap().path());
        let folder = all.find(|path| path.is_dir()).unwrap();
        format!("home/acme/{}/{file}", folder.file_name().unwrap().display())
    }
}

#[test]
fn it_gets_an_ml_dsa_certificate_and_keeps_it_and_its_account_while_the_ca_is_away() {
    let rig = Rig::new();
    let server = rig.server("");
    let gateway = rig.gateway("--policy post-quantum");
    let (_, first) = rig.next_after(None);
    gateway.assert_outcome("acme_challenge", "answered tls-alpn-01");
    let connect =
        rig.sandbox.connect(&format!("--to {} --ca ca/root.crt --policy post-quantum", rig.site));
    echoes(connect.address()).unwrap();
    assert_eq!(connect.access(0)["signature"], "ML-DSA-65");
    let (account, certificate) = (
        rig.stored("account.json"),
        rig.stored(&format!("names/{}/certificate.pem", rig.site.ip())),
    );
    assert_eq!([&account, &certificate].map(|file| rig.sandbox.mode(file)), [0o600; 2]);
    assert!(!gateway.log().contains(&rig.sandbox.read("team.key")));

    drop((server, gateway));
    let gateway = rig.gateway("--policy post-quantum");
    assert_eq!(rig.open().unwrap().1, first);
    assert_says(&gateway.wait_for("can't connect"), "the last one stays");
    eventually("a failure is counted", || {
        gateway.metric("qshield_acme_attempts_total", "failed") > 0
    });
    assert_eq!(gateway.metric("qshield_acme_up", ""), 0);

    let server = rig.server("");
    gateway.signal(Signal::HUP);
    gateway.wait_for_metric("qshield_acme_up", "", 1);
    assert_eq!(server.metric(ISSUED, ""), 0);
    // A damaged file is replaced, and the certificate in use serves until then.
    rig.sandbox.write(&certificate, "damaged");
    gateway.signal(Signal::HUP);
    eventually("it is replaced", || rig.open().unwrap().1 != first);
    assert_eq!(rig.sandbox.json("ca acme list-keys --dir ca")["keys"][0]["accounts"], 1);
}

#[test]
fn a_revoked_certificate_is_renewed_as_the_ca_suggests_also_after_an_upgrade() {
    let rig = Rig::new();
    let server = rig.server("");
    let gateway = rig.gateway(&format!("--acme-http {}", rig.web));
    let (mut live, first) = rig.next_after(None);
    assert_eq!(first.public_key().to_string(), "ECDSA-P256");
    gateway.wait_for("as its CA suggests");
    gateway.assert_outcome("acme_challenge", "answered http-01");

    rig.revoke(&first.serial());
    gateway.signal(Signal::HUP);
    let (_, second) = rig.next_after(Some(&first));
    assert_ne!(second.public_key(), first.public_key());

    gateway.upgrade();
    assert_eq!(rig.open().unwrap().1, second);
    rig.revoke(&second.serial());
    gateway.signal(Signal::HUP);
    rig.next_after(Some(&second));
    ping(&mut live).unwrap();
    assert_eq!(server.metric(ISSUED, ""), 3);
}

#[test]
fn renewal_comes_by_itself_even_while_the_configuration_file_is_broken() {
    let rig = Rig::new();
    let _server = rig.server("--valid 8s");
    let settings = format!(
        "[[serve]]\nlisten = '{}'\nto = '{}'\nname = '{}'\nacme = 'https://{}/directory'\nacme_ca = '{SERVER_CA}'\n\
         acme_eab_kid = 'team'\nacme_eab_key_file = 'team.key'\nacme_email = 'ops@example.test'\n",
        rig.site,
        backend::echo(),
        rig.site.ip(),
        rig.ca
    );
    rig.sandbox.write("q.toml", settings);
    rig.sandbox.ok("run q.toml --check");
    assert!(!rig.sandbox.path("home/acme").exists());
    let gateway = rig.sandbox.start("run q.toml");
    rig.sandbox.write("q.toml", "broken");
    gateway.wait_for("reload refused");
    let (_, first) = rig.next_after(None);
    rig.next_after(Some(&first));
}

#[test]
fn a_name_that_fails_harms_no_other_and_a_new_algorithm_takes_over_with_no_gap() {
    let rig = Rig::new();
    let _server = rig.server("");
    let gateway = rig.gateway("--name other.test");
    let (_, first) = rig.next_after(None);
    assert_says(&gateway.wait_for("can't get a certificate for other.test"), "rejectedIdentifier");
    gateway.wait_for_metric("qshield_acme_attempts_total", "other.test", 1);

    drop(gateway);
    let _gateway = rig.gateway("--acme-algorithm ml-dsa-44");
    eventually("it has changed", || rig.open().unwrap().1 != first);
    assert_eq!(rig.open().unwrap().1.public_key().to_string(), "ML-DSA-44");
}

#[test]
fn a_failed_validation_says_which_port_must_lead_here_and_a_new_binding_key_gets_a_new_account() {
    let rig = Rig::new();
    let (_held, dead) = backend::dead();
    let flags = format!("--allow 127.0.0.1 --network 127.0.0.1 --tls-port {}", dead.port());
    let server = start_server(&rig.sandbox, rig.ca, &flags);
    let gateway = rig.gateway("--name 127.0.0.1");
    assert_says(
        &gateway.wait_for("tls-alpn-01 failed"),
        "check that port 443 of 127.0.0.1 reaches this listener",
    );
    assert!(rig.open().is_none());
    gateway.assert_outcome("refused_policy", "no certificate here yet");

    drop((server, gateway));
    rig.sandbox.ok("ca acme remove-key team --dir ca");
    let key =
        rig.sandbox.json("ca acme add-key team --dir ca")["hmac_key"].as_str().unwrap().to_owned();
    // As some CAs' consoles give it, and as Windows saves it.
    rig.sandbox
        .write("team.key", format!("\u{feff}{}=\r\n", key.replace('-', "+").replace('_', "/")));
    let _both = (rig.server(""), rig.gateway(""));
    rig.next_after(None);
}

#[test]
fn it_stays_away_as_long_as_a_ca_asks_and_names_a_server_that_is_no_ca() {
    let too_long = format!("200 OK\r\nContent-Length: 262145\r\n\r\n{}", " ".repeat(262_145));
    for (answer, cause) in [
        (
            "503 Busy\r\nRetry-After: 7200\r\nContent-Length: 0\r\n\r\n",
            "the next attempt is in 2h: ",
        ),
        (
            "429 Busy\r\nRetry-After: 99999999999999999\r\nContent-Length: 0\r\n\r\n",
            "the next attempt is in 1day: ",
        ),
        (&*too_long, "over the limit of 256 KiB"),
        ("200 OK\r\nContent-Length: 18\r\n\r\n{\"newNonce\":\"a b\"}", "isn't an ACME directory"),
    ] {
        let (sandbox, requests) = (Sandbox::new(), Arc::new(AtomicUsize::new(0)));
        let (counted, sent) = (requests.clone(), answer.to_owned());
        let web = backend::with(move |mut stream| {
            let request = BufReader::new(&stream).lines().map_while(Result::ok);
            request.take_while(|line| !line.is_empty()).for_each(drop);
            counted.fetch_add(1, Ordering::Relaxed);
            let _ = write!(stream, "HTTP/1.1 {sent}");
        });
        let front = sandbox.serve(&format!("--to {web}"));
        let gateway = sandbox.serve(&format!(
            "--name a.test --acme https://{}/ --acme-ca home/local-ca/ca.crt",
            front.address()
        ));
        gateway.wait_for(cause);
        if answer.contains("Retry-After") {
            for round in 0..3 {
                gateway.signal(Signal::HUP);
                gateway.wait_for_nth(round, "reloaded");
            }
            assert_eq!(requests.load(Ordering::Relaxed), 1);
        }
    }
}

/// A CA that needs no validation, refuses each request for a certificate, and has this renewal information.
fn start_scripted_ca(sandbox: &Sandbox, address: SocketAddr, renewal_info: String) -> Gateway {
    let web = backend::with(move |mut stream| {
        let head = read_head(&mut stream).unwrap();
        let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
        stream.read_exact(&mut vec![0; length.map_or(0, |text| text.parse().unwrap())]).unwrap();
        let at = |path| format!("https://{address}/{path}");
        let ok = |body: Value| format!("200 OK\n{body}");
        let answer = match head.split([' ', '/']).nth(2).unwrap() {
            "directory" => ok(
                json!({ "newNonce": at("nonce"), "newAccount": at("account"), "newOrder": at("order"), "renewalInfo": at("renewal-info") }),
            ),
            "order" => {
                ok(json!({ "status": "ready", "authorizations": [], "finalize": at("finalize") }))
            }
            "finalize" => {
                format!("400 Bad\n{}", json!({ "type": "urn:ietf:params:acme:error:badCSR" }))
            }
            "renewal-info" => renewal_info.clone(),
            _ => ok(json!({})),
        };
        let (status, body) = answer.split_once('\n').unwrap();
        let headers = format!(
            "Replay-Nonce: AA\r\nLocation: {}\r\nContent-Length: {}",
            at("order"),
            body.len()
        );
        let _ = write!(stream, "HTTP/1.1 {status}\r\n{headers}\r\n\r\n{body}");
    });
    sandbox.start(&format!("serve --listen {address} --to {web} --cert front.crt --key front.key"))
}

#[test]
fn renewal_information_may_be_missing_or_broken_and_an_order_may_need_no_validation() {
    let rig = Rig::new();
    let first = (rig.server(""), rig.gateway(""));
    rig.next_after(None);
    drop(first);
    rig.sandbox.issue("front", &format!("--name {}", rig.ca.ip()));
    rig.sandbox.write(SERVER_CA, rig.sandbox.read("ca/root.crt"));
    std::fs::remove_file(rig.sandbox.path(&rig.stored("account.json"))).unwrap();

    for answer in ["404 Gone\n", "404 Gone\n{\"type\":\"about:blank\"}", "200 OK\n{}"] {
        let (_ca, gateway) =
            (start_scripted_ca(&rig.sandbox, rig.ca, answer.to_owned()), rig.gateway(""));
        eventually("it has asked", || gateway.metric("qshield_acme_attempts_total", "") > 0);
        assert_eq!(gateway.metric("qshield_acme_attempts_total", "failed"), 0, "{answer}");
    }

    let window = json!({ "start": "2020-01-01T00:00:00Z", "end": "2020-01-02T00:00:00Z" });
    let urgent = json!({ "suggestedWindow": window, "explanationURL": "https://ca.test/incident" });
    let (_ca, gateway) =
        (start_scripted_ca(&rig.sandbox, rig.ca, format!("200 OK\n{urgent}")), rig.gateway(""));
    gateway.wait_for("at https://ca.test/incident");
    assert_says(&gateway.wait_for("can't get a certificate"), "the CA said badCSR");
}

#[test]
fn two_gateways_with_one_home_share_one_order_and_either_answers_its_challenge() {
    let rig = Rig::new();
    let server = rig.server("");
    let flags = format!(
        "--name {} --acme https://{}/directory --acme-ca {SERVER_CA}",
        rig.site.ip(),
        rig.ca
    );
    // With no binding key, this one can't make an account, and the validator reaches only it.
    let front =
        rig.sandbox.start(&format!("serve --listen {} --to {} {flags}", rig.site, backend::echo()));
    front.wait_for("give `acme_eab_kid` and `acme_eab_key_file`");
    let back =
        rig.sandbox.serve(&format!("{flags} --acme-eab-kid team --acme-eab-key-file team.key"));
    back.wait_for("got a certificate");
    rig.next_after(None);
    front.assert_outcome("acme_challenge", "answered tls-alpn-01");
    assert_eq!(server.metric(ISSUED, ""), 1);
}

#[test]
fn a_ca_with_an_encrypted_key_issues_and_gives_gateways_its_crl() {
    let rig = Rig::new();
    rig.sandbox.write("pass", "open sesame\n");
    let unlocking = "--issuing-passphrase-file pass";
    rig.sandbox.ok(&format!("ca roll --dir ca {unlocking}"));
    let locked = "ca acme serve --dir ca --listen 0 --allow a.test --network 127.0.0.1";
    rig.sandbox.fails(locked, 1, "passphrase");
    let (_server, _gateway) = (rig.server(unlocking), rig.gateway(""));
    let (_, leaf) = rig.next_after(None);

    let crl = format!("--crl https://{}/crl.pem --crl-issuer {SERVER_CA} --crl-refresh 1s", rig.ca);
    let connect = rig.sandbox.connect(&format!("--to {} --ca ca/root.crt {crl}", rig.site));
    // The gateway may replace a revoked certificate before the CRL arrives, so only an open connection surely has it.
    let mut open = tcp(connect.address());
    ping(&mut open).unwrap();
    rig.sandbox.ok(&format!("ca revoke --dir ca --serial {} {unlocking}", leaf.serial()));
    eventually("it is cut off", || ping(&mut open).is_err());
    connect.outcome("revoked");
}

#[test]
fn settings_that_cant_work_are_named() {
    let (sandbox, (_held, dead)) = (Sandbox::new(), backend::dead());
    sandbox.write("bad.key", "kid: a\nkey: b\n");
    let acme = format!("--acme https://{dead}/directory");
    for (flags, code, cause) in [
        (acme.clone(), 2, "there is no name"),
        (format!("--name a.test --acme http://{dead}/"), 2, "starts with https://"),
        ("--name a.test --acme-email a@b.test".to_owned(), 2, "give the URL of the CA's directory"),
        (format!("{acme} --name *.a.test"), 2, "can't validate a wildcard"),
        (format!("{acme} --name a.test --acme-email ops"), 2, "isn't one e-mail address"),
        (format!("{acme} --name a.test --acme-eab-kid a"), 2, "`acme_eab_key_file` as well"),
        (
            format!("{acme} --name a.test --acme-eab-kid a --acme-eab-key-file bad.key"),
            1,
            "bad.key: it should hold only",
        ),
        (
            format!("{acme} --name a.test --acme-algorithm P-256 --policy cnsa2"),
            1,
            "that policy cnsa2 permits",
        ),
    ] {
        sandbox.fails(&format!("serve --listen 0 {flags}"), code, cause);
    }
    let listener = format!("[[serve]]\nlisten = 0\nname = 'a.test'\nacme = 'https://{dead}/'\n");
    sandbox.write("q.toml", format!("{listener}{listener}policy = 'cnsa2'"));
    sandbox.fails("run q.toml --check", 1, "two routes get a certificate for a.test");
}
