//! Upgrades under systemd's protocols, and under supervisors that watch the first process.

use std::net::TcpListener;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixDatagram;

use rustix::process::{Pid, Signal, kill_process};

use super::echo_config;
use crate::support::client::{Client, finish, ping};
use crate::support::upgrade::{process_state, wait_until_exited};
use crate::support::{Fleet, Gateway, PATIENCE, Sandbox, backend, eventually};

/// Ends what is left of a service when a test fails.
struct MainProcess(Option<Pid>);

impl Drop for MainProcess {
    fn drop(&mut self) {
        self.0.inspect(|pid| _ = kill_process(*pid, Signal::KILL));
    }
}

#[test]
fn the_control_plane_tells_systemd_once_it_takes_commands() {
    let sandbox = Sandbox::new();
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    let mut command = sandbox.qshield("control serve --listen 0");
    command.env("NOTIFY_SOCKET", sandbox.path("notify"));
    let plane = Gateway::spawn(command);
    assert_eq!(hear(&systemd), "READY=1\nSTATUS=serving");
    sandbox.ok("control status");
    plane.signal(Signal::TERM);
    assert_eq!(hear(&systemd), "STOPPING=1\nSTATUS=stopping");
}

fn hear(systemd: &UnixDatagram) -> String {
    systemd.set_read_timeout(Some(PATIENCE)).unwrap();
    let mut message = [0; 1000];
    let length = systemd.recv(&mut message).unwrap();
    String::from_utf8_lossy(&message[..length]).into_owned()
}

#[test]
fn systemd_hears_of_each_step_and_the_first_process_exits() {
    let sandbox = Sandbox::new();
    let systemd = UnixDatagram::bind(sandbox.path("notify")).unwrap();
    let hear = || hear(&systemd);
    sandbox.write("q.toml", echo_config("", ""));
    sandbox.install_qshield();
    let mut command = sandbox.command(sandbox.path("qshield"), "run q.toml");
    command.env("NOTIFY_SOCKET", sandbox.path("notify")).env_remove("container");
    let mut gateway = Gateway::spawn(command);
    assert_eq!(hear(), "READY=1\nSTATUS=serving");
    let mut stream = Client::modern(&sandbox).open(gateway.address()).unwrap();

    sandbox.install_script("exit 1");
    gateway.fail_to_upgrade();
    assert_eq!(hear(), "STATUS=upgrading");
    assert!(hear().starts_with("STATUS=serving; upgrade 1 failed: the new process exited"));

    sandbox.install_qshield();
    let mut main = MainProcess(None);
    for _ in 0..2 {
        let new = *main.0.insert(gateway.upgrade_from(main.0.unwrap_or(gateway.pid())));
        assert_eq!(hear(), "STATUS=upgrading");
        assert_eq!(hear(), format!("MAINPID={}\nSTATUS=serving", new.as_raw_nonzero()));
    }
    gateway.signal(Signal::USR2);
    gateway.wait_for("is an old one; send SIGUSR2 to the newest");
    ping(&mut stream).unwrap();
    finish(&mut stream).unwrap();
    wait_until_exited(gateway.pid());

    Client::modern(&sandbox).visit(gateway.address()).unwrap();
    kill_process(main.0.take().unwrap(), Signal::TERM).unwrap();
    assert_eq!(hear(), "STOPPING=1\nSTATUS=stopping");
    assert_eq!(gateway.wait_for_exit(), 0);
}

#[test]
fn without_systemd_the_first_process_stays_and_killing_it_frees_the_ports() {
    let sandbox = Sandbox::new();
    let mut gateway = sandbox.serve_echo("");
    let newest = gateway.upgrade();
    gateway.wait_for("stays to pass signals on");
    gateway.signal(Signal::HUP);
    gateway.wait_for("reloaded");
    Client::modern(&sandbox).visit(gateway.address()).unwrap();
    gateway.kill();
    gateway.wait_for("has exited, so the gateway stops");
    wait_until_exited(newest);
}

#[test]
#[ignore = "needs user namespaces; run scripts/ci/system-tests"]
fn as_pid_1_it_stays_and_waits_for_orphans() {
    let sandbox = Sandbox::new();
    let mut command = sandbox.command("unshare", "--map-root-user --pid --fork --kill-child");
    command.arg(env!("CARGO_BIN_EXE_qshield")).env("NOTIFY_SOCKET", "absent");
    command.args(["serve", "--listen", "0", "--to", &backend::echo().to_string()]);
    let mut gateway = Gateway::spawn(command);
    let address = gateway.address();
    let children = |pid: Pid| -> Vec<Pid> {
        let tasks = std::fs::read_dir(format!("/proc/{}/task", pid.as_raw_nonzero())).unwrap();
        let lists = tasks
            .filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("children")).ok());
        let lists = lists.collect::<String>();
        lists.split_whitespace().map(|pid| Pid::from_raw(pid.parse().unwrap()).unwrap()).collect()
    };
    let init = children(gateway.pid())[0];
    for count in 0..3 {
        gateway.upgrade_from(init);
        gateway.wait_for_nth(count, "has no connections left");
        Client::modern(&sandbox).visit(address).unwrap();
    }
    eventually(
        "only the newest is left",
        || matches!(children(init)[..], [only] if process_state(only) != Some('Z')),
    );
    kill_process(init, Signal::TERM).unwrap();
    assert_eq!(gateway.wait_for_exit(), 0);
}

#[test]
fn an_activated_socket_passes_on_even_while_no_listener_has_it() {
    let (sandbox, socket) = (Sandbox::new(), TcpListener::bind("127.0.0.1:0").unwrap());
    let (address, config) = (socket.local_addr().unwrap(), echo_config("", ""));
    sandbox.write("q.toml", &config);
    let script = "LISTEN_PID=$$ LISTEN_FDS=1 exec \"$0\" run q.toml 3<&0 </dev/null";
    let mut shell = sandbox.command("sh", "-c");
    shell.args([script, env!("CARGO_BIN_EXE_qshield")]).stdin(OwnedFd::from(socket));
    let gateway = Gateway::spawn(shell);
    gateway.wait_for("listening on ");
    gateway.upgrade();
    sandbox.write("q.toml", config.replace("listen = 0", &format!("listen = '{address}'")));
    gateway.wait_for("reloaded");
    let mut stream = Client::modern(&sandbox).open(address).unwrap();
    gateway.upgrade();
    Client::modern(&sandbox).visit(address).unwrap();
    ping(&mut stream).unwrap();
}

#[test]
fn a_node_that_is_enrolling_has_its_admin_port_and_only_a_stop_ends_it() {
    let mut fleet = Fleet::new();
    let invite = fleet.invite("web");
    fleet.kill_plane();
    let flags = format!("serve --listen 0 --admin 0 --home web --join {invite}");
    let mut node = Gateway::spawn(fleet.sandbox.qshield(&flags));
    node.wait_for("can't reach the control plane yet");
    [Signal::HUP, Signal::USR1, Signal::USR2].into_iter().for_each(|signal| node.signal(signal));
    assert!(node.admin("/metrics").starts_with("HTTP/1.1 200"));
    node.signal(Signal::TERM);
    assert_eq!(node.wait_for_exit(), 0);
}
