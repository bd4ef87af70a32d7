//! What the documents of the protocols, formats and libraries underneath ask of qshield.

use std::io::{Read, Write};

use serde_json::{Value, json};

use crate::http::proxy::PUBLIC;
use crate::limits::frames::{DATA, END_HEADERS, GOAWAY, HEADERS, PING, SETTINGS};
use crate::support::backend::{self, Manual};
use crate::support::client::tcp;
use crate::support::{Fleet, Sandbox, column};

#[test]
fn direct_tls_to_postgres_must_name_its_protocol() {
    let sandbox = Sandbox::with_ca();
    sandbox.issue("a", "");
    let to = backend::echo();
    let serve = sandbox.serve(&format!("--protocol postgres --client-ca ca/root.crt --to {to}"));
    let through = |flags: &str| {
        let flags = format!("--cert a.crt --key a.key {flags}");
        let tunnel = sandbox.connect(&format!("--to {} {flags}", serve.address()));
        let mut client = tcp(tunnel.address());
        client.write_all(b"\0\0\0\x08\0\x03\0\0").and_then(|()| client.read_exact(&mut [0; 8]))
    };
    assert!(through("").is_err());
    assert!(serve.access(0)["reason"].as_str().unwrap().contains("no ALPN"));
    through("--alpn postgresql").unwrap();
}

#[test]
fn a_burst_of_small_http2_messages_waits_for_a_slow_service() {
    let frame = |kind: u8, flags: u8, stream: u8, body: &[u8]| {
        [&[0, 0, body.len() as u8, kind, flags, 0, 0, 0, stream], body].concat()
    };
    // It never answers the gateway's hello, so nothing takes the upload.
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let gateway = sandbox.serve_http(service.address, &format!("upstream_tls = {{}}\n{PUBLIC}"));
    let carrier = sandbox.connect(&format!("--to {} --alpn h2", gateway.address()));

    let mut client = tcp(carrier.address());
    let burst = [
        b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
        frame(SETTINGS, 0, 0, &[]),
        // POST https://localhost/
        frame(HEADERS, END_HEADERS, 1, b"\x83\x87\x84\x01\x09localhost"),
        // Within the window that every connection starts with.
        frame(DATA, 0, 1, &[0; 8]).repeat(8000),
        frame(PING, 0, 0, &[0; 8]),
    ];
    client.write_all(&burst.concat()).unwrap();
    let mut head = [0; 9];
    while head[3] != PING {
        client.read_exact(&mut head).unwrap();
        let mut body = vec![0; u16::from_be_bytes([head[1], head[2]]).into()];
        client.read_exact(&mut body).unwrap();
        assert_ne!(head[3], GOAWAY, "{}", body.escape_ascii());
    }
}

#[test]
fn a_database_url_that_promises_more_than_it_gets_is_refused() {
    let (sandbox, (_port, address)) = (Sandbox::new(), backend::dead());
    for (query, variable, problem) in [
        ("sslMode=verify-full", None, "parameter 1 "),
        ("sslmode=verify-full&sslpassword=hunter2", None, "parameter 2 "),
        ("sslmode=require&sslrootcert=ca.crt", None, "only sslmode=verify-full checks"),
        ("sslmode=verify-ca&sslrootcert=ca.crt", None, "any public CA"),
        ("sslmode=require", Some(("PGSSLROOTCERT", "ca.crt")), "only sslmode=verify-full checks"),
        ("", Some(("PGSSLMODE", "verify-ca")), "any public CA"),
    ] {
        let url = format!("postgres://me:hunter2@{address}/db?{query}");
        let mut command = sandbox.qshield(&format!("control serve --listen 0 --database {url}"));
        let done = command.envs(variable).output().unwrap();
        let said = String::from_utf8_lossy(&done.stderr);
        assert!(!done.status.success() && said.contains(problem), "{query}: {said}");
        assert!(!said.contains("hunter2"), "{said}");
    }
}

#[test]
fn a_failed_backup_leaves_nothing_that_could_be_restored() {
    let mut fleet = Fleet::new();
    fleet.kill_plane();
    let path = fleet.sandbox.path("home/control/control.db");
    let mut database = std::fs::read(&path).unwrap();
    // The first table's page. The schema stays whole, so the copy begins.
    database[4096..8192].fill(0xff);
    std::fs::write(path, database).unwrap();

    std::fs::create_dir(fleet.sandbox.path("backups")).unwrap();
    fleet.sandbox.fails("control backup backups/copy.db", 1, "malformed");
    assert_eq!(std::fs::read_dir(fleet.sandbox.path("backups")).unwrap().count(), 0);
}

fn cbom_of(findings: Value) -> Value {
    let sandbox = Sandbox::new();
    sandbox.write("scan.json", json!({ "schema": 1, "findings": findings }).to_string());
    serde_json::from_str(&sandbox.ok("report scan.json --format cbom")).unwrap()
}

#[test]
fn each_cbom_has_a_serial_number_of_its_own() {
    let [one, other] = [(); 2].map(|()| cbom_of(json!([]))["serialNumber"].take());
    assert_ne!(one, other);
    let groups: Vec<_> = one.as_str().unwrap()["urn:uuid:".len()..].split('-').collect();
    assert_eq!(Vec::from_iter(groups.iter().map(|group| group.len())), [8, 4, 4, 4, 12]);
    assert!(groups[2].starts_with('4') && groups[3].starts_with(['8', '9', 'a', 'b']), "{one}");
}

#[test]
fn a_cbom_says_that_a_service_uses_nothing_only_if_that_is_known() {
    let bom = cbom_of(json!([
        { "server": "192.0.2.1:1", "status": "unknown" },
        { "server": "192.0.2.1:80", "status": "cleartext" },
    ]));
    let services = bom["services"].as_array().unwrap();
    let cleartext = services.iter().find(|one| one["name"] == "192.0.2.1:80").unwrap();
    assert_eq!(services.len(), 2);
    assert_eq!(bom["dependencies"], json!([{ "ref": cleartext["bom-ref"], "dependsOn": [] }]));
}

#[test]
fn a_cbom_has_each_version_that_a_server_takes_and_ssl_isnt_a_later_tls() {
    let bom = cbom_of(json!([
        { "server": "192.0.2.1:443", "protocol": "tls", "version": "SSLv2" },
        { "server": "192.0.2.2:443", "protocol": "quic", "version": "TLSv1.3" },
        { "server": "192.0.2.3:443", "protocol": "tls", "version": "TLSv1.2",
          "supported": { "versions": ["SSLv3", "TLSv1.0", "TLSv1.2"] } },
    ]));
    let components = bom["components"].as_array().unwrap();
    for (name, kind, version) in [
        ("SSLv2", "other", Some("2")),
        ("SSLv3", "other", Some("3")),
        ("TLSv1.0", "tls", Some("1.0")),
        ("TLSv1.2", "tls", Some("1.2")),
        ("QUIC with TLSv1.3", "other", None),
    ] {
        let found = components.iter().find(|one| one["name"] == name).unwrap();
        let properties = &found["cryptoProperties"]["protocolProperties"];
        assert_eq!((&properties["type"], properties["version"].as_str()), (&json!(kind), version));
    }
    assert_eq!(components.len(), 5, "{}", column(&bom["components"], "name"));
}
