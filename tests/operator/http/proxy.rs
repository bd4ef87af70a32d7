//! What an HTTP listener does to requests and answers on their way through.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::backend::{self, Manual};
use crate::support::client::{Tls, ping, read_until_reset};
use crate::support::http::{
    ANY_CLIENT, Mirror, TRUST, ask, bearer, read_answer, read_head, read_through, send,
};
use crate::support::{Gateway, Sandbox, eventually, logged};

pub const PUBLIC: &str = "[[serve.rule]]\npublic = true\nmethods = '*'\npaths = '/**'\n";
pub const WEBSOCKET: &str = "Connection: keep-alive, Upgrade\r\nUpgrade: websocket\r\n";
pub const SWITCHING: &str =
    "HTTP/1.1 101 Switching Protocols\r\nConnection: upgrade\r\nUpgrade: websocket\r\n\r\n";
const EMPTY_OK: &[u8] = b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n";

struct Open {
    sandbox: Sandbox,
    service: Manual,
    gateway: Gateway,
}

impl Open {
    fn new(keys: &str) -> Self {
        let (sandbox, service) = (Sandbox::new(), Manual::new());
        let gateway = sandbox.serve_http(service.address, &format!("{keys}\n{PUBLIC}"));
        Self { sandbox, service, gateway }
    }

    /// Both ends of a request whose head has arrived, and that head.
    fn start(&self, asked: &str, headers: &str) -> (Tls, TcpStream, String) {
        let mut client = self.sandbox.open(&self.gateway, None);
        send(&mut client, asked, headers).unwrap();
        let mut service = self.service.accept();
        let head = read_head(&mut service).unwrap();
        (client, service, head)
    }
}

pub fn request_line(gateway: &Gateway, index: usize) -> Value {
    gateway.json_line(index, "\"event\":\"request\"")
}

#[test]
fn the_service_hears_who_called_and_only_from_the_gateway() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    sandbox.issue("a", "--tenant Acme --role b,a");
    sandbox.issue("old", "--tenant acme --algorithm Ed25519");
    let legacy = "[[serve.rule]]\nroles = '*'\nmethods = 'GET'\npaths = '/old'\nlegacy = true\n";
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{PUBLIC}{legacy}"));
    let token = sandbox.token(&gateway, "a", "");
    let forged = "X-Qshield-Roles: admin\r\nx_qshield_tenant: evil\r\nX.Qshield.Identity: evil\r\n\
                  X-Forwarded-For: 192.0.2.1\r\nForwarded: for=evil\r\nX-HTTP-Method-Override: DELETE\r\n\
                  X-Original-URL: /admin\r\nUpgrade: h2c\r\nX-Private: 1\r\nX-Kept: 1\r\n\
                  Connection: upgrade, x-private, x-qshield-tenant, host\r\n";
    let seen = |identity, asked: &str, more: &str| {
        let answer =
            ask(&mut sandbox.open(&gateway, identity), asked, &format!("{forged}{more}")).unwrap();
        let mut lines: Vec<String> =
            answer.body.trim().lines().skip(1).map(str::to_owned).collect();
        lines.sort();
        lines.join("; ")
    };
    let anonymous = "host: localhost; via: 1.1 qshield; x-forwarded-for: 127.0.0.1; x-forwarded-proto: https; x-kept: 1";
    let named = format!(
        "{anonymous}; x-qshield-authentication: quantum-safe; x-qshield-identity: a.test; x-qshield-roles: a,b; x-qshield-tenant: acme"
    );
    assert_eq!(seen(None, "GET /", ""), anonymous);
    assert_eq!(seen(Some("a"), "GET /", ""), named);
    assert_eq!(seen(None, "GET /?secret=1", &bearer(&token)), named);
    assert_eq!(
        seen(Some("a"), "GET /", "Authorization: Bearer theirs\r\n"),
        format!("authorization: Bearer theirs; {named}")
    );
    assert_eq!(seen(Some("old"), "GET /", ""), anonymous);
    assert_eq!(
        seen(Some("old"), "GET /old", ""),
        format!(
            "{anonymous}; x-qshield-authentication: classical; x-qshield-identity: old.test; x-qshield-tenant: acme"
        )
    );

    let line = gateway.json_line(0, "\"path\":\"/old\"");
    logged(&line, json!({"identity": "old.test", "client_signature": "Ed25519"}));
    assert_eq!(line["downgrade"], true);
    gateway.wait_for_metric("qshield_downgrades_total", "request", 2);
    assert!(
        !gateway.log().contains("secret")
            && !gateway.log().contains(token.rsplit('.').next().unwrap())
    );
}

