//! What a process does once it has been replaced.

use std::net::TcpStream;

use rustix::process::{Pid, Signal, kill_process};

use super::echo_config;
use crate::support::client::{Client, finish, ping, read_until_reset};
use crate::support::upgrade::{process_state, wait_until_exited};
use crate::support::{Sandbox, eventually};

const OLD_PROCESSES: &str = "qshield_old_processes";

#[test]
fn each_of_four_generations_enforces_a_new_crl_allow_list_and_policy() {
    let sandbox = Sandbox::with_ca();
    ["revoked", "kept", "unlisted"].into_iter().for_each(|name| drop(sandbox.issue(name, "")));
    sandbox.write("p.toml", "extends = 'compatible'\ndrain = '0s'");
    let rules = "policy = 'p.toml'\nclient_ca = 'ca/root.crt'\ncrl = 'ca/crl.pem'\n";
    let config = echo_config("", rules);
    sandbox.write("q.toml", &config);
    let gateway = sandbox.start("run q.toml");

    let (mut revoked, mut unlisted, mut kept) = (Vec::new(), Vec::new(), Vec::new());
    let open = |name: &str| {
        sandbox.write(
            "id.pem",
            sandbox.read(&format!("{name}.crt")) + &sandbox.read(&format!("{name}.key")),
        );
        Client::with_identity(&sandbox, "id.pem").open(gateway.address()).unwrap()
    };
    for generation in 0..4 {
        if generation > 0 {
            gateway.upgrade();
        }
        revoked.push(open("revoked"));
        unlisted.push(open("unlisted"));
        kept.push(open("kept"));
    }
    gateway.wait_for_metric(OLD_PROCESSES, "", 3);

    // A file that all of them refuse closes nothing, and holds up no revocation.
    sandbox.write("q.toml", format!("{config}colour = 1"));
    gateway.wait_for("reload refused");
    sandbox.ok("ca revoke --dir ca --cert revoked.crt");
    revoked.into_iter().for_each(|stream| drop(read_until_reset(stream)));
    unlisted.iter_mut().for_each(|stream| ping(stream).unwrap());

    sandbox.write("q.toml", format!("{config}allow = 'kept.test'"));
    unlisted.into_iter().for_each(|stream| drop(read_until_reset(stream)));
    kept.iter_mut().for_each(|stream| ping(stream).unwrap());

    sandbox.write("p.toml", "extends = 'cnsa2'\ndrain = '0s'");
    sandbox.write("q.toml", echo_config("", "policy = 'p.toml'"));
    kept.into_iter().for_each(|stream| drop(read_until_reset(stream)));
    gateway.wait_for_metric(OLD_PROCESSES, "", 0);
}

#[test]
fn a_middle_process_exits_first_and_a_stop_reaches_all_the_rest() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", echo_config("shutdown_timeout = '1h'", ""));
    let mut gateway = sandbox.start("run q.toml");
    let open = || Client::modern(&sandbox).open(gateway.address()).unwrap();
    let mut first = open();
    let (middle, mut second) = (gateway.upgrade(), open());
    gateway.upgrade();
    let mut last = open();
    gateway.upgrade();

    finish(&mut second).unwrap();
    eventually("it exits, and leaves no zombie", || process_state(middle).is_none());
    let newest = gateway.upgrade();
    gateway.wait_for_metric(OLD_PROCESSES, "", 2);

    // systemd and Ctrl-C signal every process. That must not count as a second signal.
    gateway.signal(Signal::TERM);
    gateway.wait_for("stopping; ");
    kill_process(newest, Signal::TERM).unwrap();
    eventually("it has stopped listening", || TcpStream::connect(gateway.address()).is_err());
    [&mut first, &mut last].into_iter().for_each(|stream| ping(stream).unwrap());
    gateway.signal(Signal::INT);
    [first, last].into_iter().for_each(|stream| drop(read_until_reset(stream)));
    assert_eq!(gateway.wait_for_exit(), 0);
}

#[test]
fn past_16_old_processes_an_upgrade_is_refused_until_one_is_stopped() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", echo_config("workers = 1\nshutdown_timeout = '0s'", ""));
    let gateway = sandbox.start("run q.toml");
    let client = Client::modern(&sandbox);
    let generation = |_| (client.open(gateway.address()).unwrap(), gateway.upgrade());
    let mut all: Vec<_> = (0..16).map(generation).collect();
    let oldest = all[0].1;
    assert!(gateway.fail_to_upgrade().contains(&format!("`kill {}`", oldest.as_raw_nonzero())));

    kill_process(oldest, Signal::TERM).unwrap();
    read_until_reset(all.remove(1).0);
    gateway.wait_for_metric(OLD_PROCESSES, "", 15);
    gateway.upgrade();
    all.iter_mut().for_each(|(stream, _)| ping(stream).unwrap());
}

