//! ACME between qshield's own client and server, and each against a peer that misbehaves.

mod client;
mod limits;
mod raw;
mod server;

use std::net::SocketAddr;

use crate::support::{Gateway, Sandbox};

const SERVER_CA: &str = "ca/acme/local-ca/ca.crt";

/// With a CA in `ca/`, and the binding key `team` in `team.key`.
fn sandbox_with_key() -> Sandbox {
    with_key(Sandbox::new())
}

fn with_key(sandbox: Sandbox) -> Sandbox {
    sandbox.ok("ca init --dir ca --root-algorithm ML-DSA-65");
    sandbox.ok("ca acme add-key team --dir ca --out team.key");
    sandbox
}

fn start_server(sandbox: &Sandbox, address: SocketAddr, flags: &str) -> Gateway {
    sandbox.start(&format!(
        "ca acme serve --dir ca --listen {address} --url https://{address} --admin 0 {flags}"
    ))
}
