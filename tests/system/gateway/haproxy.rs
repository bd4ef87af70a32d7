//! HAProxy as an independent reader and writer of the PROXY protocol, and as a load balancer in front.

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;

use serde_json::json;

use crate::peers::Process;
use crate::peers::openssl::{self, PROBE, TRUST_LOCAL_CA, Visit};
use crate::support::expect::refused;
use crate::support::{Sandbox, backend, logged};

/// Clients come from here, so that their address can't be mistaken for a proxy's.
const CLIENT_IP: &str = "127.0.0.7";

/// Starts HAProxy with one TCP listener. It logs each connection when that ends.
fn haproxy(sandbox: &Sandbox, bind_options: &str, server: &str) -> (Process, SocketAddr) {
    let config = format!(
        "global
            maxconn 16
        listen relay
            bind fd@0 {bind_options}
            timeout connect 30s
            timeout client 30s
            timeout server 30s
            log stdout format raw daemon
            log-format 'from=%ci:%cp to=%fi:%fp authority=%[fc_pp_authority] end'
            server next {server}\n"
    );
    sandbox.write("haproxy.cfg", config);
    // Handing over a listening socket leaves no port to guess and no start-up to wait for.
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let command = sandbox.command("/usr/sbin/haproxy", "-db -f haproxy.cfg");
    (Process::spawn_with_input(command, OwnedFd::from(listener)), address)
}

fn echo_from_client_ip(sandbox: &Sandbox, server: SocketAddr) -> bool {
    let flags = format!("{TRUST_LOCAL_CA} -bind {CLIENT_IP}:0");
    Visit::by(openssl::client(sandbox, server, &flags)).was_echoed()
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn haproxy_reads_the_header_that_serve_sends() {
    let sandbox = Sandbox::new();
    let (mut haproxy, behind) = haproxy(&sandbox, "accept-proxy", &backend::echo().to_string());
    let serve = sandbox.serve(&format!("--to {behind} --send-proxy"));
    assert!(echo_from_client_ip(&sandbox, serve.address()));

    let line = serve.access(0);
    logged(&line, json!({"outcome": "ok", "bytes_out": PROBE.len() + 1}));
    let client = line["peer"].as_str().unwrap();
    assert!(client.starts_with(CLIENT_IP), "{line}");
    haproxy.wait_for(" end");
    let expected = format!("from={client} to={} authority=localhost end", serve.address());
    assert!(haproxy.output().contains(&expected), "no {expected:?}");
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_reads_the_header_that_haproxy_sends() {
    let sandbox = Sandbox::new();
    let serve = sandbox.serve_echo("--accept-proxy 127.0.0.1/32");
    let headers =
        ["send-proxy", "send-proxy-v2", "send-proxy-v2 proxy-v2-options crc32c,unique-id"];
    for (index, header) in headers.into_iter().enumerate() {
        let server = format!("{} {header}", serve.address());
        let (mut haproxy, front) = haproxy(&sandbox, "", &server);
        assert!(echo_from_client_ip(&sandbox, front));

        let line = serve.access(index);
        logged(&line, json!({"outcome": "ok", "group": "X25519MLKEM768"}));
        let (client, via) = (line["peer"].as_str().unwrap(), line["via"].as_str().unwrap());
        assert!(client.starts_with(CLIENT_IP) && via.starts_with("127.0.0.1:"), "{line}");
        haproxy.wait_for(&format!("from={client} "));
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn serve_refuses_a_header_that_is_missing_or_from_a_stranger() {
    let (sandbox, echo) = (Sandbox::new(), backend::echo());
    for (trusted, sends, reason) in [
        ("127.0.0.1/32", "", "must send a PROXY header"),
        ("127.0.0.2/32", "send-proxy", "isn't speaking TLS"),
        ("127.0.0.2/32", "send-proxy-v2", "isn't speaking TLS"),
    ] {
        let serve = sandbox.serve(&format!("--to {echo} --accept-proxy {trusted}"));
        let (_haproxy, front) = haproxy(&sandbox, "", &format!("{} {sends}", serve.address()));
        assert!(!echo_from_client_ip(&sandbox, front));
        let line = serve.access(0);
        refused(&line, "malformed", reason);
        assert!(line["peer"].as_str().unwrap().starts_with("127.0.0.1:"), "{line}");
    }
}

#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn haproxy_follows_readiness_with_a_header_on_its_checks() {
    let (sandbox, service) = (Sandbox::new(), backend::lasting_address());
    let checks = "--health-check tcp --health-check-interval 50ms";
    let serve = sandbox.serve(&format!("--to {service} --accept-proxy 127.0.0.1/32 {checks}"));
    let server = format!(
        "{} send-proxy-v2 check check-send-proxy port {} inter 100ms\noption httpchk GET /readyz",
        serve.address(),
        serve.admin_address().port()
    );
    let (mut haproxy, _front) = haproxy(&sandbox, "", &server);
    haproxy.wait_for("is DOWN, reason: Layer7 wrong status, code: 503");
    let _service = TcpListener::bind(service).unwrap();
    haproxy.wait_for("is UP, reason: Layer7 check passed, code: 200");
}

/// Its default check is `OPTIONS / HTTP/1.0`, with neither a host nor a server name.
#[test]
#[ignore = "needs real peers; run scripts/ci/system-tests"]
fn haproxys_default_http_check_passes_through_an_http_listener_and_its_redirect() {
    let (sandbox, service) = (Sandbox::new(), backend::http(String::new()));
    let serve = sandbox.serve(&format!(
        "--protocol http --public --policy compatible --to {service} --accept-proxy 127.0.0.1 \
         --redirect-from 0 --redirect-port 443"
    ));
    for (server, code) in [
        (format!("{} check-ssl verify none send-proxy", serve.address()), 200),
        (format!("{} send-proxy-v2 proxy-v2-options crc32c", serve.listener(1)), 308),
    ] {
        let checks = "check check-send-proxy inter 1s\noption httpchk\noption log-health-checks";
        let (mut haproxy, _front) = haproxy(&sandbox, "", &format!("{server} {checks}"));
        haproxy.wait_for(&format!("Layer7 check passed, code: {code}"));
    }
}
