//! What the system calls here share.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use libc::{c_int, socklen_t};

pub(super) fn set_option<T>(
    socket: impl AsFd,
    level: c_int,
    name: c_int,
    value: &T,
) -> io::Result<()> {
    let (socket, start) = (socket.as_fd().as_raw_fd(), std::ptr::from_ref(value).cast());
    // SAFETY: the kernel only reads, and no more than the value's size.
    check(unsafe { libc::setsockopt(socket, level, name, start, size(value)) })
}

pub(super) fn size<T>(_: &T) -> socklen_t {
    size_of::<T>() as socklen_t
}

pub(super) fn check(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// Says what failed, and which privilege it `takes` if permission was denied.
pub(super) fn doing(what: &str, takes: &str, error: io::Error) -> io::Error {
    let advice = match error.kind() {
        io::ErrorKind::PermissionDenied | io::ErrorKind::ReadOnlyFilesystem => {
            format!("; it takes {takes}")
        }
        _ => String::new(),
    };
    io::Error::new(error.kind(), format!("can't {what}: {error}{advice}"))
}
