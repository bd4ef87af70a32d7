//! OpenSSH's server.

use std::net::SocketAddr;

use super::{Process, running_as_root};
use crate::support::{Sandbox, backend};

/// Writes `name` and `name.pub`.
pub fn make_key(sandbox: &Sandbox, name: &str) {
    let mut keygen = sandbox.command("ssh-keygen", &format!("-q -t ed25519 -f {name} -N"));
    keygen.arg("");
    Process::run(keygen).assert_success();
}

/// Its key is `host`, so a sandbox has one server.
pub fn serve(sandbox: &Sandbox, options: &str) -> (Process, SocketAddr) {
    make_key(sandbox, "host");
    if running_as_root() {
        std::fs::create_dir_all("/run/sshd").unwrap();
    }
    let (address, key) = (backend::lasting_address(), sandbox.path("host"));
    let usual = format!("-D -e -f /dev/null -o PidFile=none -o ListenAddress={address}");
    let arguments = format!("{usual} -h {} {options}", key.display());
    let mut sshd = Process::spawn(sandbox.command("/usr/sbin/sshd", &arguments));
    sshd.wait_for("Server listening");
    (sshd, address)
}
