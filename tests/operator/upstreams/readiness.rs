//! `/readyz`, and load balancers' checks of the admin port.

use std::io::{self, Write};
use std::net::TcpListener;
use std::time::{Duration, SystemTime};

use qshield_crypto::algorithm::ML_DSA_65;
use qshield_pki::Usage;
use rustix::process::Signal;

use super::{Echo, shares};
use crate::gateway::routing::PROXY_HEADER;
use crate::support::client::{Client, tcp};
use crate::support::pki::Ca;
use crate::support::{Fleet, Gateway, Sandbox, assert_says, backend, eventually};

impl Gateway {
    fn readiness_through_proxy(&self) -> String {
        let mut stream = tcp(self.admin_address());
        stream.write_all(&[PROXY_HEADER, b"GET /readyz HTTP/1.0\r\n\r\n"].concat()).unwrap();
        io::read_to_string(stream).unwrap_or_default()
    }

    #[track_caller]
    fn wait_until_ready(&self) {
        eventually("it is ready", || self.admin("/readyz").starts_with("HTTP/1.1 200"));
    }

    #[track_caller]
    fn wait_until_not_ready(&self, reason: &str) {
        eventually(&format!("it isn't ready: {reason}"), || {
            let answer = self.admin("/readyz");
            answer.starts_with("HTTP/1.1 503") && answer.contains(reason)
        });
    }
}

#[test]
fn readiness_follows_the_upstream_and_returns_with_no_traffic() {
    let (sandbox, address) = (Sandbox::new(), backend::lasting_address());
    let checking =
        sandbox.serve(&format!("--to {address} --health-check tcp --health-check-interval 50ms"));
    let passive = sandbox.serve(&format!("--to {address}"));
    assert!(Client::modern(&sandbox).open(passive.address()).is_err());
    for gateway in [&checking, &passive] {
        gateway.wait_until_not_ready(&format!("no healthy upstream: {address}: "));
        assert_says(&gateway.admin("/healthz"), "200 OK");
    }
    let _service = TcpListener::bind(address).unwrap();
    [checking, passive].iter().for_each(Gateway::wait_until_ready);
}

#[test]
fn a_listener_is_ready_while_any_of_its_routes_can_serve() {
    let (sandbox, (_held, dead)) = (Sandbox::new(), backend::dead());
    let configure = |other| {
        let route = format!("[[serve.route]]\nsni = 'a.test'\nto = '{dead}'");
        let listener = format!("listen = 0\nlabel = 'web'\nhealth_check = 'tcp'\nto = '{other}'");
        sandbox.write("q.toml", format!("admin = 0\n[[serve]]\n{listener}\n{route}"));
    };
    configure(backend::echo());
    let gateway = sandbox.start("run q.toml");
    gateway.wait_until_ready();
    assert_says(&gateway.admin("/readyz"), "\nlistener web, route a.test: no healthy upstream");
    configure(dead);
    gateway.wait_until_not_ready("\nlistener web: no healthy upstream");
}

#[test]
fn an_expired_certificate_a_lapsed_crl_and_a_stop_each_end_readiness() {
    let sandbox = Sandbox::with_ca();
    let ca = Ca::new(&sandbox, "other.crt", &ML_DSA_65);
    ca.issue("short.pem", "localhost", Usage::Server, SystemTime::now() + Duration::from_secs(4));
    let expiring = sandbox.serve_echo("--cert short.pem");
    sandbox.ok("ca crl --dir ca --valid 2s");
    let lapsing = sandbox.serve_echo("--client-ca ca/root.crt --crl ca/crl.pem --crl-grace 2s");
    expiring.wait_until_not_ready("the certificate short.pem expired at ");
    lapsing.wait_until_not_ready("the CRL in ca/crl.pem lapsed at ");

    ca.server("short.pem", "localhost");
    sandbox.ok("ca crl --dir ca");
    [&expiring, &lapsing].into_iter().for_each(Gateway::wait_until_ready);
    let _open = Client::trusting(&sandbox, "other.crt").open(expiring.address()).unwrap();
    expiring.signal(Signal::TERM);
    expiring.wait_until_not_ready("stopping");
}

#[test]
fn the_admin_port_takes_a_proxy_header_only_from_a_listed_source() {
    let sandbox = Sandbox::new();
    for (network, is_taken) in [("127.0.0.0/8", true), ("192.0.2.0/24", false)] {
        let gateway = sandbox.serve(&format!("--accept-proxy {network}"));
        let answer = gateway.readiness_through_proxy();
        assert_eq!(answer.ends_with("\r\n\r\nready\n"), is_taken, "{answer}");
        assert_says(&gateway.admin("/readyz"), "200 OK");
    }
}

#[test]
fn a_node_is_ready_only_once_it_has_enrolled() {
    let mut fleet = Fleet::new();
    let invite = fleet.invite("web");
    fleet.kill_plane();
    let flags =
        format!("serve --listen 0 --admin 0 --accept-proxy 127.0.0.1 --home web --join {invite}");
    let node = Gateway::spawn(fleet.sandbox.qshield(&flags));
    node.wait_until_not_ready("not yet enrolled");
    assert_says(&node.readiness_through_proxy(), "not yet enrolled");
    fleet.start_plane();
    node.wait_until_ready();
}

#[test]
fn a_check_of_a_servers_admin_port_avoids_it_while_its_service_is_down() {
    let (sandbox, services) = (Sandbox::for_replicas(), [Echo::new()]);
    let ((_held, dead), admin) = (backend::dead(), backend::lasting_address());
    let mut listen = backend::lasting_address();
    let flags = "--cert db.pem --client-ca ca.crt --health-check tcp";
    let _broken =
        sandbox.start(&format!("serve --listen {listen} --admin {admin} --to {dead} {flags}"));
    let broken = listen;
    // The other server has the same ports, on an address of its own.
    let std::net::IpAddr::V4(ip) = listen.ip() else { unreachable!() };
    listen.set_ip(std::net::Ipv4Addr::from_bits(ip.to_bits() ^ 1 << 22).into());
    let (port, to) = (admin.port(), services[0].address);
    let working = sandbox.start(&format!(
        "serve --listen {listen} --admin {}:{port} --to {to} {flags}",
        listen.ip()
    ));
    working.wait_until_ready();

    let flags = format!("--health-check /readyz --health-check-port {port}");
    let client = sandbox.connect_to_replicas(&[broken, listen], &flags);
    client.wait_for("is unhealthy: health check: /readyz answered 503");
    assert_eq!(shares(&client, &services, 3), [3]);
    client.wait_until_ready();
}
