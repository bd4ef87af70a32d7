//! Links: many connections on one handshake.

mod bad_peer;
mod config;
mod failures;
mod integrity;
mod limits;
mod middlebox;
mod qkd;
mod rekey;
mod streams;
mod upgrade;

use std::net::{SocketAddr, TcpStream};

use qshield_crypto::algorithm::ML_DSA_65;
use rustix::process::Signal;
use serde_json::Value;

use crate::support::client::{ping, tcp};
use crate::support::pki::Ca;
use crate::support::{Gateway, Sandbox};

const ML_KEM: &str = "X25519MLKEM768";
const HQC: &str = "X25519HQC3";

/// `connect` as `web`, linked to `serve` as `db`. Each has a policy file named after it.
struct Ends {
    server: Gateway,
    client: Gateway,
}

impl Sandbox {
    fn for_links() -> Self {
        let sandbox = Self::new();
        sandbox.link_files();
        sandbox
    }

    /// Writes what [`Ends`] needs.
    fn link_files(&self) -> Ca<'_> {
        let ca = Ca::new(self, "ca.crt", &ML_DSA_65);
        ca.server("db.pem", "db");
        ca.client("web.pem", "web");
        for end in ["db", "web"] {
            self.set_policy(end, &[ML_KEM, HQC], "drain = '1h'");
        }
        ca
    }

    fn set_policy(&self, end: &str, groups: &[&str], more: &str) {
        let policy = format!("extends = 'post-quantum'\nkey_exchange = {groups:?}\n{more}\n");
        self.write(&format!("{end}.toml"), policy);
    }

    fn serve_links(&self, to: SocketAddr, flags: &str) -> Gateway {
        self.serve_links_on("0", to, flags)
    }

    fn serve_links_on(
        &self,
        listen: impl std::fmt::Display,
        to: SocketAddr,
        flags: &str,
    ) -> Gateway {
        let ours = "--admin 0 --link --cert db.pem --client-ca ca.crt --policy db.toml";
        self.start(&format!("serve --listen {listen} --to {to} {ours} {flags}"))
    }

    fn dial_links(&self, to: SocketAddr, flags: &str) -> Gateway {
        let ours = "--link --cert web.pem --ca ca.crt --server-name db --policy web.toml";
        self.connect(&format!("--to {to} {ours} {flags}"))
    }
}

impl Ends {
    fn new(sandbox: &Sandbox, to: SocketAddr) -> Self {
        Self::with(sandbox, to, "", "")
    }

    fn with(sandbox: &Sandbox, to: SocketAddr, serving: &str, dialling: &str) -> Self {
        let server = sandbox.serve_links(to, serving);
        Self { client: sandbox.dial_links(server.address(), dialling), server }
    }

    /// A connection to a service that echoes, known to work.
    fn open(&self) -> TcpStream {
        open(&self.client)
    }

    fn both(&self) -> [&Gateway; 2] {
        [&self.server, &self.client]
    }
}

impl Gateway {
    /// Waits for a line about a link, counting from 0 those with this change.
    #[track_caller]
    fn link_line(&self, change: &str, index: usize) -> Value {
        self.json_line(index, &format!("\"change\":\"{change}\""))
    }

    /// Waits for a line about a connection, counting from 0.
    #[track_caller]
    fn connection_line(&self, index: usize) -> Value {
        self.json_line(index, "\"event\":\"connection\"")
    }

    fn handshakes(&self) -> u64 {
        self.metric("qshield_handshakes_total", "")
    }

    /// Without waiting for it to notice that a file has changed.
    fn reload(&self) {
        self.signal(Signal::HUP);
    }
}

#[track_caller]
fn open(client: &Gateway) -> TcpStream {
    let mut stream = tcp(client.address());
    ping(&mut stream).unwrap();
    stream
}
