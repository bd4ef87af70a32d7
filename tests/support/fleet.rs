//! A control plane and its nodes. The control plane has the sandbox's home, and each node a home
//! named after it.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::thread::JoinHandle;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::sandbox::Finished;
use super::{Gateway, PATIENCE, Sandbox, backend, column, each, eventually, items};

pub struct Fleet {
    pub plane: Gateway,
    pub address: SocketAddr,
    flags: String,
    pub sandbox: Sandbox,
}

/// `connect` to `serve` to a service that echoes.
pub struct Pair {
    pub server: Gateway,
    pub client: Gateway,
}

/// Grants and invites for a backup to hold. Each is in the sandbox as `NAME.token`.
pub struct Tokens;

/// New connections, one after another on each of a few threads.
pub struct Load {
    stop: Arc<AtomicBool>,
    done: Arc<AtomicUsize>,
    threads: Vec<JoinHandle<Vec<String>>>,
}

impl Fleet {
    pub fn new() -> Self {
        Self::with(Sandbox::new(), "")
    }

    /// `flags` go to `control serve`.
    pub fn with(sandbox: Sandbox, flags: &str) -> Self {
        Self::at(backend::lasting_address(), sandbox, flags)
    }

    pub fn at(address: SocketAddr, sandbox: Sandbox, flags: &str) -> Self {
        let flags = format!("control serve --listen {address} {flags}");
        Self { plane: sandbox.start(&flags), address, flags, sandbox }
    }

    pub fn kill_plane(&mut self) {
        self.plane.kill();
    }

    /// On the same address.
    pub fn start_plane(&mut self) {
        self.plane = self.sandbox.start(&self.flags);
    }

    pub fn run(&self, arguments: &str) -> Finished {
        self.sandbox.run(&format!("control {arguments}"))
    }

    #[track_caller]
    pub fn json(&self, arguments: &str) -> Value {
        self.sandbox.json(&format!("control {arguments}"))
    }

    /// Waits until every node has reported. Soon after a rollout, each is away while its channel re-keys.
    #[track_caller]
    pub fn collect_reports(&self) {
        eventually("every node has reported", || {
            self.json("traffic")["silent_nodes"].as_array().unwrap().is_empty()
        });
    }

    /// What a command that must fail says.
    #[track_caller]
    pub fn fails(&self, arguments: &str) -> String {
        self.sandbox.fails(&format!("control {arguments}"), 1, "").stderr
    }

    /// `invite` is a node's name, and then any flags of `control invite`.
    #[track_caller]
    pub fn invite(&self, invite: &str) -> String {
        self.sandbox.ok(&format!("control invite --name {invite}")).trim().to_owned()
    }

    /// Gives the token. `grant` is a name, and then any flags of `control grant`.
    #[track_caller]
    pub fn grant(&self, grant: &str) -> String {
        self.json(&format!("grant --name {grant}"))["token"].as_str().unwrap().to_owned()
    }

    /// Enrols a node that runs `command`, and waits until the control plane has its confirmation.
    pub fn join(&self, invite: &str, command: &str) -> Gateway {
        let name = invite.split(' ').next().unwrap();
        self.restart(name, &format!("{command} --join {}", self.invite(invite)))
    }

    /// Starts a node in its home, and waits until it is online and current.
    pub fn restart(&self, name: &str, command: &str) -> Gateway {
        let node = self.sandbox.start(&format!("{command} --home {name}"));
        node.wait_for("following the control plane");
        eventually(&format!("{name} is current"), || self.node(name)["current"] == true);
        node
    }

    /// Starts a replica, and waits until it is online and current.
    pub fn replica(&self, token: &str, command: &str) -> Gateway {
        let replica = self.sandbox.start(&format!("{command} --join {token}"));
        let name = replica.listed_name();
        eventually(&format!("{name} is current"), || self.node(&name)["current"] == true);
        replica
    }

    /// The names in `control nodes`.
    pub fn names(&self) -> Vec<String> {
        each(&self.json("nodes")["nodes"], "name")
    }

    pub fn serve(&self, invite: &str, flags: &str) -> Gateway {
        self.join(invite, &format!("serve --listen 0 --admin 0 {flags}"))
    }

    pub fn connect(&self, invite: &str, to: &Gateway, server_name: &str) -> Gateway {
        let to = to.address();
        self.join(
            invite,
            &format!("connect --listen 0 --admin 0 --to {to} --server-name {server_name}"),
        )
    }

    /// Both are as for [`Self::invite`].
    pub fn pair(&self, server: &str, client: &str) -> Pair {
        let name = |invite: &str| invite.split(' ').next().unwrap().to_owned();
        let serving =
            self.serve(server, &format!("--to {} --allow {}", backend::echo(), name(client)));
        Pair { client: self.connect(client, &serving, &name(server)), server: serving }
    }

    /// Its entry in `control nodes`, or null.
    pub fn node(&self, name: &str) -> Value {
        let all = self.json("nodes");
        items(&all["nodes"]).find(|node| node["name"] == name).cloned().unwrap_or_default()
    }

    /// Waits until the latest rollout is over and every node has it. Gives its revision.
    #[track_caller]
    pub fn converge(&self) -> u64 {
        eventually("the fleet converges", || {
            let nodes = self.json("nodes")["nodes"].take();
            let is_current = |node: &Value| node["current"] == true && node["online"] == true;
            items(&nodes).all(is_current)
                && self.json("history")["revisions"][0]["state"] == "finished"
        });
        self.json("history")["revisions"][0]["revision"].as_u64().unwrap()
    }

