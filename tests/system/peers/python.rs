//! The Python programs beside this file, run with the libraries that `scripts/ci/install-peers` pins.

use std::net::SocketAddr;
use std::process::Command;

use serde_json::Value;

use super::{Process, bin_folder};
use crate::support::Sandbox;

/// Keeps the user's proxy settings out of it.
pub fn command(sandbox: &Sandbox, script: &str, arguments: &str) -> Command {
    let mut command = sandbox.command(bin_folder().with_file_name("python/bin/python"), "-u");
    command.arg(format!("{}/tests/system/peers/{script}", env!("CARGO_MANIFEST_DIR")));
    command.args(arguments.split_whitespace()).env_clear().env("GRPC_VERBOSITY", "NONE");
    command
}

/// Runs a client, and gives the JSON in which it says what it saw.
#[track_caller]
pub fn observe(sandbox: &Sandbox, script: &str, arguments: &str) -> Value {
    let report = Process::run(command(sandbox, script, arguments));
    let output = &report.assert_success().output;
    serde_json::from_str(output).unwrap_or_else(|_| panic!("{script} printed:\n{output}"))
}

/// A cleartext service on loopback.
pub struct Service {
    pub address: SocketAddr,
    _process: Process,
}

impl Service {
    pub fn start(sandbox: &Sandbox, script: &str) -> Self {
        Self::spawn(command(sandbox, script, "serve"))
    }

    /// Any program that prints its address, and then " is open".
    pub fn spawn(command: Command) -> Self {
        let mut process = Process::spawn(command);
        process.wait_for(" is open");
        let address = process.output().split(' ').next().unwrap().parse().unwrap();
        Self { address, _process: process }
    }
}
