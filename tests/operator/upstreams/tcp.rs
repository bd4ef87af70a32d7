//! Telling a cleartext TCP service's health from its connections, and from checks.

use std::io::{Read, Write};
use std::time::Duration;

use super::{Blackhole, Echo, HEALTHY, MAX_TRIALS, shares};
use crate::support::backend::{self, Manual};
use crate::support::client::{ping, tcp};
use crate::support::http::read_head;
use crate::support::{Sandbox, eventually};

#[test]
fn hung_closing_and_packet_dropping_services_get_no_connections_once_known() {
    let (sandbox, services) = (Sandbox::new(), [(); 2].map(|()| Echo::new()));
    let ((_held, hung), closing, dropping) =
        (backend::silent(), backend::with(drop), Blackhole::new());
    let all = [hung, services[0].address, closing, dropping.address, services[1].address];
    let to: String = all.iter().map(|one| format!(" --to {one}")).collect();
    let server = sandbox.serve(&format!("{to} --balance round-robin --dial-timeout 300ms"));
    let client = sandbox.connect(&format!("--to {}", server.address()));

    eventually("all three are known", || {
        std::thread::scope(|scope| {
            for _ in 0..15 {
                let mut stream = tcp(client.address());
                stream.set_read_timeout(Some(Duration::from_secs(1))).unwrap();
                scope.spawn(move || ping(&mut stream));
            }
        });
        server.metric(HEALTHY, "") == 2
    });
    server.reload_and_wait();
    assert_eq!(server.metric(HEALTHY, ""), 2);
    services.iter().for_each(|service| _ = service.take());
    let fails = |_: &usize| {
        let mut stream = tcp(client.address());
        stream.set_read_timeout(Some(Duration::from_secs(5))).unwrap();
        ping(&mut stream).is_err()
    };
    assert!((0..30).filter(fails).count() <= MAX_TRIALS);
    assert!(services.iter().all(|service| service.take() >= 13));
}

#[test]
fn a_service_that_never_answers_by_design_stays_in_use() {
    let (sandbox, standby) = (Sandbox::new(), Manual::new());
    let sink = backend::with(|mut stream| drop(stream.read_to_end(&mut Vec::new())));
    let server = sandbox.serve(&format!("--to {sink} --to {}", standby.address));
    let client = sandbox.connect(&format!("--to {}", server.address()));
    for (index, message) in ["", "<14>a line of syslog"].repeat(4).into_iter().enumerate() {
        tcp(client.address()).write_all(message.as_bytes()).unwrap();
        assert_eq!(server.access(index)["upstream"], sink.to_string());
    }
    assert!(server.metric(HEALTHY, "") == 2 && !standby.was_dialled());
}

#[test]
fn a_tls_check_finds_a_server_that_refuses_our_certificate() {
    let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
    let strict = sandbox.serve_echo("--cert db.pem --client-ca ca.crt --allow api");
    let willing = sandbox.replica(backend::lasting_address(), &services[1]);
    let client =
        sandbox.connect_to_replicas(&[strict.address(), willing.address()], "--health-check tls");
    client.wait_for(&format!("upstream {} is unhealthy: health check: ", strict.address()));
    assert_eq!(shares(&client, &services, 3), [0, 3]);
    assert_eq!(client.metric("qshield_handshakes_total", ""), 3);
}

#[test]
fn a_check_begins_with_a_local_proxy_header_where_connections_send_one() {
    let (sandbox, service) = (Sandbox::new(), Manual::new());
    let _server =
        sandbox.serve(&format!("--to {} --send-proxy --health-check tcp", service.address));
    let mut sent = Vec::new();
    service.accept().read_to_end(&mut sent).unwrap();
    assert_eq!(sent, b"\r\n\r\n\0\r\nQUIT\n\x20\0\0\0");
}

#[test]
fn an_http_check_reaches_the_service_over_a_link() {
    let (sandbox, service) = (Sandbox::for_replicas(), Manual::new());
    let server =
        sandbox.serve(&format!("--to {} --link --cert db.pem --client-ca ca.crt", service.address));
    let flags = "--link --health-check /up --health-check-timeout 1m";
    let client = sandbox.connect_to_replicas(&[server.address()], flags);
    let mut check = service.accept();
    let head = read_head(&mut check).unwrap();
    assert!(head.starts_with("GET /up HTTP/1.1\r\nhost: db\r\n"), "{head}");
    check.write_all(b"HTTP/1.1 500 Oops\r\ncontent-length: 0\r\n\r\n").unwrap();
    client.wait_for("is unhealthy: health check: /up answered 500");
}
