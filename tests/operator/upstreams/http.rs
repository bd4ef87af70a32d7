//! Requests among several services, some of which fail.

use std::io::Write;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use super::{Blackhole, HEALTHY, MAX_TRIALS};
use crate::http::http2;
use crate::http::proxy::PUBLIC;
use crate::support::backend::{self, Manual};
use crate::support::http::{ANY_CLIENT, Mirror, TRUST, ask, read_answer, read_head, send};
use crate::support::{Gateway, Sandbox, eventually, relay};

/// Answers with a status that the test can change. `/busy` always gets 503.
struct Service {
    address: SocketAddr,
    status: Arc<AtomicU16>,
    connections: Arc<AtomicUsize>,
}

impl Service {
    fn new(status: u16) -> Self {
        let (status, connections) =
            (Arc::new(AtomicU16::new(status)), Arc::<AtomicUsize>::default());
        let shared = (status.clone(), connections.clone());
        let address = backend::with(move |mut stream| {
            shared.1.fetch_add(1, SeqCst);
            while let Ok(head) = read_head(&mut stream) {
                let status = if head.contains(" /busy ") { 503 } else { shared.0.load(SeqCst) };
                let answer = format!("HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n");
                let _ = stream.write_all(answer.as_bytes());
            }
        });
        Self { address, status, connections }
    }
}

fn configure(sandbox: &Sandbox, to: &[SocketAddr], rest: &str) {
    let to = Vec::from_iter(to.iter().map(ToString::to_string));
    sandbox.write(
        "q.toml",
        format!("admin = 0\n[[serve]]\nlisten = 0\nprotocol = 'http'\nto = {to:?}\n{rest}"),
    );
}

fn serve(sandbox: &Sandbox, to: &[SocketAddr], rest: &str) -> Gateway {
    configure(sandbox, to, rest);
    sandbox.start("run q.toml")
}

fn bad_services_get_no_requests_once_known(keys: &str) {
    let (sandbox, good) = (Sandbox::new(), [Mirror::new(), Mirror::new()]);
    let ((_held, hung), busy, dropping) = (backend::silent(), Service::new(503), Blackhole::new());
    let all = [hung, good[0].address, busy.address, dropping.address, good[1].address];
    let keys = format!("balance = 'round-robin'\ndial_timeout = '300ms'\n{keys}\n{PUBLIC}");
    let gateway = serve(&sandbox, &all, &keys);
    eventually("all three are known", || {
        std::thread::scope(|scope| {
            for _ in 0..15 {
                let mut client = sandbox.open(&gateway, None);
                client.sock.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
                scope.spawn(move || ask(&mut client, "GET /", ""));
            }
        });
        gateway.metric(HEALTHY, "") == 2
    });

    gateway.reload_and_wait();
    assert_eq!(gateway.metric(HEALTHY, ""), 2);
    let before = good.each_ref().map(Mirror::requests);
    let fails = |_: &usize| {
        let mut client = sandbox.open(&gateway, None);
        client.sock.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        !ask(&mut client, "POST /", "").is_ok_and(|answer| answer.code == 200)
    };
    assert!((0..50).filter(fails).count() <= MAX_TRIALS);
    assert!((0..2).all(|index| good[index].requests() >= before[index] + 23));
}

#[test]
fn timeouts_and_503s_eject_a_service() {
    bad_services_get_no_requests_once_known("response_timeout = '600ms'");
}

#[test]
fn clients_that_give_up_eject_a_hung_service() {
    bad_services_get_no_requests_once_known("");
}

#[test]
fn health_checks_take_bad_services_out() {
    bad_services_get_no_requests_once_known("health_check = '/up'\nhealth_check_timeout = '1s'");
}

#[test]
fn one_trial_brings_a_service_back_and_a_failed_one_costs_its_client_nothing() {
    let (sandbox, services) = (Sandbox::new(), [503, 503, 200].map(Service::new));
    let addresses = services.each_ref().map(|service| service.address);
    let gateway = serve(&sandbox, &addresses, PUBLIC);
    let mut client = sandbox.open(&gateway, None);
    let mut code = || ask(&mut client, "GET /", "").unwrap().code;
    assert_eq!([(); 7].map(|()| code()), [503, 503, 503, 503, 503, 503, 200]);

    services[1].status.store(204, SeqCst);
    eventually("the second is back", || {
        let code = code();
        assert_ne!(code, 503);
        code == 204
    });
    assert_eq!(code(), 204);
    assert_eq!(gateway.selections(addresses[0]), 4);
    gateway.wait_for_health(addresses[1], true);
}

