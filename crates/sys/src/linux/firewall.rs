//! The system's `nft` and `ss`, and the kernel's notices of a changed ruleset.

use std::io::{self, ErrorKind, Write};
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::process::{Child, Command, Output, Stdio};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::socket::{
    self, AddressFamily, MsgFlags, NetlinkAddr, SockFlag, SockProtocol, SockType,
};

use super::call::doing;

const PRIVILEGE: &str = "CAP_NET_ADMIN: run it as root, or give it that as an ambient capability";
/// A filter's jumps are short, so `ss` takes only so many at once.
const DESTINATIONS_PER_FILTER: usize = 50;
const MAX_NOTICES: usize = 100_000;
/// Reloads and the fleet's orders wait while `nft` or `ss` runs.
pub(super) const TIME_LIMIT: Duration = Duration::from_mins(2);

pub struct NftChanges(OwnedFd);

/// The kernel applies all of it, or none.
pub fn run_nft(script: &str) -> io::Result<()> {
    run("nft", "nftables", &["--file", "-"], script).map(drop)
}

/// Has the kernel try it, and apply none of it.
pub fn check_nft(script: &str) -> io::Result<()> {
    run("nft", "nftables", &["--check", "--file", "-"], script).map(drop)
}

/// As JSON, or nothing if the `inet` family has no such table.
pub fn list_nft_table(name: &str) -> io::Result<Option<Vec<u8>>> {
    match run("nft", "nftables", &["--json", "list", "table", "inet", name], "") {
        Err(error) if error.to_string().contains("No such file or directory") => Ok(None),
        listed => listed.map(Some),
    }
}

impl NftChanges {
    pub fn watch() -> io::Result<Self> {
        let open = || {
            let (family, protocol) = (AddressFamily::Netlink, SockProtocol::NetlinkNetFilter);
            let notices = socket::socket(family, SockType::Raw, SockFlag::SOCK_CLOEXEC, protocol)?;
            let groups = 1 << (libc::NFNLGRP_NFTABLES - 1);
            socket::bind(notices.as_raw_fd(), &NetlinkAddr::new(0, groups))?;
            Ok(Self(notices))
        };
        open().map_err(|error| doing("watch nftables", PRIVILEGE, error))
    }

    /// Returns once any table may have changed since the last call. An error means that notices
    /// were lost, which says as much.
    pub fn wait(&self) {
        let take = |flags| socket::recv(self.0.as_raw_fd(), &mut [0], flags);
        let _ = take(MsgFlags::empty());
        (0..MAX_NOTICES).find(|_| take(MsgFlags::MSG_DONTWAIT) == Err(Errno::EAGAIN));
    }
}

/// Aborts this namespace's TCP connections to these addresses, except those with the mark.
pub fn reset_connections(destinations: &[SocketAddr], spared_mark: u32) -> io::Result<()> {
    destinations.chunks(DESTINATIONS_PER_FILTER).try_for_each(|some| {
        let any: Vec<_> = some.iter().map(|address| format!("dst {address}")).collect();
        let filter = format!("( {} ) and fwmark != {spared_mark}", any.join(" or "));
        let arguments = ["--kill", "--tcp", "--numeric", "--no-header", &filter];
        run("ss", "iproute2", &arguments, "").map(drop)
    })
}

fn run(program: &str, package: &str, arguments: &[&str], input: &str) -> io::Result<Vec<u8>> {
    let mut command = Command::new(program);
    command.args(arguments);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = spawn(&mut command, package)?;
    let done = finish(child, input.to_owned(), TIME_LIMIT)?.ok_or_else(|| too_slow(program))?;
    if done.status.success() {
        return Ok(done.stdout);
    }
    Err(failure(program, package, &String::from_utf8_lossy(&done.stderr)))
}

pub(super) fn spawn(command: &mut Command, package: &str) -> io::Result<Child> {
    let program = command.get_program().display().to_string();
    command.env("LC_ALL", "C").spawn().map_err(|error| match error.kind() {
        ErrorKind::NotFound => io::Error::other(format!(
            "`{program}` isn't on the PATH; install {package}, or add /usr/sbin"
        )),
        kind => io::Error::new(kind, format!("can't run `{program}`: {error}")),
    })
}

pub(super) fn too_slow(program: &str) -> io::Error {
    io::Error::other(format!(
        "`{program}` was stopped after {} seconds; run it by hand to see what holds it up",
        TIME_LIMIT.as_secs()
    ))
}

pub(super) fn failure(program: &str, package: &str, said: &str) -> io::Error {
    io::Error::other(if said.contains("Operation not permitted") {
        format!("{package} takes {PRIVILEGE}")
    } else {
        format!("`{program}` failed: {}", said.lines().take(2).collect::<Vec<_>>().join(": "))
    })
}

/// Kills it and gives nothing if it takes too long. One that hangs in the kernel isn't waited for.
fn finish(mut child: Child, input: String, limit: Duration) -> io::Result<Option<Output>> {
    let (id, pipe, (sender, output)) = (child.id(), child.stdin.take(), mpsc::channel());
    // If it stops reading, its own message says why.
    thread::Builder::new().spawn(move || pipe.map(|mut pipe| pipe.write_all(input.as_bytes())))?;
    thread::Builder::new().spawn(move || sender.send(child.wait_with_output()))?;
    // SAFETY: it takes no pointer.
    let kill = || unsafe { libc::kill(id.cast_signed(), libc::SIGKILL) };
    output.recv_timeout(limit).inspect_err(|_| _ = kill()).ok().transpose()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_program_that_hangs_is_killed() {
        let (mut from_child, to_us) = io::pipe().unwrap();
        // It reads for as long as we hold the other end, and has the only copy of `to_us`.
        let (input, _held_open) = io::pipe().unwrap();
        let child = Command::new("cat").stdin(input).stdout(to_us).spawn().unwrap();
        assert!(finish(child, String::new(), Duration::ZERO).unwrap().is_none());
        assert_eq!(io::copy(&mut from_child, &mut io::sink()).unwrap(), 0);
    }
}
