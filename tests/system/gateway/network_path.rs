//! The initial window and the clamp, over emulated paths with the kernel's own TCP. They need root.

use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::peers::Process;
use crate::support::ca::fails;
use crate::support::{Gateway, Sandbox, eventually, items};

pub fn columns<const N: usize>(arguments: &str, fields: [&str; N]) -> Value {
    // It bounds its own time, which may be more than the sandbox would wait.
    let done =
        Sandbox::new().qshield(&format!("bench paths {arguments} --format json")).output().unwrap();
    assert!(done.status.success(), "{}", String::from_utf8_lossy(&done.stderr));
    let report: Value = serde_json::from_slice(&done.stdout).unwrap();
    items(&report["results"]).map(|row| fields.map(|field| row[field].clone()).to_vec()).collect()
}

/// The folder of a process's cgroup, if that is one that qshield made.
fn own_cgroup(pid: impl std::fmt::Display) -> Option<PathBuf> {
    let (mounts, cgroups) = (
        std::fs::read_to_string("/proc/mounts").ok()?,
        std::fs::read_to_string(format!("/proc/{pid}/cgroup")).ok()?,
    );
    let mount = mounts.lines().find(|line| line.contains(" cgroup2 "))?.split(' ').nth(1)?;
    let own = cgroups.lines().find_map(|line| line.strip_prefix("0::"))?;
    Some(PathBuf::from(format!("{mount}{own}")))
        .filter(|folder| own.contains("qshield-window-") && folder.is_dir())
}

