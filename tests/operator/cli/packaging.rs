//! What a package and a service manager need.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use rustix::process::Signal;

use crate::support::client::{Client, ping, tcp};
use crate::support::{Gateway, Sandbox, backend};

/// As systemd hands a socket over.
fn activate(sandbox: &Sandbox, socket: impl Into<OwnedFd>, flags: &str) -> Gateway {
    let script = format!("LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" serve {flags} 3<&0 </dev/null");
    let mut shell = sandbox.command("sh", "-c");
    shell.args([&script, env!("CARGO_BIN_EXE_qshield")]).stdin(socket.into());
    let gateway = Gateway::spawn(shell);
    gateway.wait_for("listening on ");
    gateway
}

fn stop(mut gateway: Gateway) {
    gateway.signal(Signal::TERM);
    assert_eq!(gateway.wait_for_exit(), 0);
}

#[test]
fn a_client_that_comes_between_two_processes_waits_and_is_served() {
    let (sandbox, socket) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let address = socket.local_addr().unwrap();
    let flags = format!("--listen {address} --to {}", backend::echo());
    let old = activate(&sandbox, socket.try_clone().unwrap(), &flags);
    let client = Client::modern(&sandbox);
    client.visit(address).unwrap();
    stop(old);

    let waiting = tcp(address);
    let _new = activate(&sandbox, socket.try_clone().unwrap(), &flags);
    ping(&mut client.handshake(waiting, "localhost").unwrap()).unwrap();
    activate(&sandbox, socket, "--listen 0").wait_for("no listener has the inherited socket");
}

#[test]
fn an_inherited_unix_socket_keeps_its_file() {
    let sandbox = Sandbox::new();
    let path = sandbox.path("socket");
    let flags = format!("--listen unix:{}", path.display());
    stop(activate(&sandbox, UnixListener::bind(&path).unwrap(), &flags));
    assert!(path.exists());
}

#[test]
fn completions_and_man_pages_have_the_commands_and_their_flags() {
    let sandbox = Sandbox::new();
    for shell in ["bash", "zsh", "fish"] {
        assert!(sandbox.ok(&format!("completions {shell}")).contains("auto-protect-port"));
    }
    sandbox.ok("man-pages man");
    assert!(sandbox.read("man/qshield-scan-files.1").contains("baseline"));
    sandbox.fails("man-pages man/qshield.1", 1, "can't write to man/qshield.1");
}

#[test]
fn the_packages_settings_pass_the_check() {
    let sandbox = Sandbox::new();
    sandbox.write("qshield.toml", include_str!("../../../deploy/systemd/qshield.toml"));
    assert_eq!(sandbox.json("run qshield.toml --check")["routes"][0]["listen"], "127.0.0.1:8443");
}
