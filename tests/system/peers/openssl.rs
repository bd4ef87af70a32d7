//! OpenSSL as a TLS client and as a TLS server.

use std::io::{BufRead, BufReader, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::process::Command;

use super::{Process, Report, bin_folder};
use crate::support::{Gateway, PATIENCE, Sandbox};

/// Makes `s_client` trust the CA that `serve` makes for itself.
pub const TRUST_LOCAL_CA: &str = "-CAfile home/local-ca/ca.crt";
/// `s_client` never shows what it sends, so seeing this means that it came back.
pub const PROBE: &str = "there and back";

pub fn command(sandbox: &Sandbox, arguments: &str) -> Command {
    let mut command = sandbox.command(bin_folder().join("openssl"), arguments);
    command.env("OPENSSL_CONF", "/dev/null");
    command
}

/// Runs a subcommand that must succeed, and gives what it printed.
#[track_caller]
pub fn run(sandbox: &Sandbox, arguments: &str) -> String {
    Process::run(command(sandbox, arguments)).assert_success().output.clone()
}

/// An `s_client` that insists on a valid certificate for localhost.
pub fn client(sandbox: &Sandbox, server: SocketAddr, flags: &str) -> Process {
    let arguments = format!(
        "s_client -connect {server} -servername localhost -verify_hostname localhost \
         -verify_return_error -no-CApath -no-CAstore {flags}"
    );
    Process::spawn(command(sandbox, &arguments))
}

/// One visit by `s_client` to a server that echoes.
pub struct Visit(pub Report);

impl Visit {
    pub fn to(sandbox: &Sandbox, server: &Gateway, flags: &str) -> Self {
        Self::by(client(sandbox, server.address(), flags))
    }

    pub fn by(mut client: Process) -> Self {
        client.type_line(PROBE);
        client.prints(PROBE);
        Self(client.finish())
    }

    pub fn was_echoed(&self) -> bool {
        self.0.output.contains(PROBE)
    }

    #[track_caller]
    pub fn assert_served(&self) -> &Report {
        self.0.assert_success().assert_says("Verify return code: 0 (ok)").assert_says(PROBE)
    }

    /// `alert` is as OpenSSL spells it.
    #[track_caller]
    pub fn assert_refused(&self, alert: &str) -> &Report {
        self.0.assert_failure().assert_says(&format!("alert {alert}")).assert_never_says(PROBE)
    }
}

/// An `s_server` that answers each line with its reverse.
pub struct Server {
    pub address: SocketAddr,
    pub process: Process,
}

impl Server {
    pub fn start(sandbox: &Sandbox, flags: &str) -> Self {
        Self::spawn(sandbox, &format!("-rev {flags}"))
    }

    /// Answers HTTP with the sandbox's files instead.
    pub fn of_files(sandbox: &Sandbox, flags: &str) -> Self {
        Self::spawn(sandbox, &format!("-WWW {flags}"))
    }

    /// Prints what comes, and sends what the test types.
    pub fn spawn(sandbox: &Sandbox, flags: &str) -> Self {
        let arguments = format!("s_server -accept 127.0.0.1:0 {flags}");
        let mut process = Process::spawn(command(sandbox, &arguments));
        process.wait_for("ACCEPT 127.0.0.1:");
        let output = process.output();
        let address = output.lines().find_map(|line| line.strip_prefix("ACCEPT ")).unwrap();
        Self { address: address.parse().unwrap(), process }
    }

    /// Starts a `qshield connect` that leads here.
    pub fn tunnel(&self, sandbox: &Sandbox, flags: &str) -> Gateway {
        sandbox.connect(&format!("--to {} --server-name localhost {flags}", self.address))
    }
}

/// Whether a cleartext client of `tunnel` gets its answer from the [`Server`] behind it.
pub fn answers_through(tunnel: &Gateway) -> bool {
    let mut stream = TcpStream::connect(tunnel.address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut answer = String::new();
    // A refusal comes as a reset, at any of these steps.
    let _ = stream.write_all(b"drawer\n");
    let _ = BufReader::new(&stream).read_line(&mut answer);
    let _ = stream.shutdown(Shutdown::Write);
    let _ = std::io::copy(&mut stream, &mut std::io::sink());
    assert!(["", "reward\n"].contains(&answer.as_str()), "garbled answer {answer:?}");
    !answer.is_empty()
}
