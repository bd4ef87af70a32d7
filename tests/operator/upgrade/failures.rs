//! New binaries that don't start.

use rustix::process::{Pid, Signal};

use super::echo_config;
use crate::support::client::{Client, ping, read_until_reset};
use crate::support::upgrade::process_state;
use crate::support::{Gateway, Load, Sandbox, assert_says, eventually};

#[test]
fn a_new_binary_that_crashes_is_missing_or_refuses_the_file_loses_nothing() {
    let sandbox = Sandbox::new();
    let config = echo_config("", "");
    sandbox.write("q.toml", &config);
    let gateway = sandbox.start_installed("run q.toml");
    let tunnel = sandbox.connect(&format!("--to {}", gateway.address()));
    let mut stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
    let load = Load::on(&[tunnel.address(); 2]);

    for (script, cause) in [("kill -SEGV $$", "SIGSEGV"), ("exit 0", "exit status: 0")] {
        sandbox.install_script(script);
        assert!(gateway.fail_to_upgrade().contains(cause));
        load.go_on_for(5);
    }
    sandbox.install("absent");
    assert!(gateway.fail_to_upgrade().contains("qshield: No such file"));

    sandbox.install_qshield();
    let taken = format!("[[serve]]\nlisten = '{}'", tunnel.address());
    for (addition, cause) in [("colour = 1", "colour"), (&*taken, "can't listen on")] {
        sandbox.write("q.toml", format!("{config}{addition}"));
        assert!(gateway.fail_to_upgrade().contains("exit status: 1"));
        let log = gateway.log();
        assert!(log.lines().any(|line| line.starts_with("error: ") && line.contains(cause)));
        load.go_on_for(5);
    }

    sandbox.write("q.toml", &config);
    gateway.upgrade();
    load.go_on_for(5);
    load.finish();
    ping(&mut stream).unwrap();
}

/// Installs a program that never answers, and gives its process once the gateway has started it.
fn start_hanging(sandbox: &Sandbox, gateway: &Gateway) -> Pid {
    sandbox.install_script("echo $$ >pid.new; mv pid.new pid; exec sleep 600");
    gateway.signal(Signal::USR2);
    eventually("it has started", || sandbox.path("pid").exists());
    Pid::from_raw(sandbox.read("pid").trim().parse().unwrap()).unwrap()
}

#[test]
fn while_a_new_binary_hangs_the_old_one_serves_reloads_and_stops() {
    let sandbox = Sandbox::new();
    sandbox.write("p.toml", "extends = 'compatible'");
    sandbox.write("q.toml", echo_config("", "policy = 'p.toml'"));
    let mut gateway = sandbox.start_installed("run q.toml");
    let hanging = start_hanging(&sandbox, &gateway);
    let classical = Client::classical(&sandbox).open(gateway.address()).unwrap();
    sandbox.write("p.toml", "extends = 'hybrid'\ndrain = '0s'");
    read_until_reset(classical);

    gateway.signal(Signal::USR2);
    gateway.wait_for("an upgrade is under way");
    gateway.signal(Signal::TERM);
    assert_eq!(gateway.wait_for_exit(), 0);
    assert!(matches!(process_state(hanging), None | Some('Z')));
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn a_new_binary_that_hangs_is_killed_after_30_seconds() {
    let sandbox = Sandbox::with_own_clock();
    sandbox.write("q.toml", echo_config("", ""));
    let gateway = sandbox.start_installed("run q.toml");
    let client = Client::modern(&sandbox);
    let mut stream = client.open(gateway.address()).unwrap();
    let hanging = start_hanging(&sandbox, &gateway);
    client.visit(gateway.address()).unwrap();
    sandbox.set_clock("+31");
    assert_says(&gateway.wait_for("upgrade failed"), "wasn't ready within 30 seconds");
    eventually("it is killed and waited for", || process_state(hanging).is_none());

    sandbox.install_qshield();
    gateway.upgrade();
    ping(&mut stream).unwrap();
    client.visit(gateway.address()).unwrap();
}

#[test]
fn a_new_process_that_dies_at_the_last_step_leaves_the_old_one_serving() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", echo_config("", ""));
    let gateway = sandbox.start_installed("run q.toml");
    let framed = |json: &str| format!("printf '\\0\\0\\0\\{:o}%s' '{json}' >&0", json.len());
    let hello = |version| framed(&format!(r#"{{"versions":[{version}],"pid":1,"release":"9"}}"#));

    let (ready, until_commit) = (framed("\"ready\""), "timeout 0.5 cat >/dev/null");
    sandbox.install_script(&format!("{}; {ready}; {until_commit}; exit 3", hello(1)));
    assert!(gateway.fail_to_upgrade().contains("exit status: 3"));
    sandbox.install_script(&format!("{}; exec sleep 600", hello(99)));
    assert!(gateway.fail_to_upgrade().contains("qshield 9 can't take over from this release"));
    Client::modern(&sandbox).visit(gateway.address()).unwrap();
}
