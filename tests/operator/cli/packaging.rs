//! What a package and a service manager need.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;

use rustix::process::Signal;

use crate::support::client::{Client, ping, tcp};
use crate::support::{Finished, Gateway, Sandbox, backend};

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

#[test]
#[ignore = "needs git; run scripts/ci/system-tests"]
fn a_release_is_refused_before_anything_is_built() {
    let sandbox = Sandbox::new();
    let shell = |script: &str| {
        let mut command = sandbox.command("sh", "-ec");
        command.arg(format!("cd clone; {script}")).env("GIT_CONFIG_GLOBAL", "/dev/null");
        Finished::run(command)
    };
    sandbox.ok("key generate --algorithm ML-DSA-44 --out key");
    sandbox.write("public", sandbox.ok("key public key"));
    sandbox.write(
        "clone/scripts/packaging/release",
        include_str!("../../../scripts/packaging/release"),
    );
    sandbox.write("clone/Cargo.toml", "version = \"1.2.3\"\n");
    sandbox.write("clone/deploy/helm/qshield/Chart.yaml", "version: 1.2.3\nappVersion: 1.2.2\n");
    let commit = "git add -A; git -c user.name=a -c user.email=a@example.org commit -qm a";
    for (step, arguments, cause) in [
        ("git init -q", "v1.2.3 ../missing", "can't read the key"),
        ("true", "v1.2.3 ../public", "isn't a private key"),
        ("true", "v1.2.3 ../key", "changes that aren't committed"),
        (commit, "v1.2.3 ../key", "isn't tagged v1.2.3"),
        ("git tag v1.2.4", "v1.2.4 ../key", "the version in Cargo.toml is 1.2.3"),
        ("git tag v1.2.3", "v1.2.3 ../key", "lacks the line 'appVersion: 1.2.3'"),
        (&format!("touch later; {commit}"), "v1.2.3 ../key", "isn't tagged v1.2.3"),
    ] {
        let done = shell(&format!("{step}; bash scripts/packaging/release {arguments}"));
        assert!(done.code == 1 && done.stderr.contains(cause), "{cause}: {done:?}");
        assert!(!sandbox.path("clone/target").exists());
    }
}