#[test]
fn bodies_stream_both_ways_before_either_has_ended() {
    let open = Open::new("");
    let (mut client, mut service, head) =
        open.start("GET /", "Transfer-Encoding: chunked\r\nTrailer: x-qshield-roles, x-sum\r\n");
    assert!(head.contains("transfer-encoding: chunked"), "{head}");
    service.write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n").unwrap();
    read_head(&mut client).unwrap();
    for _ in 0..3 {
        client.write_all(b"2\r\nup\r\n").unwrap();
        read_through(&mut service, "up\r\n").unwrap();
        service.write_all(b"4\r\ndown\r\n").unwrap();
        read_through(&mut client, "down\r\n").unwrap();
    }
    client.write_all(b"0\r\nx-qshield-roles: admin\r\nx-sum: 6\r\n\r\n").unwrap();
    assert_eq!(read_head(&mut service).unwrap(), "0\r\nx-sum: 6\r\n\r\n");
    service.write_all(b"0\r\n\r\n").unwrap();
    let line = request_line(&open.gateway, 0);
    assert!(line["outcome"] == "ok" && line["bytes_in"] == 6 && line["bytes_out"] == 12, "{line}");
}

#[test]
fn a_body_that_is_cut_short_never_looks_whole() {
    let open = Open::new("");
    let (mut client, mut service, _) = open.start("GET /", "");
    service
        .write_all(b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n4\r\nhalf\r\n")
        .unwrap();
    read_through(&mut client, "half\r\n").unwrap();
    drop(service);
    assert!(read_until_reset(client).is_empty());
    assert_eq!(request_line(&open.gateway, 0)["outcome"], "upstream_aborted");

    let (mut client, mut service, _) = open.start("PUT /", "Transfer-Encoding: chunked\r\n");
    client.write_all(b"4\r\nhalf\r\n").unwrap();
    read_through(&mut service, "half\r\n").unwrap();
    drop(client);
    assert!(read_until_reset(service).is_empty());
    assert_eq!(request_line(&open.gateway, 1)["outcome"], "client_aborted");
}

#[test]
fn a_request_has_one_length_by_the_time_the_service_sees_it() {
    let open = Open::new("");
    let (_, _, head) =
        open.start("POST /", "Content-Length: 3\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na");
    assert!(head.contains("chunked") && !head.contains("content-length"), "{head}");
    let (_, _, head) =
        open.start("GET /", "Content-Length: 2\r\nConnection: content-length\r\n\r\n");
    assert!(head.contains("content-length: 2"), "{head}");
    let (_, _, head) = open.start("POST /", "Content-Length: 2\r\nContent-Length: 2\r\n\r\n");
    assert_eq!(head.matches("content-length: 2\r\n").count(), 1, "{head}");
    for headers in [
        "Transfer-Encoding: gzip, chunked\r\n",
        "Content-Length: 1\r\nContent-Length: 2\r\n",
        "A : b\r\n",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: identity\r\n",
        "Transfer-Encoding: chunked\r\nTransfer-Encoding: chunked\r\n",
        "Transfer-Encoding: xchunked\r\nContent-Length: 1\r\n",
        "Transfer-Encoding:\r\n chunked\r\n",
        "Content-Length: +1\r\n",
        "A: b\rContent-Length: 1\r\n",
    ] {
        let answer = ask(&mut open.sandbox.open(&open.gateway, None), "POST /", headers).unwrap();
        assert_eq!(answer.code, 400, "{headers}");
    }
    assert!(!open.service.was_dialled());
}

#[test]
fn clients_share_a_connection_and_only_a_harmless_request_is_sent_twice() {
    let open = Open::new("");
    let (mut first, mut kept, _) = open.start("GET /1", "");
    kept.write_all(EMPTY_OK).unwrap();
    read_answer(&mut first).unwrap();
    request_line(&open.gateway, 0);

    let mut second = open.sandbox.open(&open.gateway, None);
    send(&mut second, "GET /2", "").unwrap();
    assert!(read_head(&mut kept).unwrap().starts_with("GET /2 "));
    drop(kept);
    let mut fresh = open.service.accept();
    assert!(read_head(&mut fresh).unwrap().starts_with("GET /2 "));
    fresh.write_all(EMPTY_OK).unwrap();
    assert_eq!(read_answer(&mut second).unwrap().verdict(), "200");
    request_line(&open.gateway, 1);

    send(&mut second, "POST /3", "").unwrap();
    read_head(&mut fresh).unwrap();
    drop(fresh);
    assert_eq!(read_answer(&mut second).unwrap().verdict(), "502 upstream_aborted");
    assert!(!open.service.was_dialled());
}

#[test]
fn a_body_is_the_last_on_its_connection_unless_the_service_is_known_to_read_it() {
    for (keys, is_kept) in [("", false), ("reuse_after_body = true", true)] {
        let open = Open::new(keys);
        let (mut client, mut service, head) = open.start("PUT /1", "Content-Length: 2\r\n\r\n");
        assert_eq!(head.contains("connection: close"), !is_kept, "{head}");
        read_through(&mut service, "\r\n").unwrap();
        service.write_all(EMPTY_OK).unwrap();
        read_answer(&mut client).unwrap();
        send(&mut client, "GET /2", "").unwrap();
        assert_eq!(read_head(&mut service).is_ok(), is_kept);
    }
}

/// Sends a body until the gateway takes no more, then gives the answer's code.
pub fn upload_until_stalled(client: &mut Tls) -> u16 {
    client.sock.set_write_timeout(Some(Duration::from_millis(200))).unwrap();
    while client.conn.writer().write(&[0; 16 << 10]).is_ok() && client.flush().is_ok() {}
    read_answer(&mut Reader(client)).unwrap().code
}

/// Reads without first trying to send what is queued.
struct Reader<'a>(&'a mut Tls);

