//! Telling systemd how a service of `Type=notify` stands. The package's upgrade reads the status.

use std::ffi::OsString;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::Duration;

use qshield_base::text::sanitize;

/// systemd may be busy, such as with reloading its units.
const SEND_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_STATUS_CHARACTERS: usize = 500;

pub fn ready() {
    notify("READY=1\nSTATUS=serving");
}

pub fn status(text: &str) {
    notify(&format!("STATUS={}", sanitize(text, MAX_STATUS_CHARACTERS)));
}

pub fn stopping() {
    notify("STOPPING=1\nSTATUS=stopping");
}

/// Whether the service lives on when this process exits. podman passes the socket into a container,
/// which ends with its first process all the same.
pub fn follows_main_pid() -> bool {
    socket_path().is_some() && std::process::id() != 1 && std::env::var_os("container").is_none()
}

pub fn set_main_pid(pid: u32) {
    notify(&format!("MAINPID={pid}\nSTATUS=serving"));
}

fn socket_path() -> Option<OsString> {
    std::env::var_os("NOTIFY_SOCKET").filter(|path| !path.is_empty())
}

fn notify(message: &str) {
    let Some(path) = socket_path() else { return };
    let send = || -> io::Result<usize> {
        let address = match path.as_bytes().strip_prefix(b"@") {
            Some(name) => SocketAddr::from_abstract_name(name),
            None => SocketAddr::from_pathname(&path),
        };
        let socket = UnixDatagram::unbound()?;
        socket.set_write_timeout(Some(SEND_TIMEOUT))?;
        socket.send_to_addr(message.as_bytes(), &address?)
    };
    if let Err(error) = send() {
        tracing::warn!("can't notify systemd at NOTIFY_SOCKET, {}: {error}", path.display());
    }
}