    /// Makes `root.key`, of an algorithm that signs quickly.
    pub fn add_root(&self) {
        self.sandbox.ok("key generate --algorithm ML-DSA-65 --out root.key");
        self.json("add-root --root-key root.key");
    }

    /// Gives the new generation's number.
    #[track_caller]
    pub fn rotate(&self, flags: &str) -> u64 {
        self.json(&format!("rotate-keys --root-key root.key --timeout 30s {flags}"))["generation"]
            .as_u64()
            .unwrap()
    }

    /// Freezes a node, and leaves a rollout standing at the first step that needs it.
    pub fn stall(&self, frozen: &Gateway, apply: &str) -> String {
        frozen.signal(Signal::STOP);
        self.fails(&format!("apply {apply} --timeout 500ms"))
    }
}

impl Tokens {
    const JOIN: &str = "serve --listen 0 --public --join-file";

    pub fn make(fleet: &Fleet) -> Self {
        for name in ["kept", "revoked"] {
            fleet.sandbox.write(&format!("{name}.token"), fleet.grant(name));
        }
        for name in ["open", "used", "withdrawn"] {
            fleet.sandbox.write(&format!("{name}.token"), fleet.invite(name));
        }
        Self
    }

    /// The node `used` is stopped again, so it tells a restored control plane nothing.
    pub fn end_some(&self, fleet: &Fleet) {
        drop(fleet.restart("used", &format!("{} used.token", Self::JOIN)));
        fleet.json("remove withdrawn");
        fleet.json("revoke revoked");
    }

    #[track_caller]
    pub fn assert_ended_stay_so(&self, fleet: &Fleet) {
        Self::assert_refused(fleet, &["revoked"], &["used", "withdrawn"]);
    }

    #[track_caller]
    pub fn assert_all_ended(&self, fleet: &Fleet) {
        Self::assert_refused(fleet, &["kept", "revoked"], &["open", "used", "withdrawn"]);
    }

    #[track_caller]
    pub fn assert_others_work(&self, fleet: &Fleet) {
        assert_eq!(
            column(&fleet.json("grants --token-file kept.token")["grants"], "name"),
            json!(["kept"])
        );
        assert_eq!(column(&fleet.json("nodes")["invites"], "name"), json!(["open"]));
        fleet.restart("open", &format!("{} open.token", Self::JOIN));
    }

    #[track_caller]
    fn assert_refused(fleet: &Fleet, grants: &[&str], invites: &[&str]) {
        for name in grants {
            let said = fleet.fails(&format!("status --token-file {name}.token"));
            assert!(said.contains("neither expired nor revoked"), "{said}");
        }
        for name in invites {
            let join = format!("{} {name}.token --home again", Self::JOIN);
            fleet.sandbox.fails(&join, 1, "has been used");
        }
    }
}

impl Gateway {
    /// As `control nodes` has it.
    pub fn listed_name(&self) -> String {
        self.wait_for("enrolled as ").rsplit(' ').next().unwrap().to_owned()
    }

    /// What a node says of itself on its admin listener.
    pub fn standing(&self) -> Value {
        serde_json::from_str(self.admin("/node").split_once("\r\n\r\n").unwrap().1).unwrap()
    }
}

/// Makes one connection, and checks that its bytes come back and that it ends cleanly.
pub fn echoes(address: SocketAddr) -> io::Result<()> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    stream.write_all(b"ping")?;
    stream.shutdown(Shutdown::Write)?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer)?;
    if answer == b"ping" { Ok(()) } else { Err(io::Error::other(format!("got {answer:?}"))) }
}

impl Load {
    /// One thread for each address.
    pub fn on(addresses: &[SocketAddr]) -> Self {
        let (stop, done) = (Arc::<AtomicBool>::default(), Arc::<AtomicUsize>::default());
        let spawn = |&address| {
            let (stop, done) = (stop.clone(), done.clone());
            std::thread::spawn(move || {
                let mut failures = Vec::new();
                while !stop.load(Ordering::Relaxed) && failures.len() < 10 {
                    failures
                        .extend(echoes(address).err().map(|error| format!("{address}: {error}")));
                    done.fetch_add(1, Ordering::Relaxed);
                }
                failures
            })
        };
        let threads = addresses.iter().map(spawn).collect();
        Self { stop, done, threads }
    }

    /// Waits for this many more connections.
    pub fn go_on_for(&self, count: usize) {
        let goal = self.done.load(Ordering::Relaxed) + count;
        let has_ended = || self.threads.iter().any(JoinHandle::is_finished);
        eventually("more connections are made", || {
            self.done.load(Ordering::Relaxed) >= goal || has_ended()
        });
    }

    /// Fails the test if any connection failed. Gives how many there were.
    #[track_caller]
    pub fn finish(mut self) -> usize {
        self.stop.store(true, Ordering::Relaxed);
        let failures: Vec<_> =
            self.threads.drain(..).flat_map(|thread| thread.join().unwrap()).collect();
        assert_eq!(failures, [""; 0]);
        self.done.load(Ordering::Relaxed)
    }
}

impl Drop for Load {
    fn drop(&mut self) {
        self.stop.store(true, Ordering::Relaxed);
    }
}
