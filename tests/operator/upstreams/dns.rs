//! A name with several addresses, as the system's resolver gets it from a DNS server.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use super::{Echo, HEALTHY, shares};
use crate::limits::numbered;
use crate::support::client::{read_until_reset, tcp};
use crate::support::{
    Finished, Load, PATIENCE, Sandbox, assert_reason, eventually, in_own_network,
};

const OWN_RESOLVER: &str = "file=$(mktemp); echo nameserver 127.0.0.1 > $file; \
    mount --bind $file /etc/resolv.conf; rm $file";
const NAME: &str = "db.test:8443";

/// Gives every name these hosts of 127.0.1.0/24, rotating them. With none it answers SERVFAIL.
#[derive(Clone, Default)]
struct Dns {
    hosts: Arc<Mutex<Vec<u8>>>,
    queries: Arc<AtomicUsize>,
}

impl Dns {
    fn start(hosts: &[u8]) -> Self {
        let (dns, socket) = (Self::default(), UdpSocket::bind("127.0.0.1:53").unwrap());
        dns.set(hosts);
        let (server, mut query) = (dns.clone(), [0; 512]);
        std::thread::spawn(move || {
            while let Ok((length, client)) = socket.recv_from(&mut query) {
                socket.send_to(&server.answer(&query[..length]), client).unwrap();
            }
        });
        dns
    }

    fn set(&self, hosts: &[u8]) {
        *self.hosts.lock().unwrap() = hosts.to_vec();
    }

    fn answer(&self, query: &[u8]) -> Vec<u8> {
        let (mut answer, mut hosts) = (query.to_vec(), self.hosts.lock().unwrap());
        answer[2..4].copy_from_slice(&[0x81, if hosts.is_empty() { 0x82 } else { 0x80 }]);
        if query.ends_with(&[0, 1, 0, 1]) && !hosts.is_empty() {
            self.queries.fetch_add(1, SeqCst);
            answer[7] = hosts.len() as u8;
            for host in hosts.iter() {
                answer.extend([0xc0, 12, 0, 1, 0, 1, 0, 0, 0, 5, 0, 4, 127, 0, 1, *host]);
            }
            hosts.rotate_left(1);
        }
        answer
    }
}