#[test]
fn when_the_newest_process_dies_the_old_ones_close_and_the_first_fails() {
    let sandbox = Sandbox::new();
    sandbox.write("q.toml", echo_config("shutdown_timeout = '100ms'", ""));
    let mut gateway = sandbox.start("run q.toml");
    let generation =
        |()| (Client::modern(&sandbox).open(gateway.address()).unwrap(), gateway.upgrade());
    let [(first, _), (second, newest)] = [(); 2].map(generation);
    kill_process(newest, Signal::KILL).unwrap();
    [first, second].into_iter().for_each(|stream| drop(read_until_reset(stream)));
    assert_eq!(gateway.wait_for_exit(), 1);
    gateway.wait_for("newest process died");
}

#[test]
#[ignore = "needs libfaketime; run scripts/ci/system-tests"]
fn an_old_process_closes_its_connections_when_the_newest_is_frozen() {
    let sandbox = Sandbox::with_own_clock();
    sandbox.write("q.toml", echo_config("", ""));
    let gateway = sandbox.start("run q.toml");
    let stream = Client::modern(&sandbox).open(gateway.address()).unwrap();
    let newest = gateway.upgrade();
    kill_process(newest, Signal::STOP).unwrap();
    sandbox.set_clock("+0 x50");
    read_until_reset(stream);
    kill_process(newest, Signal::KILL).unwrap();
    gateway.wait_for("has been silent for a minute");
    wait_until_exited(newest);
}

#[test]
fn an_old_process_that_cannot_read_the_new_settings_drains() {
    let sandbox = Sandbox::new();
    let config = echo_config("shutdown_timeout = '100ms'", "");
    ["old.toml", "new.toml"].into_iter().for_each(|name| sandbox.write(name, &config));
    let gateway = sandbox.start_installed("run old.toml");
    let client = Client::modern(&sandbox);
    let mut old = client.open(gateway.address()).unwrap();
    // With a file of its own, the new process stands for a release that knows more keys.
    sandbox.install_script(&format!("exec {} run new.toml", env!("CARGO_BIN_EXE_qshield")));
    gateway.upgrade();
    let mut new = client.open(gateway.address()).unwrap();
    ping(&mut old).unwrap();

    sandbox.write("old.toml", format!("{config}colour = 1"));
    gateway.signal(Signal::HUP);
    read_until_reset(old);
    assert!(gateway.wait_for("can't apply the new settings").contains("colour"));
    ping(&mut new).unwrap();
}

#[test]
fn an_old_process_that_is_late_to_a_reload_outlasts_a_typo_unless_it_missed_a_change() {
    let sandbox = Sandbox::new();
    let config = echo_config("shutdown_timeout = '0s'", "");
    sandbox.write("q.toml", &config);
    let gateway = sandbox.start("run q.toml");
    let mut old = Client::modern(&sandbox).open(gateway.address()).unwrap();
    let newest = gateway.upgrade();
    let reload_and_break = |reload: &dyn Fn(), key: &str| {
        // Stopped with the local CA's lock, it would hold up the newest process's reload.
        let local_ca = std::fs::File::open(sandbox.path("home/local-ca")).unwrap();
        local_ca.lock().unwrap();
        gateway.signal(Signal::STOP);
        local_ca.unlock().unwrap();
        let reloads = || gateway.metric("qshield_reloads_total", "ok");
        let before = reloads();
        reload();
        eventually("the newest has reloaded", || reloads() > before);
        sandbox.write("q.toml", format!("{config}{key} = 1"));
        gateway.wait_for(&format!("unknown key `{key}`"));
        gateway.signal(Signal::CONT);
    };

    reload_and_break(&|| kill_process(newest, Signal::HUP).unwrap(), "colour");
    gateway.wait_for("leaves a later edit to the newest process");
    ping(&mut old).unwrap();

    reload_and_break(&|| sandbox.write("q.toml", format!("{config}policy = 'cnsa2'")), "flavour");
    read_until_reset(old);
    assert!(gateway.wait_for("can't apply the new settings").contains("flavour"));
}

#[test]
fn sigusr1_reopens_the_log_in_every_process_and_reloads_nothing() {
    let sandbox = Sandbox::new();
    let gateway = sandbox.serve_echo("--access-log access.log");
    let client = Client::modern(&sandbox);
    let rotate = |to: &str, processes: &[_]| {
        std::fs::rename(sandbox.path("access.log"), sandbox.path(to)).unwrap();
        gateway.signal(Signal::USR1);
        eventually("each has the new file", || {
            processes.iter().all(|pid: &Pid| {
                let all = std::fs::read_dir(format!("/proc/{}/fd", pid.as_raw_nonzero())).unwrap();
                let mut files = all.filter_map(|entry| std::fs::read_link(entry.ok()?.path()).ok());
                files.any(|file| file.ends_with("access.log"))
            })
        });
    };
    rotate("1.log", &[gateway.pid()]);
    let mut streams = vec![client.open(gateway.address()).unwrap()];
    let mut processes = vec![gateway.pid()];
    for _ in 0..2 {
        processes.push(gateway.upgrade());
        streams.push(client.open(gateway.address()).unwrap());
    }
    rotate("2.log", &processes);

    streams.iter_mut().for_each(|stream| drop(finish(stream).unwrap()));
    eventually("all three are logged", || sandbox.read("access.log").lines().count() == 3);
    assert_eq!(sandbox.read("1.log") + &sandbox.read("2.log"), "");
    assert!(!gateway.log().contains("reloaded"));
}
