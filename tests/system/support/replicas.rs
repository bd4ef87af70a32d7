//! Two replicas of a control plane on one PostgreSQL.

use std::net::SocketAddr;

use serde_json::Value;

use crate::peers::Process;
use crate::peers::postgres::{PASSWORD, Postgres};
use crate::support::{Fleet, Gateway, Pair, Sandbox, backend, eventually};

/// The first replica is the fleet's own control plane. The second has the home `second`.
pub struct Replicas {
    pub second: Gateway,
    pub second_address: SocketAddr,
    second_url: String,
    pub fleet: Fleet,
    pub postgres: Postgres,
}

impl Replicas {
    /// Returns once each knows of the other, so that every token has both addresses.
    pub fn start() -> Self {
        let postgres = Postgres::start("off");
        let url = postgres.url();
        Self::with_urls(postgres, &url, &url)
    }

    /// Each replica has its own way to the database.
    pub fn with_urls(postgres: Postgres, first: &str, second: &str) -> Self {
        let (fleet, second_url) =
            (Fleet::with(Sandbox::new(), &format!("--database {first}")), second.to_owned());
        copy_keys(&fleet.sandbox, "home", "second");
        let second_address = backend::lasting_address();
        let second = fleet.sandbox.start(&second_command(second_address, &second_url));
        eventually("the first replica knows of the second", || {
            fleet.sandbox.read("home/control/addresses.json").contains(&second_address.to_string())
        });
        Self { second, second_address, second_url, fleet, postgres }
    }

    pub fn start_second(&mut self) {
        self.second =
            self.fleet.sandbox.start(&second_command(self.second_address, &self.second_url));
    }

    /// Runs a `control` command against the second replica.
    #[track_caller]
    pub fn on_second(&self, arguments: &str) -> Value {
        self.fleet.json(&format!("{arguments} --home second"))
    }

    /// A node picks a replica at random as it starts, so it is started until it picks this one.
    pub fn join_at(&self, replica: SocketAddr, invite: &str, command: &str) -> Gateway {
        let name = invite.split(' ').next().unwrap();
        let command = format!("{command} --listen 0 --admin 0");
        let mut node = self.fleet.join(invite, &command);
        eventually(&format!("{name} picks {replica}"), || {
            is_attached(&node, replica) || {
                node.kill();
                node = self.fleet.restart(name, &command);
                false
            }
        });
        node
    }

    /// The server `db` on the first replica, and its client `app` on the second.
    pub fn split_pair(&self) -> Pair {
        let serve = format!("serve --to {} --allow app", backend::echo());
        let server = self.join_at(self.fleet.address, "db --label tenant=acme", &serve);
        let connect = format!("connect --to {} --server-name db", server.address());
        Pair { client: self.join_at(self.second_address, "app", &connect), server }
    }

    #[track_caller]
    pub fn assert_logs_lack(&self, text: &str) {
        for log in [self.fleet.plane.log(), self.second.log()] {
            assert!(!log.contains(text), "a replica logged {text:?}");
        }
    }

    #[track_caller]
    pub fn assert_password_is_unlogged(&self) {
        self.assert_logs_lack(PASSWORD);
    }
}

pub fn is_attached(node: &Gateway, replica: SocketAddr) -> bool {
    node.standing()["control_plane"] == replica.to_string()
}

pub fn copy_keys(sandbox: &Sandbox, from_home: &str, to_home: &str) {
    std::fs::create_dir_all(sandbox.path(&format!("{to_home}/control"))).unwrap();
    let copy = format!("-a {from_home}/control/keys {to_home}/control/");
    Process::run(sandbox.command("cp", &copy)).assert_success();
}

fn second_command(address: SocketAddr, url: &str) -> String {
    format!("control serve --home second --listen {address} --database {url}")
}