impl Read for Reader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        while self.0.conn.wants_read() && self.0.conn.read_tls(&mut self.0.sock)? > 0 {
            self.0.conn.process_new_packets().unwrap();
        }
        self.0.conn.reader().read(buffer)
    }
}

pub const ENDLESS: &str = "Content-Length: 9000000000\r\n";

#[test]
fn a_service_that_stops_reading_holds_no_request_past_its_timeout() {
    let open = Open::new("response_timeout = '1s'");
    let (mut client, stalled, _) = open.start("PUT /", ENDLESS);
    assert_eq!(upload_until_stalled(&mut client), 504);
    assert_eq!(request_line(&open.gateway, 0)["outcome"], "response_timeout");
    eventually("it is reset", || (&stalled).write_all(b"x").is_err());
}

#[test]
fn a_success_that_cut_its_upload_short_isnt_logged_as_ok() {
    let open = Open::new("");
    let (mut client, mut service, _) = open.start("PUT /", ENDLESS);
    service.write_all(EMPTY_OK).unwrap();
    assert_eq!(read_answer(&mut client).unwrap().code, 200);
    assert_eq!(request_line(&open.gateway, 0)["outcome"], "upstream_aborted");
}

#[test]
fn an_answer_in_mid_upload_reaches_the_client() {
    let sandbox = Sandbox::new();
    let service = backend::with(|mut stream| {
        std::io::copy(&mut (&stream).take(1 << 20), &mut std::io::sink()).unwrap();
        stream.write_all(b"HTTP/1.1 413 Too Large\r\ncontent-length: 0\r\n\r\n").unwrap();
    });
    let gateway = sandbox.serve_http(service, PUBLIC);
    for _ in 0..4 {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, "PUT /", ENDLESS).unwrap();
        assert_eq!(upload_until_stalled(&mut client), 413);
    }
}