fn without_privileges(sandbox: &Sandbox, arguments: &str) -> std::process::Command {
    sandbox.command(
        "setpriv",
        &format!(
            "--bounding-set -all --inh-caps -all {} {arguments}",
            env!("CARGO_BIN_EXE_qshield")
        ),
    )
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn a_long_flight_from_either_end_takes_another_round_trip_only_without_the_window() {
    // Ends that know each other send only the client's leaf, which is long if SLH-DSA signed it.
    for (flags, without_window) in [
        ("slh-dsa-root", 4),
        ("slh-dsa-root --mutual", 3),
        ("ML-DSA-65/SLH-DSA-SHA2-128f --mutual", 4),
    ] {
        let arguments = format!("--path delay=75ms --chain {flags} --count 5 --rate 10");
        assert_eq!(
            columns(&arguments, ["window", "round_trips", "completed"]),
            json!([["off", 3, 5], ["off", without_window, 5], ["auto", 3, 5]]),
            "{flags}"
        );
    }
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn the_window_goes_by_the_paths_own_segment_size_and_the_groups_share() {
    let arguments = "--path delay=75ms,mtu=900 --group X25519HQC3 --chain ml-dsa --window auto --count 5 --rate 5";
    // HQC's share in the hello needs no second flight either.
    assert_eq!(
        columns(arguments, ["group", "round_trips"]),
        json!([["X25519", 3], ["X25519HQC3", 3]])
    );
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn at_one_percent_loss_every_handshake_completes() {
    let arguments =
        "--path edge --chain slh-dsa-root --window auto --count 2000 --rate 150 --timeout 1m";
    let rows = columns(arguments, ["completed", "failed", "retransmissions"]);
    assert_eq!((&rows[1][0], &rows[1][1]), (&json!(2000), &json!(0)));
    assert!(rows[1][2].as_u64().unwrap() > 200, "{rows}");
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn the_clamp_cures_a_path_that_silently_drops_large_packets() {
    let arguments = "--path lan,drop-over=1300 --chain ml-dsa --window off --count 3";
    let completed = |more: &str| columns(&format!("{arguments} {more}"), ["completed"]);
    assert_eq!(
        (completed("--timeout 1s"), completed("--mss 1200")),
        (json!([[3], [0]]), json!([[3], [3]]))
    );
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn the_cgroup_goes_at_exit_and_a_killed_gateways_at_the_next_start() {
    let sandbox = Sandbox::new();
    let mut killed = sandbox.serve("--initial-window auto");
    let left = own_cgroup(killed.pid().as_raw_nonzero()).unwrap();
    killed.kill();
    let mut gateway = sandbox.serve("--initial-window auto");
    let own = own_cgroup(gateway.pid().as_raw_nonzero()).unwrap();
    gateway.signal(Signal::TERM);
    assert_eq!((gateway.wait_for_exit(), left.exists(), own.exists()), (0, false, false));
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn an_upgrade_keeps_the_cgroup_of_the_listeners_until_the_last_process_exits() {
    let sandbox = Sandbox::new();
    let mut gateway = sandbox.serve("--initial-window auto");
    let first = own_cgroup(gateway.pid().as_raw_nonzero()).unwrap();
    let [_, newest] = [(); 2].map(|()| gateway.upgrade().as_raw_nonzero());
    gateway.wait_for_nth(1, "has no connections left");
    assert_eq!(own_cgroup(newest), Some(first.clone()));
    let files = std::fs::read_dir(format!("/proc/{newest}/fd")).unwrap().flatten();
    let mut files = files.filter_map(|file| std::fs::read_link(file.path()).ok());
    assert!(files.any(|file| file.to_string_lossy().contains("bpf")));
    gateway.signal(Signal::TERM);
    assert_eq!((gateway.wait_for_exit(), first.exists()), (0, false));
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn a_killed_benchmark_leaves_no_process_or_cgroup() {
    let sandbox = Sandbox::new();
    let mut bench = Gateway::spawn(
        sandbox
            .qshield("bench paths --path lan --chain classical --window auto --count 5 --rate 2"),
    );
    let tasks = format!("/proc/{}/task", bench.pid().as_raw_nonzero());
    let mut gateways = Vec::new();
    eventually("both gateways have a cgroup", || {
        let lists = std::fs::read_dir(&tasks)
            .unwrap()
            .filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("children")).ok());
        let children = lists.collect::<String>();
        gateways = children
            .split_whitespace()
            .filter_map(|pid| Some((pid.to_owned(), own_cgroup(pid)?)))
            .collect();
        gateways.len() == 2
    });
    bench.kill();
    // A namespace has no name, so it goes with the last process in it.
    eventually("they are gone", || {
        gateways.iter().all(|(pid, cgroup)| {
            !cgroup.exists() && std::fs::read_link(format!("/proc/{pid}/ns/net")).is_err()
        })
    });
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn without_privileges_the_gateway_goes_on_and_the_benchmark_names_them() {
    let sandbox = Sandbox::new();
    sandbox.json("ca init --dir ca");
    sandbox.json("ca issue --dir ca --usage both --name localhost --out big");
    let gateway = Gateway::spawn(without_privileges(
        &sandbox,
        "serve --listen 0 --cert big.crt --key big.key --initial-window auto",
    ));
    gateway.wait_for("listening on ");
    let said: Vec<_> =
        gateway.log().lines().filter(|line| line.contains("WARN")).map(str::to_owned).collect();
    assert!(said.len() == 1 && said[0].contains("CAP_BPF and CAP_NET_ADMIN"), "{said:?}");
    assert!(
        said[0].ends_with("ip route change $(ip route show default | head -n 1) initcwnd 17"),
        "{said:?}"
    );
    Process::run(without_privileges(&sandbox, "bench paths"))
        .assert_failure()
        .assert_says("CAP_SYS_ADMIN and CAP_NET_ADMIN");
}

#[test]
#[ignore = "needs root; run scripts/ci/system-tests"]
fn a_congestion_control_that_the_kernel_lacks_is_refused() {
    let arguments = "bench paths --path lan --chain classical --count 1 --congestion-control none";
    fails(&Sandbox::new(), arguments, &["can't use \"none\"", "tcp_allowed_congestion_control"]);
}