fn host(number: usize) -> SocketAddr {
    ([127, 0, 1, number as u8], 8443).into()
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn traffic_follows_a_names_addresses_and_outlasts_servfail() {
    in_own_network(OWN_RESOLVER, || {
        let (sandbox, services) = (Sandbox::for_replicas(), [(); 3].map(|()| Echo::new()));
        let servers = [0, 1, 2].map(|index| sandbox.replica(host(index + 1), &services[index]));
        let dns = Dns::start(&[1, 2]);
        let clients = ["--balance round-robin", "--balance round-robin --link"]
            .map(|flags| sandbox.connect_to_replicas(&[NAME], flags));
        let all_share = |expected: [usize; 3]| {
            for client in &clients {
                eventually("the shares are even", || shares(client, &services, 12) == expected);
            }
        };
        let under_load = |change: &dyn Fn()| {
            let load = Load::on(&clients.each_ref().map(|client| client.address()));
            change();
            load.go_on_for(20);
            load.finish();
        };
        all_share([6, 6, 0]);
        let line = clients[0].access(0);
        assert_eq!(line["upstream"], NAME);
        assert!(line["upstream_address"].as_str().unwrap().starts_with("127.0.1."));
        // Each server resumes only the sessions that it began.
        assert!(clients[0].metric("qshield_resumptions_total", "") >= 8);

        under_load(&|| {
            dns.set(&[1, 2, 3]);
            clients.iter().for_each(|client| client.wait_for_health(host(3), true));
        });
        all_share([4, 4, 4]);

        under_load(&|| {
            dns.set(&[]);
            for client in &clients {
                client.wait_for("can't resolve db.test, so its last addresses stay");
                client.reload_and_wait();
                assert_eq!(client.metric("qshield_upstream_resolves", ""), 0);
            }
        });
        all_share([4, 4, 4]);

        under_load(&|| {
            dns.set(&[2, 3]);
            clients.iter().for_each(|client| client.wait_for_metric(HEALTHY, "", 2));
        });
        all_share([0, 6, 6]);
        assert_eq!(servers[0].json_line(0, "\"change\":\"closed\"")["outcome"], "ok");
    });
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn a_server_that_is_replaced_between_two_lookups_costs_no_connection() {
    in_own_network(OWN_RESOLVER, || {
        let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
        let mut servers = [0, 1].map(|index| sandbox.replica(host(index + 1), &services[index]));
        let dns = Dns::start(&[1]);
        let client = sandbox.connect_to_replicas(&[NAME], "");
        assert_eq!(shares(&client, &services, 1), [1, 0]);
        dns.set(&[2]);
        // An answer that has only just come isn't asked for again.
        std::thread::sleep(std::time::Duration::from_millis(300));
        servers[0].kill();
        assert_eq!(shares(&client, &services, 3), [0, 3]);
    });
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn failover_stays_with_one_address_until_nftables_drops_its_packets() {
    in_own_network(OWN_RESOLVER, || {
        let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
        let _servers = [0, 1].map(|index| sandbox.replica(host(index + 1), &services[index]));
        let dns = Dns::start(&[]);
        let client = sandbox.connect_to_replicas(&[NAME], "--dial-timeout 2s");
        read_until_reset(tcp(client.address()));
        assert_reason(&client.access(0), "dial_failed", "can't resolve its name");

        dns.set(&[1, 2]);
        client.wait_for_metric(HEALTHY, "", 2);
        assert_eq!(shares(&client, &services, 3), [3, 0]);
        eventually("the answer has rotated", || dns.queries.load(SeqCst) > 1);
        assert_eq!(shares(&client, &services, 3), [3, 0]);

        let nft = |rules: &str| {
            assert_eq!(Finished::run(sandbox.command("/usr/sbin/nft", rules)).code, 0)
        };
        nft(
            "table ip t { chain c { type filter hook input priority 0; ip daddr 127.0.1.1 drop; }; }",
        );
        assert_eq!(shares(&client, &services, 10), [0, 10]);
        client.reload_and_wait();
        assert_eq!(shares(&client, &services, 10), [0, 10]);
        assert_eq!(client.metric("qshield_timeouts_total", "dial"), 1);
        nft("delete table ip t");
        client.wait_for_health(host(1), true);
        assert_eq!(shares(&client, &services, 3), [3, 0]);
    });
}

/// Gives `db.test` this many addresses, which drop every packet.
fn with_silent_addresses(count: usize, test: impl FnOnce()) {
    let setup = format!(
        "ip route add 198.18.0.0/16 dev lo; file=$(mktemp); \
         for n in $(seq {count}); do echo 198.18.$((n / 200)).$((n % 200 + 1)) db.test; done > $file; \
         mount --bind $file /etc/hosts; echo multi on > $file.conf; \
         mount --bind $file.conf /etc/host.conf; rm $file $file.conf"
    );
    in_own_network(&setup, test);
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn a_name_has_1024_addresses_and_a_connection_waits_for_four() {
    with_silent_addresses(1025, || {
        let sandbox = Sandbox::new();
        let client = sandbox.connect(&format!("--to {NAME} --dial-timeout 2s"));
        client.wait_for_metric("qshield_upstream_resolves", "", 1);
        assert_eq!(client.admin("/metrics").matches("qshield_upstream_healthy{").count(), 1024);
        read_until_reset(tcp(client.address()));
        let line = client.outcome("dial_timeout");
        assert_eq!(line["reason"].as_str().unwrap().matches("no answer").count(), 4);
    });
}

#[test]
#[ignore = "needs a network namespace; run scripts/ci/system-tests"]
fn the_129th_lookup_waits_for_another_to_end() {
    let setup =
        OWN_RESOLVER.replace("> $file;", "> $file; echo options timeout:30 no-aaaa >> $file;");
    in_own_network(&setup, || {
        let (sandbox, socket) = (Sandbox::new(), UdpSocket::bind("127.0.0.1:53").unwrap());
        socket.set_read_timeout(Some(PATIENCE)).unwrap();
        let flags = numbered(129, "--to db#.test:1 ");
        let _client = sandbox.connect(&flags);
        let queries = Vec::from_iter((0..128).map(|_| next_query(&socket).unwrap()));
        socket.set_nonblocking(true).unwrap();
        assert!(next_query(&socket).is_none());
        socket.set_nonblocking(false).unwrap();
        let dns = Dns::default();
        dns.set(&[1]);
        socket.send_to(&dns.answer(&queries[0].0), queries[0].1).unwrap();
        let (next, _) = next_query(&socket).unwrap();
        assert!(queries.iter().all(|(earlier, _)| earlier[12..] != next[12..]));
    });
}

fn next_query(socket: &UdpSocket) -> Option<(Vec<u8>, SocketAddr)> {
    let mut query = [0; 512];
    let (length, from) = socket.recv_from(&mut query).ok()?;
    Some((query[..length].to_vec(), from))
}