#[test]
fn a_failing_service_gets_a_status_that_doesnt_give_its_address() {
    let (sandbox, (_socket, dead)) = (Sandbox::new(), backend::dead());
    let gateway = sandbox.serve_http(dead, PUBLIC);
    let answer = ask(&mut sandbox.open(&gateway, None), "GET /", "").unwrap();
    assert!(answer.verdict() == "502 dial_failed" && !answer.body.contains("127."), "{answer:?}");
    assert!(request_line(&gateway, 0)["reason"].as_str().unwrap().contains(&dead.to_string()));

    let open = Open::new("response_timeout = '200ms'");
    let (mut client, _silent, _) = open.start("GET /", "");
    assert_eq!(read_answer(&mut client).unwrap().verdict(), "504 response_timeout");
}

#[test]
fn heads_have_their_stated_limits() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, PUBLIC);
    let long = |bytes| format!("A: {}\r\n", "a".repeat(bytes));
    let room = (32 << 10) - "GET / HTTP/1.1\r\nHost: localhost\r\nA: \r\n\r\n".len();
    for (headers, code) in [
        (long(room), 200),
        (long(room + 1), 431),
        (long(900_000), 431),
        (long(1).repeat(99), 200),
        (long(1).repeat(100), 431),
    ] {
        assert_eq!(ask(&mut sandbox.open(&gateway, None), "GET /", &headers).unwrap().code, code);
    }
    gateway.assert_outcome("malformed", "32 KiB or 100 headers");
}

#[test]
fn an_idle_connection_is_closed_cleanly() {
    let (sandbox, service) = (Sandbox::new(), Mirror::new());
    let gateway = sandbox.serve_http(service.address, &format!("idle_timeout = '500ms'\n{PUBLIC}"));
    let mut client = sandbox.open(&gateway, None);
    ask(&mut client, "GET /", "").unwrap();
    assert_eq!(client.read(&mut [0]).unwrap(), 0);
}

#[test]
fn a_websocket_opens_only_when_both_ends_agree() {
    let open = Open::new("");
    let (mut client, mut service, head) = open.start("GET /", WEBSOCKET);
    assert!(head.contains("upgrade: websocket"), "{head}");
    service.write_all(format!("{SWITCHING}early").as_bytes()).unwrap();
    assert!(read_through(&mut client, "early").unwrap().starts_with("HTTP/1.1 101"));
    std::thread::spawn(move || std::io::copy(&mut &service, &mut &service));
    ping(&mut client).unwrap();
    crate::support::client::finish(&mut client).unwrap();
    let line = request_line(&open.gateway, 0);
    assert!(line["outcome"] == "ok" && line["code"] == 101 && line["bytes_out"] == 9, "{line}");

    // Unasked, a switch would be a tunnel past the rules.
    let (mut client, mut service, _) =
        open.start("GET /", "Connection: upgrade\r\nUpgrade: h2c\r\n");
    service.write_all(SWITCHING.as_bytes()).unwrap();
    assert_eq!(read_answer(&mut client).unwrap().code, 502);

    // Declined, what follows is still read as requests.
    let (mut client, mut service, _) = open.start("GET /", WEBSOCKET);
    service.write_all(EMPTY_OK).unwrap();
    read_answer(&mut client).unwrap();
    assert_eq!(ask(&mut client, "GET /../b", "").unwrap().code, 400);
}