#[test]
fn an_ejected_service_that_is_left_alone_recovers_with_its_next_answer() {
    let (sandbox, [first, second]) = (Sandbox::new(), [503, 200].map(Service::new));
    let gateway = serve(&sandbox, &[first.address, second.address], PUBLIC);
    let mut client = sandbox.open(&gateway, None);
    (0..3).for_each(|_| assert_eq!(ask(&mut client, "GET /", "").unwrap().code, 503));
    configure(&sandbox, &[first.address], PUBLIC);
    gateway.wait_for("reloaded");
    assert_eq!(gateway.metric(HEALTHY, ""), 0);
    first.status.store(200, SeqCst);
    assert_eq!(ask(&mut client, "GET /", "").unwrap().code, 200);
    assert_eq!(gateway.metric(HEALTHY, ""), 1);
}

#[test]
fn one_tenants_errors_eject_nothing_for_another() {
    let (sandbox, services) = (Sandbox::with_ca(), [200, 204].map(Service::new));
    for name in ["acme", "globex"] {
        sandbox.issue(name, &format!("--tenant {name}"));
    }
    let addresses = services.each_ref().map(|service| service.address);
    let gateway = serve(&sandbox, &addresses, &format!("{TRUST}{ANY_CLIENT}"));
    let [mut acme, mut globex] = ["acme", "globex"].map(|name| sandbox.open(&gateway, Some(name)));
    (0..3).for_each(|_| assert_eq!(ask(&mut acme, "GET /busy", "").unwrap().code, 503));
    assert_eq!(ask(&mut acme, "GET /", "").unwrap().code, 204);
    (0..9).for_each(|_| assert_eq!(ask(&mut acme, "GET /busy", "").unwrap().code, 503));
    assert!(gateway.admin("/readyz").starts_with("HTTP/1.1 200"));
    assert_eq!(ask(&mut globex, "GET /", "").unwrap().code, 200);
    assert_eq!(ask(&mut acme, "GET /", "").unwrap().code, 200);
}

#[test]
fn only_a_safe_request_moves_on_from_a_service_that_took_it() {
    let (sandbox, dying, standby) = (Sandbox::new(), Manual::new(), Mirror::new());
    let gateway = serve(&sandbox, &[dying.address, standby.address], PUBLIC);
    for (asked, code, passed_on) in [("DELETE /", 502, 0), ("POST /", 502, 0), ("GET /", 200, 1)] {
        let mut client = sandbox.open(&gateway, None);
        send(&mut client, asked, "").unwrap();
        read_head(&mut dying.accept()).unwrap();
        assert_eq!((read_answer(&mut client).unwrap().code, standby.requests()), (code, passed_on));
    }
}

#[test]
fn checks_change_a_services_health_at_their_thresholds() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let keys = "health_check = '/Up?deep=1'\nhealth_check_host = 'api.test'\nhealth_check_rise = 3\n\
        health_check_fall = 2\nhealth_check_interval = '10ms'\nhealth_check_timeout = '1m'\n";
    let gateway = serve(&sandbox, &[service.address], &format!("{keys}{PUBLIC}"));
    let mut check = service.accept();
    assert!(gateway.admin("/readyz").contains("not checked yet"));
    for (status, health) in
        [(302, 1), (404, 1), (200, 1), (500, 1), (500, 0), (200, 0), (200, 0), (200, 1)]
    {
        let head = read_head(&mut check).unwrap();
        assert!(head.starts_with("GET /Up?deep=1 HTTP/1.1\r\nhost: api.test\r\n"), "{head}");
        write!(check, "HTTP/1.1 {status} X\r\ncontent-length: 0\r\n\r\n").unwrap();
        // The next check begins only once this one has been counted.
        check = service.accept();
        assert_eq!(gateway.metric(HEALTHY, ""), health);
        gateway.reload_and_wait();
    }
}

#[test]
fn a_check_speaks_http2_where_the_route_does() {
    let sandbox = Sandbox::new();
    let keys = format!("upstream_http = 2\nhealth_check = '/'\n{PUBLIC}");
    let gateway = serve(&sandbox, &[http2::echo()], &keys);
    eventually("it passes", || gateway.admin("/readyz").starts_with("HTTP/1.1 200"));
}

