//! How this process was started, and starting another like it.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result};

/// Set for a process whose standard input leads to the process that it replaces.
const VARIABLE: &str = "QSHIELD_UPGRADE";

/// Whether a running gateway started this process to take over from it.
pub fn is_upgrade() -> bool {
    std::env::var_os(VARIABLE).is_some()
}

/// Moves it off standard input, so that closing it tells the other end.
pub(super) fn claim_channel() -> Result<OwnedFd> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    rustix::net::sockopt::socket_type(&socket)
        .with_context(|| format!("{VARIABLE} is only for qshield's own use; unset it"))?;
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    Ok(socket)
}

/// The path that was run, with its symlinks left in, since an upgrade may repoint one.
pub(crate) fn own_path() -> Option<PathBuf> {
    let given = Path::new(OsStr::from_bytes(rustix::param::linux_execfn().to_bytes()));
    let is_descriptor = given.starts_with("/dev/fd") || given.starts_with("/proc");
    if is_descriptor { std::env::current_exe().ok() } else { std::path::absolute(given).ok() }
}

/// With this process's arguments, environment and output.
pub(super) fn spawn(program: &Path, channel: impl Into<OwnedFd>) -> Result<Child> {
    let mut command = Command::new(program);
    command.args(std::env::args_os().skip(1)).env(VARIABLE, "1").stdin(channel.into());
    command.spawn().with_context(|| format!("can't start {}", program.display()))
}