#[test]
fn one_tenant_running_out_leaves_the_others_their_share() {
    let (sandbox, service) = (Sandbox::with_ca(), Mirror::new());
    for (name, tenant) in [("a1", "acme"), ("a2", "acme"), ("g", "globex"), ("big", "big")] {
        sandbox.issue(name, &format!("--tenant {tenant}"));
    }
    let limits = "limit = [{ rate = '3/h' }, { tenants = 'big', rate = '1/h', burst = 5 }]\n";
    let gateway = sandbox.serve_http(service.address, &format!("{TRUST}{limits}{PUBLIC}"));
    let passing = |identity| {
        let mut client = sandbox.open(&gateway, identity);
        (0..6).filter(|_| ask(&mut client, "GET /", "").unwrap().code == 200).count()
    };
    assert_eq!(
        [None, Some("a1"), Some("a2"), Some("g"), Some("big")].map(passing),
        [3, 3, 0, 3, 5]
    );

    gateway.signal(rustix::process::Signal::HUP);
    gateway.wait_for("reloaded");
    let answer = ask(&mut sandbox.open(&gateway, Some("a1")), "GET /", "").unwrap();
    assert!(
        answer.verdict() == "429 rate_limited" && answer.head.contains("retry-after: 1"),
        "{answer:?}"
    );
    assert_eq!(service.requests(), 14);
}

#[test]
fn a_tenants_open_requests_are_counted_until_they_end() {
    let (sandbox, service) = (Sandbox::with_ca(), Manual::new());
    sandbox.issue("a", "--tenant acme");
    let gateway =
        sandbox.serve_http(service.address, &format!("{TRUST}limit.concurrent = 1\n{ANY_CLIENT}"));
    let [mut first, mut second] = [(); 2].map(|()| sandbox.open(&gateway, Some("a")));
    send(&mut first, "GET /", "").unwrap();
    let _waiting = service.accept();
    assert_eq!(ask(&mut second, "GET /", "").unwrap().verdict(), "429 rate_limited");
    drop(first);
    gateway.outcome("client_aborted");
    send(&mut second, "GET /", "").unwrap();
    service.accept();
}

#[test]
fn http_settings_that_cant_mean_what_they_say_are_refused() {
    let sandbox = Sandbox::with_ca();
    let rule = |keys: &str| format!("{TRUST}[[serve.rule]]\n{keys}");
    for (rest, message) in [
        (ANY_CLIENT.to_owned(), "give `client_ca`"),
        (rule("methods = 'GET'\npaths = '/'"), "q.toml:9: `roles` is missing"),
        (rule("role = 'a'"), "did you mean `roles`"),
        (rule("roles = 'a'\npaths = '/'"), "`methods` is missing"),
        (rule("roles = 'a, b'"), "isn't a tenant's or a role's name"),
        (rule("methods = 'GET, POST'"), "isn't one method"),
        (rule("paths = '/jobs*'"), "a segment is plain text"),
        (rule("public = true\nmethods = '*'\npaths = '/{tenant}'"), "a public rule is for anyone"),
        (
            "limit = [{ rate = '1/s' }, { rate = '2/s' }]".to_owned(),
            "another limit is for the same tenants",
        ),
        ("limit.rate = 100".to_owned(), "isn't a rate"),
        (TRUST.replace("'keys'", "'absent'"), "make it with `qshield token rotate"),
        (TRUST.replace("'keys'", "'ca/root.key'"), "root.key: not a file of token keys"),
        (TRUST.replace("'api'", "'api', lifetime = '12h 1s'"), "from 1s to 12h"),
        ("send_proxy = true".to_owned(), "X-Forwarded-For"),
    ] {
        sandbox.configure_http(([127, 0, 0, 1], 1).into(), &rest);
        sandbox.fails("run q.toml --check", 1, message);
    }
    // Rules that a TCP listener ignored would leave the service open.
    sandbox.write("q.toml", format!("[[serve]]\nlisten = 0\nto = 1\n{PUBLIC}"));
    sandbox.fails("run q.toml --check", 1, "give the listener protocol = \"http\"");
}
