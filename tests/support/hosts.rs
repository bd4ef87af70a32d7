//! Two hosts on a bridge, inside `in_own_network`. The test's own network is the third, and sees all
//! that passes between them.

use std::fs::File;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::{Fleet, Gateway, Sandbox, in_own_network};

pub const BETWEEN: &str = "10.9.0.1";

pub struct Host {
    network: File,
    pub ips: [IpAddr; 2],
}

/// The bridge's ports are named `app` and `db`.
pub fn with_hosts(test: impl FnOnce(Host, Host)) {
    let bridge = format!(
        "ip link add br0 type bridge; ip link set br0 up; ip addr add {BETWEEN}/24 dev br0; ip addr add fd09::1/64 dev br0 nodad"
    );
    in_own_network(&bridge, || test(Host::new("app", 2), Host::new("db", 3)));
}

/// Runs shell commands that must succeed, and gives their output.
#[track_caller]
pub fn shell(script: &str) -> String {
    let done = Command::new("sh").args(["-ec", script]).output().unwrap();
    assert!(done.status.success(), "{script}: {done:?}");
    String::from_utf8(done.stdout).unwrap()
}

impl Host {
    pub fn new(name: &str, number: u8) -> Self {
        let unshared = std::thread::spawn(|| {
            qshield_sys::enter_new_network().unwrap();
            File::open("/proc/thread-self/ns/net").unwrap()
        });
        let ips = [format!("10.9.0.{number}"), format!("fd09::{number}")];
        let host =
            Self { network: unshared.join().unwrap(), ips: ips.map(|ip| ip.parse().unwrap()) };
        let path = format!("/proc/{}/fd/{}", std::process::id(), host.network.as_raw_fd());
        shell(&format!(
            "ip link add {name} type veth peer name eth0 netns {path}; ip link set {name} master br0 up"
        ));
        let [v4, v6] = host.ips;
        host.shell(&format!(
            "ip link set eth0 up; ip addr add {v4}/24 dev eth0; ip addr add {v6}/64 dev eth0 nodad"
        ));
        host
    }

    /// The sockets, threads and processes that it makes are this host's.
    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let entered = || {
            move_into_link_name_space(self.network.as_fd(), Some(LinkNameSpaceType::Network))
                .unwrap();
            work()
        };
        std::thread::scope(|scope| scope.spawn(entered).join().unwrap())
    }

    pub fn shell(&self, script: &str) -> String {
        self.run(|| shell(script))
    }

    /// Over IPv4, and over IPv6.
    pub fn port(&self, port: u16) -> [SocketAddr; 2] {
        self.ips.map(|ip| (ip, port).into())
    }

    /// Enrols a node with `NAME.toml`, which has only this in it.
    pub fn join(&self, fleet: &Fleet, name: &str, file: &str) -> Gateway {
        fleet.sandbox.write(&format!("{name}.toml"), file);
        let command = format!("run {name}.toml --home {name} --join {}", fleet.invite(name));
        let node = self.run(|| Gateway::spawn(fleet.sandbox.qshield(&command)));
        super::eventually("it is current", || fleet.node(name)["current"] == true);
        node
    }
}

impl Fleet {
    pub fn between_hosts(flags: &str) -> Self {
        Self::at(format!("{BETWEEN}:7443").parse().unwrap(), Sandbox::new(), flags)
    }
}
