//! Several servers behind one `connect`, as they come and go.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use rustix::process::Signal;

use super::{Echo, is_even, shares};
use crate::support::client::{ping, read_until_reset, tcp};
use crate::support::{Load, Sandbox, assert_reason, backend, echoes, eventually, relay};

fn no_new_connection_fails_as_servers_come_and_go(flags: &str) {
    let (sandbox, services) = (Sandbox::for_replicas(), [(); 3].map(|()| Echo::new()));
    let addresses = [(); 3].map(|()| backend::lasting_address());
    let start = |index: usize| sandbox.replica(addresses[index], &services[index]);
    let (mut first, mut second) = (start(0), start(1));
    let client = sandbox.connect_to_replicas(&addresses, flags);
    let all_share = || eventually("all share", || is_even(&shares(&client, &services, 30)));

    let load = Load::on(&[client.address(); 2]);
    load.go_on_for(20);
    let _third = start(2);
    client.wait_for_health(addresses[2], true);
    load.go_on_for(20);
    first.signal(Signal::TERM);
    assert_eq!(first.wait_for_exit(), 0);
    load.go_on_for(20);
    let _first = start(0);
    load.finish();
    all_share();

    let mut open = Vec::from_iter((0..3).map(|_| tcp(client.address())));
    open.iter_mut().for_each(|stream| ping(stream).unwrap());
    let on_second = services[1].take();
    second.kill();
    let [one, killed, three] = shares(&client, &services, 20);
    assert!(killed == 0 && one > 0 && three > 0);
    assert_eq!(open.iter_mut().filter_map(|stream| ping(stream).err()).count(), on_second);
    drop(open);
    let _second = start(1);
    all_share();
}

#[test]
fn round_robin_loses_no_new_connection() {
    no_new_connection_fails_as_servers_come_and_go("--balance round-robin");
}

#[test]
fn round_robin_over_links_loses_no_new_connection() {
    no_new_connection_fails_as_servers_come_and_go("--balance round-robin --link");
}

#[test]
fn least_connections_loses_no_new_connection() {
    no_new_connection_fails_as_servers_come_and_go("--balance least-connections");
}

#[test]
fn least_connections_over_links_loses_no_new_connection() {
    no_new_connection_fails_as_servers_come_and_go("--balance least-connections --link");
}

#[test]
fn least_connections_counts_those_from_before_a_reload() {
    let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
    let servers = services.each_ref().map(|one| sandbox.replica(backend::lasting_address(), one));
    let addresses = servers.each_ref().map(|server| server.address());
    let client = sandbox.connect_to_replicas(&addresses, "--balance least-connections");
    let open = || {
        let mut stream = tcp(client.address());
        ping(&mut stream).map(|()| stream).unwrap()
    };
    let (_on_first, on_second): (Vec<_>, Vec<_>) = (0..3).map(|_| (open(), open())).unzip();
    drop(on_second);
    client.wait_for_metric("qshield_upstream_active", &addresses[1].to_string(), 0);
    client.reload_and_wait();
    assert_eq!(services.each_ref().map(Echo::take), [3, 3]);
    let _more = [(); 3].map(|()| open());
    assert_eq!(services.each_ref().map(Echo::take), [0, 3]);
}

#[test]
fn failover_returns_to_the_primary_and_tries_addresses_that_are_all_unhealthy() {
    let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
    let addresses = [(); 2].map(|()| backend::lasting_address());
    // These checks find both down, and never look again.
    let client =
        sandbox.connect_to_replicas(&addresses, "--health-check tls --health-check-interval 1h");
    addresses.iter().for_each(|address| client.wait_for_health(*address, false));
    read_until_reset(tcp(client.address()));
    assert_reason(&client.access(0), "dial_failed", &format!("; upstream {}: ", addresses[1]));
    let _standby = sandbox.replica(addresses[1], &services[1]);
    assert_eq!(shares(&client, &services, 3), [0, 3]);

    let client = sandbox.connect_to_replicas(&addresses, "");
    assert_eq!(shares(&client, &services, 3), [0, 3]);
    let _primary = sandbox.replica(addresses[0], &services[0]);
    client.wait_for(&format!("upstream {} is healthy again", addresses[0]));
    assert_eq!(shares(&client, &services, 3), [3, 0]);
}

#[test]
fn no_new_connection_is_lost_to_a_link_whose_server_has_frozen() {
    let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
    let servers = services.each_ref().map(|one| sandbox.replica(backend::lasting_address(), one));
    let addresses = servers.each_ref().map(|server| server.address());
    // With no pings, only a new connection can find it out.
    let client = sandbox.connect_to_replicas(&addresses, "--link --keepalive off");
    let mut earlier = tcp(client.address());
    ping(&mut earlier).unwrap();

    servers[0].signal(Signal::STOP);
    eventually("it has frozen", || shares(&client, &services, 1) == [0, 1]);
    let asked = client.selections(addresses[0]);
    assert_eq!(shares(&client, &services, 10), [0, 10]);
    assert_eq!(client.selections(addresses[0]), asked);

    servers[0].signal(Signal::CONT);
    client.wait_for_health(addresses[0], true);
    ping(&mut earlier).unwrap();
    assert_eq!(shares(&client, &services, 3), [3, 0]);
}

#[test]
fn behind_one_address_another_link_is_dialled_in_place_of_a_frozen_one() {
    let (sandbox, services) = (Sandbox::for_replicas(), [(); 2].map(|()| Echo::new()));
    let servers = services.each_ref().map(|one| sandbox.replica(backend::lasting_address(), one));
    let (addresses, was_used) =
        (servers.each_ref().map(|server| server.address()), Arc::<AtomicBool>::default());
    let balancer = backend::with(move |near| {
        relay::splice(&[], &near, addresses[usize::from(was_used.swap(true, Ordering::SeqCst))]);
    });
    let client = sandbox.connect_to_replicas(&[balancer], "--link --keepalive off");
    echoes(client.address()).unwrap();

    servers[0].signal(Signal::STOP);
    eventually("a connection takes another link", || {
        let mut stream = tcp(client.address());
        stream.set_read_timeout(Some(Duration::from_millis(300))).unwrap();
        ping(&mut stream).is_ok() && services[1].take() > 0
    });
    assert_eq!(shares(&client, &services, 3), [0, 3]);
}