#[test]
fn one_tenants_slow_http2_dial_holds_up_no_other() {
    let (sandbox, path) = (Sandbox::with_ca(), Manual::new());
    let names = ["known", "slow", "new"];
    for name in names {
        sandbox.issue(name, &format!("--tenant {name}"));
    }
    let service = sandbox.serve(&format!("--alpn h2 --to {}", http2::echo()));
    let keys = "upstream_tls = {}\nupstream_http = 2\nhandshake_timeout = '1m'\n";
    let gateway = serve(&sandbox, &[path.address], &format!("{TRUST}{keys}{ANY_CLIENT}"));
    let [mut known, mut slow, mut new] = names.map(|name| sandbox.open(&gateway, Some(name)));
    let to = service.address();
    let let_through = |dial| std::thread::spawn(move || relay::splice(&[], &dial, to));
    send(&mut known, "GET /", "").unwrap();
    let_through(path.accept());
    assert_eq!(read_answer(&mut known).unwrap().code, 200);

    send(&mut slow, "GET /", "").unwrap();
    let stalled = path.accept();
    assert_eq!(ask(&mut known, "GET /", "").unwrap().code, 200);
    send(&mut new, "GET /", "").unwrap();
    let_through(path.accept());
    assert_eq!(read_answer(&mut new).unwrap().code, 200);
    let_through(stalled);
    assert_eq!(read_answer(&mut slow).unwrap().code, 200);
}

#[test]
fn a_pooled_connection_outlives_a_reload_and_an_unlisted_address_leaves_nothing() {
    let (sandbox, [kept, removed]) = (Sandbox::new(), [200, 200].map(Service::new));
    let keys = format!("balance = 'round-robin'\n{PUBLIC}");
    let gateway = serve(&sandbox, &[kept.address, removed.address], &keys);
    let mut client = sandbox.open(&gateway, None);
    (0..2).for_each(|_| assert_eq!(ask(&mut client, "GET /", "").unwrap().code, 200));
    configure(&sandbox, &[kept.address], &keys);
    gateway.wait_for("reloaded");
    assert_eq!(ask(&mut client, "GET /", "").unwrap().code, 200);
    assert_eq!((kept.connections.load(SeqCst), gateway.selections(kept.address)), (1, 2));
    assert!(!gateway.admin("/metrics").contains(&removed.address.to_string()));
}

#[test]
fn a_pooled_connection_is_reused_only_while_the_new_settings_would_make_it() {
    for (version, service) in [("1.1", Mirror::new().address), ("2", http2::echo())] {
        let sandbox = Sandbox::with_ca();
        for name in ["api", "old", "new"] {
            sandbox.issue(name, "");
        }
        let flags = "--cert api.crt --key api.key --client-ca ca/root.crt --alpn h2,http/1.1";
        let upstream = sandbox.serve(&format!("--to {service} {flags}"));
        let keys = |name: &str, policy: &str| {
            format!(
                "upstream_http = '{version}'\n{PUBLIC}[serve.upstream_tls]\nserver_name = 'api.test'\n\
                 ca = 'ca/root.crt'\ncrl = 'ca/crl.pem'\ncert = '{name}.crt'\nkey = '{name}.key'\npolicy = '{policy}'"
            )
        };
        let gateway = serve(&sandbox, &[upstream.address()], &keys("old", "hybrid"));
        let verdict = || ask(&mut sandbox.open(&gateway, None), "GET /", "").unwrap().verdict();
        assert_eq!(verdict(), "200");
        sandbox.write("p.toml", "extends = 'hybrid'\nkey_exchange = 'SecP256r1MLKEM768'");
        for (name, policy, dials) in
            [("old", "hybrid", 1), ("new", "hybrid", 2), ("new", "p.toml", 3)]
        {
            configure(&sandbox, &[upstream.address()], &keys(name, policy));
            gateway.reload_and_wait();
            assert_eq!(verdict(), "200");
            assert_eq!(upstream.metric("qshield_handshakes_total", ""), dials);
        }
        sandbox.ok("ca revoke --dir ca --cert api.crt");
        upstream.wait_for_metric("qshield_connections_live", "", 0);
        assert_eq!(verdict(), "502 revoked");
    }
}
