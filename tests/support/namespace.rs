//! Running a test in a network of its own, as that network's root.

use std::process::Command;

const INSIDE: &str = "QSHIELD_TEST_IN_NAMESPACE";

/// Runs the calling test again in new network and mount namespaces, after the shell commands in
/// `setup`, and there alone runs `test`.
pub fn in_own_network(setup: &str, test: impl FnOnce()) {
    run_again(&["--map-root-user"], setup, test);
}

/// The same for a test that becomes other users, and so takes the real root.
pub fn in_own_network_with_users(setup: &str, test: impl FnOnce()) {
    run_again(&[], setup, test);
}

fn run_again(flags: &[&str], setup: &str, test: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        return test();
    }
    let script = format!("set -e; ip link set lo up; {setup}\nexec \"$@\"");
    let mut command = Command::new("unshare");
    command.args(flags).args(["--net", "--mount", "sh", "-c", &script, "sh"]).env(INSIDE, "1");
    command.arg(std::env::current_exe().unwrap()).args([
        "--include-ignored",
        "--nocapture",
        "--exact",
    ]);
    let done = command.arg(std::thread::current().name().unwrap()).output().unwrap();
    let said = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
    println!("{said}");
    assert!(done.status.success() && said.contains("1 passed"));
}
